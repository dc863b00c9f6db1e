"""How rows differ from those that a vocabulary was counted on.

The range is read off a feature's cuts and counts, which the vocabularies of every release have.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.data.values import Columns, as_series, as_text
from tabtransformer.features.kinds.base import DRIFT_BINS, Feature
from tabtransformer.features.kinds.numeric import CODES, LEVELS, Numeric
from tabtransformer.features.vocabulary import Vocabulary

NOTABLE_DISTANCE = 0.12  # the share of rows that would have to move, beyond what chance gives
LEAST_EMPTY_ROWS = 10
MOST_NAMED = 8
EMPTY = "so it has gone empty"
TAILS = (0.002, 0.01, 0.03)  # shares of the rows at each end of a column of numbers
LEAST_SORTED = 0.03  # a surplus of this share of all rows is not made up for by a slight shift


@dataclass
class Unseen:
    """Per column, the cells with a rare or unseen category, and one such value."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)  # values that meant missing in training

    def note(self, vocabulary: Vocabulary, columns: Columns, ids: np.ndarray) -> None:
        counts = vocabulary.count_unseen(ids)
        self.counts += counts
        self.marks |= vocabulary.marks_in(columns)
        for name in counts.keys() - self.examples.keys():
            row = int((ids[:, vocabulary.names.index(name)] == UNSEEN).argmax())
            self.examples[name] = as_text(as_series(columns[name][row : row + 1]), name).item()

    def add(self, later: "Unseen") -> None:
        self.counts += later.counts
        self.marks |= later.marks
        self.examples = later.examples | self.examples

    def lines(self, vocabulary: Vocabulary) -> Iterator[str]:
        features = {feature.name: feature for feature in vocabulary.features}
        for name, count in self.counts.most_common():
            yield f"{name}: {count:,}, {features[name].describe_unseen(self.examples[name])}"


def _starts(vocabulary: Vocabulary) -> np.ndarray:
    return np.cumsum([0, *(len(feature.id_counts) for feature in vocabulary.features)])


def count_ids(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Return how many rows hold each id, for all features end to end."""
    starts = _starts(vocabulary)
    return np.bincount((ids + starts[:-1]).ravel(), minlength=starts[-1])


def differences(
    vocabulary: Vocabulary, counts: np.ndarray, unseen: Unseen, are_new: bool = False
) -> dict[str, str]:
    """Describe each column in which the counted rows are spread much unlike the vocabulary's.

    Rows that `are_new` have later times as a matter of course.
    """
    read, found = set(vocabulary.columns), {}
    each = np.split(counts, _starts(vocabulary)[1:-1])
    for feature, own in zip(vocabulary.features, each, strict=True):
        if feature.name not in read or not (rows := own.sum()):
            continue
        expected, observed = feature.id_counts / feature.id_counts.sum(), own / rows
        blanks = f"is missing in {observed[MISSING]:.0%} of them, against {expected[MISSING]:.0%}"
        if own[MISSING] == rows >= LEAST_EMPTY_ROWS and expected[MISSING] ** rows < 1e-4:
            how = f"{blanks}, {EMPTY}"
        elif not _is_shifted(feature, own, only_blanks=are_new and feature.is_time):
            continue
        elif _blanks_decide(feature, expected, observed) or (are_new and feature.is_time):
            how = blanks
        else:
            how = feature.describe_shift(expected, observed, unseen.examples.get(feature.name))
        found[feature.name] = f"{feature.heading!r} {how}"
    return found


@dataclass(frozen=True)
class _OddFile:
    """A file that differs in one column."""

    uri: str
    how: str
    surplus: np.ndarray  # per fine bin, its rows beyond their due, in the bins where they heap
    clarity: float  # how far beyond chance that is


class FileDrift:
    """The differences of new rows, and of each of their files by itself.

    Where files are sorted by a column, each is unlike the whole in it, and in whatever goes with
    it. Then the other files lack the rows that one has too many of. None lacks a broken file's.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, starts = vocabulary, _starts(vocabulary)
        self.counts, self._files = np.zeros(starts[-1], np.int64), 0
        each = zip(vocabulary.features, starts, starts[1:], strict=False)
        self._features = {feature.name: (feature, slice(*ends)) for feature, *ends in each}
        self._odd: dict[str, list[_OddFile]] = defaultdict(list)

    def add(self, uri: str, counts: np.ndarray, unseen: Unseen, partition: Container[str]) -> None:
        """Take a whole file's `count_ids`. It has one value in each column of its `partition`."""
        for name, how in differences(self.vocabulary, counts, unseen, are_new=True).items():
            if name not in partition:
                self._odd[name].append(_OddFile(uri, how, *_heap(*self._binned(name, counts))))
        self.counts += counts
        self._files += 1

    def _binned(self, name: str, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the vocabulary's counts of a feature and these, in its fine bins."""
        feature, place = self._features[name]
        bins = _fine_bins(feature)
        return np.bincount(bins, feature.id_counts), np.bincount(bins, counts[place])

    def differences(self, unseen: Unseen) -> dict[str, str]:
        found = differences(self.vocabulary, self.counts, unseen, are_new=True)
        mostly_odd = {name for name, odd in self._odd.items() if len(odd) > self._files / 2}
        are_sorted = any(
            name in mostly_odd or _is_made_up_for(odd, *self._binned(name, self.counts))
            for name, odd in self._odd.items()
            if name not in found
        )
        for name, odd in self._odd.items():
            if are_sorted:
                odd = _unexplained(odd, *self._binned(name, self.counts), name in mostly_odd)
            if odd and len(odd) < self._files:
                others = f" and {len(odd) - 1:,} more files" * (len(odd) > 1)
                found[name] = f"{odd[0].how}, in {odd[0].uri}{others}"
        return found


def _fine_bins(feature: Feature) -> np.ndarray:
    """Return `drift_bins` with a number's tails apart: a wrong unit heaps rows at one end."""
    bins, held = feature.drift_bins(), feature.id_counts[FIRST_VALUE:]
    if not (feature.trends() and held.sum()):
        return bins
    below, above = (each.cumsum() / held.sum() for each in (held, held[::-1]))
    tails = np.searchsorted(TAILS, below) - np.searchsorted(TAILS, above)[::-1]
    return np.unique(bins + np.r_[[-len(TAILS)] * FIRST_VALUE, tails], return_inverse=True)[1]


def _heap(known: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, float]:
    """Return an `_OddFile`'s surplus and clarity."""
    due = (known + 0.5) / (known + 0.5).sum() * own.sum()
    order = (due / (own + 1e-9)).argsort(kind="stable")
    clarities = (own - due)[order].cumsum() / np.sqrt(due[order].cumsum())
    is_heaped = np.isin(np.arange(len(own)), order[: clarities.argmax() + 1])
    return (own - due) * is_heaped, float(clarities.max())


def _in_heap(
    file: _OddFile, known: np.ndarray, counts: np.ndarray, rows: int
) -> tuple[float, float, float]:
    """Return so many rows' due in a file's heap, the counts' surplus, and that of chance."""
    share = (known[is_heaped := file.surplus > 0].sum() + 1) / (known.sum() + 2)
    due = share * rows
    by_chance = 3 * np.sqrt(due * (1 - share) * (1 + rows / known.sum()))
    return due, counts[is_heaped].sum() - due, by_chance


def _is_made_up_for(odd: list[_OddFile], known: np.ndarray, whole: np.ndarray) -> bool:
    """Say whether the other files plainly lack the rows that the oddest has too many of."""
    file = max(odd, key=lambda file: file.clarity)
    _, surplus, by_chance = _in_heap(file, known, whole, whole.sum())
    own = file.surplus.sum()
    return bool(own - surplus > max(own / 2, by_chance, LEAST_SORTED * whole.sum()))


def _unexplained(
    odd: list[_OddFile], known: np.ndarray, whole: np.ndarray, is_sort_column: bool
) -> list[_OddFile]:
    """Return the files whose surplus all files together still have, the clearest first."""
    rows, found = whole.sum(), []
    for file in sorted(odd, key=lambda file: -file.clarity):
        due, surplus, by_chance = _in_heap(file, known, whole, rows)
        least = file.surplus.sum() / 2
        if EMPTY not in file.how:
            # Every file has a heap in the sort column, so a slight shift of the whole meets one.
            least = max(least, by_chance, due * is_sort_column)
        if surplus > least or (EMPTY in file.how and not is_sort_column):
            found.append(file)
            whole = whole - file.surplus
    return found


def indented(lines: Iterable[str]) -> str:
    """Return a few lines to follow a colon."""
    lines = list(lines)
    if len(lines) > MOST_NAMED:
        lines[MOST_NAMED:] = [f"and {len(lines) - MOST_NAMED} more"]
    return "".join(f"\n  {line}" for line in lines)


def _blanks_decide(feature: Feature, expected: np.ndarray, observed: np.ndarray) -> bool:
    return bool(np.abs(np.bincount(feature.drift_bins(), observed - expected)).argmax() == MISSING)


def _is_shifted(feature: Feature, own: np.ndarray, only_blanks: bool) -> bool:
    counts, bins = feature.id_counts, feature.drift_bins()
    if only_blanks:
        return _are_far_apart(counts, own, bins > MISSING)
    if _are_far_apart(counts, own, bins):
        return True
    # A column that is mostly zero or blank shows a new unit only in its other values.
    is_other = np.arange(len(counts)) != counts.argmax()
    counts, own = counts * is_other, own * is_other
    if not (feature.trends() and min(own.sum(), counts.sum())):
        return False
    bins = (counts.cumsum() - counts) * DRIFT_BINS // counts.sum()
    return bins.max() > 0 and _are_far_apart(counts, own, bins, 2 * NOTABLE_DISTANCE)


def _are_far_apart(
    counts: np.ndarray, own: np.ndarray, bins: np.ndarray, notable: float = NOTABLE_DISTANCE
) -> bool:
    theirs, ours = (np.bincount(bins, each / each.sum()) for each in (counts, own))
    deviations = np.sqrt(theirs * (1 - theirs).clip(min=0)).sum() / 2 + 0.8
    by_chance = deviations * np.sqrt(1 / own.sum() + 1 / counts.sum())
    return bool(np.abs(ours - theirs).sum() / 2 > notable + by_chance)


# A value is far if a table of RARITY times the rows would hardly hold one such, and if it lies at
# least LEAST_REACH times as far from the median as the known ones on its side.
RARITY, LEAST_REACH = 100, 1.5
TINY, MOST_EXCESS = 1e-300, 1e12  # they keep ratios finite


@dataclass(frozen=True)
class KnownRange:
    """Each pair is of the lower side and the upper one."""

    feature: Numeric
    middle: float
    middle_id: int
    ends: np.ndarray
    spans: np.ndarray  # from the middle to each end
    fences: np.ndarray  # a value outside them is far

    @classmethod
    @np.errstate(over="ignore")  # a fence may be infinite
    def of(cls, feature: Feature) -> Self | None:
        """A date's calendar parts and a text's directions have none. Nor do two values."""
        if not isinstance(feature, Numeric) or feature.name != feature.column:
            return None
        if len(feature.cuts) < 2:
            return None
        cuts, counts = np.array(feature.cuts), np.array(feature.counts)
        # A cut lies midway between two values, so a level of one value is no further out than this.
        ends = 2 * cuts[[0, -1]] - cuts[[1, -2]]
        values = np.r_[ends[0], (cuts[1:] + cuts[:-1]) / 2, ends[1]]
        at = int(counts.cumsum().searchsorted(counts.sum() / 2))
        sides = np.arange(at)[::-1], np.arange(at + 1, len(counts))
        tails = [_Tail(np.abs(values[side] - values[at]), counts[side]) for side in sides]
        # Where most rows hold the value at one end, that side is measured by the other.
        usual = min(tail.reached_by(tail.counts.sum() / 2) for tail in tails if len(tail.counts))
        spans = np.abs(ends - values[at]).clip(min=max(usual, TINY))
        reaches = spans * [max(LEAST_REACH, tail.growth(counts.sum())) for tail in tails]
        if cuts[0] < 0 < cuts[-1] and not feature.is_time:  # a refund may be as large as a bill
            reaches = reaches.clip(min=spans.max())
        fences = values[at] + reaches * [-1, 1]
        return cls(feature, float(values[at]), FIRST_VALUE + at, ends, spans, fences)

    @np.errstate(over="ignore")
    def excess(self, values: np.ndarray) -> np.ndarray:
        """Return how far each far value lies beyond its end, in spans. Any other gets 0."""
        is_far = (values < self.fences[0]) | (values > self.fences[1])
        if self.feature.cuts[0] > 0 and (is_below := values < min(self.ends[0], 0)).any():
            is_far |= is_below & np.isin(values, CODES)  # -1 is far from any amounts
        excess, side = np.zeros(len(values)), (values[is_far] > self.middle).astype(int)
        beyond = np.abs(values[is_far] - self.ends[side]) / self.spans[side]
        excess[is_far] = beyond.clip(LEAST_REACH - 1, MOST_EXCESS)
        return excess

    def describe(self, example: float) -> str:
        shown, cuts = self.feature.shown, self.feature.cuts
        return f"such as {shown(example)}, against about {shown(cuts[0])} to {shown(cuts[-1])}"


@dataclass(frozen=True)
class _Tail:
    """The levels on one side of the middle, from the inside out."""

    distances: np.ndarray
    counts: np.ndarray

    def reached_by(self, rows: float) -> float:
        return float(self.distances[::-1][self.counts[::-1].cumsum().searchsorted(rows)])

    def growth(self, all_rows: int) -> float:
        """Return how many times as far as the last level a rare value may lie.

        The tail is continued as a power law, which lighter tails stay within.
        """
        if (rows := self.counts.sum()) < 2:
            return 1.0
        # A last level with well over its share of the rows is one value, and none lies beyond it.
        last = 1 if self.counts[-1] > 2 * all_rows / LEVELS else self.counts[-1]
        inner = np.sqrt(last * max(rows, 4 * last))
        ratio = self.distances[-1] / max(self.reached_by(min(inner, rows)), TINY)
        return float(ratio ** (np.log(RARITY * last) / np.log(inner / last)))


@dataclass(frozen=True)
class FarCells:
    """Of one feature, in some rows."""

    place: int  # of the feature
    known: KnownRange
    rows: np.ndarray
    excess: np.ndarray
    example: float

    def among(self, rows: np.ndarray) -> Self:
        """Return those in some rows, which rise, numbered by their places there."""
        kept = np.isin(self.rows, rows)
        return replace(self, rows=rows.searchsorted(self.rows[kept]), excess=self.excess[kept])


def far_cells(vocabulary: Vocabulary, columns: Columns) -> Iterator[FarCells]:
    read = set(vocabulary.columns)
    for place, feature in enumerate(vocabulary.features):
        if feature.column in read and (known := KnownRange.of(feature)):
            values = feature.parse(vocabulary.cells_of(columns, feature.column), feature.column)
            if len(rows := np.flatnonzero(excess := known.excess(values))):
                yield FarCells(place, known, rows, excess[rows], float(values[rows[0]]))
