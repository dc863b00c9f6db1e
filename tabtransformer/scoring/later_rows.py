"""Rows that are later than all labeled ones get the level of an ordinary labeled time.

Within the labeled times, a column that counts up is a feature like any other: it takes up what
was special about each week. Beyond them it would carry the last weeks' luck on for ever.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from tabtransformer.backbone.ids import UNSEEN
from tabtransformer.features.counting import YEAR, goes_round, values_of
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import Examples

TIMES, COMPARED_ROWS, JUDGED_ROWS = 12, 64, 2000
# A trend must show before the latest rows, or a burst at the end would pass for one.
EARLIER_SHARE = 0.75
DOUBT = 1.5  # in standard errors. A trend that is less clear counts for nothing
# In labels of a shorter span, a calendar part does not come round, and only counts up too.
CYCLES = {"month": YEAR, "day": 28 * 86_400, "weekday": 6 * 86_400, "hour": 23 * 3600}


@dataclass(frozen=True)
class StandIn:
    """The ids that later rows get in the features that count up. Each list has one per feature."""

    places: list[int]
    later: list[list[int]]  # the ids that show a row to be later
    ids: list[int]

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        is_later = np.zeros(len(ids), dtype=bool)
        for place, later in zip(self.places, self.later, strict=True):
            is_later |= np.isin(ids[:, place], later)
        ids = ids.copy()
        ids[np.flatnonzero(is_later)[:, None], self.places] = self.ids
        return ids

    def in_graph(self, ids: Tensor) -> Tensor:
        """Do the same in torch, for an export."""
        each = zip(self.places, self.later, strict=True)
        hits = [ids[:, at : at + 1] == torch.tensor(later) for at, later in each if later]
        is_later = torch.cat(hits, dim=1).long().sum(dim=1, keepdim=True) > 0
        own = dict(zip(self.places, self.ids, strict=True))
        row = torch.tensor([own.get(place, -1) for place in range(ids.shape[1])])
        return torch.where(is_later & (row >= 0), row, ids)

    @classmethod
    def chosen(
        cls,
        vocabulary: Vocabulary,
        columns: Collection[str],
        train: Examples,
        predict: Callable[[np.ndarray], np.ndarray],
    ) -> Self | None:
        """Choose the labeled time that stands in for later ones; None if no feature counts up.

        It is the one that the model scores most ordinarily. As far as the labels show a lasting
        trend, it is nearer to the latest.
        """
        later, times = _later_ids(vocabulary, columns, train.ids)
        if not later:
            return None
        places, dated = list(later), np.flatnonzero(~np.isnan(times))
        dated = dated[times[dated].argsort(kind="stable")]
        options = train.ids[_spread(dated, TIMES)][:, places]

        def at(option: np.ndarray, rows: np.ndarray) -> np.ndarray:
            ids = train.ids[rows]
            ids[:, places] = option
            return predict(ids).reshape(len(rows), -1)

        scores = np.stack([at(option, _spread(dated, COMPARED_ROWS)) for option in options])

        def nearest(wanted: np.ndarray) -> np.ndarray:
            return options[np.square(scores - wanted).sum(axis=(1, 2)).argmin()]

        usual, rows = np.median(scores, axis=0), _spread(dated, JUDGED_ROWS)
        rows = rows[times[rows] <= np.quantile(times[rows], EARLIER_SHARE, method="lower")]
        labels, rise = train.labels[rows], scores[-1] - usual
        truth = labels[:, None] if train.is_regression else np.eye(rise.shape[1])[labels]
        misses = (truth - at(nearest(usual), rows)) @ rise.mean(axis=0)
        stand_in = nearest(usual + _lasting(times[rows], misses) * rise)
        return cls(places, list(later.values()), stand_in.tolist())


def _later_ids(
    vocabulary: Vocabulary, columns: Collection[str], labeled: np.ndarray
) -> tuple[dict[int, list[int]], np.ndarray]:
    """Return by feature the ids that are later than the labeled rows, and those rows' times."""
    later: dict[int, list[int]] = {}
    clocks: dict[str, np.ndarray] = {}
    for place, feature in enumerate(vocabulary.features):
        values = values_of(feature) if feature.column in columns else None
        if values is None or goes_round(feature):
            continue
        if np.isnan(own := values[labeled[:, place]]).all():
            continue
        # A number's highest level holds all later numbers too, and a later category is unseen.
        beyond = int(np.nanargmax(values)) if isinstance(feature, Numeric) else UNSEEN
        later[place] = sorted({beyond, *np.flatnonzero(values > np.nanmax(own)).tolist()})
        clocks[feature.column] = own
    for place, feature in enumerate(vocabulary.features):
        if isinstance(feature, Datetime) and feature.column in clocks and place not in later:
            own = clocks[feature.column]
            if np.nanmax(own) - np.nanmin(own) < CYCLES[feature.calendar[1]]:
                later[place] = []
    return later, max(clocks.values(), key=lambda own: len(np.unique(own)), default=labeled[:0])


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def _lasting(times: np.ndarray, misses: np.ndarray) -> float:
    """Return from 0 to 1 how surely the misses of a model with no level rise with time."""
    if not (np.ptp(times) and np.ptp(misses)):
        return 0.0
    z = np.corrcoef(rankdata(times), misses)[0, 1] * np.sqrt(len(times))
    return float(1 - (DOUBT / max(z, DOUBT)) ** 4)
