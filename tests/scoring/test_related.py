"""Related tables at every entrance of a stored model: commands, Python and requests."""

import io
import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from copy import deepcopy
from datetime import UTC, datetime, timedelta

import mlflow.pyfunc
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from tabtransformer import (
    TabTransformerClassifier,
    TabTransformerRegressor,
    load_model,
    select_rows,
)
from tabtransformer.backbone.ids import row_hashes
from tabtransformer.data.sources import Files
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.evaluate import evaluate
from tabtransformer.registry.serving import package
from tabtransformer.scoring.related import with_related_columns

START, CUT_OFF = datetime(2026, 1, 1), datetime(2026, 3, 1)
PRODUCTS = pl.DataFrame({"product": [f"p{n}" for n in range(24)], "brand": [*"abc"] * 8})
TOWNS = pl.DataFrame({"town": [*"wxyz"], "people": [1200.5, 300.5, 45.5, 8.5]})
LINKS = {
    "purchases": {"by": "id", "time": "at"},
    "products": {"by": "product", "of": "purchases"},
    "towns": {"by": "town"},
}


def purchases_of(ids, random, days=90):
    """Odd customers spend more, and on other products."""
    return pl.DataFrame(
        {
            "id": ids,
            "at": [
                START + timedelta(seconds=s)
                for s in random.randint(days * 86_400, size=len(ids)).tolist()
            ],
            "amount": np.exp(2 * (ids % 2) + random.randn(len(ids))).round(2),
            "product": [f"p{n}" for n in 10 * (ids % 2) + random.randint(15, size=len(ids))],
        }
    )


_random = np.random.RandomState(0)
ROWS = pl.DataFrame(
    {
        "id": np.arange(120),
        "town": _random.choice([*"vwxyz"], 120),
        "age": _random.randint(18, 80, 120),
    }
)
Y = pl.Series("spends", np.arange(120) % 2)
PURCHASES = purchases_of(_random.randint(2, 120, 1200), _random)  # two customers have none
TABLES = {"purchases": PURCHASES, "products": PRODUCTS, "towns": TOWNS}
ENTRIES = {name: {"rows": TABLES[name], **link} for name, link in LINKS.items()}
EVENTS = {"related": TABLES, "as_of": CUT_OFF}


@pytest.fixture(scope="module")
def fitted():
    return TabTransformerClassifier().fit(ROWS, Y, related=ENTRIES, as_of=CUT_OFF)


@pytest.fixture(scope="module")
def model(fitted):
    return fitted.model_


@pytest.fixture(scope="module")
def packaged(model, tmp_path_factory):
    return package(model, tmp_path_factory.mktemp("model"), "run", "model")


@pytest.fixture(scope="module")
def served(packaged):
    return mlflow.pyfunc.load_model(packaged)


def written(folder, rows=ROWS, tables=TABLES, suffix="parquet"):
    """Write the tables, and return the rows' file and the flags for the others."""
    paths = {name: folder / f"{name}.{suffix}" for name in ("rows", *tables)}
    for name, frame in {"rows": rows, **tables}.items():
        getattr(frame, f"write_{suffix}")(paths[name])
    return paths.pop("rows"), [f"--related={name}={path}" for name, path in paths.items()]


def records(rows, purchases=PURCHASES):
    """Return rows as a request has them: each with its own events, and these with their product."""

    def parsed(frame):
        return json.loads(frame.write_json())

    products, towns = (
        {each.pop(by): each for each in parsed(frame)}
        for by, frame in (("product", PRODUCTS), ("town", TOWNS))
    )
    events = {}
    for event in parsed(purchases):
        events.setdefault(event.pop("id"), []).append(
            event | {"products": products.get(event["product"])}
        )
    return [
        row | {"purchases": events.get(row["id"], []), "towns": towns.get(row["town"])}
        for row in parsed(rows)
    ]


def ask(served, body, content_type="application/json"):
    body = body if isinstance(body, bytes) else json.dumps(body)
    answer = invocations(body, content_type, served, served.metadata.get_input_schema())
    return np.array([row["probability"] for row in json.loads(answer.response)["predictions"]])


def features(model, rows, related=None, as_of=None):
    cells = with_related_columns(rows, model.vocabulary, related, as_of)
    return pl.DataFrame(cells).select(model.vocabulary.columns)


def test_the_events_tell_what_the_rows_cannot(fitted, model):
    assert fitted.score(ROWS, Y, **EVENTS) > 0.9
    names = set(model.vocabulary.columns)
    assert names >= {"age", "towns.people", "purchases.amount.mean", "purchases.product.mix"}
    assert "id" not in names
    parts = fitted.explain(ROWS.to_pandas(), **EVENTS)
    assert set(parts) == {"id", *names}
    chances = fitted.predict_proba(ROWS, **EVENTS)[:, 1]
    assert np.allclose(
        model.base_value + parts.sum(axis=1), np.log(chances / (1 - chances)), atol=1e-3
    )
    low, high = fitted.predict_interval(ROWS, **EVENTS).T
    assert (low < high).all()


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.booleans())
@pytest.mark.filterwarnings("ignore:No row", "ignore:The events")
def test_no_event_at_or_after_the_cut_off_changes_a_feature_or_a_score(
    model, served, seed, per_row
):
    random = np.random.RandomState(seed)
    rows = ROWS[random.randint(len(ROWS), size=12)]  # a customer may come twice
    places = random.randint(len(PURCHASES), size=12 if per_row else 1)
    rows = rows.with_columns(when=PURCHASES["at"].gather(np.resize(places, 12)))
    as_of = "when" if per_row else rows["when"][0]
    last = rows.group_by("id").agg(pl.col("when").max()).sort("id")
    past = PURCHASES.join(last, on="id").filter(pl.col("at") < pl.col("when")).drop("when")
    later = purchases_of(random.choice(last["id"], 60), random).join(last, on="id")
    delays = pl.duration(microseconds=pl.Series(random.choice([0, 0, 1, 10**6, 10**13], 60)))
    later = later.with_columns(at=pl.col("when") + delays, amount=pl.col("amount") * 1e6).drop(
        "when"
    )
    changed = pl.concat([past, later]).sample(fraction=1, shuffle=True, seed=seed)
    both = [TABLES | {"purchases": each} for each in (PURCHASES, past, changed)]
    expected = features(model, rows, both[0], as_of)
    assert all(features(model, rows, each, as_of).equals(expected) for each in both[1:])
    own_past = {"purchases": PURCHASES.filter(pl.col("at") < rows["when"][0])}
    assert features(model, rows[0], TABLES | own_past, as_of).equals(expected[0])
    chances = model.predict_proba(rows, related=both[0], as_of=as_of)[:, 1]
    assert (model.predict_proba(rows, related=both[2], as_of=as_of)[:, 1] == chances).all()
    assert (
        ask(served, {"dataframe_records": records(rows.rename({"when": "as_of"}), changed)})
        == chances
    ).all()
    # The test can fail: the same events count once the cut-off has passed.
    assert not features(model, rows, both[2], datetime(2030, 1, 1)).equals(expected)


def test_training_and_every_entrance_give_a_row_the_same_features(
    model, packaged, served, cli, tmp_path
):
    expected = features(model, ROWS, **EVENTS)
    hashes = row_hashes(frame_ids(expected, model.vocabulary))
    assert (hashes.view(np.int64) == model.fitted.contents).all()  # of the rows as they were fitted
    chances = model.predict_proba(ROWS, **EVENTS)[:, 1]

    for convert in (pl.DataFrame.to_pandas, pl.DataFrame.to_arrow, pl.DataFrame.lazy):
        tables = {name: convert(table) for name, table in TABLES.items()}
        assert features(model, convert(ROWS), tables, pd.Timestamp(CUT_OFF, tz=UTC)).equals(
            expected
        )
    for carrying in (
        pd.DataFrame(records(ROWS)),
        pl.DataFrame(records(ROWS), infer_schema_length=None),
    ):
        assert features(model, carrying, None, "2026-03-01").equals(expected)

    outputs = [name for name in expected.columns if name.startswith(("purchases.", "towns."))]
    for suffix in ("parquet", "csv"):
        # An input's column with an output's name is not believed.
        rows, flags = written(
            tmp_path, ROWS.with_columns(pl.lit(7).alias("purchases.count")), suffix=suffix
        )
        flags += [f"--keep={name}" for name in outputs]
        output = tmp_path / f"from-{suffix}.parquet"
        status, _, errors = cli("predict", packaged, rows, output, *flags, "--as-of=2026-03-01")
        assert (status, "events of" in errors, "drifted" in errors) == (0, False, False), errors
        scored = pl.read_parquet(output)
        assert scored.select(outputs).equals(expected.select(outputs))
        assert (scored["probability"].to_numpy() == chances).all()
        paths = {name: tmp_path / f"{name}.{suffix}" for name in TABLES}
        assert features(model, pl.read_parquet(tmp_path / "rows.parquet"), paths, CUT_OFF).equals(
            expected
        )

    body = {"dataframe_records": records(ROWS), "params": {"as_of": "2026-03-01"}}
    assert (ask(served, body) == chances).all()


# Commands


def test_reasons_intervals_and_embeddings(model, packaged, cli, tmp_path):
    rows, flags = written(tmp_path)
    flags += ["--as-of", "2026-03-01"]
    out, embedded = tmp_path / "out.csv", tmp_path / "out.parquet"
    everything = f"--explain={len(model.vocabulary.columns)}"
    assert not cli("predict", packaged, rows, out, *flags, everything, "--interval")[0]
    scored = pl.read_csv(out, infer_schema_length=None)
    assert np.allclose(scored["probability_low"], model.predict_interval(ROWS, **EVENTS)[:, 0])
    row = scored.row(5, named=True)
    values = {own: row[f"{name}_value"] for name, own in row.items() if f"{name}_value" in row}
    assert values.keys() == set(model.vocabulary.columns)
    past = PURCHASES.filter(pl.col("at") < CUT_OFF, id=5)
    assert float(values["purchases.amount.mean"]) == pytest.approx(past["amount"].mean())
    assert values["purchases.product.mix"] is None
    assert not cli("embed", packaged, rows, embedded, *flags)[0]
    assert (
        pl.read_parquet(embedded)["embedding"].to_numpy()
        == model.backbone.fit_transform(ROWS, **EVENTS)
    ).all()


def test_evaluate_scores_each_label_at_its_own_cut_off(model, packaged, cli, tmp_path):
    early = datetime(2026, 1, 4)
    rows = ROWS.with_columns(
        Y, age=pl.col("age") + 30, _as_of=pl.when(pl.col("id") < 80).then(early)
    )
    file, flags = written(
        tmp_path, rows.with_columns(pl.lit(7).alias("purchases.count")), suffix="csv"
    )
    assert "row 82 of" in cli("evaluate", packaged, file, *flags)[2]
    tables = {name: Files([str(tmp_path / f"{name}.csv")]) for name in TABLES}
    (scored,) = evaluate(model, Files([str(file)]), None, None, [], tables, "2026-02-01")
    chances = model.predict_proba(rows, related=TABLES, as_of="2026-02-01")[:, 1]
    assert (scored.rows, scored.expected) == (len(rows), pytest.approx(chances.sum()))
    assert scored.scores["auc"].value == pytest.approx(roc_auc_score(Y, chances))
    status, _, errors = cli("evaluate", packaged, file, *flags, "--as-of=2026-06-01")
    assert (status, "long before the cut-off of 40 row(s)" in errors) == (0, True), errors
    assert "40 label(s) state no cut-off, and get 2026-06-01" in errors


@pytest.mark.parametrize("kept", [0, 50])
def test_keys_that_have_lost_their_zeros_are_not_scored_as_having_no_events(
    packaged, cli, tmp_path, kept
):
    padded = pl.col("id").cast(pl.String).str.zfill(4)
    rows = ROWS.with_columns(id=pl.when(pl.col("id") < kept).then(padded).otherwise("id"))
    tables = TABLES | {"purchases": PURCHASES.with_columns(padded)}
    file, flags = written(tmp_path, rows, tables, "csv")
    status, _, errors = cli(
        "predict", packaged, file, tmp_path / "o.csv", *flags, "--as-of=2026-03-01"
    )
    assert (status, "has lost them" in errors) == (1, True), errors


def test_a_log_alone_gives_a_row_per_key(cli, tmp_path):
    events = {"related": {"purchases": ENTRIES["purchases"]}, "as_of": CUT_OFF}
    model = TabTransformerClassifier(head="linear", **events).fit(ROWS[["id"]], Y).model_
    model.save(folder := tmp_path / "model")
    _, flags = written(tmp_path, tables={"purchases": PURCHASES})
    out, flags = tmp_path / "out.csv", [*flags, "--as-of=2026-01-10"]
    for output in (out, out, f"{tmp_path}/parts/", f"{tmp_path}/parts/"):
        status, _, errors = cli("predict", folder, "keys:purchases", output, *flags)
        assert not status, errors
    keys = PURCHASES.filter(pl.col("at") < datetime(2026, 1, 10))[["id"]].unique().sort("id")
    chances = model.predict_proba(keys, **events | {"as_of": "2026-01-10"})[:, 1]
    assert pl.read_csv(out).drop("prediction").equals(keys.with_columns(probability=chances))
    assert "one of 'purchases'" in cli("predict", folder, "keys:sales", out, *flags)[2]
    log, out = tmp_path / "purchases.parquet", tmp_path / "events.csv"
    assert "keys:purchases gives a row per key" in cli("predict", folder, log, out, *flags)[2]


def test_a_folder_resumes_only_with_the_same_events_and_cut_off(packaged, cli, tmp_path):
    rows, flags = written(tmp_path)

    def predict(as_of):
        return cli("predict", packaged, rows, f"{tmp_path}/out/", *flags, "--as-of", as_of)[2]

    predict("2026-03-01")
    assert "1 of 1 parts are in" in predict("2026-03-01")
    assert "another model, input or flags" in predict("2026-03-02")
    PURCHASES[1:].write_parquet(tmp_path / "purchases.parquet")
    assert "another model, input or flags" in predict("2026-03-01")


def test_a_related_table_may_be_a_query(model, packaged, cli, tmp_path):
    rows, flags = written(tmp_path)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        TOWNS.to_pandas().to_sql("towns", database)
    flags[-1:] = [f"--related=towns={tmp_path}/shop.db", "--query=select * from towns"]
    status, _, errors = cli(
        "predict", packaged, rows, f"{tmp_path}/out/", *flags, "--as-of", CUT_OFF
    )
    assert not status, errors
    scored = pl.read_parquet(tmp_path / "out/*.parquet")
    assert (scored["probability"].to_numpy() == model.predict_proba(ROWS, **EVENTS)[:, 1]).all()


def test_mistakes_with_the_flags(packaged, backbone, cli, tmp_path):
    rows, flags = written(tmp_path)
    (tmp_path / "log").mkdir()
    shutil.copy(tmp_path / "purchases.parquet", tmp_path / "log")
    backbone.save(tmp_path / "flat")
    out, when = tmp_path / "out.csv", "--as-of=2026-03-01"
    for expected, arguments in {
        "Give one with --as-of": [out, *flags],
        "Give --related products=PATH --related towns=PATH": [out, flags[0], when],
        "only 'purchases', 'products', 'towns'. Did you mean": [out, "--related=purchase=x", when],
        "NAME=PATH": [out, "--related", tmp_path / "towns.parquet"],
        "cannot be compared with a number": [out, *flags, "--as-of=5"],
        "is also an input": [tmp_path / "towns.parquet", *flags, when, "--overwrite"],
        "lies in the input": [
            tmp_path / "log/out.csv",
            f"--related=purchases={tmp_path}/log",
            *flags[1:],
            when,
        ],
    }.items():
        status, _, errors = cli("predict", packaged, rows, *arguments)
        assert (status, expected in errors) == (1, True), errors
    assert "Leave out --related and --as-of" in cli("embed", tmp_path / "flat", rows, out, when)[2]
    for fast in ([], ["--fast"]):
        assert (
            "related table(s) 'purchases'" in cli("export", packaged, tmp_path / "onnx", *fast)[2]
        )
    assert not out.exists()
    assert not (tmp_path / "onnx").exists()
    assert pl.read_parquet(tmp_path / "towns.parquet").equals(TOWNS)


@pytest.mark.parametrize(
    ("expected", "tables", "as_of"),
    [
        ("No row has any event in purchases", {}, "2025-03-01"),
        ("No row has any event in purchases", {"purchases": PURCHASES[:0]}, "2026-03-01"),
        ("rows of purchases is found in products", {"products": PRODUCTS[:0]}, "2026-03-01"),
        ("The events of purchases end on 2026-03-31", {}, "2026-04-20"),
        (
            "No row is found in towns",
            {"towns": TOWNS.with_columns(town=pl.col("town") + "!")},
            "2026-03-01",
        ),
    ],
)
def test_the_user_is_told_of_events_that_look_incomplete(
    model, packaged, cli, tmp_path, expected, tables, as_of
):
    rows, flags = written(tmp_path, tables=TABLES | tables)
    status, _, errors = cli(
        "predict", packaged, rows, tmp_path / "out.csv", *flags, "--as-of", as_of
    )
    assert (status, expected in errors) == (0, True), errors
    with pytest.warns(UserWarning, match=expected) as caught:
        model.predict(ROWS, related=TABLES | tables, as_of=as_of)
    assert caught[0].filename == __file__


# Requests


def test_every_form_of_request(model, served):
    rows = ROWS[[0, 7, 7]]
    sent = records(rows)
    sent[2]["purchases"] = []  # the same customer, but each row has its own list
    alone = model.predict_proba(ROWS, **EVENTS)[[0, 7], 1]
    params = {"params": {"as_of": "2026-03-01T00:00:00Z"}}
    chances = ask(served, {"instances": sent} | params)
    assert (chances[:2] == alone).all()
    assert chances[2] != chances[1]
    assert ask(served, {"inputs": sent[0]} | params) == chances[0]  # with no event at all
    assert ask(served, {"inputs": sent[1] | {"_as_of": "2026-03-01"}}) == chances[1]
    frame = pd.DataFrame(sent)
    assert (ask(served, {"inputs": frame.to_dict("list")} | params) == chances).all()
    assert (ask(served, {"dataframe_split": frame.to_dict("split")} | params) == chances).all()
    frame.assign(as_of=CUT_OFF).to_parquet(file := io.BytesIO())
    assert (ask(served, file.getvalue(), "application/vnd.apache.parquet") == chances).all()
    assert (served.predict(frame.drop(columns="id"), **params)["probability"] == chances).all()

    # Events with their `by`, and lookups as lists beside them.
    events = json.loads(PURCHASES.filter(id=7).write_json())
    lookups = {
        "products": PRODUCTS.to_dicts(),
        "towns": TOWNS.filter(town=rows["town"][1]).to_dicts(),
    }
    assert ask(served, {"inputs": sent[1] | lookups | {"purchases": events}} | params) == chances[1]

    signature = served.metadata.signature
    assert {*signature.inputs.required_input_names()} == {"age", "town", "purchases", "towns"}
    assert {*signature.inputs.optional_input_names()} == {"id", "products", "as_of", "_as_of"}
    assert "as_of" in [each.name for each in signature.params.params]


def test_a_request_gets_the_reasons_and_bounds_of_predict(packaged, served, cli, tmp_path):
    rows, flags = written(tmp_path, ROWS[:6])
    flags += ["--as-of=2026-03-01", "--explain=5", "--interval", "--threshold=0.9"]
    assert cli("predict", packaged, rows, output := tmp_path / "out.parquet", *flags)[0] == 0
    params = {"as_of": "2026-03-01", "explain": 5, "interval": True, "threshold": 0.9}
    answer = served.predict(pd.DataFrame(records(ROWS[:6])), params)
    assert answer.to_dict("records") == pl.read_parquet(output).to_dicts()
    assert answer["reason_1"].str.startswith("purchases.").any()


def test_bad_requests_are_refused(served):
    (row,) = records(ROWS[7].with_columns(as_of=CUT_OFF))
    event = row["purchases"][0]

    def without(cells, name):
        return {key: cell for key, cell in cells.items() if key != name}

    for expected, rows in {
        "'purchases' is absent in 1 of 2": [row, without(row, "purchases")],
        "missing inputs .'purchases'": [without(row, "purchases")],
        "a list of objects": [row | {"purchases": event}],
        "must hold a list": [row | {"purchases": [1, 2]}],
        "cut-off": [without(row, "as_of")],
        "no cut-off": [row, without(row, "as_of")],
        "purchases lacks the column 'at'": [row | {"purchases": [without(event, "at")]}],
        "'at' is absent in 1 of": [row | {"purchases": [event, without(event, "at")]}],
        "each of its purchases an object": [row | {"purchases": [without(event, "products")]}],
        "only its own": [row | {"purchases": [event | {"id": 8}]}],
    }.items():
        with pytest.raises(MlflowException, match=expected) as refusal:
            ask(served, {"dataframe_records": rows})
        assert refusal.value.get_http_status_code() == 400
        assert "Traceback" not in refusal.value.serialize_as_json()


def test_a_served_backbone_with_numbered_times_and_a_column_of_cut_offs(tmp_path):
    days = PURCHASES.select("id", "amount", day=pl.col("at").dt.ordinal_day())
    rows = ROWS.select("id", judged=30 + pl.col("id") % 40)
    related = {"purchases": {"rows": days, "by": "id", "time": "day"}}
    backbone = (
        TabTransformerRegressor(head="linear")
        .fit(rows, Y + 0.5, related=related, as_of="judged")
        .backbone_
    )
    served = mlflow.pyfunc.load_model(package(backbone, tmp_path, "run", "model"))
    sent = pd.DataFrame([rows.row(7, named=True) | {"purchases": days.filter(id=7).to_dicts()}])
    for as_of in (None, 60):
        expected = backbone.embed(rows[7], related=related, as_of=as_of)
        assert (served.predict(sent, params={"as_of": as_of}) == expected).all()


# Estimators


def test_tables_as_parameters_serve_cross_validation_but_are_not_pickled(fitted, tmp_path):
    estimator = TabTransformerClassifier(head="linear", related=ENTRIES, as_of=CUT_OFF)
    assert cross_val_score(estimator, ROWS.to_pandas(), Y.to_pandas(), cv=2).min() > 0.8
    assert pickle.loads(pickle.dumps(estimator)).related["purchases"]["rows"].equals(PURCHASES)
    chances = estimator.fit(ROWS, Y).predict_proba(ROWS)
    restored = pickle.loads(pickle.dumps(estimator))
    assert all(entry["rows"] is None for entry in restored.related.values())
    assert (deepcopy(estimator).predict_proba(ROWS) == chances).all()
    with pytest.raises(UserError, match="'purchases' is needed"):
        restored.predict(ROWS)
    # The cut-off of fitting is never taken for other events.
    estimator.model_.save(tmp_path)
    for each in (estimator, restored, fitted, load_model(tmp_path)):
        with pytest.raises(UserError, match="as_of="):
            each.predict(ROWS, related=TABLES)
        with pytest.raises(UserError, match="as_of="):
            each.predict(pd.DataFrame(records(ROWS)))
    assert (restored.predict_proba(ROWS, **EVENTS) == chances).all()


def test_a_backbone_needs_only_frames(fitted, model):
    backbone = fitted.backbone_
    ignore = ["purchases.amount", "products.brand", "towns"]
    fewer = TabTransformerClassifier(
        backbone, head="linear", ignore=ignore, categorical=["purchases.product"]
    ).fit(ROWS, Y, **EVENTS)
    assert not [
        n
        for n in fewer.model_.vocabulary.columns
        if any(w in n for w in ("amount", "brand", "towns"))
    ]
    assert fewer.score(ROWS, Y, related=TABLES | {"towns": None}, as_of=CUT_OFF) > 0.7
    assert pickle.loads(pickle.dumps(fewer)).score(ROWS, Y, **EVENTS) > 0.7
    chosen = select_rows(backbone, ROWS, 5, labeled=(ROWS[:10], Y[:10]), **EVENTS)
    assert len(set(chosen) - set(range(10))) == 5
    with pytest.raises(UserError, match="joins towns by 'town'"):
        model.predict(ROWS, related=TABLES | {"towns": {"rows": TOWNS, "by": "id"}}, as_of=CUT_OFF)


def test_fitting_on_paths_on_lists_and_on_unlabeled_rows(model, tmp_path):
    written(tmp_path)
    paths = {name: {"path": tmp_path / f"{name}.parquet", **link} for name, link in LINKS.items()}
    estimator = TabTransformerClassifier(
        head="linear", related=paths, as_of="2026-03-01", pretrain_steps=2
    )
    estimator.fit(ROWS[:30], Y[:30], unlabeled=ROWS)
    assert estimator.model_.vocabulary.digest == model.vocabulary.digest
    assert pickle.loads(pickle.dumps(estimator)).score(ROWS, Y) > 0.7
    carrying = pd.DataFrame(records(ROWS))
    estimator = TabTransformerClassifier(head="linear", related=LINKS, as_of=CUT_OFF).fit(
        carrying, Y
    )
    assert estimator.model_.vocabulary.columns == model.vocabulary.columns
    assert (estimator.predict_proba(carrying) == estimator.predict_proba(ROWS, **EVENTS)).all()


def test_the_label_in_the_rows_own_table_needs_a_name_to_be_kept_out():
    log = PURCHASES.with_columns(fraud=pl.col("amount") > 5)
    own = {"related": {"log": {"rows": log, "by": "id", "time": "at"}}, "as_of": "at"}
    X, y = log.drop("fraud")[-60:], log.select("fraud")[-60:]
    with pytest.raises(UserError, match="the label's name"):
        TabTransformerClassifier().fit(X, y["fraud"].to_numpy(), **own)
    with pytest.warns(UserWarning, match="column-vector"):
        names = TabTransformerClassifier().fit(X, y, **own).model_.vocabulary.columns
    assert "log.amount.mean" in names
    assert not any("fraud" in name for name in names)


def test_mistakes_in_python(backbone):
    for expected, arguments in {
        "'rows': frame, 'by': 'customer_id'": EVENTS,
        "Did you mean 'time'": {
            "related": {"purchases": {"rows": PURCHASES, "by": "id", "tiem": "at"}}
        },
        "a dict by name": {"related": PURCHASES},
        "as_of=": {"related": ENTRIES},
        "but that is empty": {"as_of": CUT_OFF},
    }.items():
        with pytest.raises(UserError, match=expected):
            TabTransformerClassifier().fit(ROWS, Y, **arguments)
    with pytest.raises(UserError, match="no related table"):
        backbone.embed(ROWS, **EVENTS)


def test_items_of_orders_and_events_of_a_lookup_may_be_carried_too():
    orders = PURCHASES.select("id", "at").with_row_index("order")
    items = pl.concat(
        PURCHASES.select(price=pl.col("amount") + n).with_row_index("order") for n in (0, 1)
    )
    shops = pl.DataFrame({"town": [*"wxyz"], "shop": [*"sstt"]})
    visits = PURCHASES.select("at", "amount", shop=pl.Series(np.resize([*"sstu"], len(PURCHASES))))[
        :80
    ]
    related = {
        "items": {"rows": items, "by": "order", "of": "orders", "time": "none"},
        "orders": {"rows": orders, "by": "id", "time": "at"},
        "shops": {"rows": shops, "by": "town"},
        "visits": {"rows": visits, "by": "shop", "of": "shops", "time": "at"},
    }
    model = (
        TabTransformerClassifier(head="linear").fit(ROWS, Y, related=related, as_of=CUT_OFF).model_
    )
    rows = ROWS[:12]
    expected = features(model, rows, related, CUT_OFF)
    assert {"items.price.mean", "visits.count"} <= set(expected.columns)
    nested, beside = [], []
    for row in rows.to_dicts():
        own = orders.filter(id=row["id"])
        shop = shops.filter(town=row["town"])
        seen = visits.join(shop, on="shop", how="semi").to_dicts()
        inner = [
            {"at": at, "items": items.filter(order=n).drop("order").to_dicts()}
            for n, _, at in own.rows()
        ]
        nested.append(
            row | {"orders": inner, "shops": [s | {"visits": seen} for s in shop.to_dicts()]}
        )
        flat = {"orders": own, "items": items.join(own, on="order", how="semi"), "shops": shop}
        beside.append(
            row | {name: each.to_dicts() for name, each in flat.items()} | {"visits": seen}
        )
    for sent in (nested, beside):
        assert features(model, pd.DataFrame(sent), None, CUT_OFF).equals(expected)
