"""How rows differ from those that a vocabulary was counted on.

It finds unseen categories, columns whose spread has shifted, and numbers far beyond the known ones.
It needs only a feature's counts per id, so any column kind works; numbers get finer checks. A
time, such as a week or a date, is expected to go on.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.data.values import Columns, as_series, as_text
from tabtransformer.features.counting import furthest, goes_round, is_time, value_of, values_of
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.numeric import CODES, LEVELS, Numeric
from tabtransformer.features.vocabulary import Vocabulary

DRIFT_BINS = 10
NOTABLE_DISTANCE = 0.12  # the share of rows that would have to move, beyond what chance gives
LEAST_EMPTY_ROWS = 10
MOST_NAMED = 8
HEAPED, HEAP_SAMPLE = 0.002, 15  # a surplus of rows at one end; how many of those are read
EMPTY = "so it has gone empty"
TAILS = (0.002, 0.01, 0.03)  # shares of the rows at each end of a column of numbers
LEAST_SORTED = 0.03  # a surplus of this share of all rows is not made up for by a slight shift
# A value is far if a table of RARITY times the rows would hardly hold one such, and if it lies at
# least LEAST_REACH times as far from the median as the known ones on its side.
RARITY, LEAST_REACH = 100, 1.5
TINY, MOST_EXCESS = 1e-300, 1e12  # they keep ratios finite


@dataclass
class Unseen:
    """What ids do not show: per column, the rare or unseen categories and the numbers at an end."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)  # values that meant missing in training
    # By name and level, where rows heap at an end of a number: how many, and their median.
    ends: dict[tuple[str, int], tuple[int, float]] = field(default_factory=dict)

    def note(self, vocabulary: Vocabulary, columns: Columns, ids: np.ndarray) -> None:
        """Take in a batch of cells with their ids."""
        self.marks |= vocabulary.marks_in(columns)
        roles, is_unseen = vocabulary.roles, ids == UNSEEN
        for place in np.flatnonzero(is_unseen.any(axis=0)):
            feature, rows = vocabulary.features[place], np.flatnonzero(is_unseen[:, place])
            if roles[feature.column] != feature.role:  # a new text is understood by its words
                continue
            self.counts[feature.name] += len(rows)
            if feature.name not in self.examples:
                cell = as_series(columns[feature.column][rows[0] : rows[0] + 1])
                self.examples[feature.name] = as_text(cell, feature.name).item()
        for feature, cells in zip(vocabulary.features, ids.T, strict=True):
            if isinstance(feature, Numeric) and values_of(feature) is not None:
                self._note_ends(feature, columns, cells)

    def _note_ends(self, feature: Numeric, columns: Columns, ids: np.ndarray) -> None:
        for level in (0, len(feature.counts) - 1):
            rows, key = np.flatnonzero(ids == FIRST_VALUE + level), (feature.name, level)
            due = len(ids) * (feature.counts[level] / feature.id_counts.sum() + HEAPED)
            if len(rows) > max(due, self.ends.get(key, (0, 0))[0]):
                some = as_series(columns[feature.column])[rows[:: 1 + len(rows) // HEAP_SAMPLE]]
                values = np.sort(feature.parse(some, feature.column))
                self.ends[key] = len(rows), float(values[len(values) // 2])

    def add(self, later: "Unseen") -> None:
        self.ends |= {k: own for k, own in later.ends.items() if own > self.ends.get(k, (0, 0))}
        self.counts += later.counts
        self.marks |= later.marks
        self.examples = later.examples | self.examples

    def example(self, feature: Numeric, level: int) -> float:
        """Return a number that the rows hold at a level, or one like it."""
        return self.ends.get((feature.name, level), (0, feature.typical_values[level]))[1]

    def lines(self, vocabulary: Vocabulary) -> Iterator[str]:
        features = {feature.name: feature for feature in vocabulary.features}
        for name, count in self.counts.most_common():
            yield f"{name}: {count:,}, {_describe_unseen(features[name], self.examples[name])}"


def _describe_unseen(feature: Feature, example: str) -> str:
    text = f"such as {example[:40]!r}"
    if isinstance(feature, Categorical) and (known := feature.respelled(example)):
        text += f": the model knows {known!r}, so check letter case, spaces and leading zeros"
    return text


def indented(lines: Iterable[str]) -> str:
    """Return the first few lines, indented, to follow a colon in a message."""
    lines = list(lines)
    if len(lines) > MOST_NAMED:
        lines[MOST_NAMED:] = [f"and {len(lines) - MOST_NAMED} more"]
    return "".join(f"\n  {line}" for line in lines)


# Columns whose spread has shifted


def count_ids(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Return how many rows hold each id, for all features end to end."""
    starts = _starts(vocabulary)
    return np.bincount((ids + starts[:-1]).ravel(), minlength=starts[-1])


class Shift(NamedTuple):
    """How a column has drifted."""

    size: float  # the share of the rows that would have to change
    words: str  # they follow the column's name, with a size and an example


def differences(
    vocabulary: Vocabulary,
    counts: np.ndarray,
    unseen: Unseen,
    are_new: bool = False,
    counting: Container[str] = (),
) -> dict[str, str]:
    """Describe, by name, each column whose `count_ids` are spread much unlike the vocabulary's.

    Rows that `are_new` are expected to have later times. Others may be of any stretch of the
    `counting` columns.
    """
    read, found = set(vocabulary.columns), {}
    each = np.split(counts, _starts(vocabulary)[1:-1])
    for feature, own in zip(vocabulary.features, each, strict=True):
        if feature.name in read and (
            shift := shift_of(feature, feature.id_counts, own, unseen, are_new, counting)
        ):
            found[feature.name] = f"{feature.heading!r} {shift.words}"
    return found


def shift_of(
    feature: Feature,
    known: np.ndarray,
    own: np.ndarray,
    unseen: Unseen,
    are_new: bool,
    counting: Container[str],
) -> Shift | None:
    """Compare some rows' counts of a feature's ids with the `known`; None if they are alike."""
    if not ((rows := own.sum()) and known.sum()):
        return None
    expected, observed = known / known.sum(), own / rows
    blanks = Shift(
        abs(observed - expected)[MISSING],
        f"is missing {_shares(observed[MISSING], expected[MISSING])}",
    )
    if own[MISSING] == rows >= LEAST_EMPTY_ROWS and expected[MISSING] ** rows < 1e-4:
        return blanks._replace(words=f"{blanks.words}, {EMPTY}")
    if _counts_up(feature, counting) if are_new else feature.column in counting:
        if _are_far_apart(known, own, _bins(feature) > MISSING):
            return blanks
        if values_of(feature) is not None:
            return _jump(feature, known, own, unseen, are_new and not goes_round(feature))
    if are_new and isinstance(feature, Datetime):  # a time of day
        return blanks if _are_far_apart(known, own, _bins(feature) > MISSING) else None
    if not _is_shifted(feature, known, own):
        return None
    by_bin = np.abs(np.bincount(_bins(feature), observed - expected))
    if by_bin.argmax() == MISSING:
        return blanks
    shift = _describe_shift(feature, expected, observed, unseen)
    if (size := by_bin.sum() / 2) > 2 * shift.size:  # no one value says how far it goes
        return Shift(size, f"{shift.words}, and {size:.0%} of them would have to change")
    return shift._replace(size=max(size, shift.size))


def _counts_up(feature: Feature, counting: Container[str]) -> bool:
    return is_time(feature) or (feature.name in counting and values_of(feature) is not None)


def _jump(
    feature: Feature, known: np.ndarray, own: np.ndarray, unseen: Unseen, must_go_on: bool
) -> Shift | None:
    """Describe a time that has another unit or, if it `must_go_on`, that has gone back."""
    values, rows = values_of(feature), own.sum()
    assert values is not None
    expected, observed = known / known.sum(), own / rows
    by_chance = 1.6 * np.sqrt(1 / rows + 1 / known.sum())  # Kolmogorov's bound, at 99%
    if isinstance(feature, Numeric):
        last = int(np.nanargmax(values))
        beyond = unseen.example(feature, last - FIRST_VALUE)
    else:
        assert isinstance(feature, Categorical)
        last, example = UNSEEN, unseen.examples.get(feature.name)
        values[UNSEEN] = beyond = value_of(example, feature.values[0]) if example else -np.inf
    is_heaped = observed[last] - expected[last] > NOTABLE_DISTANCE + by_chance
    if is_heaped and not beyond <= furthest(feature):
        latest = _shown(feature, int(np.nanargmax(values[FIRST_VALUE:])) + FIRST_VALUE, Unseen())
        return Shift(
            observed[last] - expected[last],
            f"has another unit or spelling in about {observed[last]:.0%} of them, such as "
            f"{_shown(feature, last, unseen)} where it had reached {latest}",
        )
    order = np.flatnonzero(np.isfinite(values))
    order = order[values[order].argsort(kind="stable")]
    gaps = (observed - expected)[order].cumsum()
    if not must_go_on or gaps.max() <= NOTABLE_DISTANCE + by_chance:
        return None
    early = order[: gaps.argmax() + 1]
    middle = early[observed[early].cumsum().searchsorted(observed[early].sum() / 2)]
    example = _shown(feature, middle, unseen)
    until = _shown(feature, early[-1], unseen if early[-1] == UNSEEN else Unseen())
    shares = _shares(observed[early].sum(), expected[early].sum())
    return Shift(gaps.max(), f"has gone back: it is {until} or earlier {shares}, such as {example}")


def _shown(feature: Feature, at: int, unseen: Unseen) -> str:
    """Return a cell that has this id."""
    if isinstance(feature, Numeric):
        return feature.shown(unseen.example(feature, at - FIRST_VALUE))
    cell = unseen.examples.get(feature.name) if at == UNSEEN else feature.decode(np.array([at]))[0]
    return repr(str(cell)[:40])


def _shares(observed: float, expected: float) -> str:
    digits = int(abs(observed - expected) < 0.02)
    return f"in {observed:.{digits}%} of them, against {expected:.{digits}%}"


def _starts(vocabulary: Vocabulary) -> np.ndarray:
    return np.cumsum([0, *(len(feature.id_counts) for feature in vocabulary.features)])


def _bins(feature: Feature) -> np.ndarray:
    """Return each id's bin: missing, unseen, or one of DRIFT_BINS with about equal rows."""
    held = feature.id_counts[FIRST_VALUE:]
    of_values = (held.cumsum() - held) * DRIFT_BINS // max(held.sum(), 1)
    return np.concatenate([[MISSING, UNSEEN], FIRST_VALUE + of_values])


def _is_shifted(feature: Feature, counts: np.ndarray, own: np.ndarray) -> bool:
    if _are_far_apart(counts, own, _bins(feature)):
        return True
    # A column that is mostly zero or blank shows a new unit only in its other values.
    is_other = np.arange(len(counts)) != counts.argmax()
    counts, own = counts * is_other, own * is_other
    if not (isinstance(feature, Numeric) and min(own.sum(), counts.sum())):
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


def _describe_shift(
    feature: Feature, expected: np.ndarray, observed: np.ndarray, unseen: Unseen
) -> Shift:
    """Say where the observed shares of a feature's ids differ most from the expected ones."""
    if isinstance(feature, Numeric) and feature.cuts:
        ours, theirs = (each[FIRST_VALUE:] for each in (observed, expected))
        gaps = (ours / (ours.sum() or 1) - theirs / (theirs.sum() or 1)).cumsum()[:-1]
        cut = int(np.abs(gaps).argmax())
        is_lower, levels = gaps[cut] > 0, np.arange(len(ours))
        levels = levels[: cut + 1] if is_lower else levels[cut + 1 :]
        middle = levels[ours[levels].cumsum().searchsorted(ours[levels].sum() / 2)]
        how = "lower: it is under" if is_lower else "higher: it is over"
        return Shift(
            abs(gaps[cut]),
            f"tends to be {how} {feature.shown(feature.cuts[cut])} "
            f"{_shares(ours[levels].sum(), theirs[levels].sum())}, "
            f"such as {_shown(feature, FIRST_VALUE + middle, unseen)}",
        )
    gaps = np.abs(observed - expected)
    most = UNSEEN if gaps[UNSEEN] >= gaps.max() - 1e-9 else int(gaps.argmax())
    shares = _shares(observed[most], expected[most])
    if most == UNSEEN:
        example = unseen.examples.get(feature.name)
        example = f", {_describe_unseen(feature, example)}" if example else ""
        return Shift(gaps[most], f"is rare or unseen {shares}{example}")
    if most == MISSING:
        return Shift(gaps[most], f"is missing {shares}")
    value = feature.decode(np.array([most])).item()
    what = "has one value" if value is None else f"is {str(value)[:40]!r}"
    return Shift(gaps[most], f"{what} {shares}")


@dataclass(frozen=True)
class _OddFile:
    """A file that has drifted in one column. Its *heap* is the bins with too many of its rows."""

    uri: str
    how: str
    surplus: np.ndarray  # per fine bin of the heap, the rows beyond those expected; else 0
    clarity: float  # that surplus, in standard deviations of chance


class FileDrift:
    """Finds the columns in which new rows have drifted, in all their files or in some.

    If a table is sorted by a column, each file differs from the whole, but their excesses cancel
    out. That is not drift. A broken file's excess does not cancel, so it is reported.
    """

    def __init__(self, vocabulary: Vocabulary, counting: Container[str] = ()) -> None:
        self.vocabulary, self.counting, starts = vocabulary, counting, _starts(vocabulary)
        self.counts, self._files = np.zeros(starts[-1], np.int64), 0
        each = zip(vocabulary.features, starts, starts[1:], strict=False)
        self._features = {feature.name: (feature, slice(*ends)) for feature, *ends in each}
        self._odd: dict[str, list[_OddFile]] = defaultdict(list)

    def add(self, uri: str, counts: np.ndarray, unseen: Unseen, partition: Container[str]) -> None:
        """Take in a whole file's `count_ids`. The columns that it is partitioned by may differ."""
        for name, how in differences(self.vocabulary, counts, unseen, True, self.counting).items():
            if name not in partition:
                self._odd[name].append(_OddFile(uri, how, *_heap(*self._binned(name, counts))))
        self.counts += counts
        self._files += 1

    def _binned(self, name: str, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a feature's known counts and the given ones, both summed in its fine bins."""
        feature, place = self._features[name]
        bins = _fine_bins(feature)
        return np.bincount(bins, feature.id_counts), np.bincount(bins, counts[place])

    def differences(self, unseen: Unseen) -> dict[str, str]:
        found = differences(self.vocabulary, self.counts, unseen, True, self.counting)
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
    """Return `_bins`, with more bins in a number's tails: a wrong unit heaps rows at one end."""
    bins, held = _bins(feature), feature.id_counts[FIRST_VALUE:]
    if not (isinstance(feature, Numeric) and held.sum()):
        return bins
    below, above = (each.cumsum() / held.sum() for each in (held, held[::-1]))
    tails = np.searchsorted(TAILS, below) - np.searchsorted(TAILS, above)[::-1]
    return np.unique(bins + np.r_[[-len(TAILS)] * FIRST_VALUE, tails], return_inverse=True)[1]


def _heap(known: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the bins in which `own` counts most clearly exceed the `known`. See `_OddFile`."""
    due = (known + 0.5) / (known + 0.5).sum() * own.sum()
    order = (due / (own + 1e-9)).argsort(kind="stable")
    clarities = (own - due)[order].cumsum() / np.sqrt(due[order].cumsum())
    is_heaped = np.isin(np.arange(len(own)), order[: clarities.argmax() + 1])
    return (own - due) * is_heaped, float(clarities.max())


def _in_heap(
    file: _OddFile, known: np.ndarray, counts: np.ndarray, rows: int
) -> tuple[float, float, float]:
    """Return, for a file's heap, the expected count, the surplus, and what chance allows."""
    share = (known[is_heaped := file.surplus > 0].sum() + 1) / (known.sum() + 2)
    due = share * rows
    by_chance = 3 * np.sqrt(due * (1 - share) * (1 + rows / known.sum()))
    return due, counts[is_heaped].sum() - due, by_chance


def _is_made_up_for(odd: list[_OddFile], known: np.ndarray, whole: np.ndarray) -> bool:
    """Say whether the oddest file's excess rows mostly cancel out over all files, as if sorted."""
    file = max(odd, key=lambda file: file.clarity)
    _, surplus, by_chance = _in_heap(file, known, whole, whole.sum())
    own = file.surplus.sum()
    return bool(own - surplus > max(own / 2, by_chance, LEAST_SORTED * whole.sum()))


def _unexplained(
    odd: list[_OddFile], known: np.ndarray, whole: np.ndarray, is_sort_column: bool
) -> list[_OddFile]:
    """Return the odd files that the other files do not make up for, the clearest first."""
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


# Numbers far beyond the known ones


@dataclass(frozen=True)
class KnownRange:
    """The range of a numeric feature's known values. Each array is a (lower, upper) pair."""

    feature: Numeric
    middle: float
    middle_id: int
    ends: np.ndarray
    spans: np.ndarray  # from the middle to each end
    fences: np.ndarray  # a value outside them is far

    @classmethod
    @np.errstate(over="ignore")  # a fence may be infinite
    def of(cls, feature: Feature) -> Self | None:
        """Estimate a numeric feature's range, and the limits beyond which a value counts as far.

        Returns None for categories, calendar parts, text, and a column of at most two values.
        """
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
        if cuts[0] < 0 < cuts[-1] and not isinstance(feature, Datetime):
            reaches = reaches.clip(min=spans.max())  # a refund may be as large as a bill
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
    """The rows of a batch in which one feature lies far outside its known range."""

    place: int  # of the feature
    known: KnownRange
    rows: np.ndarray
    excess: np.ndarray
    example: float

    def among(self, rows: np.ndarray) -> Self:
        """Keep the far cells in `rows`, a sorted array, and number them by their place in it."""
        kept = np.isin(self.rows, rows)
        return replace(self, rows=rows.searchsorted(self.rows[kept]), excess=self.excess[kept])


def far_cells(
    vocabulary: Vocabulary, columns: Columns, counting: Container[str] | None = None
) -> Iterator[FarCells]:
    """Yield the far cells of each numeric feature that has any in a batch.

    If the `counting` columns are given, neither they nor other times are far when they go on.
    """
    read = set(vocabulary.columns)
    for place, feature in enumerate(vocabulary.features):
        if feature.column in read and (known := KnownRange.of(feature)):
            if counting is not None and _counts_up(feature, counting):
                known = replace(known, fences=known.fences.clip(min=[-np.inf, furthest(feature)]))
            values = feature.parse(vocabulary.cells_of(columns, feature.column), feature.column)
            if len(rows := np.flatnonzero(excess := known.excess(values))):
                yield FarCells(place, known, rows, excess[rows], float(values[rows[0]]))
