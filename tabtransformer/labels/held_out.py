"""Which labeled rows may score a model, and what it remembers of its training rows to tell.

docs/guides/judge-a-model.md#which-rows-are-scored states the rule.
"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
import scipy
import torch
from torch import Tensor

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.data.names import match
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.cut_offs import are_stated, entity_of, seconds
from tabtransformer.labels.splits import SplitBy
from tabtransformer.related import AS_OF

if TYPE_CHECKING:  # loading a model needs none of the code that reads labels
    from tabtransformer.labels.labeled_table import LabeledTable

log = logging.getLogger(__name__)

COMMON = 5  # so many rows alike may be a kind of row that the table often has
FALSE_ALARMS = 0.001  # even if the number that chance gives was estimated a third too low
FINE_LEVELS, STEPS, MOST_MOVED = 50, 5, 50_000
_LEADING_ZEROS = r"(^|\x1f)0+(\d)"  # a spreadsheet may have dropped them
_STORED_AS = {"hidden_groups": "bunches", "hidden_group": "bunched_in"}  # keys in a model's files


def text_hashes(texts: Iterable[str | None]) -> np.ndarray:
    """Return a number for each text, and 0 for None."""
    digests = (
        hashlib.blake2b(t.encode(), digest_size=8).digest() if t else bytes(8) for t in texts
    )
    return np.frombuffer(b"".join(digests), "<i8").copy()


def value_hashes(texts: pl.Series) -> np.ndarray:
    """Return `text_hashes` of keys or groups, without their leading zeros."""
    plain = texts.str.replace_all(_LEADING_ZEROS, "${1}${2}")
    hashes = np.append(0, text_hashes(plain.drop_nulls().unique().sort()))
    return hashes[plain.rank("dense").fill_null(0).to_numpy()]


def _no_hashes() -> np.ndarray:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class FittedRows:
    """Hashes of a model's training rows, one per row or none at all. 0 stands for no value."""

    contents: np.ndarray = field(default_factory=_no_hashes)  # of its ids
    chances: np.ndarray = field(default_factory=_no_hashes)  # that another row has those ids
    label_ids: np.ndarray = field(default_factory=_no_hashes)
    keys: np.ndarray = field(default_factory=_no_hashes)
    groups: np.ndarray = field(default_factory=_no_hashes)
    hidden_groups: np.ndarray = field(default_factory=_no_hashes)
    key: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    hidden_group: str | None = None  # a column that groups the rows, though the user did not say so
    time: str | None = None
    latest: float | None = None  # of the rows' times
    last_cut_off: float | None = None  # of the labels, with related tables
    # With no `time`: a column that counts up, and its highest value. They judge a month's rows.
    counter: str | None = None
    last_count: float | None = None

    @classmethod
    def of(cls, vocabulary: Vocabulary, ids: np.ndarray) -> Self:
        chances = _shares(vocabulary, ids).prod(axis=0).astype(np.float32)
        return cls(row_hashes(ids).view(np.int64), chances)

    def latest_in(self, column: str) -> float | None:
        """Return the rows' highest value in a column of times, if that is on record."""
        return {self.counter: self.last_count, self.time: self.latest}.get(column)

    def repeated_in(self, vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that repeat a training row, going by their features alone.

        Different rows can have equal features. So a match does not count if such rows are common,
        and none counts if chance explains the number of matches.
        """
        contents = row_hashes(ids).view(np.int64)
        if len(contents) and np.array_equal(np.sort(contents), np.sort(self.contents)):
            return np.ones(len(ids), dtype=bool)
        at = np.flatnonzero(np.isin(contents, self.contents))
        distinct, counts = np.unique(np.append(contents[at], self.contents), return_counts=True)
        alike, rows = counts[distinct.searchsorted(contents[at])], len(ids) + len(self.contents)
        at_most = 3 * rows * _shares(vocabulary, ids[at]).min(axis=0)  # by its rarest cell
        is_common = (alike >= COMMON) & (alike - 1 <= at_most)
        others = ~np.isin(self.contents, contents[at[is_common]])
        by_chance = len(ids) * float(self.chances[others].sum())  # if columns are independent
        if not is_common.all():
            by_chance = max(by_chance, _near_misses(vocabulary, ids, self.contents[others]))
        is_repeated = np.zeros(len(ids), dtype=bool)
        is_repeated[at[~is_common]] = (~is_common).sum() > scipy.stats.poisson.isf(
            FALSE_ALARMS, 1.5 * by_chance + 1e-12
        )
        return is_repeated

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the entry for a model's manifest, and the tensors for its weights file."""
        own = {_STORED_AS.get(f.name, f.name): getattr(self, f.name) for f in fields(self)}
        for name in ("last_cut_off", "counter", "last_count"):
            if own[name] is None:
                del own[name]
        tensors = {n: torch.tensor(a) for n, a in own.items() if isinstance(a, np.ndarray)}
        return {name: value for name, value in own.items() if name not in tensors}, tensors

    @classmethod
    def from_stored(cls, entry: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        own: dict[str, Any] = {n: tuple(v) if isinstance(v, list) else v for n, v in entry.items()}
        own.update({name: tensor.numpy() for name, tensor in tensors.items()})
        names = {key: name for name, key in _STORED_AS.items()}
        return cls(**{names.get(key, key): value for key, value in own.items()})


def _near_misses(vocabulary: Vocabulary, ids: np.ndarray, contents: np.ndarray) -> float:
    """Estimate how many rows match the training rows' hashes, `contents`, by chance alone.

    It shifts the numeric feature with the most levels by a few ids each way, and averages the
    matches. Chance gives as many of those as exact ones, even where columns are correlated.
    """
    levels = [
        len(each.id_counts) * (isinstance(each, Numeric) and each.column not in vocabulary.unused)
        for each in vocabulary.features
    ]
    if max(levels) < FINE_LEVELS:
        return 0.0
    moved, finest, counts = ids[:: 1 + len(ids) // MOST_MOVED].copy(), np.argmax(levels), []
    cells = moved[:, finest].copy()
    for step in (*range(-STEPS, 0), *range(1, STEPS + 1)):
        moved[:, finest] = cells + step
        counts.append(np.isin(row_hashes(moved).view(np.int64), contents).mean())
    return len(ids) * float(np.mean(counts))


def _shares(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Return (features, rows): the share of the unlabeled rows that has each cell's id."""
    shares = np.ones(ids.T.shape, dtype=np.float32)
    for place, feature in enumerate(vocabulary.features):
        if feature.column not in vocabulary.unused:
            counts = feature.id_counts
            shares[place] = (counts[ids[:, place]] + 1) / (counts.sum() + 1)
    # A table's summaries are far from independent, so only the rarest of them counts.
    for table in vocabulary.relations.tables if vocabulary.relations else ():
        if own := [at for at, name in enumerate(vocabulary.names) if name.startswith(f"{table}.")]:
            shares[own[0]], shares[own[1:]] = shares[own].min(axis=0), 1
    return shares


def split_by_of(table: "LabeledTable", group: Sequence[str], time: str | None) -> SplitBy:
    """Read each row's group and time. A row with no group forms a group by itself.

    The labels of one key at several cut-offs form a group too, unless they are split by time.
    """

    def filled(groups: pl.Series) -> np.ndarray:
        alone = pl.Series([f"\x1f{place}" for place in range(len(table))], dtype=pl.String)
        return groups.fill_null(alone).to_numpy()

    named = SplitBy(filled(table.groups(group)) if group else None)
    if time:
        return replace(named, times=table.times(time))
    if (
        table.events
        and (keys := table.keys(key=entity_of(table))).drop_nulls().is_duplicated().any()
    ):
        return named.with_groups(filled(keys))
    return named


def with_hidden_group(fitted: FittedRows, table: "LabeledTable", column: str) -> FittedRows:
    """Also remember the rows' values in a column that was found to group them."""
    hashes = value_hashes(table.group_texts([column])[0])
    return replace(fitted, hidden_group=column, hidden_groups=hashes)


def fitted_rows(
    table: "LabeledTable",
    vocabulary: Vocabulary | None,
    group: Sequence[str],
    time: str | None,
    counter: str | None = None,
) -> FittedRows:
    """Record a table's rows as training rows. With no vocabulary, their features are left out.

    If `select --newest` chose any of them, the column that it went by is their `time`.
    """
    time = time or table.picks.take(table.picks.is_chosen).newest_time
    fitted = FittedRows.of(vocabulary, table.encode(vocabulary).ids) if vocabulary else FittedRows()
    if (table.picks.rounds > 0).any():
        fitted = replace(fitted, label_ids=text_hashes(table.picks.label_ids))
    if key := entity_of(table):
        fitted = replace(fitted, key=key, keys=value_hashes(table.keys(key=key)))
    if table.cut_offs.null_count() < len(table):
        fitted = replace(fitted, last_cut_off=float(np.nanmax(seconds(table.cut_offs))))
    if group:
        fitted = replace(fitted, group=tuple(group), groups=value_hashes(table.groups(group)))
    if time and not np.isnan(times := table.times(time)).all():
        fitted = replace(fitted, time=time, latest=float(np.nanmax(times)))
    elif counter and not np.isnan(times := table.times(counter)).all():
        fitted = replace(fitted, counter=counter, last_count=float(np.nanmax(times)))
    return fitted


def _unfit_to_score(
    table: "LabeledTable", fitted: FittedRows, vocabulary: Vocabulary | None
) -> dict[str, np.ndarray]:
    """Return masks of the rows that would flatter the model, each under its reason."""
    label_ids, keys = text_hashes(table.picks.label_ids), value_hashes(table.keys(key=fitted.key))
    is_fitted, is_met = _is_among(label_ids, fitted.label_ids), _is_among(keys, fitted.keys)
    if fitted.last_cut_off is None:
        met = "have the key of a row that the model is fitted on"
    else:  # a known key's label from after all fitted ones is a fair test: that is a split by time
        is_later = seconds(table.cut_offs) > fitted.last_cut_off
        is_met &= ~(is_later & are_stated(table)) if (is_met & is_later).any() else True
        met = f"have a fitted row's key, and no {AS_OF} cell that is later than all fitted rows"
    # Different label ids prove that rows differ. Keys do not: a spreadsheet may have changed them.
    is_known = (label_ids != 0) & bool(len(fitted.label_ids) and fitted.label_ids.all())
    if table.events:  # all keys with no events have the same summaries, so keys must decide
        is_known |= (keys != 0) & bool(len(fitted.keys) and fitted.keys.all())
    # Later times may share the last known one's id, so rows that differ in it can look alike.
    time = fitted.time or fitted.counter or ""
    if vocabulary and time in vocabulary.own_columns and (last := fitted.latest_in(time)):
        is_known |= table.times(time) > last
    if vocabulary and len(at := np.flatnonzero(~is_known)):
        is_fitted[at] |= fitted.repeated_in(vocabulary, table.encode(vocabulary).ids[at])
    reasons = {"are among those that the model is fitted on": is_fitted}
    reasons[met] = is_met & ~is_fitted
    reasons["were chosen by `select`, so they are no sample of the table"] = table.picks.is_chosen
    if fitted.group:
        is_shared = _is_among(value_hashes(table.groups(fitted.group)), fitted.groups)
        reasons[f"share their {' and '.join(fitted.group)} with a fitted row"] = is_shared
    if (column := fitted.hidden_group) and match([column], table.columns):
        is_shared = _is_among(value_hashes(table.group_texts([column])[0]), fitted.hidden_groups)
        reason = f"share their {column} with a fitted row, and the labels come in groups by it"
        reasons[reason] = is_shared & ~table.picks.is_random
    if fitted.time and fitted.latest is not None:
        is_early = ~(table.times(fitted.time) > fitted.latest)
        reasons[f"are no later in {fitted.time} than the latest fitted row"] = is_early
    elif (column := table.picks.newest_time) and (last := fitted.latest_in(column)) is not None:
        is_early = ~(table.times(column) > last) & (table.picks.newest_by == column)
        reasons[f"are a month's, and no later in {column} than the latest fitted row"] = is_early
    return {reason: is_out for reason, is_out in reasons.items() if is_out.any()}


def held_out(
    table: "LabeledTable", fitted: FittedRows, vocabulary: Vocabulary | None, quietly: bool = False
) -> tuple["LabeledTable", str]:
    """Return the rows that may score the model. If none is left, also say why."""
    is_kept, causes = np.ones(len(table), dtype=bool), {}
    for reason, is_out in _unfit_to_score(table, fitted, vocabulary).items():
        if count := int((is_kept & is_out).sum()):
            causes[reason] = count
        is_kept &= ~is_out
    kept, reasons = table.take(np.flatnonzero(is_kept)), ", or ".join(causes)
    if not kept:
        return kept, f"All rows of {table.source} {reasons}, so they would flatter the model."
    for reason, count in () if quietly else causes.items():
        log.warning("Left %s rows of %s unscored: they %s.", f"{count:,}", table.source, reason)
    return kept, ""


def _is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    return (hashes != 0) & np.isin(hashes, known)
