"""Models with a text: each way of scoring needs its column."""

import json

import mlflow.pyfunc
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations

from tabtransformer import TabTransformerClassifier
from tabtransformer.errors import UserError
from tabtransformer.registry.packaging import package
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import remarks

ROWS = remarks(200).drop("churned")


def test_a_missing_text_column_is_refused_wherever_rows_are_scored(cli, tmp_path):
    model = TabTransformerClassifier(head="linear").fit(ROWS, ROWS["angry"]).model_
    model.save(tmp_path / "inferred")
    rows = ROWS.drop("remark")
    rows.write_parquet(file := tmp_path / "rows.parquet")
    for command in ("predict", "embed"):
        status, _, errors = cli(command, tmp_path / "inferred", file, tmp_path / "out.csv")
        assert (status, "lacks the column 'remark'" in errors) == (1, True)
    with pytest.raises(UserError, match="lacks the column 'remark'"):
        model.predict(rows)
    for given_as in (rows.to_dicts(), rows.to_arrow(), rows.to_pandas()):
        with pytest.raises(KeyError, match="remark"):
            standalone.encode(given_as, encoding_tables(model.vocabulary))
    served = mlflow.pyfunc.load_model(package(model, tmp_path, "r", "m"))
    body = json.dumps({"dataframe_records": json.loads(rows.write_json())})
    with pytest.raises(MlflowException, match="remark") as refusal:
        invocations(body, "application/json", served, served.metadata.get_input_schema())
    assert refusal.value.get_http_status_code() == 400
