"""What has been labeled or handed out so far, and where that leaves the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy.stats import spearmanr

from tabtransformer.config.schema import Data
from tabtransformer.finetuning.gp.embeddings import embedded
from tabtransformer.finetuning.labels import refuse_label_copies
from tabtransformer.finetuning.selection.rows import numbered
from tabtransformer.finetuning.selection.selector import Selector
from tabtransformer.ids import row_hashes
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.sources import LabelSources
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

COMPARED_ROUNDS = 2
SETTLED = 0.99  # the rank correlation above which a round has changed little


@dataclass(frozen=True)
class History:
    known: Examples  # all labels but the random rows'
    rounds: np.ndarray  # of each of those
    classes: list[str]
    label_type: pl.DataType
    training: LabeledTable  # all rows but the random ones, also those with no label yet
    scoring: list[LabeledTable]  # the random, test and validation rows
    handed_out: np.ndarray  # the hashes of rows whose like must not be chosen
    taken: np.ndarray  # the positions of all these rows in the shards
    last_round: int
    random: int
    skipped: int

    @classmethod
    def read(cls, sources: LabelSources, data: Data, vocabulary: Vocabulary, draws: bool) -> Self:
        """Only a round that `draws` random rows needs the position of a row with no key."""
        table = sources.reader.with_unanswered(sources.labeled, sources.records)
        table = table.take(np.flatnonzero(table.is_answered | (table.picks.rounds > 0)))
        others = [each.take(np.flatnonzero(each.is_answered)) for each in sources.tables[1:]]
        ids, picks = table.encode(vocabulary).ids, table.picks
        at = np.flatnonzero(table.is_answered)
        task = "multiclass" if data.classes else data.task
        numbers, classes = np.zeros(0, dtype=np.int64), []  # type: ignore[var-annotated]
        if len(at):
            numbers, classes = numbered(table.answers.gather(at), table.label, task)
            refuse_label_copies(vocabulary, Examples(ids[at], numbers), data)
        trains = ~picks.is_random[at]
        seen = [ids[~picks.is_random], *(each.encode(vocabulary).ids for each in others)]
        by_cells = draws or bool(picks.is_random.any())
        positions = np.concatenate([each.in_shards(by_cells) for each in (table, *others)])
        return cls(
            known=Examples(ids[at[trains]], numbers[trains]),
            rounds=picks.rounds[at[trains]],
            classes=classes,
            label_type=table.answers.dtype,
            training=table.take(np.flatnonzero(~picks.is_random)),
            scoring=[table.take(np.flatnonzero(picks.is_random)), *others],
            handed_out=row_hashes(np.concatenate(seen)),
            taken=np.unique(positions[positions >= 0]),
            last_round=int(picks.rounds.max(initial=0)),
            random=int((~trains).sum()),
            skipped=len(table) - len(at),
        )

    def standing(self, selector: Selector, sample: np.ndarray, seed: int) -> Iterator[str]:
        """Say what is labeled, and how far the last rounds moved the scores of some rows."""
        labels = self.known.labels
        if not len(labels):
            yield "No labels yet, so these rows are chosen to cover the table."
        elif self.classes:
            counts = np.bincount(labels, minlength=len(self.classes))
            each = ", ".join(
                f"{n:,} {name!r}" for name, n in zip(self.classes, counts, strict=True)
            )
            yield f"{len(labels):,} labels so far: {each}."
        else:
            yield f"{len(labels):,} labels so far, from {labels.min():g} to {labels.max():g}."
        if self.random:
            yield f"{self.random:,} random labels are kept for scoring."
        if self.skipped:
            yield f"{self.skipped:,} rows were handed out and have no label. They won't come again."
        if len(labels) and not selector.fit:
            yield "All labels are the same, so these rows are chosen to be unlike them."
        if selector.fit:
            yield from self._changes(selector, sample, seed)

    def _changes(self, latest: Selector, sample: np.ndarray, seed: int) -> Iterator[str]:
        rows = embedded(latest.backbone.encoders, sample)
        after = latest.scores(rows)
        for number in np.unique(self.rounds[self.rounds > 0])[::-1][:COMPARED_ROUNDS]:
            earlier = Selector.of(latest.backbone, self.known.take(self.rounds < number), seed)
            if not earlier.fit:
                yield f"Round {number} gave the first model."
                return
            if (before := earlier.scores(rows)).shape != after.shape:
                yield f"Round {number} brought a class that the model did not know."
                return
            if min(each.std(axis=1).min() for each in (before, after)) == 0:
                return
            alike = np.mean([spearmanr(*pair)[0] for pair in zip(before, after, strict=True)])
            verdict = "hardly changed" if alike > SETTLED else "still changed"
            yield (
                f"Round {number} {verdict} the model: its scores before and after have a rank "
                f"correlation of {alike:.3f}."
            )
            after = before
