"""A pipeline's labeled, test and validation rows, checked before any long work."""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np

from tabtransformer.config.schema import Budget, Data, Pipeline, Source
from tabtransformer.config.sources import builder_for, scan_source
from tabtransformer.errors import UserError
from tabtransformer.finetuning.draws import LEAST_PER_CLASS, VALUE_STRATA, draw_order
from tabtransformer.finetuning.labeled_table import LabeledTable, read_label
from tabtransformer.finetuning.typos import warn_of_typos
from tabtransformer.table.files import join
from tabtransformer.table.names import match
from tabtransformer.table.rounds import CHOSEN_BY
from tabtransformer.table.schema import Table
from tabtransformer.table.target import Target
from tabtransformer.table.values import as_text

log = logging.getLogger(__name__)


def shards_for(pipeline: Pipeline, labeled: Table) -> Table | None:
    """Return the unlabeled rows, if the labels' features are to be found there."""
    are_rounds = CHOSEN_BY in labeled.columns and pipeline.data.unlabeled
    return scan_source(pipeline, "unlabeled") if pipeline.data.key or are_rounds else None


def _stands_alone(pipeline: Pipeline, table: Table, shards: Table) -> bool:
    """Say whether a file has all the features itself, and rows that the shards lack."""
    key = pipeline.data.key
    if len(table.columns) == len(match([*key, pipeline.data.label or ""], table.columns)):
        return False
    builder = builder_for(pipeline, shards)
    features = builder.columns
    if len(match(features, table.columns)) < len(features):
        features = builder.preview(shards).columns  # some may be ids or constant
    if len(match(features, table.columns)) < len(features):
        return False
    if len(match(key, table.columns)) < len(key):
        return True
    keys = join.read_keys(table, key, shards).unique()
    return bool((join.find_rows(shards, key, keys, table) < 0).any())


def _shared_keys(part: LabeledTable, labeled: LabeledTable, key: tuple[str, ...]) -> int:
    if part.table is labeled.table:
        return int(np.isin(part.rows, labeled.rows).sum())
    if len(match(key, part.table.columns)) < len(key):
        return 0
    keys = join.read_keys(part.table, key, labeled.table).gather(part.rows).unique()
    return int(np.isin(join.find_rows(labeled.table, key, keys, part.table), labeled.rows).sum())


def _held_apart(part: LabeledTable, labeled: LabeledTable, data: Data) -> LabeledTable:
    """Leave out the rows that share a group with a labeled row, or that are no later than all."""
    if not (data.group or data.time):
        return part
    own, theirs, reasons = part.layout(data), labeled.layout(data), {}
    if own.groups is not None and theirs.groups is not None:
        known = set(theirs.groups)
        is_known = np.array([group in known for group in own.groups])
        reasons["share their data.group with a row to be trained on"] = is_known
    if own.times is not None and theirs.times is not None:
        latest = np.nan_to_num(theirs.times, nan=-np.inf).max()
        reasons["are no later in data.time than the latest labeled row"] = ~(own.times > latest)
    is_kept = np.ones(len(part.labels), dtype=bool)
    for reason, is_out in reasons.items():
        if not (is_kept := is_kept & ~is_out).any():
            raise UserError(
                f"All rows of {part.source} {reason}, so they would flatter the model. Give other "
                "rows, or leave that file out: the labeled rows are then split for you."
            )
        if count := is_out.sum():
            log.warning("Left %s rows of %s unscored: they %s.", f"{count:,}", part.source, reason)
    return part.take(np.flatnonzero(is_kept))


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
        if target.classes:
            warn_of_typos(table, as_text(labels, data.label))
        if pipeline.finetune.threshold is not None:
            target.require_two_classes("finetune.threshold")
        shards = shards_for(pipeline, table)
        labeled = LabeledTable.of(table, labels, target, data.key, shards)
        for_budgets = _for_budgets(labeled, pipeline.seed)

        def read_other(source: Source) -> LabeledTable | None:
            if not getattr(data, source):
                return None
            other = scan_source(pipeline, source)
            if {file.uri for file in other.files} & {file.uri for file in table.files}:
                raise UserError(f"{other.source} is also in data.labeled, so it is not held out.")
            its_labels = read_label(other, target.name, data)
            is_alone = shards and data.key and _stands_alone(pipeline, other, shards)
            part = LabeledTable.of(
                other, its_labels, target, data.key, None if is_alone else shards
            )
            if data.key and (both := _shared_keys(part, labeled, data.key)):
                raise UserError(f"{both:,} keys of {other.source} are also in data.labeled.")
            return _held_apart(part, for_budgets, data)

        random = None
        if labeled.picks.is_random.any():  # they come from all times, as the chosen rows do
            random = labeled.take(np.flatnonzero(labeled.picks.is_random))
            random = _held_apart(random, for_budgets, data.model_copy(update={"time": None}))
        read = cls(target, for_budgets, read_other("test"), read_other("validation"), random)
        read.check(budgets)
        for_budgets.layout(data)  # or refuses, before any long work
        for part in read.tables:
            if remark := target.remark_on(part.labels, part.source):
                log.warning("%s", remark)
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
        aside = ", apart from the random ones, which only score" if self.random else ""
        if (
            classes
            and (counts := np.bincount(labels, minlength=len(classes))).min() < LEAST_PER_CLASS
        ):
            raise UserError(
                f"The class {classes[counts.argmin()]!r} has only {counts.min()} row(s) "
                f"in {source}{aside}. Each class needs at least {LEAST_PER_CLASS}."
            )
        for budget in budgets:
            count = len(labels) if budget == "all" else budget
            if count > len(labels):
                raise UserError(
                    f"The budget {budget} is above the {len(labels):,} labels in {source}{aside}. "
                    "Lower finetune.budgets, or use `all`."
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
