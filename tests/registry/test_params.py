"""MLflow's params give what the flags of `predict` give, and a bad one is a bad request."""

import json
from datetime import date, timedelta

import mlflow.pyfunc
import numpy as np
import polars as pl
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.registry.serving import _Served, package

N = np.arange(60)
ROWS = pl.DataFrame(
    {
        "plan": [(None, "basic", "pro")[n % 3] for n in N],
        "visits": [None if n % 7 == 0 else int(n) for n in N],
        "spend": [None if n % 5 == 1 else n * 1.5 for n in N],
        "joined": [date(2025, 1, 1) + timedelta(int(n)) for n in N],
        "autopay": [(None, True, False, True)[n % 4] for n in N],
    }
)
RECORDS = json.loads(ROWS[:8].write_json())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = TabTransformerClassifier().fit(ROWS, (N % 3 == 1) ^ (N % 11 == 0)).model_
    return package(model, tmp_path_factory.mktemp("served"), "run", "model")


@pytest.fixture(scope="module")
def served(folder):
    return mlflow.pyfunc.load_model(folder)


def ask(served, params, records=RECORDS):
    body = json.dumps({"dataframe_records": records, "params": params})
    answer = invocations(body, "application/json", served, served.metadata.get_input_schema())
    return json.loads(answer.response, parse_constant=pytest.fail)["predictions"]  # no NaN


def test_params_give_what_the_flags_give(folder, served, cli, tmp_path):
    ROWS[:8].write_parquet(rows := tmp_path / "rows.parquet")
    flags = "--explain=9", "--interval", "--threshold=0.01"
    assert cli("predict", folder, rows, tmp_path / "out.parquet", *flags)[0] == 0
    expected, plain = pl.read_parquet(tmp_path / "out.parquet").to_dicts(), ask(served, None)
    params = {"explain": 9, "interval": True, "threshold": 0.01}
    assert ask(served, params) == expected
    assert ask(served, params, RECORDS[2:3]) == [pytest.approx(expected[2], abs=1e-5)]
    frame = ROWS[:8].to_pandas(use_pyarrow_extension_array=True).set_axis(range(8, 0, -1))
    assert served.predict(frame, params).to_dict("records") == expected

    assert list(plain[0]) == ["prediction", "probability"]
    assert [row["prediction"] for row in plain] != [row["prediction"] for row in expected]
    for nothing in ({}, dict.fromkeys(params), {"explain": 0, "interval": False, "as_of": "2026"}):
        assert ask(served, nothing) == plain


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"treshold": 0.3}, "Did you mean 'threshold'"),
        ({"reasons": 3}, "It has 'explain', 'interval', 'threshold'"),
        *(({"explain": bad}, "a number of reasons") for bad in (-1, True, 1.5, "3", [3])),
        *(({"interval": bad}, "true, for 90% bounds") for bad in (0.8, 1, "false")),
        *(({"threshold": bad}, "a probability") for bad in (30, -1, "0.3", float("nan"), {})),
        (["explain"], "as an object"),
    ],
)
def test_a_bad_param_is_a_bad_request(served, params, message):
    with pytest.raises(MlflowException, match=message) as refusal:
        ask(served, params)
    assert refusal.value.get_http_status_code() == 400
    assert "Traceback" not in refusal.value.serialize_as_json()


def test_a_param_that_the_model_cannot_honour_is_a_bad_request():
    served = _Served(TabTransformerRegressor(head="linear").fit(ROWS, N % 13 * 2.5).model_)
    assert "reason_1" in served.predict(ROWS.to_pandas(), {"explain": 1})
    for params, message in (({"interval": True}, "gp head"), ({"threshold": 0.3}, "two classes")):
        with pytest.raises(MlflowException, match=message) as refusal:
            served.predict(ROWS.to_pandas(), params)
        assert refusal.value.get_http_status_code() == 400
