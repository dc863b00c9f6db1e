"""What has been labeled or handed out so far, and where that leaves the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy.stats import spearmanr

from tabtransformer.config.schema import Pipeline, Source
from tabtransformer.config.sources import has_labels, scan_source
from tabtransformer.finetuning.gp.embeddings import embedded
from tabtransformer.finetuning.labeled_table import LabeledTable, locate, read_label
from tabtransformer.finetuning.selection.rows import numbered
from tabtransformer.finetuning.selection.selector import Selector
from tabtransformer.finetuning.selection.shortlist import row_hashes
from tabtransformer.finetuning.typos import warn_of_typos
from tabtransformer.table.rounds import Picks
from tabtransformer.table.schema import Table
from tabtransformer.table.values import as_text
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
    handed_out: np.ndarray  # the hashes of rows that must not be offered
    last_round: int = 0
    random: int = 0
    skipped: int = 0

    @classmethod
    def read(cls, pipeline: Pipeline, label: str, shards: Table, vocabulary: Vocabulary) -> Self:
        data, no_ids = pipeline.data, np.zeros((0, len(vocabulary.features)), dtype=np.int32)

        def encoded(table: Table, labels: pl.Series, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
            """Return the places of the labels that have a row, and those rows' ids."""
            features, rows = locate(table, labels, picks, data.key, shards)
            if not len(at := np.flatnonzero(rows >= 0)):
                return at, no_ids
            found = LabeledTable(table, label, features, rows[at], at, picks, at)
            return at, found.encode(vocabulary).ids

        def held_out(source: Source) -> np.ndarray:
            table = scan_source(pipeline, source)
            return encoded(table, read_label(table, label, data), Picks.read(table))[1]

        sources: tuple[Source, ...] = "test", "validation"
        others = [no_ids, *(held_out(source) for source in sources if getattr(data, source))]
        if not has_labels(pipeline):
            nothing = np.zeros(0, dtype=np.int64)
            hashes = row_hashes(np.concatenate(others))
            return cls(Examples(no_ids, nothing), nothing, [], pl.String(), hashes)

        table = scan_source(pipeline, "labeled")
        labels, picks = read_label(table, label, data, may_be_empty=True), Picks.read(table)
        at, ids = encoded(table, labels, picks)
        texts = as_text(labels, label)
        is_skipped = texts.is_null().to_numpy() & (picks.rounds > 0)
        is_skipped &= (
            ~picks.names.is_in(picks.names.gather(at).implode()).fill_null(False).to_numpy()
        )
        marks = pl.Series(np.where(is_skipped, "skipped", ""))
        hashes = row_hashes(np.concatenate([ids, encoded(table, marks, picks)[1], *others]))
        numbers, classes = numbered(labels.gather(at), label, data.task)
        if classes:
            warn_of_typos(table, texts)
        trains = ~picks.is_random[at]
        return cls(
            Examples(ids[trains], numbers[trains]),
            picks.rounds[at][trains],
            classes,
            labels.dtype,
            hashes,
            int(picks.rounds.max(initial=0)),
            int((~trains).sum()),
            int(is_skipped.sum()),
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
