import pickle
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor, load_model
from tabtransformer.errors import UserError

ARRAY = np.random.RandomState(0).randn(60, 3)
HIGH = (ARRAY[:, 1] > 0).astype(int)
ARRAY[:, 1] += 4 * HIGH
PLAIN = HIGH[:, None] * 1.0  # no head mistakes a row of these

Plan = Enum("Plan", ["PRO", "BASIC"])
Level = IntEnum("Level", {"LOW": 2, "HIGH": 10})
Tone = StrEnum("Tone", ["CALM", "ANGRY"])
DAYS, TIMES = [date(2026, 1, 9), date(2025, 3, 1)], [datetime(2026, 1, 9, 8), datetime(2025, 3, 1)]

# Two classes each, in their container.
LABELS = {
    "categories": pd.Series(pd.Categorical(["low", "high"], ["low", "high", "unused"], True)),
    "numbered categories": pd.Series([10, 2], dtype="int16").astype("category"),
    "bins": pd.Series(pd.cut([7, 50], [5, 10, 100])),
    "bare bins": pd.cut([7, 50], [5, 10, 100]),
    "nullable integers": pd.Series([10, 2], dtype="Int8"),
    "nullable booleans": pd.Series([True, False], dtype="boolean"),
    "pandas on Arrow": pd.Series([10, 2], dtype="int16[pyarrow]"),
    "periods": pd.Series(pd.period_range("2026-01", periods=2, freq="M")),
    "timestamps": pd.Series(TIMES, dtype="datetime64[ns]"),
    "zones": pd.Series(TIMES).dt.tz_localize("Europe/Berlin"),
    "pandas durations": pd.Series([timedelta(30), timedelta(7)]),
    "int8": np.array([10, -2], np.int8),
    "uint64": np.array([2**63 + 1, 2], np.uint64),
    "float32": np.array([1, 0], np.float32),
    "numpy days": np.array(DAYS, "datetime64[D]"),
    "nanoseconds": np.array(TIMES, "datetime64[ns]"),
    "numpy scalars": [np.uint8(10), np.uint8(2)],
    "dates": DAYS,
    "enums": list(Plan),
    "numbered enums": list(Level),
    "text enums": list(Tone),
    "decimals": [Decimal("10"), Decimal("2")],
    "spaces": ["b ", " c"],
    "polars int8": pl.Series([10, 2], dtype=pl.Int8),
    "polars dates": pl.Series(DAYS),
    "polars zones": pl.Series([time.replace(tzinfo=UTC) for time in TIMES]),
    "polars enum": pl.Series(["low", "high"], dtype=pl.Enum(["low", "high"])),
    "Arrow dates": pa.array(DAYS),
    "Arrow dictionary": pa.chunked_array([pa.array(["b", "a"]).dictionary_encode()]),
}


def cells_of(classes):
    """The classes as a user gets them out of their container."""
    if isinstance(classes, pa.Array | pa.ChunkedArray):
        return classes.to_pylist()
    if isinstance(classes, pl.Series):
        return classes.to_numpy() if classes.dtype.is_integer() else classes.to_list()
    return classes if isinstance(classes, list) else np.asarray(classes)


@pytest.mark.filterwarnings("ignore:.*one to one")
@pytest.mark.parametrize("kind", LABELS)
def test_labels_come_back_in_their_own_type(kind):
    classes, cells = LABELS[kind], cells_of(LABELS[kind])
    if isinstance(classes, list):
        y = [classes[at] for at in HIGH]
    else:
        y = classes.gather(HIGH) if isinstance(classes, pl.Series) else classes.take(HIGH)
    fitted = TabTransformerClassifier(head="linear").fit(PLAIN, y)
    fitted = pickle.loads(pickle.dumps(fitted))
    predicted = fitted.predict(PLAIN)
    assert list(predicted) == [cells[at] for at in HIGH]
    assert type(predicted[0]) is type(cells[0]) or type(cells[0]) is str
    assert (fitted.classes_[fitted.predict_proba(PLAIN).argmax(axis=1)] == predicted).all()
    if not isinstance(cells[0], Plan):
        assert list(fitted.classes_) == sorted(cells)
    assert fitted.score(PLAIN, y) == 1
    # A class is named in its own type too.
    named = TabTransformerClassifier(head="linear", class_weight={cells[0]: 0}, positive=cells[0])
    named.fit(ARRAY, y)
    assert all(each == cells[1] for each in named.predict(ARRAY))


@pytest.mark.parametrize("kind", ["nullable integers", "nullable booleans", "bins", "timestamps"])
def test_a_null_label_does_not_change_the_type(kind):
    y = LABELS[kind].take(HIGH).reset_index(drop=True).mask(np.arange(60) < 3)
    classes = TabTransformerClassifier(head="linear").fit(ARRAY, y).classes_
    assert classes.dtype == np.asarray(LABELS[kind]).dtype
    assert list(classes) == sorted(np.asarray(LABELS[kind]))


@pytest.mark.parametrize("fitted_on", [np.asarray, pd.DataFrame])
def test_what_was_fitted_on_an_array_explains_one(fitted_on, tmp_path):
    y = ARRAY[:, 1] + ARRAY[:, 2] / 5
    fitted = TabTransformerRegressor(ignore=[0]).fit(fitted_on(ARRAY), y)
    fitted.model_.save(tmp_path)
    predicted, frame = fitted.predict(ARRAY), pd.DataFrame(ARRAY, index=range(100, 160))
    for each in fitted, fitted.model_, load_model(tmp_path), pickle.loads(pickle.dumps(fitted)):
        for rows in ARRAY, ARRAY.tolist(), frame:
            parts = each.explain(rows).to_numpy()
            assert np.abs(parts).mean(axis=0).argsort().tolist() == [0, 2, 1]
            np.testing.assert_allclose(fitted.model_.base_value + parts.sum(axis=1), predicted)
            low, high = each.predict_interval(rows, 0.8).T
            assert ((low < predicted) & (each.predict(rows) < high)).all()
        explained = each.explain(frame)
        assert explained.columns.tolist() == [0, 1, 2]
        assert explained.index.equals(frame.index)
        with pytest.raises(UserError, match=r"X has 2 features, but .* is expecting 3"):
            each.explain(ARRAY[:, 1:])


def test_a_model_of_named_columns_takes_no_array_but_its_estimator_does():
    frame = pd.DataFrame(ARRAY, columns=["c", "a", "b"])
    fitted = TabTransformerClassifier().fit(frame, np.digitize(frame["a"], [-0.5, 4.5]))
    assert (fitted.explain(ARRAY, 2).to_numpy() == fitted.explain(frame, 2).to_numpy()).all()
    with pytest.raises(UserError, match="matched by name"):
        fitted.model_.explain(ARRAY, 2)


@pytest.mark.parametrize("form", [pl.DataFrame.clone, pl.DataFrame.lazy, pl.DataFrame.to_pandas])
def test_a_structs_fields_are_columns_but_not_the_label_or_the_ignored_ones(form):
    flat = pl.DataFrame(ARRAY, ["age", "spend", "clicks"]).with_columns(churned=HIGH)
    rows = flat.select("age", account=pl.struct("spend", "churned"), web=pl.struct("clicks"))
    X, y, weights = form(rows), flat["churned"], np.arange(60) % 4
    with pytest.warns(UserWarning, match="Left out 'account.churned'"):
        fitted = TabTransformerClassifier(ignore=["web"]).fit(X, y, sample_weight=weights)
    assert sorted(fitted.backbone_.vocabulary.columns) == ["account.spend", "age"]
    assert fitted.feature_names_in_.tolist() == rows.columns
    explained = ["age", "account.spend", "account.churned", "web.clicks"]
    assert list(fitted.explain(X).columns) == explained
    again = TabTransformerClassifier(fitted.backbone_, ignore=["account", "web"]).fit(X, y)
    assert list(again.model_.vocabulary.columns) == ["age"]
