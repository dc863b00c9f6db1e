"""A pipeline's labeled, test and validation rows, checked before any long work."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self
from urllib.parse import quote

import numpy as np
import polars as pl

from tabtransformer.data.arrays import with_fields
from tabtransformer.data.listing import NoFilesError
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.data.values import as_series, as_text
from tabtransformer.errors import UserError, listing
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.base_rate import class_shares, doubt_of_shares
from tabtransformer.finetuning.label_checks import check_budgets, describe_copies, label_copies
from tabtransformer.labels.classes import refuse_stray_answers, with_named_classes
from tabtransformer.labels.cut_offs import Events, check_keys, fixed_cut_off, refuse_unread_times
from tabtransformer.labels.diary import Diary
from tabtransformer.labels.files import LabelFiles
from tabtransformer.labels.held_out import fitted_rows, held_out, split_by_of
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.random_rows import contest_half, report_half
from tabtransformer.labels.reading import LabelReader, refuse_unused_rounds
from tabtransformer.labels.records import Record
from tabtransformer.labels.splits import SplitBy, draw_order, least_budget
from tabtransformer.labels.target import Examples, Target, evident_positive, is_quantity
from tabtransformer.pipeline.config import (
    Budget,
    Pipeline,
    own_features_lacking,
    related_tables,
    scan_source,
)
from tabtransformer.pipeline.config_data import LABELED, Data, InputKey
from tabtransformer.pipeline.new_columns import NewColumns
from tabtransformer.storage import formats

log = logging.getLogger(__name__)


class LabelSources:
    """`data.labeled`, `data.test` and `data.validation`, with every row that they hold."""

    def __init__(
        self,
        pipeline: Pipeline,
        label: str,
        next_round: str | None = None,
        shards: Table | None = None,
    ) -> None:
        """Read them all. `select` passes the file that it will write, and its scanned shards."""
        self.pipeline, data, self.new_columns = pipeline, pipeline.data, NewColumns(pipeline)
        self.shards = cache(
            lambda: shards or (scan_source(pipeline, "unlabeled") if data.unlabeled else None)
        )
        files = label_files(pipeline, "labeled", next_round)
        self.files = {own: label_files(pipeline, own) for own in LABELED[1:] if getattr(data, own)}
        classes = data.classes if data.classes or data.task in ("binary", "multiclass") else None
        diary = partial(_diary, pipeline, label, [files, *self.files.values()])
        self.reader = LabelReader(
            label,
            data.relabel,
            data.key,
            self.shards,
            self._has_features,
            classes,
            events_of(pipeline),
            diary(),
            are_keys=bool(data.related) and not data.unlabeled,
        )
        self.records = [record for record in files.records if record.label == label]
        labeled = self.reader.read(files)
        if classes is None and data.task is None and _are_few_amounts(labeled):
            self.reader = replace(self.reader, classes=(), diary=diary())
            labeled = self.reader.read(files)
        self.labeled = with_named_classes(labeled, data.classes)
        if not data.classes:
            refuse_stray_answers(self.labeled, data.task, data.relabel)
        self.test = self._held_out("test", files.records)
        self.validation = self._held_out("validation", files.records)
        if data.is_timed:
            known = [*data.ignore, *data.key, label, *getattr(self.shards(), "columns", ())]
            for table in self.tables:
                refuse_unread_times(table, known)

    @property
    def tables(self) -> list[LabeledTable]:
        return [each for each in (self.labeled, self.test, self.validation) if each is not None]

    def _held_out(self, source: InputKey, records: Sequence[Record]) -> LabeledTable | None:
        if not getattr(self.pipeline.data, source):
            return None
        table = self.reader.read(self.files[source], records)
        if _files_of(table) & _files_of(self.labeled):
            raise UserError(f"{table.source} is also in data.labeled, so it is not held out.")
        return with_named_classes(table, self.pipeline.data.classes)

    def _has_features(self, table: Table) -> bool:
        data, shards = self.pipeline.data, self.shards()
        named = match([*data.key, data.label or ""], table.columns)
        if not shards or len(named) == len(table.columns):
            return False
        lacking = own_features_lacking(self.pipeline, shards, table.columns)
        return not self.new_columns.others_among(lacking)

    def remember(self) -> None:
        """Store the cut-offs of the labels that state none, so that they keep them."""
        if self.reader.diary:
            self.reader.diary.save()


def events_of(pipeline: Pipeline) -> Events | None:
    """Return where the labeled rows get their related columns from, if they get any."""
    if not (data := pipeline.data).related:
        return None
    tables, as_of = cache(partial(related_tables, pipeline)), data.as_of if data.is_timed else None
    by = next((own.by for own in data.related.values() if own.timed_by and not own.of), ())
    return Events(tables, as_of, pipeline.path("related", "labels"), tuple(by))


def _diary(pipeline: Pipeline, label: str, sources: Sequence[LabelFiles]) -> Diary | None:
    if not (data := pipeline.data).is_timed:
        return None
    files = [
        Diary.name_of(file)
        for source in sources
        for file in (*source.others, *(file for table in source.rounds for file in table.files))
    ]
    uri = pipeline.path("cut-offs", f"{quote(label, safe='')[:100]}.parquet")

    def events() -> str:
        return formats.digest([table.fingerprint for table in related_tables(pipeline).values()])

    return Diary(uri, data.key or data.joining, files, cache(events))


def _are_few_amounts(table: LabeledTable) -> bool:
    """Say whether the labels are classes such as `$5`, which were read as numbers."""
    has_amounts = any(
        each.columns[name].inferred.is_amount
        for each in table.lines.tables
        for name in match([table.label], each.columns).values()
    )
    return has_amounts and not is_quantity(table.answers, table.label)


def _files_of(table: LabeledTable) -> set[str]:
    return {file.uri for each in table.lines.tables for file in each.files}


def label_files(pipeline: Pipeline, source: InputKey, next_round: str | None = None) -> LabelFiles:
    data = pipeline.data
    try:
        return LabelFiles.find(data.source(source), data.label or "", pipeline.workdir, next_round)
    except NoFilesError as error:
        if source != "labeled" or next_round:
            raise
        raise UserError(
            f"{error} If there are no labels yet, `tabtransformer pretrain` and then "
            "`tabtransformer select` choose rows to label. With hints, the budget 0 needs none."
        ) from error


def refuse_unknown_ignored(pipeline: Pipeline, table: Table, known: Collection[str] = ()) -> None:
    """Refuse a slip in data.ignore, which would let a column through. Labels' columns count."""
    data = pipeline.data
    if unknown := set(data.ignore) - {data.label, *known, *with_fields(data.ignore, table.columns)}:
        elsewhere = label_files(pipeline, "labeled").columns if data.labeled else ()
        table.require(sorted(unknown - {*with_fields(unknown, elsewhere)}), "listed in data.ignore")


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
        raise UserError(
            f"{table.source} has no row with a value in {table.label!r}. Fill in that column, "
            "and save the file."
        )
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


def positive_shown_by(
    pipeline: Pipeline, target: Target, given: np.ndarray, drawn: np.ndarray
) -> int | None:
    """Return the evident one of two classes, by the given labels and those drawn at random."""
    counts = np.bincount(given, minlength=2)
    counts = counts * counts.all()  # a list of known cases is no sample
    counts = counts + np.bincount(drawn, minlength=2)
    if isinstance(rate := pipeline.finetune.base_rate, dict):
        counts = (1e6 * class_shares(target, rate, "finetune.base_rate")).astype(int)
    elif rate is not None:  # then the labels are no sample
        counts = 0 * counts
    return evident_positive(target.classes, counts)


def _for_budgets(labeled: LabeledTable, seed: int) -> LabeledTable:
    """Return the rows that budgets take: given labels first, then chosen rows in their order."""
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
    """The target, and the rows that have a label, set apart by what they are used for."""

    pipeline: Pipeline
    target: Target
    labeled: LabeledTable
    test: LabeledTable | None
    validation: LabeledTable | None
    random: LabeledTable | None  # the rows of `select --random`, which no budget trains on
    every_random: LabeledTable | None  # also those that `held_apart` drops, for earlier versions
    new_columns: NewColumns

    @classmethod
    def read(cls, pipeline: Pipeline, budgets: tuple[Budget, ...], remembers: bool = True) -> Self:
        """Read and check them. Unless it `remembers`, no label is bound to its cut-off yet."""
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
        labeled = _for_budgets(labeled, pipeline.seed)
        read = cls(pipeline, target, labeled, test, validation, random, random, sources.new_columns)
        read.check(budgets)
        read.held_apart(None, quietly=True)  # or refuses, before any long work
        for part in read.tables:
            if remark := target.remark_on(part.labels, part.source):
                log.warning("%s", remark)
        if remembers:
            sources.remember()
        return read

    @property
    def tables(self) -> list[LabeledTable]:
        return [part for part in (self.labeled, self.test, self.validation, self.random) if part]

    @property
    def for_the_contest(self) -> LabeledTable | None:
        """The rows that choose the champion: the validation rows, or half of the random ones."""
        if self.pipeline.data.validation:
            return self.validation
        return (self.every_random and contest_half(self.every_random)) or None

    @property
    def random_for_the_report(self) -> LabeledTable | None:
        has_validation = bool(self.pipeline.data.validation)
        return (self.random and report_half(self.random, has_validation)) or None

    def without_lacking(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return a vocabulary that does without the new columns that these labels predate."""
        return self.new_columns.without_lacking(vocabulary, self.tables)

    @property
    def split_by(self) -> SplitBy:
        return split_by_of(self.labeled, self.pipeline.data.group, self.pipeline.data.time)

    def held_apart(self, vocabulary: Vocabulary | None, quietly: bool = False) -> Self:
        """Drop the test, validation and random rows that would flatter a model."""
        data = self.pipeline.data
        counter = self.random.picks.newest_time if self.random else None
        fitted, kept = fitted_rows(self.labeled, vocabulary, data.group, data.time, counter), {}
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
        if self.pipeline.data.positive is not None:
            return self.target.positive
        given = self.labeled.labels[self.labeled.picks.rounds == 0]
        drawn = self.random.labels if self.random else given[:0]
        return positive_shown_by(self.pipeline, self.target, given, drawn)

    @property
    def shares(self) -> Any:
        """Each class's share of the table, by `finetune.base_rate`; None if that is not set."""
        rate = self.pipeline.finetune.base_rate
        return None if rate is None else class_shares(self.target, rate, "finetune.base_rate")

    def check_features(self, vocabulary: Vocabulary, as_of: str | None = None) -> None:
        """Refuse labels that would give a wrong model with these features.

        `as_of` is that of the rows in which the vocabulary was counted, if not the pipeline's.
        """
        for part in self.tables:
            part.encode(vocabulary)
            if vocabulary.relations and not self.pipeline.data.unlabeled:
                check_keys(part, vocabulary.relations, next(iter(self.pipeline.data.related)))
        refuse_label_copies(vocabulary, self._all_labels(vocabulary), self.pipeline.data)
        if doubt := self.doubt_of_shares(vocabulary, as_of):
            raise UserError(doubt)

    def _all_labels(self, vocabulary: Vocabulary) -> Examples:
        parts = [part.encode(vocabulary) for part in (self.labeled, self.random) if part]
        ids, labels = [part.ids for part in parts], [part.labels for part in parts]
        return Examples(np.concatenate(ids), np.concatenate(labels))

    def doubt_of_shares(self, vocabulary: Vocabulary, as_of: str | None = None) -> str | None:
        """Return a message if the given labels' class shares are clearly unlike the table's."""
        is_sample = self.labeled.picks.rounds == 0
        if (events := self.labeled.events) and events.as_of:  # shares change with the cut-off
            counted = fixed_cut_off(as_of or events.as_of) or events.cut_offs_of(self.labeled.rows)
            is_sample &= (self.labeled.cut_offs == counted).fill_null(False).to_numpy()
        if not (self.target.classes and self.shares is None and is_sample.any()):
            return None
        rows, units = self._all_labels(vocabulary), self.split_by.units(len(is_sample))
        random = np.arange(len(rows.labels) - len(units))
        units, is_sample = np.append(units, len(units) + random), np.append(is_sample, random < 0)
        return doubt_of_shares(vocabulary, self.target, rows, units, is_sample, self.labeled.source)

    @property
    def are_chosen(self) -> bool:
        """Whether `select` chose rows. Those are no sample, and budgets take them in order."""
        return bool(self.labeled.picks.is_chosen.any())

    @property
    def least_budget(self) -> int:
        return least_budget(self.target)

    def check(self, budgets: tuple[Budget, ...]) -> None:
        """Refuse a budget that these labels cannot fill."""
        if 0 in budgets:
            self.target.require_two_classes("The budget 0")
        budgets = tuple(budget for budget in budgets if budget != 0)
        aside = ", apart from the random ones, which only score" if self.random else ""
        source = self.labeled.source + aside
        check_budgets(self.target, self.labeled.labels, budgets, source, self.are_chosen)
