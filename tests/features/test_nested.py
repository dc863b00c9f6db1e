"""Structs' fields and lists of values as columns, from the files to the served model."""

import json
from functools import partial
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from sklearn.metrics import roc_auc_score

from tabtransformer import TabTransformerClassifier, migrations
from tabtransformer.backbone.ids import MISSING
from tabtransformer.data.arrays import column_names, frame_columns
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import Table
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import batch_ids, frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.pipeline.config import builder_for, scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.identity import vocabulary_settings
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.vocabulary import VocabularyStage
from tabtransformer.registry.serving import package
from tabtransformer.scoring import standalone
from tests.support import fill_in, scan_files, vocabulary_of_shards, write_shards


def shoppers(rows, seed=0):
    """Each buys from two of eight aisles of 30 items. The label says whether the first is one."""
    random = np.random.RandomState(seed)
    aisles = [random.choice(8, 2, replace=False) for _ in range(rows)]
    baskets = [
        [f"item no. {30 * random.choice(own) + random.randint(30)}" for _ in range(size)]
        for own, size in zip(aisles, random.randint(4, 10, rows), strict=True)
    ]
    homes = [{"city": city} for city in random.choice(["Bonn", "Graz", "Lyon"], rows).tolist()]
    return pl.DataFrame(
        {
            "spend": random.gamma(2, 50, rows),
            "basket": baskets,
            "account": [{"age": random.uniform(0, 9), "home": home} for home in homes],
            "parent": ["yes" if 0 in own else "no" for own in aisles],
        }
    )


def vocabulary_from(frame, **roles):
    return vocabulary_of(frame_columns(frame, column_names(frame)), "rows", **roles)


ROWS, NEW = shoppers(1500), shoppers(400, seed=1)
VOCABULARY = vocabulary_from(ROWS.drop("parent"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    backbone = new_backbone(VOCABULARY, frame_ids(ROWS, VOCABULARY), 20, 0)
    rows = frame_columns(ROWS[:60], VOCABULARY.columns)
    return TabTransformerClassifier(backbone).fit(rows, ROWS["parent"][:60]).model_


def test_a_label_that_depends_on_a_baskets_items_is_learned(model):
    assert roc_auc_score(NEW["parent"], model.predict_proba(NEW)[:, 1]) > 0.9
    sizes = model.explain(NEW[:40]).select(pl.all().abs().mean()).row(0, named=True)
    assert max(sizes, key=sizes.get) == "basket"


def basket_ids(*baskets):
    ids = frame_ids(NEW[: len(baskets)].to_dict() | {"basket": baskets}, VOCABULARY)
    of_list = [name.startswith("basket (list") for name in VOCABULARY.names]
    return ids[:, of_list].tolist(), ids[:, VOCABULARY.names.index("basket (length)")].tolist()


@given(st.permutations([f"item no. {n}" for n in (1, 40, 41, 200, 999)]))
def test_order_does_not_matter_and_a_repeat_counts_only_in_the_length(basket):
    values, lengths = basket_ids(sorted(basket), [*basket, None], [*basket, basket[0]])
    assert values[0] == values[1] == values[2]
    assert lengths[0] == lengths[1] < lengths[2]


def test_a_value_is_one_term_and_an_empty_list_is_not_a_missing_one():
    (known, words, empty, missing), lengths = basket_ids(["item no. 1"], ["item", "1"], [], None)
    assert known != words == empty
    assert MISSING not in (*empty, lengths[2])
    assert {*missing, lengths[3]} == {MISSING}


def test_the_vocabulary_is_stored_and_does_not_depend_on_sharding():
    parts = ROWS.drop("parent").reverse().iter_slices(400)
    assert vocabulary_of_shards(write_shards(Path("t"), parts, row_group_size=150)) == VOCABULARY
    shipped = VOCABULARY.shipped().to_json()
    assert "item no." not in shipped
    assert (frame_ids(NEW, Vocabulary.from_json(shipped, "")) == frame_ids(NEW, VOCABULARY)).all()


def test_vectors_and_lists_of_ids_are_not_learned_as_values():
    ids = [[f"{row}-{n}" for n in range(row % 4)] for row in range(300)]
    vectors = np.random.RandomState(0).randn(300, 32).round(2)
    vocabulary = vocabulary_from(pl.DataFrame({"events": ids, "vector": vectors}))
    assert vocabulary.names == ["events (length)"]
    assert "vector" in vocabulary.left_out["vector"]
    with pytest.raises(UserError, match=r"'basket' holds lists.*data\.text"):
        vocabulary_from(ROWS, categorical=["basket"])


def test_shards_whose_structs_differ_are_one_table():
    shards = [
        [{"a": None, "n": 1, "tags": None}],
        [{"a": {"x": 1, "b": None}, "n": 2, "tags": []}, {"a": None, "n": 3, "tags": [None]}],
        [{"a": {"b": {"y": "p"}, "x": 2.5}, "n": 4, "tags": [7]}],
        [{"a.x": 4, "n": 5, "tags": ["7", "new"]}],
    ]
    for at, rows in enumerate(shards):
        pq.write_table(pa.Table.from_pylist(rows), f"{at}.parquet")
    table = scan_files(["*.parquet"])
    assert list(table.columns) == ["a.b.y", "a.x", "n", "tags"]
    batches = list(read_table(table, ["a.x", "a.b.y"]))
    assert [x for b in batches for x in b["a.x"].to_pylist()] == [None, 1, None, 2.5, 4]
    assert [y for b in batches for y in b["a.b.y"].to_pylist()] == [None, None, None, "p", None]
    vocabulary = vocabulary_of_shards("*.parquet", label="a.b.y")
    assert vocabulary.columns == ["a.x", "n", "tags"]
    vocabulary.check(first := scan_files(["0.parquet"]))
    (batch,) = read_table(first, vocabulary.columns)
    assert batch_ids(batch, vocabulary)[0, 0] == MISSING


def test_ignoring_a_struct_ignores_its_fields_but_no_other_dotted_name():
    ROWS.with_columns(pl.col("spend").alias("spend.1")).write_parquet("a.parquet")
    for ignore, left in (
        (["Account", "spend"], []),
        (["account.home", "spend"], ["account.age"]),
    ):
        vocabulary = vocabulary_of_shards("a.parquet", label="parent", ignore=ignore)
        assert vocabulary.columns == [*left, "basket", "spend.1"]


@pytest.mark.parametrize("file", ["a.parquet", "a.jsonl"])
def test_a_clash_is_refused_unless_the_column_is_ignored(file):
    rows = NEW.with_columns(pl.col("spend").alias("account.age"))
    (rows.write_parquet if file == "a.parquet" else rows.write_ndjson)(file)
    with pytest.raises(UserError, match=r"'account\.age' twice"):
        vocabulary_of_shards(file)
    with pytest.raises(UserError, match=r"'account\.age' twice"):
        VOCABULARY.check(scan_files([file]))
    assert "account.home.city" in vocabulary_of_shards(file, ignore=["account.age"]).columns


def test_json_leaves_out_maps_and_lists_of_objects_and_names_a_line_of_another_sort():
    rows = [
        {"a": {"x": [] if n == 7 else n % 3, "y": n % 2}, "map": {f"k{n}": 1}, "events": [{"e": n}]}
        for n in range(1100)
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match=r"line 8: 'a\.x' is a list"):
        vocabulary_of_shards("a.jsonl")
    vocabulary = vocabulary_of_shards("a.jsonl", ignore=["a.x"])
    assert (vocabulary.columns, [*vocabulary.left_out]) == (["a.y"], ["a.x", "events", "map"])


def test_a_request_may_be_nested_or_flat(model, tmp_path):
    served = mlflow.pyfunc.load_model(package(model, tmp_path, "r", "m"))

    def ask(**body):
        schema = served.metadata.get_input_schema()
        answer = invocations(json.dumps(body), "application/json", served, schema).response
        return [row["probability"] for row in json.loads(answer)["predictions"]]

    rows = pl.concat([NEW[:3], NEW.clear(1)]).drop("parent")
    expected = model.predict_proba(rows)[:, 1]
    for form in (rows.to_arrow(), rows.to_arrow().flatten(), rows.to_arrow().flatten().flatten()):
        for key in ("dataframe_records", "instances", "inputs"):
            assert ask(**{key: form.to_pylist()}) == pytest.approx(expected)
        assert ask(inputs=form.to_pydict()) == pytest.approx(expected)
        for row in (0, 3):
            assert ask(inputs=form.to_pylist()[row]) == pytest.approx([expected[row]])
    for row, refusal in (
        (rows.row(0, named=True) | {"account.age": 1}, "twice"),
        (rows.row(0, named=True) | {"account": {"age": 1}}, "account.home.city"),
    ):
        with pytest.raises(MlflowException, match=refusal) as error:
            ask(dataframe_records=[row])
        assert error.value.get_http_status_code() == 400


@pytest.mark.parametrize("file", ["a.parquet", "a.jsonl"])
def test_predict_keeps_and_explains_lists_and_fields(model, cli, file):
    model.save("m")
    (NEW[:9].write_parquet if file == "a.parquet" else NEW[:9].write_ndjson)(file)
    for output in ("o.parquet", "o.csv") * 2:  # the second time, it replaces its own output
        flags = "--keep=basket", "--keep=account", "--explain=4", "--interval"
        assert cli("predict", "m", file, output, *flags)[0] == 0
    typed, text = pl.read_parquet("o.parquet"), pl.read_csv("o.csv")
    np.testing.assert_allclose(typed["probability"], model.predict_proba(NEW[:9])[:, 1], atol=1e-6)
    assert typed["basket"].to_list() == text["basket"].str.json_decode(pl.List(str)).to_list()
    assert typed["basket"].to_list() == NEW["basket"][:9].to_list()
    assert typed["account"][0]["home"] == {"city": text["account.home.city"][0]}
    reasons = {text[f"reason_{n}"][0]: text[f"reason_{n}_value"][0] for n in range(1, 5)}
    assert reasons["basket"] == text["basket"][0]


def test_the_export_scores_lists_and_fields(model, cli, tmp_path):
    model.save("m")
    assert cli("export", "m", "onnx")[0] == 0
    scores = standalone.score(NEW.to_dicts(), tmp_path / "onnx")
    np.testing.assert_allclose(scores, model.predict_proba(NEW), atol=1e-4)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_round_shows_lists_and_its_record_keeps_them(model, cli, suffix):
    model.backbone.save("backbone")
    write_shards(Path("shards"), ROWS.drop("parent").iter_slices(800))
    Path("p.yaml").write_text(
        "name: shop\ndata: {unlabeled: shards, labeled: labels, label: parent, positive: 'yes'}\n"
        "finetune: {backbone: backbone, budgets: [all], head: linear}\n"
    )
    for number in (1, 2):
        file = f"labels/{number}.{suffix}"
        status, _, errors = cli("select", "p.yaml", "--count=30", f"--output={file}")
        assert status == 0, errors
        fill_in(file, ROWS, "parent")
    record = pl.read_parquet("labels/_rounds/2.*")
    assert set(record["spend", "basket"].hash_rows()) < set(ROWS["spend", "basket"].hash_rows())
    if suffix == "csv":
        assert json.loads(pl.read_csv(file)["basket"][0]) == record["basket"][0].to_list()


@pytest.mark.parametrize(
    ("file", "ignore", "expected"),
    [
        ("a.parquet", "", "246322eea2df0f33"),
        ("a.parquet", "account", "3251c51bc68f134e"),
        ("a.jsonl", "basket", "b61b92e3b7bca8df"),
    ],
)
def test_an_old_vocabulary_has_the_digest_that_commit_202162d_gave(
    monkeypatch, file, ignore, expected
):
    account = [{"age": 1, "home": {"city": "Bonn"}}, None]
    rows = pl.DataFrame(
        {"plan": ["a", "b"], "basket": [["x"], []], "account": account, "account.total": [1.5, 2.5]}
    )
    (rows.write_parquet if file == "a.parquet" else rows.write_ndjson)(file)
    Path("p.yaml").write_text(f"name: n\ndata: {{unlabeled: {file}, ignore: [{ignore}]}}")
    monkeypatch.setattr(Table, "fingerprint", "rows")  # which depends on the file's time
    pipeline = load_pipeline(Path("p.yaml"))
    table, settings = scan_source(pipeline, "unlabeled"), vocabulary_settings(pipeline)
    digest = migrations.old_vocabulary_digest(table, settings, partial(builder_for, pipeline))
    assert digest == expected


def test_a_label_and_a_key_may_be_fields(cli):
    rows = ROWS[:400].with_row_index("id").select("spend", "basket", "account", of=pl.struct("id"))
    rows.write_parquet("rows.parquet")
    labels = ROWS[:400].with_row_index("id").select(of=pl.struct("id", "parent"))
    labels[::-4].write_ndjson("labels.jsonl")
    tables = "--unlabeled=rows.parquet", "labels.jsonl"
    status, _, errors = cli("init", *tables, "--label=of.parent", "--key=of.id")
    assert status == 0, errors
    pipeline = load_pipeline(Path("pipeline.yaml"))
    assert pipeline.data.text == ("basket",)
    labeled = Labels.read(pipeline, ()).labeled
    assert labeled.answers.to_list() == ROWS["parent"][:400][::-4].to_list()
    assert (labeled.encode(VOCABULARY).ids == frame_ids(rows[::-4], VOCABULARY)).all()
    ignoring = load_pipeline(
        Path("pipeline.yaml"), ["data.categorical=[]", "data.numeric=[]", "data.ignore=[account]"]
    )
    stage = VocabularyStage(ignoring, scan_source(ignoring, "unlabeled"))
    assert stage.builder.columns == ["basket", "spend"]
