"""Properties of the encoder, and of saving and loading, over arbitrary schemas."""

import json
import tempfile
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor, load_model
from tabtransformer.backbone.encoder import Encoders
from tabtransformer.data.arrays import frame_columns
from tabtransformer.data.reading import read_table
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import batch_ids, frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.in_memory import vocabulary_of
from tabtransformer.scoring import standalone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.export import encoding_tables
from tests.support import SMALL, scan_files

ROWS = 16
YEARS = datetime(1900, 1, 1), datetime(2100, 1, 1)
TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=4) | st.sampled_from(
    ["e\u0301", "\xe9", "a\xa0b", "a b"]
)
VALUES = [
    (pa.string(), TEXTS | st.sampled_from(["3", "3.0", "003", " a ", "True", "=1"])),
    (pa.dictionary(pa.int32(), pa.string()), TEXTS),
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.decimal128(6, 2), st.decimals(-999, 999, places=2)),
    (pa.date32(), st.dates(date(1900, 1, 1), date(2100, 1, 1))),
    (pa.timestamp("us"), st.datetimes(*YEARS)),
    (pa.timestamp("us", "Europe/Berlin"), st.datetimes(*YEARS, timezones=st.just(UTC))),
    (pa.duration("us"), st.timedeltas(timedelta(0), timedelta(days=9))),
    (pa.list_(pa.int8()), st.just([1])),
    (pa.null(), st.none()),
]


@st.composite
def tables(draw):
    """Return rows and the vocabulary of their first part, so that the rest holds unseen values."""
    names = st.text('aA é.*^$(,"', min_size=1, max_size=4)
    columns = {}
    for name in draw(st.lists(names, min_size=1, max_size=5, unique=True)):
        kind, values = draw(st.sampled_from(VALUES))
        pool = draw(st.lists(values, min_size=2, max_size=12))
        cells = st.lists(st.sampled_from([*pool, None]), min_size=ROWS, max_size=ROWS)
        columns[name] = pa.array(draw(cells), kind)
    rows = pa.table(columns)
    try:
        return rows, vocabulary_of(frame_columns(rows[:12], rows.column_names), "rows")
    except UserError as error:
        assume("No column can be a feature" not in str(error))
        raise


@given(tables())
def test_the_counts_are_those_of_the_ids_and_every_id_exists(table):
    rows, vocabulary = table
    for column, feature in zip(frame_ids(rows, vocabulary).T, vocabulary.features, strict=True):
        counts = feature.id_counts.tolist()
        assert 0 <= column.min() <= column.max() < len(counts)
        assert np.bincount(column[:12], minlength=len(counts)).tolist() == counts


@given(tables(), st.permutations(range(ROWS)))
def test_a_rows_ids_depend_on_neither_its_neighbours_nor_its_container(table, order):
    rows, vocabulary = table
    expected = frame_ids(rows, vocabulary).tolist()
    assert [frame_ids(rows[row : row + 1], vocabulary)[0].tolist() for row in range(3)] == expected[
        :3
    ]
    shuffled = rows.take(order).select(rows.column_names[::-1])
    assert frame_ids(shuffled, vocabulary).tolist() == [expected[row] for row in order]
    python = rows.to_pydict()
    for form in (python, rows.to_pandas(integer_object_nulls=True), pl.from_arrow(rows)):
        assert frame_ids(form, vocabulary).tolist() == expected
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(rows, f"{folder}/rows.parquet", row_group_size=5)
        batches = read_table(scan_files([folder]), vocabulary.columns)
        assert [
            ids for batch in batches for ids in batch_ids(batch, vocabulary).tolist()
        ] == expected


@given(tables())
def test_the_stored_vocabulary_and_the_exported_tables_give_the_same_ids(table):
    rows, vocabulary = table
    stored = Vocabulary.from_json(vocabulary.to_json(), "test")
    assert (stored, stored.digest) == (vocabulary, vocabulary.digest)
    exported = json.loads(json.dumps(encoding_tables(vocabulary)))
    ids = standalone.encode(rows.to_pylist(), exported)
    assert ids.tolist() == frame_ids(rows, vocabulary).tolist()


@settings(max_examples=20)
@given(
    tables(),
    st.sampled_from(["gp", "linear", "mlp"]),
    st.sampled_from([[False, True], [3, -1, 7], ["é", "=b"], [0.5, 1e6, -2.25, 3.0]]),
)
def test_a_saved_backbone_and_model_load_as_they_were(table, head, labels):
    rows, vocabulary = table
    encoders = Encoders(vocabulary.specs(SMALL), SMALL, ["mlm", "rtd"], seed=0)
    backbone = Backbone(vocabulary, encoders, "default")
    estimator = TabTransformerRegressor if len(labels) == 4 else TabTransformerClassifier
    model = estimator(backbone, head=head, max_epochs=2).fit(rows, (labels * ROWS)[:ROWS]).model_
    with tempfile.TemporaryDirectory() as folder:
        backbone.save(Path(folder, "backbone"))
        model.save(Path(folder, "model"))
        assert (Backbone.load(Path(folder, "backbone")).embed(rows) == backbone.embed(rows)).all()
        loaded = load_model(Path(folder, "model"))
    ids = frame_ids(rows, vocabulary)
    assert loaded.output_table(ids) == model.output_table(ids)
    assert np.isfinite(loaded.predict_encoded(ids)).all()
