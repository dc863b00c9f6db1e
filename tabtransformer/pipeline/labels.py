"""A pipeline's labeled, test and validation rows, checked before any long work."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Any, Self

import numpy as np
import polars as pl

from tabtransformer.data.listing import NoFilesError
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.data.values import as_series, as_text
from tabtransformer.errors import UserError, listing
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.label_checks import contradicted_share, describe_copies, label_copies
from tabtransformer.labels.classes import refuse_stray_answers, with_named_classes
from tabtransformer.labels.files import LabelFiles
from tabtransformer.labels.held_out import fitted_rows, held_out
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.reading import LabelReader, refuse_unused_rounds
from tabtransformer.labels.records import Record
from tabtransformer.labels.splits import LEAST_PER_CLASS, VALUE_STRATA, Layout, draw_order
from tabtransformer.labels.target import Examples, Target, evident_positive
from tabtransformer.pipeline.config import Budget, Data, Pipeline, Source, builder_for, scan_source


class LabelSources:
    """`data.labeled`, `data.test` and `data.validation`, with every row that they hold."""

    def __init__(
        self,
        pipeline: Pipeline,
        label: str,
        next_round: str | None = None,
        shards: Table | None = None,
    ) -> None:
        """`select` gives the file that it is about to write, and the shards that it has scanned."""
        self.pipeline, data = pipeline, pipeline.data
        self.shards = cache(
            lambda: (shards or scan_source(pipeline, "unlabeled")) if data.unlabeled else None
        )
        self.reader = LabelReader(label, data, self.shards, self._has_features)
        files = label_files(pipeline, "labeled", next_round)
        self.records = [record for record in files.records if record.label == label]
        self.labeled = with_named_classes(self.reader.read(files), data)
        refuse_stray_answers(self.labeled, data)
        self.test = self._held_out("test", files.records)
        self.validation = self._held_out("validation", files.records)

    @property
    def tables(self) -> list[LabeledTable]:
        return [each for each in (self.labeled, self.test, self.validation) if each is not None]

    def _held_out(self, source: Source, records: Sequence[Record]) -> LabeledTable | None:
        if not getattr(self.pipeline.data, source):
            return None
        table = self.reader.read(label_files(self.pipeline, source), records)
        if _files_of(table) & _files_of(self.labeled):
            raise UserError(f"{table.source} is also in data.labeled, so it is not held out.")
        return with_named_classes(table, self.pipeline.data)

    def _has_features(self, table: Table) -> bool:
        data, shards = self.pipeline.data, self.shards()
        if not shards or len(table.columns) == len(
            match([*data.key, data.label or ""], table.columns)
        ):
            return False
        return not builder_for(self.pipeline, shards).features_lacking_in(table.columns, shards)


def _files_of(table: LabeledTable) -> set[str]:
    return {file.uri for each in table.lines.tables for file in each.files}


def label_files(pipeline: Pipeline, source: Source, next_round: str | None = None) -> LabelFiles:
    paths, dialect = getattr(pipeline.data, source), pipeline.data.csv.of(source)
    try:
        return LabelFiles.find(
            paths, pipeline.data.label or "", dialect, pipeline.workdir, next_round
        )
    except NoFilesError as error:
        if source != "labeled" or next_round:
            raise
        raise UserError(
            f"{error} If there are no labels yet, `tabtransformer pretrain` and then "
            "`tabtransformer select` choose rows to label."
        ) from error


log = logging.getLogger(__name__)


def layout_of(table: LabeledTable, group: Sequence[str], time: str | None) -> Layout:
    """A row with no group is one of its own."""
    groups = None
    if group:
        alone = pl.Series([f"\x1f{place}" for place in range(len(table))], dtype=pl.String)
        groups = table.groups(group).fill_null(alone).to_numpy()
    return Layout(groups, table.times(time) if time else None)


def refuse_label_copies(vocabulary: Vocabulary, labeled: Examples, data: Data) -> None:
    copies = label_copies(vocabulary, labeled)
    allowed = match(data.allow_label_copy, copies).values()
    if copies := [name for name in copies if name not in allowed]:
        raise UserError(
            f"{describe_copies(copies, data.label or '')} Put it in data.ignore or, if it is "
            "really known when you predict, in data.allow_label_copy."
        )


def _target_of(table: LabeledTable, data: Data) -> Target:
    if not table.is_answered.any():
        raise UserError(f"{table.source} has no row with a value in {table.label!r}.")
    task, named = data.task, as_text(as_series(data.classes), "classes")
    if data.classes:
        task = task or ("binary" if len(named) == 2 else "multiclass")
        if absent := sorted(set(named) - set(as_text(table.answers, table.label))):
            raise UserError(
                f"No row of {table.source} has the class {listing(absent)} yet. Label more rows, "
                "or take it out of data.classes."
            )
    target = Target.infer(table.answers, table.label, data.positive, task)
    numbers = as_text(table.answers.unique(), table.label).drop_nulls().cast(pl.Int64, strict=False)
    if not (numbers.has_nulls() or data.classes or target.task == "binary"):
        took, other = "a quantity, for a regression", "classes, set data.task: multiclass"
        if target.classes:
            took, other = f"{len(target.classes)} classes", "a quantity, set data.task: regression"
        log.info("The label %r holds whole numbers, taken as %s. For %s.", table.label, took, other)
    return target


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
    pipeline: Pipeline
    target: Target
    labeled: LabeledTable
    test: LabeledTable | None
    validation: LabeledTable | None
    random: LabeledTable | None  # the rows of `select --random`, which no budget trains on

    @classmethod
    def read(cls, pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Self:
        data = pipeline.data
        if not data.labeled or data.label is None:
            raise UserError("Fine-tuning needs data.labeled and data.label in the pipeline file.")
        sources = LabelSources(pipeline, data.label)
        refuse_unused_rounds(sources.records, sources.tables)
        target = _target_of(sources.labeled, data)
        if pipeline.finetune.threshold not in (None, "auto"):
            target.require_two_classes("finetune.threshold")
        labeled = sources.labeled.answered(target)
        test, validation = (
            None if each is None else each.answered(target)
            for each in (sources.test, sources.validation)
        )
        random = labeled.take(np.flatnonzero(labeled.picks.is_random)) or None
        read = cls(pipeline, target, _for_budgets(labeled, pipeline.seed), test, validation, random)
        read.check(budgets)
        read.held_apart(None, quietly=True)  # or refuses, before any long work
        for part in read.tables:
            if remark := target.remark_on(part.labels, part.source):
                log.warning("%s", remark)
        return read

    @property
    def tables(self) -> list[LabeledTable]:
        return [part for part in (self.labeled, self.test, self.validation, self.random) if part]

    @property
    def layout(self) -> Layout:
        return layout_of(self.labeled, self.pipeline.data.group, self.pipeline.data.time)

    def held_apart(self, vocabulary: Vocabulary | None, quietly: bool = False) -> Self:
        """Return them without the test, validation and random rows that would flatter a model."""
        data = self.pipeline.data
        fitted, kept = fitted_rows(self.labeled, vocabulary, data.group, data.time), {}
        for name in ("test", "validation", "random"):
            if part := getattr(self, name):
                rows, why_none = held_out(part, fitted, vocabulary, quietly)
                kept[name] = rows or None
                if why_none and name != "random":
                    raise UserError(f"{why_none} Give other rows in data.{name}, or leave it out.")
                if why_none and not quietly:
                    log.warning("%s", why_none.replace("All rows", "All random rows", 1))
        apart = replace(self, **kept)  # type: ignore[arg-type]
        for part in (apart.test, apart.validation):
            if self.target.classes and part and len(np.unique(part.labels)) < 2:
                raise UserError(f"{part.source} holds one class, so it gives no AUC.")
        return apart

    def evident_positive(self) -> int | None:
        """Of two classes, return the positive one, if the pipeline or the labels leave no doubt."""
        rate = self.pipeline.finetune.base_rate
        if self.pipeline.data.positive is not None:
            return self.target.positive
        counts = np.bincount(self.labeled.labels[self.labeled.picks.rounds == 0], minlength=2)
        counts = counts * counts.all()  # a list of known cases is no sample
        if self.random:
            counts = counts + np.bincount(self.random.labels, minlength=2)
        if rate is not None:  # then the labels are no sample
            counts = (1e6 * self.shares).astype(int) if isinstance(rate, dict) else 0 * counts
        return evident_positive(self.target.classes, counts)

    @property
    def shares(self) -> Any:
        """Each class's share of the table, by `finetune.base_rate`; None if that is not set."""
        rate, target = self.pipeline.finetune.base_rate, self.target
        if rate is None:
            return None
        if not isinstance(rate, dict):
            target.require_two_classes("finetune.base_rate as one number")
            return np.where(np.arange(2) == target.positive, rate, 1 - rate)
        places = {target.place_of(name): share for name, share in rate.items()}
        left = 1 - sum(places.values())
        is_whole = len(places) == len(target.classes) and abs(left) < 0.02
        if None in places or not (
            is_whole or (len(places) == len(target.classes) - 1 and left > 0)
        ):
            raise UserError(
                "finetune.base_rate needs shares that add up to 1, for the classes "
                f"{listing(target.classes)}. One of them may be left out."
            )
        shares = np.array([places.get(number, left) for number in range(len(target.classes))])
        return shares / shares.sum()

    def check_features(self, vocabulary: Vocabulary) -> None:
        """Refuse labels that would give a wrong model with these features."""
        for part in self.tables:
            part.encode(vocabulary)
        refuse_label_copies(vocabulary, self._all_labels(vocabulary), self.pipeline.data)
        if doubt := self.doubt_of_shares(vocabulary):
            raise UserError(doubt)

    def _all_labels(self, vocabulary: Vocabulary) -> Examples:
        parts = [part.encode(vocabulary) for part in (self.labeled, self.random) if part]
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))

    def doubt_of_shares(self, vocabulary: Vocabulary) -> str | None:
        """Say so if the labels that `select` did not hand out have other shares than the table."""
        is_sample = self.labeled.picks.rounds == 0
        if not (self.target.classes and self.shares is None and is_sample.any()):
            return None
        rows, units = self._all_labels(vocabulary), self.layout.units(len(is_sample))
        random = np.arange(len(rows.labels) - len(units))
        units, is_sample = np.append(units, len(units) + random), np.append(is_sample, random < 0)
        if not (found := contradicted_share(vocabulary, rows, units, is_sample)):
            return None
        name, share = self.target.classes[found[0]], np.mean(rows.labels[is_sample] == found[0])
        implied = f"about {found[1]:.0%}" if found[1] > 0.01 else "few"
        return (
            f"{share:.0%} of the labels in {self.labeled.source}"
            + ", apart from the rounds," * (not is_sample.all())
            + f" are {name!r}, but the unlabeled rows look as if {implied} were. If the labels "
            "are no plain sample, every probability would be off. Give the table's own shares in "
            f"finetune.base_rate, as in {{{str(name)!r}: 0.05}}."
        )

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
                + " For a quantity, set data.task: regression."
                * (len(classes) > 2 and isinstance(classes[0], Real))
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
