"""A new backbone's score, and its contest with the one that holds the `champion` alias.

docs/guides/update-models.md#compare-backbones states the rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from tabtransformer.backbone.row_order import RowOrder
from tabtransformer.data.arrays import parents_of
from tabtransformer.data.names import match
from tabtransformer.data.reading import Batch, read_sample
from tabtransformer.data.schema import SAMPLE_CELLS, Table
from tabtransformer.errors import OutageError, UserError, listing
from tabtransformer.evaluation.champion import (
    FIRST,
    LOST,
    UNJUDGED,
    Fate,
    is_probably_worse,
    settle,
)
from tabtransformer.evaluation.restoring import Pairs, can_restore, restored
from tabtransformer.features.encoding import joined_ids
from tabtransformer.pipeline.pretrain.mix import pieces_of
from tabtransformer.pipeline.pretrain.new_rows import added_files, has_unseen_rows, hashes_of
from tabtransformer.registry.catalogue import CELLS_TAG, SCORE_TAG
from tabtransformer.registry.store import Store, Version
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.seen import Seen
from tabtransformer.storage import formats

LENGTH_TAG = "longest_pretraining"  # steps times batch size: its own, or an ancestor's if more
LEAST_ROWS = 30  # new to both, or the contest takes all that are held out
FEWEST_READ = 256  # held-out rows of a table whose row groups take too long to read
SURE = 0.99  # one-sided, since a sweep has many trials
MARGIN = 0.01  # by which a backbone with newer rows may be behind
SAME_TABLE = ("data_fingerprint", CELLS_TAG)  # either shows it, with no row read
LEAST_SHARE = 0.9  # of the champion's rows, in a table that is no mere part of them


@dataclass(frozen=True)
class HeldOutRows:
    """Rows that a pretraining held out, as the table has them."""

    table: Table
    state: Seen | None  # of the whole table
    numbers: np.ndarray  # rising
    _read: dict[tuple[str, ...], list[Batch]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, table: Table, state: Seen | None, order: RowOrder) -> Self:
        """Take them all or, if their row groups would take long to read, the first few hundred."""
        numbers = order.held_out_numbers()
        sizes = np.array([group.stop for group in table.row_groups])
        ends = np.cumsum([group.rows for group in table.row_groups])
        groups, firsts = np.unique(ends.searchsorted(numbers, "right"), return_index=True)
        cells = np.bincount(firsts, sizes[groups] * len(table.columns), len(numbers)).cumsum()
        count = max(int(cells.searchsorted(SAMPLE_CELLS, "right")), FEWEST_READ)
        return cls(table, state, np.sort(numbers[:count]))

    def __len__(self) -> int:
        return len(self.numbers)

    def batches(self, *backbones: Backbone) -> list[Batch]:
        """Return their cells in these backbones' columns."""
        names = tuple(sorted({name for each in backbones for name in _columns(each)}))
        if names not in self._read:
            self._read[names] = list(read_sample(pieces_of(self.table, self.numbers), names))
        return self._read[names]

    def are_new_to(self, backbone: Backbone, whole: Table) -> np.ndarray:
        """Return a mask of those that a backbone is known not to have trained on."""
        added = added_files(backbone, self.state, whole) if self.state else set()
        pieces = pieces_of(self.table, self.numbers)
        is_new = np.repeat([p.shard.file.uri in added for p in pieces], [p.rows for p in pieces])
        # Without one of its columns, no row has the hash that it had.
        if (seen := backbone.seen) and not _gone(backbone, whole):
            ids = joined_ids(self.batches(backbone), backbone.vocabulary.for_pretraining())
            is_new |= np.isin(hashes := hashes_of(ids), seen.held_out)
            is_new |= seen.is_complete & ~np.isin(hashes, seen.hashes)
        return is_new


@dataclass(frozen=True)
class Challenger:
    """A newly pretrained backbone, with the rows that it can be scored on."""

    backbone: Backbone
    table: Table
    rows: HeldOutRows
    batch_size: int
    # The backbone that it continues from, unless the rows were chosen with that one in mind.
    parent: Backbone | None = None

    @cached_property
    def _are_unseen(self) -> np.ndarray:
        if not self.parent:
            return np.ones(len(self.rows), bool)
        return self.rows.are_new_to(self.parent, self.table)

    def tags(self) -> dict[str, str]:
        """Return its score, and a name that is the same for scores that can be compared."""
        batches = self.rows.batches(self.backbone)
        if not (pairs := Pairs.of(batches, _columns(self.backbone))):
            return {}
        cells, score = pairs.digest, restored(self.backbone, batches, pairs).mean()
        if self.parent and not self._are_unseen.all():
            cells = formats.digest(cells, self.parent.digest)
        return {SCORE_TAG: f"{score:.4f}", CELLS_TAG: cells}

    def judge(self, champion: Backbone, rival: str) -> Fate:
        """Say how it fares against the champion, whose name in messages is `rival`."""
        gone = _gone(champion, self.table)
        if fate := self._refusal(champion, rival, gone):
            return fate
        length, needed = (length_of(each, self.batch_size) for each in (self.backbone, champion))
        is_as_long = length >= needed
        try:
            rows, is_fair = self._rows_for(champion)
            batches = rows.batches(self.backbone, champion)
            pairs = Pairs.of(batches, [name for name in _columns(champion) if name not in gone])
            theirs = restored(champion, batches, pairs)
        except OutageError:
            raise
        except UserError as error:
            verb = f"replaced {rival}, which" if is_as_long else f"{UNJUDGED}: {rival}"
            return Fate(is_as_long, f"{verb} can no longer read the table", str(error))
        if not pairs:
            return Fate(False, f"{UNJUDGED}: too few rows are held out")
        continues = self.parent and self.parent.digest == champion.digest
        if not (is_fair or continues or self._are_unseen.all()):
            return Fate(False, f"{UNJUDGED}: the one it continues may know its held-out rows")

        ours = restored(self.backbone, batches, pairs)
        lead = pairs.lead(ours, theirs)
        scores = f"{ours.mean():.1%} against {theirs.mean():.1%} on {len(rows):,} held-out rows"
        if not is_fair:  # which can only have helped the champion
            scores += f", which {rival} may have trained on"
        if gone:
            scores += f", without {listing(gone)}"
            if not is_as_long:  # it may owe a lead to the champion's gaps
                return Fate(False, f"{UNJUDGED}: it is a shorter pretraining, {scores}")
        if lead.at(2 * SURE - 1).low > 0:
            return Fate(True, f"beat {rival}: {scores}")
        is_fresher = is_as_long and self._has_newer_rows(champion)
        if is_probably_worse(lead, MARGIN) and not (is_fresher and lead.value >= -MARGIN):
            return Fate(False, f"{LOST} {rival}: {scores}" if is_fair else f"{UNJUDGED}: {scores}")
        remedy = "Only a backbone that has newer rows, and was pretrained as long, wins a tie."
        return Fate(is_fresher, f"tied with {rival}: {scores}", remedy)

    def _refusal(self, champion: Backbone, rival: str, gone: Sequence[str]) -> Fate | None:
        """Return the fate of a backbone that no score could make the champion."""
        ours, theirs = self.backbone.vocabulary, champion.vocabulary
        summaries = theirs.relations.outputs if theirs.relations else {}
        if lacking := [name for name in theirs.columns if name not in ours.columns]:
            if of_use := [name for name in lacking if name not in gone or name in summaries]:
                remedy = "The models that are built on the champion would lose that."
                return Fate(False, f"cannot replace {rival}: it lacks {listing(of_use)}", remedy)
            if len(gone) >= len(_columns(champion)) / 2:
                return Fate(False, f"{UNJUDGED}: its table lacks most columns of {rival}")
        if not can_restore(champion):
            return Fate(False, f"{UNJUDGED}: {rival} has no output layers to restore cells with")
        before = int(champion.lineage.get("data_rows", theirs.rows))
        if "continued_from" not in self.backbone.lineage and self.table.rows < LEAST_SHARE * before:
            sizes = f"{self.table.rows:,} rows, and that of {rival} had {before:,}"
            remedy = "Its rows may be a special part of those."
            return Fate(False, f"{UNJUDGED}: its table has {sizes}", remedy)
        return None

    def _rows_for(self, champion: Backbone) -> tuple[HeldOutRows, bool]:
        """Return the rows of the contest, and whether they are known to be new to both."""
        is_new = self._are_unseen & self.rows.are_new_to(champion, self.table)
        if LEAST_ROWS <= is_new.sum() < len(is_new):
            return replace(self.rows, numbers=self.rows.numbers[is_new]), True
        return self.rows, bool(is_new.all())

    def _has_newer_rows(self, champion: Backbone) -> bool:
        ours, theirs = self.backbone.lineage, champion.lineage
        if "new_rows" in ours:  # it is a refresh
            return True
        if any(key in ours and ours[key] == theirs.get(key) for key in SAME_TABLE):
            return False
        return bool(_gone(champion, self.table)) or has_unseen_rows(champion, self.table)


def length_of(backbone: Backbone, batch_size: int) -> int:
    """Return how many rows a backbone was shown. An earlier release recorded only its steps."""
    if LENGTH_TAG in backbone.lineage:
        return int(backbone.lineage[LENGTH_TAG])
    curves = backbone.pretraining.get("curves", {})
    return batch_size * max((step for curve in curves.values() for step, _ in curve), default=0)


def challenge(store: Store, version: Version, judge: Callable[[Version], Fate]) -> None:
    """Let a version meet the champion, and any that takes the alias while it is judged."""
    if not store.champion(version.name):  # of first versions that come at once, the oldest
        settle(store, store.versions(version.name)[0], None, Fate(True, FIRST))
    while (champion := store.champion(version.name)) and champion.number != version.number:
        fate = judge(champion)
        if (now := store.champion(version.name)) and now.number == champion.number:
            settle(store, version, champion, fate)
            return


def crown_latest(store: Store, name: str) -> None:
    """Give the alias to the latest backbone of a store that an earlier release left without one."""
    latest = store.latest(name)
    if latest and SCORE_TAG not in latest.tags and not store.champion(name):
        store.promote(latest)


def _columns(backbone: Backbone) -> list[str]:
    return backbone.vocabulary.for_pretraining().columns


def _gone(backbone: Backbone, table: Table) -> list[str]:
    """Return a backbone's columns that the table lacks."""
    return [n for n in backbone.vocabulary.columns if not match([n, *parents_of(n)], table.columns)]
