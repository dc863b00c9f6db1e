"""A backbone or a model as an MLflow model: its folder, and how MLflow loads and serves it.

It has no hook for this, so two of its functions are wrapped. Other models' requests are untouched.
"""

import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import mlflow.pyfunc
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from mlflow.exceptions import BAD_REQUEST, MlflowException
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.readers.csv_rows import Parser
from tabtransformer.data.values import EXACT_INTEGERS
from tabtransformer.errors import UserError
from tabtransformer.registry.loading import load_either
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
        loader_module="tabtransformer.registry.serving",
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


@cache
def wrap_parsers() -> None:
    parse_csv, parse_json = scoring_server.parse_csv_input, scoring_server.infer_and_parse_data

    def csv(csv_input: TextIO, schema: Any = None) -> pd.DataFrame:
        return _from_csv(csv_input) if _is_ours(schema) else parse_csv(csv_input, schema)

    def json(data: Any, schema: Any = None) -> Any:
        return parse_json(_long_integers_as_text(data) if _is_ours(schema) else data, schema)

    scoring_server.parse_csv_input, scoring_server.infer_and_parse_data = csv, json


def _is_ours(schema: Schema | None) -> bool:
    return bool(schema and all(isinstance(each, AnyType) for each in schema.input_types()))


def _from_csv(text: TextIO) -> pd.DataFrame:
    """A row of empty cells keeps its place: only the order ties answers to rows."""
    try:
        parser = Parser(iter(text), "The request", Dialect(), keeps_empty_rows=True)
        batches = list(parser.batches())
    except UserError as error:
        raise MlflowException(str(error), BAD_REQUEST) from None
    columns = {name: pl.concat(batch[name] for batch in batches) for name in parser.names}
    return pd.DataFrame({name: cells.to_list() for name, cells in columns.items()}, dtype=object)


def _long_integers_as_text(value: Any) -> Any:
    """Beside a null, pandas would round them to floats."""
    if isinstance(value, dict):
        return {key: _long_integers_as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_long_integers_as_text, value))
    return str(value) if isinstance(value, int) and abs(value) > EXACT_INTEGERS else value


@dataclass(frozen=True)
class _Scorer:
    scorer: Backbone | Model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        try:
            if isinstance(self.scorer, Backbone):
                return self.scorer.embed(model_input)
            ids = self.scorer.vocabulary.encode_frame(model_input)
        except UserError as error:  # a server answers this with 400, and no traceback
            raise MlflowException(str(error), BAD_REQUEST) from None
        return self.scorer.output_table(ids).to_pandas().set_axis(model_input.index)

    def get_raw_model(self) -> Backbone | Model:
        return self.scorer


def _load_pyfunc(path: str) -> _Scorer:
    wrap_parsers()
    return _Scorer(load_either(path))
