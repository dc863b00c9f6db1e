"""What a model needs of its columns, and what it gives away of them."""

import json
import pickle
from dataclasses import replace
from datetime import datetime

import mlflow.pyfunc
import numpy as np
import polars as pl
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations

from tabtransformer import TabTransformerClassifier, load_backbone, load_model
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.registry.serving import package
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import ROOT, remarks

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


def shipped_forms(scorer, folder):
    """Return all that is written of it, less this package's own code."""
    files = (package(scorer, folder, "r", "m") / "data").rglob("*.*")
    tables = json.dumps(encoding_tables(scorer.vocabulary)).encode()
    return b"".join([*(file.read_bytes() for file in files), pickle.dumps(scorer), tables])


def test_terms_are_stored_as_hashes_and_categories_as_they_are(tmp_path):
    fitted = TabTransformerClassifier(head="linear").fit(ROWS, ROWS["angry"])
    old = load_model(ROOT / "tests/stored/0.2/text-gp")
    on_old = TabTransformerClassifier(old.backbone, head="linear")
    rows = ROWS.with_columns(joined=datetime(2025, 1, 9))
    scorers = fitted.backbone_, fitted.model_, old, on_old.fit(rows, rows["angry"]).model_
    for number, scorer in enumerate(scorers):
        assert '"technician"' in scorer.vocabulary.to_json()
        content = shipped_forms(scorer, tmp_path / str(number))
        assert (b"technician" in content, b'"basic"' in content) == (False, True)
        loaded = (load_model if number else load_backbone)(tmp_path / f"{number}/model")
        assert (frame_ids(rows, loaded.vocabulary) == frame_ids(rows, scorer.vocabulary)).all()
        assert (loaded.vocabulary.digest, loaded.digest) == (
            scorer.vocabulary.digest,
            scorer.digest,
        )


def test_changed_hashes_are_refused(tmp_path):
    TabTransformerClassifier(head="linear").fit(ROWS, ROWS["angry"]).model_.save(tmp_path)
    file = tmp_path / "vocabulary.json"
    file.write_text(file.read_text().replace('"terms": ["', '"terms": ["0'))
    with pytest.raises(UserError, match="damaged"):
        load_model(tmp_path)


@pytest.mark.parametrize("head", ["gp", "linear"])
def test_no_value_of_an_ignored_column_is_shipped_and_the_scores_stay(tmp_path, head):
    number = pl.int_range(len(ROWS))
    rows = ROWS.with_columns(
        doctor=pl.format("Okafor{}", number % 7),
        salary=7654000 + 3 * (number % 90) + 0.5,
        born=pl.from_epoch(333_000_000 + 86_400 * (number % 9)),
    )
    ignored, values = (
        ["doctor", "salary", "born", "remark"],
        [b"Okafor", b"76540", b"[333", b"terms"],
    )
    backbone = TabTransformerClassifier(head="linear").fit(rows, rows["angry"]).backbone_
    assert all(value in shipped_forms(backbone, tmp_path / value.hex()) for value in values)
    backbone = replace(backbone, vocabulary=backbone.vocabulary.without(ignored))
    rows = rows.drop(ignored)
    model = TabTransformerClassifier(backbone, head=head).fit(rows, rows["angry"]).model_
    content = shipped_forms(model, tmp_path)
    assert [value for value in values if value in content] == []
    loaded = load_model(tmp_path / "model")
    assert (loaded.predict_proba(rows) == model.predict_proba(rows)).all()
    np.testing.assert_array_equal(loaded.explain(rows[:3]), model.explain(rows[:3]))
    if head == "gp":
        np.testing.assert_allclose(*(m.predict_interval(rows) for m in (loaded, model)), atol=1e-6)
