"""Odd but ordinary tables train, and give finite scores."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from tabtransformer import TabTransformerClassifier
from tabtransformer.data import reading
from tabtransformer.features.encoding import sample_ids
from tabtransformer.pipeline.config import scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.vocabulary import VocabularyStage
from tests.support import customers, scan_files, vocabulary_of, vocabulary_of_shards, write_shards

ROWS = customers(600)
LABEL, PLUS = ROWS["churned"], (ROWS["plan"] == "plus").to_list()
HOURS = [timedelta(days=row, hours=3 + 12 * plus) for row, plus in enumerate(PLUS)]


@pytest.mark.parametrize(
    "columns",
    [
        ROWS.select("spend", "tenure"),
        ROWS.select("plan", "autopay"),
        ROWS.select("plan"),
        ROWS.select("plan", constant=1, empty=None, nested=pl.concat_list("spend"), raw=b"x"),
        ROWS.select("plan", odd=pl.Series([np.nan, np.inf, -np.inf, 1e30, -1e30, 0.5] * 100)),
        ROWS.select("plan", id=pl.format("id {}", pl.int_range(600))),
        ROWS.select(pl.col("plan").alias("^a.*$"), pl.col("spend").alias("é. b")),
        pl.DataFrame({"flag": PLUS}),
        pl.DataFrame(
            {"price": [Decimal(f"{plus:d}.{row % 50:02}") for row, plus in enumerate(PLUS)]}
        ),
        pl.DataFrame(
            {"on": [date(2025, 1, 6 + 5 * p) + timedelta(7 * r) for r, p in enumerate(PLUS)]}
        ),
        pl.select(at=pl.Series([datetime(2025, 1, 1) + hours for hours in HOURS])).select(
            pl.col("at").dt.replace_time_zone("Asia/Tokyo")
        ),
    ],
    ids=lambda frame: "-".join(frame.columns),
)
def test_it_pretrains_and_learns_the_label(columns):
    model = TabTransformerClassifier(head="linear", pretrain_steps=5)
    model.fit(columns[:200], LABEL[:200], unlabeled=columns)
    assert roc_auc_score(LABEL[200:], model.predict_proba(columns[200:])[:, 1]) > 0.8


def test_the_user_is_told_of_columns_that_shards_lack_or_that_are_nested(project, caplog):
    late = customers(50).with_columns(late=pl.col("spend"), raw=b"x")
    late.write_parquet(project.parent / "shards/z.parquet")
    pipeline = load_pipeline(project)
    VocabularyStage(pipeline, scan_source(pipeline, "unlabeled"))
    assert "5 of 6 shards lack the column 'late'" in caplog.text
    assert "Left out 'raw': lists of objects, maps and bytes" in caplog.text


def test_many_tiny_shards_and_one_large_row_group_are_read_a_little_at_a_time(tmp_path):
    rows = customers(150_000).select("plan", "spend")
    whole = write_shards(tmp_path / "one", [rows], row_group_size=len(rows))
    tiny = write_shards(tmp_path / "many", rows.iter_slices(300))
    vocabulary = vocabulary_of(rows)
    for source in (whole, tiny):
        table = scan_files([source])
        assert vocabulary_of_shards(source) == vocabulary
        assert (
            max(len(b["plan"]) for b in reading.read_table(table, ["plan"])) <= reading.BATCH_ROWS
        )
        assert len(sample_ids(table, vocabulary, 20_000, 0)) <= 20_000


def test_an_id_in_a_large_row_group_is_not_gathered_into_a_dictionary(tmp_path):
    rows = customers(200_000).select("plan", id=pl.format("customer-{}", pl.int_range(200_000)))
    table = scan_files([write_shards(tmp_path, [rows], row_group_size=len(rows))])
    *_, last = reading.read_table(table, rows.columns)
    assert last["id"].nbytes < 30 * len(last["id"])
    assert last["id"][-1].as_py() == "customer-199999"
    assert len(last["plan"].dictionary) == 4
