from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.backbone.distributed import share_of
from tabtransformer.backbone.ids import MISSING, UNSEEN
from tabtransformer.backbone.objectives import (
    RANGE,
    MaskedLanguageModelling,
    Noise,
    ReplacedTokenDetection,
    Share,
    choose_masked,
)
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.pretrain.stage import predictability
from tabtransformer.settings import PAPER, PretrainSettings
from tests.support import (
    SMALL,
    SMALL_PAPER,
    categorical_spec,
    id_table,
    new_learner,
    train,
    vocabulary_of,
)

RECIPES = {
    "default": (SMALL, PretrainSettings(steps=250, batch_size=128, corruption_rate=0.3)),
    "paper": (
        SMALL_PAPER,
        replace(PretrainSettings(**PAPER["pretrain"]), steps=400, batch_size=128),
    ),
}


def loss_over_guessing(recipe, dependent):
    """Return, per objective, the held-out loss over that of guessing by frequency."""
    model, settings = RECIPES[recipe]
    ids, columns = id_table(40_000, dependent)
    learner = new_learner(columns, replace(settings, objective="both"), model)
    last = train(learner, ids[4000:], held_out=ids[:4000])[settings.steps]
    return [last[f"{n}_held_out_loss"] / last[f"{n}_frequency_loss"] for n in ("mlm", "rtd")]


@pytest.mark.parametrize("recipe", RECIPES)
def test_both_objectives_learn_a_planted_dependency(recipe):
    assert max(loss_over_guessing(recipe, dependent=True)) < 0.7


@pytest.mark.parametrize("recipe", RECIPES)
def test_neither_objective_beats_frequency_on_independent_columns(recipe):
    assert loss_over_guessing(recipe, dependent=False) == pytest.approx([1.005, 1.005], abs=0.008)


@pytest.mark.parametrize(
    ("model", "pretrain"),
    [
        ({}, {}),
        ({}, {"corruption": "static"}),
        ({}, {"rtd_head": "shared"}),
        ({"column_id_added": True}, {}),
    ],
)
def test_each_ablation_learns_which_columns_predict_each_other(model, pretrain):
    first, apart = np.random.RandomState(0).randint(40, size=(2, 6000))
    rows = pl.DataFrame({"a": first, "b": apart % 5, "c": first % 4, "d": first % 2}).cast(str)
    rows = rows.with_columns(distinct=np.arange(6000) ** 0.5)  # identical rows share static noise
    vocabulary, settings = (
        vocabulary_of(rows),
        PretrainSettings(steps=300, corruption_rate=0.3, **pretrain),
    )
    ids = frame_ids(rows, vocabulary)
    learner = new_learner(vocabulary.specs(SMALL), settings, replace(SMALL, **model))
    train(learner, ids[1000:])
    for shares in predictability(learner.model, vocabulary, ids[:1000]).values():
        assert abs(shares["b"]) < 0.05
        assert min(shares["c"], shares["d"]) > 0.1


def test_static_corruption_follows_the_row_and_not_its_step_or_place():
    ids, share = torch.tensor(id_table(3000, dependent=False)[0]).long(), Share(0, 3000, 3000)
    draws = Noise(0, 0, static=True).per_cell("mask", ids, share)
    assert draws.equal(Noise(0, 7, static=True).per_cell("mask", ids.flip(0), share).flip(0))
    assert len(draws.unique(dim=0)) == len(ids.unique(dim=0))
    assert ((draws / RANGE).T.corrcoef() - torch.eye(4)).abs().max() < 0.1


def test_guessing_by_frequency_scores_the_entropy():
    ids, columns = id_table(20_000, dependent=False)
    ids, columns = torch.tensor(ids[:, :1]), columns[:1]
    chances = np.array(columns[0].counts[2:]) / len(ids)
    replaced = 0.3 * (1 - chances)
    expected = [
        -(chances * np.log(chances)).sum(),
        -(chances * (replaced * np.log(replaced) + (1 - replaced) * np.log1p(-replaced))).sum(),
    ]
    guessed = new_learner(columns, PretrainSettings(corruption_rate=0.3)).evaluate(ids, guess=True)
    assert guessed == pytest.approx(expected, rel=0.02)


@given(st.integers(5, 300), st.integers(1, 5), st.floats(0.01, 0.5), st.integers(0, 99))
def test_workers_together_mask_a_fixed_number_of_cells_as_one_would(rows, workers, rate, step):
    def masked_cells(share):
        ids = torch.zeros(share.stop - share.start, 3, dtype=torch.long)
        chosen, _ = choose_masked(ids, share, Noise(0, step), rate)
        return [
            (share.start + row, column)
            for run in chosen.tolist()
            for column, row in enumerate(run)
            if 0 <= row < len(ids)
        ]

    alone = masked_cells(Share(0, rows, rows))
    together = [c for rank in range(workers) for c in masked_cells(share_of(rows, rank, workers))]
    assert sorted(together) == sorted(alone)
    assert len(set(alone)) == 3 * max(1, round(rate * rows))


def test_noise_is_uniform_and_fresh_for_each_step_seed_and_purpose():
    like = torch.zeros(1)
    cases = [(0, 0, "a"), (0, 1, "a"), (1, 0, "a"), (0, 0, "b")]
    draws = [Noise(seed, step).draw(why, 0, 10_000, 3, like) / RANGE for seed, step, why in cases]
    series = torch.cat(draws, dim=1).T
    assert (series.corrcoef() - torch.eye(12)).abs().max() < 0.04
    assert (series.histc(10, 0, 1) / series.numel() - 0.1).abs().max() < 0.004


@pytest.mark.parametrize(
    ("replacement", "expected"), [("frequency", [0.06, 0.03]), ("uniform", [0.1, 0.1])]
)
def test_replacements_come_from_the_cells_own_column(replacement, expected):
    columns = [categorical_spec((0, 0, 70, 20, 10)), categorical_spec((0, 0, 9))]
    ids, share = torch.full((50_000, 2), 2), Share(0, 50_000, 50_000)
    objective = ReplacedTokenDetection(
        columns, 4, PretrainSettings(replacement=replacement, corruption_rate=0.3)
    )
    corrupted = objective.corrupt(ids, ids, share, Noise(0, 0))
    shares = (corrupted[:, 0].bincount() / len(ids)).tolist()
    assert shares == pytest.approx([0, 0, 1 - sum(expected), *expected], abs=0.005)
    assert (corrupted[:, 1] == 2).all()


def test_small_columns_are_not_padded_to_a_large_one():
    columns = [categorical_spec((1,) * size) for size in (5, 9, 10_000, 7)]
    groups = MaskedLanguageModelling(columns, SMALL, 0.3).groups
    assert [tuple(group.weight.shape) for group in groups] == [(3, 16, 9), (1, 16, 1024)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_missing_and_unseen_are_trained_though_no_row_has_them(recipe):
    ids, columns = id_table(2000, dependent=True)
    settings = PretrainSettings(steps=30, weight_decay=0)
    learner = new_learner(columns, settings, RECIPES[recipe][0])
    embeddings = [encoder.embedding for encoder in learner.model.encoders.members.values()]
    before = [embedding.table.detach().clone() for embedding in embeddings]
    train(learner, ids)
    for embedding, initial in zip(embeddings, before, strict=True):
        rows = embedding.row_of(torch.tensor([[MISSING], [UNSEEN]]))
        assert (embedding.table[rows] != initial[rows]).any(dim=-1).all()
