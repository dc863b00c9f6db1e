"""A number's levels as its column goes on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.backbone.objectives import PretrainingModel, carry_over
from tabtransformer.features.kinds.levels import MOST_LEVELS, with_new_ranges
from tabtransformer.features.kinds.numeric import Histogram, Numeric
from tabtransformer.settings import ModelSettings, PretrainSettings


def counted(*parts):
    return Histogram().adding(np.concatenate(parts).astype(np.float64))


def number(values, has_typical=True):
    found = counted(values)
    return Numeric("x", "", 0, *found.levels(), typical=found.commonest() if has_typical else None)


def grown(feature, old, new, is_whole):
    found = counted(old, new) if is_whole else counted(new)
    return with_new_ranges(feature, found, None if is_whole else len(old) / len(new))


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("has_typical", [True, False])
@pytest.mark.parametrize(
    ("before", "later"),
    [
        (range(1, 40), range(40, 45)),
        (range(1, 40), [40]),
        ([10, 11, 12], [1, 2]),
        ([11, 12, 1], [2, 3]),
    ],
)
def test_each_new_week_or_month_gets_a_level_in_its_place(before, later, has_typical, is_whole):
    is_in_a_gap = min(before) < min(later) < max(before)
    has_typical |= is_in_a_gap and not is_whole  # or nothing tells where the old value lay
    old, new = np.repeat(before, 100), np.repeat(later, 100)
    after = grown(feature := number(old, has_typical), old, new, is_whole)
    every = np.array(sorted({*before, *later}), np.float64)
    ids = after.encode(every)
    assert ids.tolist() == list(range(FIRST_VALUE, FIRST_VALUE + len(every)))
    assert after.decode(ids).to_list() == every.tolist()
    assert (after.earlier_ids(feature)[ids] == feature.encode(every)).all()
    assert grown(after, old, new, is_whole).cuts == after.cuts
    if is_whole:
        assert after.counts == [100] * len(every)


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("rows", [200, 3000, 50_000])
def test_more_rows_of_the_same_kind_change_no_id(rows, is_whole):
    random = np.random.RandomState(rows)
    for draw in (random.lognormal, lambda size: random.zipf(2, size).clip(max=500)):
        for share in (0.05, 1, 5):
            old, new = draw(size=rows), draw(size=int(share * rows))
            for has_typical in (True, False):
                feature = number(old, has_typical)
                assert grown(feature, old, new, is_whole).cuts == feature.cuts


@pytest.mark.parametrize("is_whole", [True, False])
def test_three_years_of_instants_stay_bounded_and_fine(is_whole):
    random = np.random.RandomState(0)
    months = [1.7e9 + 2.6e6 * (at + random.rand(3000)) for at in range(36)]
    feature = number(months[0])
    for at in range(1, 36):
        old = np.concatenate(months[:at]) if is_whole else months[0]
        after = grown(feature, old, months[at], is_whole)
        assert len(after.counts) <= MOST_LEVELS
        assert len(np.unique(after.encode(months[at]))) >= 20
        assert (after.encode(after.typical_values) == np.arange(len(after.counts)) + 2).all()
        if len(after.counts) > len(feature.counts):  # none were merged
            assert (after.encode(old) == feature.encode(old)).mean() > 0.999
        feature = after
    middle = feature.normal_scores[feature.encode(np.array([1.7e9 + 2.6e6 * 18]))]
    assert abs(middle) < 0.1


def test_a_network_starts_with_each_old_value_much_as_it_was():
    old, new = np.repeat(np.arange(10, 50), 100), np.repeat([8, 9, *range(50, 64)], 100)
    after = grown(feature := number(old), old, new, is_whole=True)
    settings = ModelSettings(layers=1)
    first, second = (
        PretrainingModel([own.spec(settings)], settings, PretrainSettings(), seed)
        for seed, own in enumerate((feature, after))
    )
    ((_, (_, bias)),) = first.objectives["mlm"].heads()
    with torch.no_grad():
        bias[0, 1:41] = torch.arange(10, 50)  # each class's own value
    carry_over(first, second, [0], [after.earlier_ids(feature)])
    values = np.arange(10.0, 50)
    before, now = (
        model.encoders.members["mlm"].embedding(torch.tensor(own.encode(values))[:, None])[:, 0]
        for model, own in ((first, feature), (second, after))
    )
    assert torch.cosine_similarity(before, now).mean() > 0.8
    ((_, (_, bias)),) = second.objectives["mlm"].heads()
    classes = second.objectives["mlm"].token_of(torch.tensor(after.encode(values))[:, None])
    np.testing.assert_allclose(bias[0, classes[:, 0]].detach(), values, atol=1.5)


def test_a_range_that_was_learned_by_mistake_goes_with_its_rows():
    prices = np.random.RandomState(0).lognormal(size=2000)
    mistaken = grown(feature := number(prices[:1000]), prices[:1000], 1000 * prices[1000:], True)
    assert mistaken.cuts[-1] > 1000
    corrected = with_new_ranges(mistaken, counted(prices), None)
    assert corrected.cuts[-1] < prices.max()
    assert (corrected.encode(prices[:1000]) == feature.encode(prices[:1000])).all()


def test_a_column_that_was_empty_gets_its_first_levels():
    empty = replace(number([1]), counts=[], typical=[], missing=5)
    after = with_new_ranges(empty, counted([1, 2, np.nan]), None)
    assert (after.counts, after.earlier_ids(empty).tolist()) == ([1, 1], [0, 1, 0, 0])
