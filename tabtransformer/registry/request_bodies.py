"""Making MLflow's server pass on a request's cells as they were sent.

It has no hook for this, so two of its functions are wrapped. Other models' requests are untouched.
"""

from functools import cache
from typing import Any, TextIO

import pandas as pd
import polars as pl
from mlflow.exceptions import BAD_REQUEST, MlflowException
from mlflow.pyfunc import scoring_server
from mlflow.types.schema import AnyType, Schema

from tabtransformer.errors import UserError
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.readers.csv.rows import Parser
from tabtransformer.table.values import EXACT_INTEGERS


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
