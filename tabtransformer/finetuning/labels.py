"""A pipeline's labeled, test and validation rows, checked before any long work."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tabtransformer.config.schema import Budget, Pipeline, Source
from tabtransformer.config.sources import scan_source
from tabtransformer.errors import UserError
from tabtransformer.finetuning.draws import LEAST_PER_CLASS, VALUE_STRATA, draw_order
from tabtransformer.finetuning.labeled_table import LabeledTable, read_label
from tabtransformer.table.rounds import CHOSEN_BY
from tabtransformer.table.schema import Table
from tabtransformer.table.target import Target


def shards_for(pipeline: Pipeline, labeled: Table) -> Table | None:
    """Return the unlabeled rows, if the labels' features are to be found there."""
    are_rounds = CHOSEN_BY in labeled.columns and pipeline.data.unlabeled
    return scan_source(pipeline, "unlabeled") if pipeline.data.key or are_rounds else None


def _for_budgets(labeled: LabeledTable, seed: int) -> LabeledTable:
    """Return all but the random rows. Chosen ones follow the other labels, in their own order."""
    picks = labeled.picks
    if not picks.rounds.any():
        return labeled
    earlier, chosen = np.flatnonzero(picks.rounds == 0), np.flatnonzero(picks.is_chosen)
    if len(chosen) and len(earlier):
        earlier = earlier[draw_order(labeled.labels[earlier], seed)]
    in_order = chosen[np.lexsort((picks.orders[chosen], picks.rounds[chosen]))]
    return labeled.take(np.concatenate([earlier, in_order]))


@dataclass(frozen=True)
class Labels:
    target: Target
    labeled: LabeledTable
    test: LabeledTable | None
    validation: LabeledTable | None
    random: LabeledTable | None = None  # the rows of `select --random`, which no budget trains on

    @classmethod
    def read(cls, pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Self:
        data = pipeline.data
        if not data.labeled or data.label is None:
            raise UserError("Fine-tuning needs data.labeled and data.label in the pipeline file.")
        table = scan_source(pipeline, "labeled")
        labels = read_label(table, data.label, data)
        target = Target.infer(labels, data.label, data.positive, data.task)
        shards = shards_for(pipeline, table)
        labeled = LabeledTable.of(table, labels, target, data.key, shards)

        def read_other(source: Source) -> LabeledTable | None:
            if not getattr(data, source):
                return None
            other = scan_source(pipeline, source)
            if {file.uri for file in other.files} & {file.uri for file in table.files}:
                raise UserError(f"{other.source} is also in data.labeled, so it is not held out.")
            its_labels = read_label(other, target.name, data)
            part = LabeledTable.of(other, its_labels, target, data.key, shards)
            if data.key and (both := np.isin(part.rows, labeled.rows).sum()):
                raise UserError(f"{both:,} keys of {other.source} are also in data.labeled.")
            return part

        picks = labeled.picks
        random = labeled.take(np.flatnonzero(picks.is_random)) if picks.is_random.any() else None
        others = read_other("test"), read_other("validation")
        read = cls(target, _for_budgets(labeled, pipeline.seed), *others, random)
        read.check(budgets)
        return read

    @property
    def tables(self) -> list[LabeledTable]:
        return [part for part in (self.labeled, self.test, self.validation, self.random) if part]

    @property
    def are_chosen(self) -> bool:
        """Then they are no random sample, and a budget takes the first of them."""
        return bool(self.labeled.picks.is_chosen.any())

    @property
    def least_budget(self) -> int:
        return LEAST_PER_CLASS * (len(self.target.classes) or VALUE_STRATA)

    def check(self, budgets: tuple[Budget, ...]) -> None:
        labels, source, classes = self.labeled.labels, self.labeled.source, self.target.classes
        if (
            classes
            and (counts := np.bincount(labels, minlength=len(classes))).min() < LEAST_PER_CLASS
        ):
            raise UserError(
                f"The class {classes[counts.argmin()]!r} has only {counts.min()} row "
                f"in {source}. Each class needs at least {LEAST_PER_CLASS}."
            )
        for budget in budgets:
            count = len(labels) if budget == "all" else budget
            if count > len(labels):
                raise UserError(
                    f"The budget {budget} is above the {len(labels):,} labels in {source}. "
                    "Lower finetune.budgets; `all` uses every label."
                )
            if count < self.least_budget:
                task = f"{len(classes)} classes" if classes else "a regression"
                raise UserError(
                    f"The budget {budget} is too small for {task}: at least {self.least_budget} "
                    "labels are needed."
                )
            if classes and self.are_chosen:
                counts = np.bincount(labels[:count], minlength=len(classes))
                if counts.min() < LEAST_PER_CLASS:
                    raise UserError(
                        f"The first {count:,} labels hold only {counts.min()} of the class "
                        f"{classes[counts.argmin()]!r}. Take that budget out of finetune.budgets."
                    )
        for part in (self.test, self.validation):
            if classes and part and len(np.unique(part.labels)) < 2:
                raise UserError(f"{part.source} holds one class, so it gives no AUC.")
