"""A backbone or a model as an MLflow model: its folder, and how MLflow loads and serves it.

MLflow parses requests with pandas, which alters codes and long integers. It also drops a misspelt
param. It has no hooks for these, so three of its functions are wrapped. Other models are untouched.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.exceptions import BAD_REQUEST, MlflowException
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.data.arrays import frame_columns, parents_of
from tabtransformer.data.sources import request_columns
from tabtransformer.data.values import EXACT_INTEGERS
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.registry.loading import load_either
from tabtransformer.related.relations import AS_OF
from tabtransformer.scoring import bundle
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.related import used_relations, with_related_columns
from tabtransformer.scoring.scorers import Predictor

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
_CUT_OFF = "as_of"  # in a request's rows, or among its params
# A model's params, named as the flags of `predict`, each with what it takes.
_PARAMS = {
    "explain": (ParamSpec("explain", "long", 0), "a number of reasons, such as 3"),
    "interval": (ParamSpec("interval", "boolean", False), "true, for 90% bounds, or false"),
    "threshold": (ParamSpec("threshold", "double", None), "a probability, such as 0.3"),
}
_TYPES = {pa.string(): "string", pa.int64(): "long", pa.float64(): "double", pa.bool_(): "boolean"}


def package(source: Backbone | Model, scratch: Path, run_id: str, model_id: str) -> Path:
    """Write an MLflow model below `scratch`, with this package's code, which is not on PyPI."""
    source.save(scratch / bundle.NAME)
    # An input example would put one of the user's rows into the registry.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    has_sentences = bool(source.vocabulary.shipped().attachments)
    packages = [*SCORING_REQUIREMENTS, *(OF_SENTENCES if has_sentences else ())]
    mlflow.pyfunc.save_model(
        scratch / "model",
        loader_module=__name__,
        data_path=str(scratch / bundle.NAME),
        code_paths=[str(Path(__file__).parents[1])],
        signature=_signature(source),
        # Without a local suffix, as in 2.13.0+cpu, which no index need have.
        pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in packages],
        mlflow_model=MlflowModel(run_id=run_id, model_id=model_id),
    )
    return scratch / "model"


def _signature(source: Backbone | Model) -> ModelSignature:
    # A typed input column would make MLflow reject categories, nullable integers and the like.
    # A field comes under its own name or in its struct, and MLflow drops what is not listed.
    relations = used_relations(source.vocabulary)
    params = [spec for spec, _ in _PARAMS.values()] if isinstance(source, Model) else []
    added = relations.outputs if relations else {}
    columns = [name for name in source.vocabulary.columns if name not in added]
    structs = {parent: False for name in columns for parent in parents_of(name)}
    required = structs | {name: not parents_of(name) for name in columns}
    if relations:
        cut_offs = [AS_OF, _CUT_OFF] * relations.is_any_timed
        required = dict.fromkeys([*relations.needs, *cut_offs], False) | required
        # A table that is `of` another may come inside that one's objects.
        required |= {name: own.link.of is None for name, own in relations.tables.items()}
    if relations and relations.is_any_timed:
        dtype = "string" if relations.clock == "time" else "double"
        params.append(ParamSpec(_CUT_OFF, dtype, None))
    inputs = Schema([ColSpec(AnyType(), name, required=own) for name, own in required.items()])
    if isinstance(source, Backbone):
        outputs = Schema([TensorSpec(np.dtype("float32"), (-1, source.width))])
    else:
        outputs = Schema([ColSpec(_TYPES[f.type], f.name) for f in Predictor(source).schema()])
    return ModelSignature(inputs, outputs, ParamSchema(params) if params else None)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Served:
    """What `mlflow.pyfunc.load_model` wraps."""

    source: Backbone | Model

    @default_settings()
    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        vocabulary, params = self.source.vocabulary, params or {}
        with _as_bad_request():
            rows, as_of = _with_cut_offs(model_input, vocabulary), params.get(_CUT_OFF)
            if isinstance(self.source, Backbone):
                return self.source.embed(rows, as_of=as_of)
            threshold, reasons = params.get("threshold"), params.get("explain") or 0
            model = self.source if threshold is None else self._with_threshold(threshold)
            predictor = Predictor(model, bool(params.get("interval")), reasons)
            rows, cells = with_related_columns(rows, vocabulary, None, as_of), {}
            if reasons or predictor.interval:
                cells = _as_sent(frame_columns(rows, vocabulary.columns), model_input)
            answer = predictor.columns(frame_ids(rows, vocabulary), cells)
        # pandas would make NaN of a reason's missing value, and JSON has no NaN.
        texts = (name for name in answer.column_names if re.fullmatch(r"reason_\d+_value", name))
        values = {name: pd.Series(answer[name].to_pylist(), dtype=object) for name in texts}
        return answer.to_pandas().assign(**values).set_axis(model_input.index)

    @cached_property
    def _with_threshold(self) -> Callable[[float], Model]:
        """Keeps a few such models, since each prepares its own reasons and intervals."""
        assert isinstance(self.source, Model)
        return lru_cache(maxsize=4)(self.source.with_threshold)

    def get_raw_model(self) -> Backbone | Model:
        return self.source


def _as_sent(cells: dict[str, pa.Array], request: pd.DataFrame) -> dict[str, pa.Array]:
    """Restore the whole numbers that pandas has turned into floats, as it does beside a null."""
    for name, own in cells.items():
        if name in request and own.null_count and pa.types.is_floating(own.type):
            with suppress(pa.ArrowInvalid):
                cells[name] = own.cast(pa.int64())
    return cells


def _with_cut_offs(rows: pd.DataFrame, vocabulary: Vocabulary) -> pd.DataFrame:
    """Take a row's `as_of` for its `_as_of`, unless the model has a column of that name."""
    if not vocabulary.relations or _CUT_OFF not in rows or _CUT_OFF in vocabulary.own_columns:
        return rows
    own = rows[_CUT_OFF].astype(object)
    return rows.assign(
        **{AS_OF: own.mask(rows[AS_OF].notna(), rows[AS_OF]) if AS_OF in rows else own}
    )


def _load_pyfunc(path: str) -> _Served:
    wrap_parsers()
    wrap_validation()
    return _Served(load_either(path))


@cache
def wrap_parsers() -> None:
    """Make MLflow's server keep the cells of our models' requests as they were sent."""
    parse_csv, parse_json = scoring_server.parse_csv_input, scoring_server.infer_and_parse_data

    def csv(csv_input: TextIO, schema: Any = None) -> pd.DataFrame:
        return _from_csv(csv_input) if _is_ours(schema) else parse_csv(csv_input, schema)

    def json(data: Any, schema: Any = None) -> Any:
        return parse_json(
            _as_records(_long_integers_as_text(data)) if _is_ours(schema) else data, schema
        )

    scoring_server.parse_csv_input, scoring_server.infer_and_parse_data = csv, json


@cache
def wrap_validation() -> None:
    """Make MLflow refuse a param that our model does not have, or cannot use."""
    validate = mlflow.pyfunc._validate_prediction_input

    def checked(data: Any, params: Any, inputs: Any, known: Any, flavor: Any = None) -> Any:
        if flavor == __name__ and params is not None:
            with _as_bad_request():
                _check_params(params, [spec.name for spec in known.params] if known else [])
        return validate(data, params, inputs, known, flavor)

    mlflow.pyfunc._validate_prediction_input = checked  # type: ignore[attr-defined]


def _check_params(params: Any, known: list[str]) -> None:
    if not isinstance(params, dict):
        raise UserError('Give params as an object, as in {"explain": 3}.')
    for name, value in params.items():
        if name == _CUT_OFF:  # also where it is not needed, so that a new champion breaks no caller
            continue
        if name not in known:
            others = f" It has {listing(known)}." if known else ""
            raise UserError(
                f"This model has no param {name!r}.{suggestion(str(name), known) or others}"
            )
        spec, wanted = _PARAMS[name]
        try:
            is_valid = (ParamSpec.validate_param_spec(value, spec) or 0) >= 0
        except MlflowException:
            is_valid = False
        if not is_valid:
            raise UserError(f"The param {name!r} is {wanted}, not {value!r}.")


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """A server answers this error with the status 400, and no traceback."""
    try:
        yield
    except UserError as error:
        raise MlflowException(str(error), BAD_REQUEST) from None


def _is_ours(schema: Schema | None) -> bool:
    return bool(schema and all(isinstance(each, AnyType) for each in schema.input_types()))


def _from_csv(text: TextIO) -> pd.DataFrame:
    """Parse a request as text. Empty rows stay, since only the order ties answers to rows."""
    with _as_bad_request():
        columns = request_columns(text)
    return pd.DataFrame({name: cells.to_list() for name, cells in columns.items()}, dtype=object)


def _as_records(request: Any) -> Any:
    """Turn `instances` and `inputs` into records. MLflow would take a cell's list for rows."""
    if not isinstance(request, dict) or request.keys() not in ({"instances"}, {"inputs"}):
        return request
    (rows,) = request.values()
    if isinstance(rows, dict) and not all(isinstance(cells, list) for cells in rows.values()):
        rows = [rows]
    elif isinstance(rows, dict) and len({*map(len, rows.values())}) == 1:
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    are_records = isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)
    return {"dataframe_records": rows} if are_records else request


def _long_integers_as_text(value: Any) -> Any:
    """Turn long integers in JSON into text, since pandas would round them beside a null."""
    if isinstance(value, dict):
        return {key: _long_integers_as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_long_integers_as_text, value))
    return str(value) if isinstance(value, int) and abs(value) > EXACT_INTEGERS else value
