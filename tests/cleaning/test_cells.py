"""What a backbone says of single cells, on a table whose rules are known."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from benchmarks.cleaning import product
from tabtransformer import load_backbone
from tabtransformer.cleaning.audit import USUAL_RATE, Audit
from tabtransformer.cleaning.calibration import calibrated
from tabtransformer.cleaning.imputation import Imputation
from tabtransformer.data.arrays import frame_columns
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning import in_memory
from tabtransformer.settings import PretrainSettings
from tests.support import ROOT, SMALL, vocabulary_of

CITIES = np.array(["Hamburg", "Lisbon", "Toronto", "Nairobi", "Santiago", "Osaka"])


def sales(count, seed):
    """The city decides the country. Trade is rare, and pays hundreds of times as much."""
    random = np.random.RandomState(seed)
    city, is_trade = random.randint(6, size=count), random.rand(count) < 0.01
    size = random.randn(count)
    return pl.DataFrame(
        {
            "city": CITIES[city],
            "country": np.array(["DE", "PT", "CA", "KE", "CL", "JP"])[city],
            "segment": np.where(is_trade, "trade", "retail"),
            "price": (np.exp(3 + 0.3 * random.randn(count)) * np.where(is_trade, 500, 1)).round(2),
            "size": size.round(3),
            "weight": (size + 0.3 * random.randn(count)).round(3),
            "till": [f"t{each}" for each in random.zipf(1.5, count) % 200],
        }
    )


def pretrained(rows, steps=1500):
    vocabulary, settings = vocabulary_of(rows), PretrainSettings(steps=steps, batch_size=128)
    return in_memory.pretrained(
        vocabulary, frame_ids(rows, vocabulary), "default", SMALL, settings, 0
    )


@pytest.fixture(scope="module")
def backbone():
    return pretrained(sales(6000, 0))


NEW = sales(1500, 1)


def changed(rows, name, places, values):
    return rows.with_columns(rows[name].clone().scatter(places, values))


def filled(backbone, rows, name):
    rows = rows.with_columns(pl.lit(None, rows[name].dtype).alias(name))
    return Imputation(backbone).fill(frame_ids(rows, backbone.vocabulary), [name])[name]


def test_a_gap_gets_what_its_row_implies_with_honest_certainty(backbone):
    country = filled(backbone, NEW, "country")
    assert country.values.equals(NEW["country"])
    assert country.certainty["probability"].min() > 0.9
    till = filled(backbone, NEW, "till")
    assert till.certainty["probability"].mean() == pytest.approx(
        (till.values == NEW["till"]).mean(), abs=0.05
    )
    weight = filled(backbone, NEW, "weight")
    assert (
        weight.values - NEW["weight"]
    ).std() < 0.45  # the noise is 0.3, and the column's spread 1
    assert 0.86 < NEW["weight"].is_between(*weight.certainty.values()).mean() < 0.96


def test_draws_vary_as_the_rows_do_and_fit_each_other(backbone):
    empty = np.zeros((3000, len(backbone.vocabulary.names)), np.int32)
    imputation = Imputation(backbone)
    drawn = imputation.draw(empty, imputation.columns, np.arange(3000, dtype=np.uint64))
    rows = pl.DataFrame({name: own.values for name, own in drawn.items()})
    assert len(rows.join(NEW, ["city", "country"], "semi")) > 0.9 * len(rows)
    assert rows["city"].n_unique() == 6
    assert rows["size"].std() == pytest.approx(1, abs=0.15)
    assert rows.select(pl.corr("size", "weight")).item() > 0.7


@pytest.mark.parametrize(
    ("name", "spoil", "fault"),
    [
        ("city", lambda city: city[:2] + "x" + city[3:], "typo"),
        ("city", str.upper, "typo"),
        ("price", lambda price: round(price * 100), "100 times too large"),
        ("price", lambda price: price / 100, "100 times too small"),
        ("size", lambda size: -7.7e9, "out of range"),
    ],
)
def test_each_kind_of_fault_is_listed_and_named(backbone, name, spoil, fault):
    places = (NEW["segment"] == "retail").arg_true()[:20].to_numpy()
    rows = changed(NEW, name, places, [spoil(each) for each in NEW[name][places]])
    chances, found = product.audited(backbone, rows)
    assert (chances[places, rows.get_column_index(name)] > 0.5).all()
    assert set(found.faults[name][places]) == {fault}
    assert fault == "out of range" or found.expected[name][places].equals(NEW[name][places])


def test_two_cells_that_contradict_each_other_share_the_blame(backbone):
    other = "JP" if NEW["country"][0] != "JP" else "DE"
    scores = backbone.audit(changed(NEW[:1], "country", 0, other))
    assert 0.5 < scores["city"].item() + scores["country"].item() <= 1.05


def test_rare_but_consistent_cells_are_not_listed(backbone):
    assert product.listed_share(backbone, NEW) < 0.001
    assert backbone.audit(NEW.filter(segment="trade"))["price"].max() < 0.5


def test_next_months_values_are_no_faults_but_a_typo_among_them_is(backbone):
    later = NEW.with_columns(
        pl.col("size") + 1000,
        city=pl.when(pl.col("country") == "DE").then(pl.lit("Homburg")).otherwise("city"),
    )
    chances, found = product.audited(backbone, changed(later, "city", 0, "Torontp"))
    assert (chances > 0.5).mean() < 0.001
    assert (found.faults["city"][0], found.expected["city"][0]) == ("typo", "Toronto")


def test_a_few_numbers_have_a_range_and_a_rare_neighbour_is_no_typo():
    random = np.random.RandomState(0)
    lands = random.choice(["Ireland", "Wales", "Iceland"], 3000, p=[0.7, 0.295, 0.005])
    rows = pl.DataFrame({"land": lands, "stars": random.randint(1, 6, 3000), "month": "2026-10"})
    rows = changed(rows, "month", np.arange(1000), "2026-09")
    new = pl.DataFrame({"land": "Iceland", "stars": [6, 99, -999], "month": "2026-11"})
    scores = pretrained(rows, 50).audit(new)
    assert (scores.to_numpy() > 0.5).tolist() == [
        [False, own, False] for own in (False, True, True)
    ]


def test_a_rows_chances_depend_on_no_other_row(backbone):
    rows = changed(changed(NEW[:300], "city", [3, 9], ["Osakx", "Osaka"]), "weight", [3, 5], 9.0)
    alone = pl.concat(backbone.audit(rows[at : at + 1]) for at in range(12))
    np.testing.assert_allclose(alone, backbone.audit(rows)[:12], atol=1e-5)


def test_the_rate_of_swaps_is_estimated_also_if_the_backbone_was_trained_on_them(backbone):
    rows, random = sales(4000, 2), np.random.RandomState(0)
    dirty = rows.with_columns(
        pl.when(pl.Series(random.rand(4000) < 0.02))
        .then(own.shuffle(at))
        .otherwise(own)
        .alias(own.name)
        for at, own in enumerate(rows)
    )

    def rate(own, rows):
        given = frame_ids(rows, own.vocabulary), frame_columns(rows, rows.columns)
        return Audit(own).survey(*given).rates["country"]

    assert rate(backbone, rows) == pytest.approx(USUAL_RATE, abs=0.005)
    assert rate(backbone, dirty) > 3 * USUAL_RATE
    assert rate(pretrained(dirty), dirty) > 3 * USUAL_RATE


def test_an_overconfident_backbone_is_tempered_by_held_out_rows(backbone):
    sharp = {k: 4 * own if k.startswith("mlm.") else own for k, own in backbone.objectives.items()}
    sure = replace(backbone, objectives=sharp)
    tempered = replace(sure, objectives=calibrated(sure, frame_ids(sales(500, 3), sure.vocabulary)))
    before, after = (
        NEW["weight"].is_between(*filled(own, NEW, "weight").certainty.values()).mean()
        for own in (sure, tempered)
    )
    assert before < 0.75
    assert 0.85 < after < 0.95


def test_the_record_says_what_can_be_restored(backbone):
    restored = backbone.pretraining["restored"]
    assert restored["country"]["guess"] < 0.3 < 0.75 < restored["country"]["backbone"]
    assert restored["till"]["backbone"] == pytest.approx(restored["till"]["guess"], abs=0.02)
    assert restored["weight"]["backbone"] < 0.7 * restored["weight"]["guess"]


def test_compact_embeddings_keep_the_distances_and_are_stored(backbone, tmp_path):
    whole, compact = (torch.tensor(backbone.embed(NEW[:200], width=n)) for n in (None, 32))
    assert compact.shape == (200, 32)
    assert np.corrcoef(torch.pdist(whole), torch.pdist(compact))[0, 1] > 0.97
    backbone.save(tmp_path)
    again = load_backbone(tmp_path).embed(NEW[:7], width=8)
    np.testing.assert_allclose(again, compact[:7, :8], atol=1e-4)
    with pytest.raises(UserError, match="from 1 to 224"):
        backbone.embed(NEW, width=225)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_stored_backbone_gives_compact_embeddings(release, cli, tmp_path):
    folder = ROOT / "tests/stored" / release
    given = folder / "backbone", folder / "rows.parquet", tmp_path / "out.parquet"
    assert cli("embed", *given, "--width=6")[0] == 0
    expected = load_backbone(given[0]).embed(pl.read_parquet(given[1]), width=6)
    np.testing.assert_allclose(pl.read_parquet(given[2])["embedding"], expected, atol=1e-4)
    assert expected.std(axis=0).min() > 0
