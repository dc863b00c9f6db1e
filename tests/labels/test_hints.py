"""Hints as users type them: in a pipeline file, and against a table's columns."""

import re
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.hints import check_columns, hints_of, summed, with_words
from tabtransformer.labels.target import Target
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import remarks, vocabulary_of

TWO, THREE = Target("y", ["no", "yes"], 1), Target("y", ["bronze", "gold", "plan"], None)
AMOUNT, AT = Target("y", [], None), np.arange(600)
ROWS = remarks(600).drop("churned", "angry")
ROWS = ROWS.with_columns(
    pl.Series("a.b", AT % 30 / 2),
    pl.Series("day", [date(2025, 1, 1) + timedelta(int(at) % 300) for at in AT]),
    pl.Series("tags", [[["new"], ["VIP", "late"], [], None][at % 4] for at in AT]),
    pl.Series("kids", np.where(AT % 3, "No", "Yes")),
    pl.Series("band", np.where(AT < 2, "rare", np.where(AT % 2, "55+", "007"))),
    pl.Series("id", AT),
    pl.when(pl.Series(AT % 50 > 0)).then("remark").alias("remark"),
)


@pytest.fixture(scope="module")
def vocabulary():
    return vocabulary_of(ROWS).without(["region"])


def resolved(vocabulary, given, target=TWO):
    grown = with_words(vocabulary, given, lambda name: [{name: ROWS[name].to_arrow()}])
    return hints_of(given, grown, target), grown


@pytest.fixture
def load(tmp_path):
    def loaded(text, *overrides):
        (tmp_path / "p.yaml").write_text(f"name: a\nfinetune:\n  hints: {text}\n")
        return load_pipeline(tmp_path / "p.yaml", overrides)

    return loaded


def test_a_file_keeps_its_keys_as_text_also_when_it_is_written_again(load, tmp_path):
    pipeline = load("{a: {Yes: UP, no: Down, 1: down, 007: up, 55+: up, ~: up, 'null': up}}")
    own = {"Yes": "up", "no": "down", "1": "down", "007": "up", "55+": "up", "": "up", "null": "up"}
    assert pipeline.finetune.hints == {"a": own}
    (tmp_path / "again.yaml").write_text(pipeline.to_yaml())
    assert load_pipeline(tmp_path / "again.yaml").finetune.hints == {"a": own}
    assert load("").finetune.hints is load("{}").finetune.hints is None


def test_an_override_changes_adds_or_drops_one_hint(load):
    text, key = "{a.b: up, c: {1.5: up}}", "finetune.hints"
    changed = load(text, f"{key}.a.b=down", f"{key}.c.1.5=down", f"{key}.d=up").finetune.hints
    assert changed == {"a.b": "down", "c": {"1.5": "down"}, "d": "up"}
    assert load(text, f"{key}.c.1.5=null").finetune.hints == {"a.b": "up"}
    assert load(text, f"{key}=null").finetune.hints is None


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("{a: higher}", [], "a is `up` or `down`.*not 'higher'"),
        ("{a: {b: yes}}", [], "a: b is `up` or `down`"),
        ("{a:down}", [], "a:down is `up` or `down`.*not empty"),
        ("[a, b]", [], "give a map"),
        ("{a: up, a: down}", [], "a appears twice"),
        ("{a: up}", ["finetune.head=linear"], "Only the gp head takes hints"),
        ("{a: up}", ["recipe=paper"], "the head is mlp"),
    ],
)
def test_a_slip_is_refused_as_the_file_is_read(load, text, overrides, message):
    with pytest.raises(UserError, match=message):
        load(text, *overrides)


@pytest.mark.parametrize(
    ("given", "along"),
    [
        ({"SPEND": "up"}, pl.col("spend")),
        ({"no": {"spend": "up"}}, -pl.col("spend")),
        ({"a": {"b": "down"}}, -pl.col("a.b")),  # as an override gives it
        ({"a.b": {1.5: "up"}}, pl.col("a.b") == 1.5),
        ({"plan": {"Pro": "down"}}, pl.col("plan") != "pro"),
        ({"autopay": {True: "up"}}, pl.col("autopay")),
        ({"autopay": {"no": "up"}}, ~pl.col("autopay")),
        ({"kids": {False: "up"}}, pl.col("kids") == "No"),  # as PyYAML reads `no`
        ({"kids": "up"}, pl.col("kids") == "Yes"),
        ({"band": {"007": "up"}}, pl.col("band") == "007"),
        ({"tenure": {None: "up"}}, pl.col("tenure").is_null()),
        ({"day": "up"}, pl.col("day")),
        ({"day": {date(2025, 2, 1): "up"}}, pl.col("day") == date(2025, 2, 1)),
        ({"day (month)": {3: "up"}}, pl.col("day").dt.month() == 3),
        ({"tags": {"VIP": "up"}}, pl.col("tags").list.contains("VIP").fill_null(False)),
        ({"remark": {"App": "up"}}, pl.col("remark").str.contains(r"\bapp\b").fill_null(False)),
        (
            {"yes": {"remark": {"no  answer": "up"}}},
            pl.col("remark").str.contains("no answer").fill_null(False),
        ),
        ({"remark": {None: "up"}}, pl.col("remark").is_null()),
    ],
)
def test_a_hint_orders_the_rows_as_it_says(vocabulary, given, along):
    hints, grown = resolved(vocabulary, given)
    ranks = ROWS.select(along.rank("dense")).to_series().to_numpy()
    scores = summed(hints, 2, frame_ids(ROWS, grown))[:, 0]
    assert (np.diff(scores[ranks.argsort()]) >= 0).all()
    assert np.ptp(scores) > 1
    check_columns(given, grown, "y")


@pytest.mark.parametrize(
    ("given", "target", "message"),
    [
        ({"tenur": "up"}, TWO, "'tenur', which is no feature. The nearest is 'tenure'"),
        ({"yes": {"tenur": "up"}}, TWO, "The nearest is 'tenure'"),
        ({"yess": {"tenure": "up"}}, TWO, "no column and no class. The nearest are"),
        ({"y": "up"}, TWO, "the label itself"),
        ({"id": "up"}, TWO, "leaves out (whole numbers that count the rows"),
        ({"region": {10: "up"}}, TWO, "leaves out (ignored, or lacking in the labels)"),
        ({"plan": {"proo": "up"}}, TWO, "no row has it. The nearest is 'pro'"),
        ({"band": {"rare": "up"}}, TWO, "too few to give it an id"),
        ({"plan": "up"}, TWO, "categories with no order"),
        ({"a.b": {1.4: "up"}}, TWO, "few rows or none have it. The nearest is 1.5"),
        ({"spend": {"high": "up"}}, TWO, "holds numbers or times"),
        ({"spend": {None: "up"}}, TWO, "all rows alike"),
        ({"remark": "up"}, TWO, "name a word"),
        ({"remark": {"refnud": "up"}}, TWO, "The nearest is 'refund'"),
        ({"remark": {"--": "up"}}, TWO, "names no word"),
        ({"tags": "up"}, TWO, "their length, 'tags (length)'"),
        ({"tags": {"vip": "up"}}, TWO, "The nearest is 'VIP'"),
        ({"spend": "up", "no": {"spend": "up"}}, TWO, "contradict"),
        ({"autopay": {"true": "up", "false": "up"}}, TWO, "contradict"),
        ({"spend": "up", "yes": {"spend": "up"}}, TWO, "say the same"),
        ({"remark": {"refund": "up", "Refund": "up"}}, TWO, "say the same"),
        ({"a.b": {1: "up", "1": "up"}}, TWO, "appears twice"),
        ({"spend": "up"}, THREE, "begins with one of them"),
        ({"spend": "up"}, Target("y", [0, 1, 2], None), "set data.task: regression"),
        ({"glod": {"spend": "up"}}, THREE, "write {gold: {spend: up}}"),
        ({"yes": {"spend": "up"}}, AMOUNT, "'yes', which is no feature"),
    ],
)
def test_a_wrong_hint_is_refused_with_a_remedy(vocabulary, given, target, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolved(vocabulary, given, target)


def test_each_of_several_classes_has_its_own_hints_even_if_named_like_a_column(vocabulary):
    given = {"gold": {"spend": "up"}, "plan": {"spend": "up", "plan": {"pro": "up"}}}
    assert [hint.number for hint in resolved(vocabulary, given, THREE)[0]] == [1, 2, 2]
    check_columns(given, vocabulary, "y")
    with pytest.raises(UserError, match="The nearest is 'spend'"):
        check_columns({"gold": {"spnd": "up"}}, vocabulary, "y")


def test_words_are_stored_and_exported(vocabulary):
    given = {"remark": {"refund": "up", "no answer": "up"}, "tags": {"late": "up"}}
    grown = resolved(vocabulary, given)[1]
    assert (grown.size, grown.roles) == (vocabulary.size, vocabulary.roles)
    rows = ROWS.with_columns(remark=ROWS["remark"].scatter([1, 2], ["REFUND!", "refunded"]))
    ids, place = frame_ids(rows, grown), grown.names.index("remark (has 'refund')")
    assert ids[:3, place].tolist() == [0, 3, 2]
    stored = Vocabulary.from_json(grown.shipped().to_json(), "")
    np.testing.assert_array_equal(frame_ids(rows, stored), ids)
    np.testing.assert_array_equal(standalone.encode(rows.to_dicts(), encoding_tables(grown)), ids)
