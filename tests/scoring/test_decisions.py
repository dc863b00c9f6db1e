"""Thresholds, intervals and explanations, from Python and through `predict`."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
from scipy.special import logit
from sklearn.metrics import precision_score, recall_score

from benchmarks.trust.explanations import shapley_values
from tabtransformer import TabTransformerClassifier, TabTransformerRegressor, load_model
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads.gp import fit as gp
from tabtransformer.registry.serving import _load_pyfunc
from tabtransformer.scoring import standalone
from tests.support import ROOT, customers, remarks

TRAIN, ROWS = customers(200, seed=1), customers(1000, seed=2)
STORED = ROOT / "tests/stored/0.1"


def unsure(rows):
    """A label that the spend predicts only roughly."""
    noise = np.random.RandomState(len(rows)).randn(len(rows))
    return (rows["spend"].log() + noise > 2.5).alias("y")


def amounts(rows):
    noise = np.random.RandomState(len(rows)).randn(len(rows))
    return (rows["spend"] ** 1.5 * np.exp(noise / 2)).alias("y")


@pytest.fixture(scope="module")
def model(backbone):
    return TabTransformerClassifier(backbone).fit(TRAIN, unsure(TRAIN)).model_


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS[:50].write_parquet("rows.parquet")


@pytest.mark.parametrize(
    ("aim", "measure"),
    [
        ({"recall": 0.9}, recall_score),
        ({"precision": 0.5}, precision_score),
        ({"share": 0.1}, lambda _, flags: flags.mean()),
    ],
)
def test_an_aim_is_met_on_new_rows(backbone, aim, measure):
    classifier = TabTransformerClassifier(backbone, threshold=aim).fit(TRAIN, unsure(TRAIN))
    (wanted,) = aim.values()
    assert measure(unsure(ROWS), classifier.predict(ROWS)) == pytest.approx(wanted, abs=0.1)


def test_costs_and_bad_aims(backbone):
    def fit(aim, labels=TRAIN["churned"]):
        return TabTransformerClassifier(backbone, head="linear", threshold=aim).fit(TRAIN, labels)

    assert fit({"false_positive": 1, "false_negative": 9}).model_.threshold == 0.1
    with pytest.warns(UserWarning, match="No threshold reaches a precision of 0.99"):
        fit({"precision": 0.99}, np.arange(200) % 3 == 0)
    for bad in (1.5, {"recall": 80}, {"recal": 0.8}, {"recall": 0.8, "precision": 0.8}):
        with pytest.raises(ValueError, match="or one aim"):
            fit(bad)
    with pytest.raises(UserError, match="needs a label of two classes"):
        fit(0.3, np.arange(200) % 3)


def test_a_threshold_reaches_predict_serving_and_onnx(model, cli):
    model.with_threshold(0.1).save("model")
    rows, chances = ROWS[:50], model.predict_proba(ROWS[:50])[:, 1]
    expected = (chances >= 0.1).tolist()
    assert expected != model.predict(rows).tolist()
    assert pickle.loads(pickle.dumps(load_model("model"))).predict(rows).tolist() == expected
    assert _load_pyfunc("model").predict(rows.to_pandas())["prediction"].tolist() == expected
    for flags, own in (([], expected), (["--threshold=0.7"], (chances >= 0.7).tolist())):
        assert cli("predict", "model", "rows.parquet", "out.parquet", *flags)[0] == 0
        assert pl.read_parquet("out.parquet")["prediction"].to_list() == own
    assert "from 0 to 1" in cli("predict", "model", "rows.parquet", "o.csv", "--threshold=30")[2]
    assert cli("export", "model", "onnx")[0] == 0
    assert standalone.predict(rows.to_dicts(), Path("onnx").absolute()) == expected
    ids = standalone.encode(rows.to_dicts(), json.loads(Path("onnx/encoding.json").read_bytes()))
    (numbers,) = onnxruntime.InferenceSession("onnx/model.onnx").run(["class"], {"ids": ids})
    assert numbers.tolist() == expected


@pytest.mark.parametrize("exact_rows", [1000, 100])
def test_a_skewed_value_stays_positive_and_in_its_interval(backbone, monkeypatch, exact_rows):
    monkeypatch.setattr(gp, "MOST_ROWS", exact_rows)
    TabTransformerRegressor(backbone).fit(TRAIN, amounts(TRAIN)).model_.save("model")
    model, truth = load_model("model"), amounts(ROWS).to_numpy()
    predicted, (low, high) = model.predict(ROWS), model.predict_interval(ROWS).T
    assert ((low > 0) & (low <= predicted) & (predicted <= high)).all()
    assert predicted.mean() == pytest.approx(truth.mean(), rel=0.15)
    for half in np.array_split(predicted.argsort(), 2):  # for small values and for large ones
        assert 0.84 < ((low <= truth) & (truth <= high))[half].mean() < 0.97
    narrow = model.predict_interval(ROWS, level=0.5)
    assert 0.4 < ((narrow[:, 0] <= truth) & (truth <= narrow[:, 1])).mean() < 0.62


def test_a_wild_label_is_named(backbone):
    labels = TRAIN["spend"].alias("y").scatter([3, 9], 99999)
    with pytest.warns(UserWarning, match="'y' is 99999 in 2 of 200 rows"):
        TabTransformerRegressor(backbone, head="linear").fit(TRAIN, labels)


def test_a_probabilitys_interval_narrows_with_labels(backbone, model):
    few = TabTransformerClassifier(backbone).fit(TRAIN[:30], unsure(TRAIN)[:30]).model_
    labels = np.digitize(TRAIN["spend"], [2, 10])
    many = TabTransformerClassifier(backbone).fit(TRAIN, labels).model_
    widths = []
    for each in (few, model, many):
        chances, (low, high) = each.predict_proba(ROWS), each.predict_interval(ROWS).T
        own = chances.max(axis=1) if each is many else chances[:, 1]
        assert ((low >= 0) & (low <= own + 1e-6) & (own - 1e-6 <= high) & (high <= 1)).all()
        widths.append((high - low).mean())
    assert widths[0] > 1.3 * widths[1] > 0.05


def test_a_far_number_or_date_widens_its_rows_interval_alone(cli):
    random = np.random.RandomState(0)
    size, days = random.uniform(20, 100, 150), random.randint(365, size=150)
    rows = pl.DataFrame({"size": size, "day": pl.Series(19_000 + days).cast(pl.Date)})
    values = 10 * size + days + 5 * random.randn(150)
    edge = pl.DataFrame({"size": [60.0, 101, 60], "day": pl.Series([19_100, 19_100, 19_365])})
    far = pl.DataFrame({"size": [60.0, 400, 60], "day": pl.Series([19_100, 19_100, 19_365 + 1456])})
    edge, far = (each.cast({"day": pl.Date}) for each in (edge, far))

    model = TabTransformerRegressor().fit(rows, values).model_
    (low, high), truth = model.predict_interval(far).T, [700, 4100, 600 + 365 + 1456]
    assert ((low < truth) & (truth < high)).all()
    assert model.predict(far)[1] == model.predict(edge)[1]
    np.testing.assert_allclose(model.predict_interval(edge)[0], [low[0], high[0]])
    model.save("model")
    far.write_parquet("far.parquet")
    warned = cli("predict", "model", "far.parquet", "o.csv", "--interval")[2]
    assert ("size: 1, such as 400" in warned, "day:" in warned) == (True, False)  # dates go on
    np.testing.assert_allclose(pl.read_csv("o.csv")["prediction_high"], high)

    for cuts in ([800], [600, 900]):
        model = TabTransformerClassifier().fit(rows, np.digitize(values, cuts)).model_
        near, wide = (np.diff(model.predict_interval(each))[:, 0] for each in (edge, far))
        assert wide[0] == pytest.approx(near[0])
        assert (wide[1:] > np.minimum(near[1:] + 0.1, 0.99)).all()


def test_other_heads_and_models_of_0_1_refuse_an_interval(backbone, cli):
    linear = TabTransformerClassifier(backbone, head="linear").fit(TRAIN, TRAIN["churned"]).model_
    with pytest.raises(UserError, match="has the linear head"):
        linear.predict_interval(ROWS)
    old = STORED / "binary-gp", STORED / "rows.parquet"
    status, _, errors = cli("predict", *old, "out.csv", "--interval")
    assert (status, "without the uncertainty" in errors, Path("out.csv").exists()) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("name", ["binary-gp", "multiclass-mlp", "regression-linear"])
def test_contributions_add_up_for_every_head_of_0_1(name):
    model, rows = load_model(STORED / name), pl.read_parquet(STORED / "rows.parquet")
    of_class = model.classes_[1] if len(model.classes_) > 2 else None
    parts = model.explain(rows, of_class)
    assert parts.columns == rows.columns  # the date is one of them
    assert (parts["churned"] == 0).all()
    if not len(model.classes_):
        score, base = model.predict(rows), model.base_value
    elif of_class is None:
        score, base = logit(model.predict_proba(rows)[:, model.target.positive]), model.base_value
    else:
        score, base = logit(model.predict_proba(rows)[:, 1]), model.base_value[of_class]
        with pytest.raises(UserError, match="Name the class"):
            model.explain(rows)
    np.testing.assert_allclose(base + parts.sum_horizontal(), score, atol=1e-6)
    np.testing.assert_allclose(model.explain(rows[3], of_class), parts[3], atol=1e-4)


@pytest.mark.parametrize("head", ["gp", "linear", "mlp"])
def test_contributions_are_near_shapley_values(backbone, head):
    classifier = TabTransformerClassifier(backbone, head=head, max_epochs=20)
    model = classifier.fit(TRAIN, unsure(TRAIN)).model_
    ids = frame_ids(ROWS, model.vocabulary)
    exact = shapley_values(model, ids[:30], ids[100:200])
    parts = model.explain(ROWS[:30])[model.vocabulary.names].to_numpy()
    assert np.corrcoef(parts.ravel(), exact.ravel())[0, 1] > (0.9 if head == "gp" else 0.8)


def test_a_text_is_one_column_and_pandas_keeps_its_index(backbone):
    rows = remarks(150).drop("churned")
    model = TabTransformerClassifier(backbone, text=["remark"]).fit(rows, rows["angry"]).model_
    frame = rows.drop("angry").to_pandas().iloc[::-1]
    parts = model.explain(frame)
    assert parts.index.equals(frame.index)
    assert parts.abs().mean().idxmax() == "remark"
    assert model.explain(frame[:0]).shape == (0, 6)


def test_predict_writes_bounds_and_reasons(model, cli):
    model.save("model")
    flags = "--interval", "--explain=2"
    assert cli("predict", "model", "rows.parquet", "out.parquet", *flags)[0] == 0
    written, parts = pl.read_parquet("out.parquet"), model.explain(ROWS[:50])
    bounds = written["probability_low", "probability_high"]
    np.testing.assert_allclose(bounds, model.predict_interval(ROWS[:50]), atol=1e-6)
    assert written.columns[-3:] == ["reason_2", "reason_2_value", "reason_2_effect"]
    for at, row in enumerate(written.iter_rows(named=True)):
        own, name = parts.row(at, named=True), row["reason_1"]
        assert abs(row["reason_1_effect"]) == pytest.approx(max(map(abs, own.values())), abs=1e-4)
        assert row["reason_1_effect"] == pytest.approx(own[name], abs=1e-4)
        assert row["reason_1_value"] == ROWS[name].cast(str)[at]
