"""Rows that are later than all labeled ones get the level of an ordinary labeled time.

Within the labeled times, a column that counts up is a feature like any other: it takes up what
was special about each week. Beyond them it would carry the last weeks' luck on for ever.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
import torch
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
    clocks: list[int]  # its own place or, for a calendar part, that of its date
    later: list[list[int]]  # the ids there that show a row to be later
    ids: list[int]

    @property
    def _each(self) -> Iterator[tuple[int, int, list[int], int]]:
        return zip(self.places, self.clocks, self.later, self.ids, strict=True)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        scored = ids.copy()
        for place, clock, later, own in self._each:
            scored[np.isin(ids[:, clock], later), place] = own
        return scored

    def in_graph(self, ids: Tensor) -> Tensor:
        """Do the same in torch, for an export."""
        scored, places = ids, torch.arange(ids.shape[1])
        for place, clock, later, own in self._each:
            hits = (
                (ids[:, clock : clock + 1] == torch.tensor(later)).long().sum(dim=1, keepdim=True)
            )
            scored = torch.where((hits > 0) & (places == place), torch.tensor(own), scored)
        return scored

    @classmethod
    def chosen(
        cls,
        vocabulary: Vocabulary,
        columns: Collection[str],
        train: Examples,
        predict: Callable[[np.ndarray], np.ndarray],
        hinted: Collection[int] = (),
    ) -> Self | None:
        """Choose the labeled time that stands in for later ones; None if no feature counts up.

        It is the one that the model scores most ordinarily. As far as the labels show a lasting
        trend, it is nearer to the latest. The features at the `hinted` places keep their ids.
        """
        clocks, later, times = _later_ids(vocabulary, columns, train.ids, hinted)
        if not clocks:
            return None
        places, dated = list(clocks), np.flatnonzero(~np.isnan(times))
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
        own = list(clocks.values())
        return cls(places, own, [later[clock] for clock in own], stand_in.tolist())


def _later_ids(
    vocabulary: Vocabulary, columns: Collection[str], labeled: np.ndarray, hinted: Collection[int]
) -> tuple[dict[int, int], dict[int, list[int]], np.ndarray]:
    """Return each feature's clock, each clock's ids beyond the labeled rows, and those rows' times.

    Each column is its own clock: a row of a later week may have any date of birth.
    """
    later: dict[int, list[int]] = {}
    times: dict[str, tuple[int, np.ndarray]] = {}
    features = {at: each for at, each in enumerate(vocabulary.features) if at not in hinted}
    for place, feature in features.items():
        values = values_of(feature) if feature.column in columns else None
        if values is None or goes_round(feature):
            continue
        if np.isnan(own := values[labeled[:, place]]).all():
            continue
        # A number's highest level holds all later numbers too, and a later category is unseen.
        beyond = int(np.nanargmax(values)) if isinstance(feature, Numeric) else UNSEEN
        later[place] = sorted({beyond, *np.flatnonzero(values > np.nanmax(own)).tolist()})
        times[feature.column] = place, own
    clocks = {place: place for place in later}
    for place, feature in features.items():
        if isinstance(feature, Datetime) and feature.column in times and place not in later:
            clock, own = times[feature.column]
            if np.nanmax(own) - np.nanmin(own) < CYCLES[feature.calendar[1]]:
                clocks[place] = clock
    each = (own for _, own in times.values())
    return clocks, later, max(each, key=lambda own: len(np.unique(own)), default=labeled[:0])


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def _lasting(times: np.ndarray, misses: np.ndarray) -> float:
    """Return from 0 to 1 how surely the misses of a model with no level rise with time."""
    if not (np.ptp(times) and np.ptp(misses)):
        return 0.0
    z = np.corrcoef(scipy.stats.rankdata(times), misses)[0, 1] * np.sqrt(len(times))
    return float(1 - (DOUBT / max(z, DOUBT)) ** 4)
