"""A backbone or a model as an MLflow model folder, with a signature and no pickle."""

import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pyarrow as pa
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

from tabtransformer.scoring import bundle
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model

SCORING_REQUIREMENTS = (
    "fsspec",
    "mlflow",
    "numpy",
    "pandas",
    "polars",
    "pyarrow",
    "pydantic",
    "safetensors",
    "scikit-learn",
    "torch",
)
OF_SENTENCES = ("sentence-transformers", "transformers")
_TYPES = {pa.string(): "string", pa.int64(): "long", pa.float64(): "double", pa.bool_(): "boolean"}


def package(scorer: Backbone | Model, scratch: Path, run_id: str, model_id: str) -> Path:
    """Write the folder below `scratch`. It carries this package's code, which is not on PyPI."""
    scorer.save(scratch / bundle.NAME)
    # An input example would put one of the user's rows into the registry.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    has_sentences = bool(scorer.vocabulary.shipped().attachments)
    packages = [*SCORING_REQUIREMENTS, *(OF_SENTENCES if has_sentences else ())]
    mlflow.pyfunc.save_model(
        scratch / "model",
        loader_module="tabtransformer.registry.pyfunc",
        data_path=str(scratch / bundle.NAME),
        code_paths=[str(Path(__file__).parents[1])],
        signature=_signature(scorer),
        # Without a local suffix, as in 2.13.0+cpu, which no index need have.
        pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in packages],
        mlflow_model=MlflowModel(run_id=run_id, model_id=model_id),
    )
    return scratch / "model"


def _signature(scorer: Backbone | Model) -> ModelSignature:
    # A typed input column would make MLflow reject categories, nullable integers and the like.
    inputs = Schema([ColSpec(AnyType(), name) for name in scorer.vocabulary.columns])
    if isinstance(scorer, Backbone):
        return ModelSignature(inputs, Schema([TensorSpec(np.dtype("float32"), (-1, scorer.width))]))
    outputs = scorer.output_table(np.zeros((0, len(scorer.vocabulary.names)), np.int32)).schema
    return ModelSignature(inputs, Schema([ColSpec(_TYPES[f.type], f.name) for f in outputs]))
