"""What all of a pipeline's budgets share: the backbone, and the labels encoded for it."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.data.values import ValueType, as_series, find_mark
from tabtransformer.errors import OutageError, UserError, listing, suggestion
from tabtransformer.evaluation.comparison import HeldOut, Methods, Trials, check_methods
from tabtransformer.evaluation.groups import SCREENED_ROWS, find_bunches
from tabtransformer.features.kinds.text import Text
from tabtransformer.features.vocabulary import sample_ids
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.in_memory import builder_of, lacking_in, with_head_columns
from tabtransformer.finetuning.label_checks import SAMPLED_ROWS, BaseRates, resampled
from tabtransformer.labels.fitted_rows import FittedRows
from tabtransformer.labels.held_out import held_out, with_bunches
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.records import OWN_COLUMNS
from tabtransformer.labels.splits import Layout, drawn_rows
from tabtransformer.labels.target import Examples, Target
from tabtransformer.pipeline.config import Budget, Data, Pipeline, open_experiment, scan_source
from tabtransformer.pipeline.labels import Labels, layout_of
from tabtransformer.registry.loading import load_backbone, load_model
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store, Version
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import HeadSettings

log = logging.getLogger(__name__)


def with_roles(backbone: Backbone, data: Data, others: Iterable[str]) -> Backbone:
    """Return it without the ignored columns. Roles that it cannot take get a warning.

    `others` are the columns of the labeled rows.
    """
    vocabulary, columns = backbone.vocabulary, backbone.vocabulary.columns
    if ignored := list(match(data.left_out, columns).values()):
        if set(ignored) == set(columns):
            raise UserError(f"data.ignore leaves none of the columns of {backbone.source}.")
        log.info("The model won't use %s, though the backbone has them.", listing(ignored))
    known = {*columns, *vocabulary.left_out, *others}
    for name in sorted(set(data.ignore) - match(data.ignore, known).keys()):
        if hint := suggestion(name, set(columns) - set(ignored)):  # a slip would let it through
            raise UserError(f"data.ignore lists {name!r}, which is no column here.{hint}")
        log.warning("data.ignore lists %r, which is no column here.", name)
    roles = vocabulary.roles
    for role, names in data.roles.items():
        held = match(names, columns)
        if unlike := [name for name, own in held.items() if role not in (roles[own], Text.role)]:
            log.warning(
                "data.%s lists %s, which %s has in another role. Pretrain again to change it.",
                role,
                listing(unlike),
                backbone.source,
            )
    return replace(backbone, vocabulary=vocabulary.without(ignored))


def with_marks(backbone: Backbone, data: Data, labeled: LabeledTable) -> Backbone:
    """Return it with the marks that meant missing in the pipeline's files, for scoring.

    They are settings of text files. One that the labeled rows still hold, as rows of parquet may,
    is a value to the backbone and to the head alike.
    """
    marks = {*data.csv.of("labeled").null_values, *data.csv.of("unlabeled").null_values}
    names = backbone.vocabulary.columns
    for _, batch in labeled.batches(names) if marks else ():
        for cells in (as_series(batch[name]) for name in names):
            marks = {mark for mark in marks if not find_mark(cells, [mark])}
    vocabulary = replace(backbone.vocabulary, null_values=tuple(sorted(marks)), takes_marks=True)
    return replace(backbone, vocabulary=vocabulary)


def with_new_columns(
    backbone: Backbone, pipeline: Pipeline, rows: Table | LabeledTable
) -> Backbone:
    """Return it with the listed columns that it lacks, for the head.

    They are counted in a sample of the unlabeled rows or, failing that, of the labeled ones.
    """
    listed = lacking_in(backbone, pipeline.data.roles)
    names = [name for own in listed.values() for name in own]
    if not names:
        return backbone
    held = match(names, rows.features if isinstance(rows, LabeledTable) else rows.columns)
    if absent := [name for name in names if name not in held]:
        log.warning(
            "Left out %s, which %s and %s lack.", listing(absent), backbone.source, rows.source
        )
    if not (names := [name for name in names if name not in absent]):
        return backbone
    log.info("The head also takes %s, which the backbone lacks.", listing(names))
    labeled = next(rows.rows.by_table())[0] if isinstance(rows, LabeledTable) else rows
    shards = scan_source(pipeline, "unlabeled") if pipeline.data.unlabeled else labeled
    in_shards = match(names, shards.columns)
    for table, own in ((shards, in_shards.keys()), (labeled, set(names) - in_shards.keys())):
        if own:
            chosen = {role: [name for name in each if name in own] for role, each in listed.items()}
            builder = builder_of(table, pipeline.vocabulary, chosen)
            backbone = with_head_columns(backbone, builder, builder.summarise(table.sample()))
    return backbone


@dataclass(frozen=True)
class FoundGroups:
    column: str
    note: str  # for the user

    @classmethod
    def of(cls, labels: Labels, methods: Methods) -> Self | None:
        """Only the labeled rows have a say. Random rows are a sample, whatever the bunches."""
        pipeline, data = labels.pipeline, labels.pipeline.data
        is_exposed = labels.test or labels.validation or not labels.are_chosen
        if not (is_exposed and pipeline.report.find_groups):
            return None
        at = np.random.RandomState(pipeline.seed).permutation(len(labels.labeled))[:SCREENED_ROWS]
        rows = labels.labeled.take(at)
        skipped = match([rows.label, *OWN_COLUMNS, *data.group, data.time or ""], rows.columns)
        names = [n for n, own in rows.columns.items() if ValueType.NESTED not in own.value_types]
        names = [name for name in names if name not in skipped.values()]
        cells = dict(zip(names, rows.bunches(names), strict=True))
        # The likelier ids first: those that hold no fractions.
        ordered = sorted(cells, key=lambda name: cells[name].str.contains(r"\.\d").any())
        columns = {name: cells[name].fill_null("").to_numpy() for name in ordered}
        examples = rows.encode(methods.backbone.vocabulary)
        if not (found := find_bunches(methods, examples, columns, labels.layout.take(at))):
            return None
        return cls(
            found.column,
            f"The labeled rows are bunched in {found.column!r}, so the scores are those on values "
            f"of it that the model was not fitted on. {found.evidence} If new rows will have the "
            "same values, set report.find_groups: false.",
        )

    def groups_of(self, table: LabeledTable) -> np.ndarray:
        return table.bunches([self.column])[0].fill_null("").to_numpy()

    def held_apart(self, labels: Labels) -> Labels:
        """Return them without the test and validation rows of a labeled group."""
        fitted, kept = with_bunches(FittedRows(), labels.labeled, self.column), {}
        for name in ("test", "validation"):
            if part := getattr(labels, name):
                rest, why_none = held_out(part, fitted, None)
                kept[name] = rest if len(np.unique(rest.labels)) > 1 else None
                if not kept[name]:
                    log.warning(
                        "%s", why_none or f"Too few rows of {part.source} are left to score."
                    )
        return replace(labels, **kept)  # type: ignore[arg-type]


TARGET_TAG = "target"


def tag_of(target: Target) -> dict[str, str]:
    return {} if target.positive is None else {TARGET_TAG: json.dumps(asdict(target))}


def positive_of(version: Version, target: Target, store: Store) -> int | None:
    """Return a version's positive class, as its number among the target's; None if it has none."""
    if TARGET_TAG in version.tags:
        old = Target(**json.loads(version.tags[TARGET_TAG]))
    else:
        old = load_model(version.uri, store.uri).target
    return None if old.positive_class is None else target.place_of(old.positive_class)


def _registered_positive(name: str, target: Target, store: Store) -> int | None:
    latest = store.latest(name)
    return positive_of(store.champion(name) or latest, target, store) if latest else None


def with_positive(labels: Labels) -> Labels:
    """Return them with the positive class of a new name, or refuse if that is unclear."""
    pipeline, target = labels.pipeline, labels.target
    if target.positive is None:
        return labels
    positive = labels.evident_positive()
    if pipeline.data.positive is None and (positive is None or pipeline.finetune.base_rate):
        with suppress(OutageError):  # pretraining goes on without MLflow
            store, names = (
                open_experiment(pipeline).store,
                map(pipeline.model_name, pipeline.finetune.budgets),
            )
            registered = (_registered_positive(name, target, store) for name in names)
            positive = next((each for each in registered if each is not None), positive)
    if positive is None:
        first, second = target.classes
        raise UserError(
            f"Is `probability` to be that of {first!r} or of {second!r}? Their names do not say, "
            "and the labels do not show which the table has fewer of. Set data.positive."
        )
    return replace(labels, target=replace(target, positive=positive))


def keeping_positive(target: Target, name: str, store: Store, is_chosen: bool) -> Target:
    """Return the target with the champion's positive class, unless the user has chosen another."""
    kept = None if target.positive is None else _registered_positive(name, target, store)
    if kept in (None, target.positive):
        return target
    if not is_chosen:
        return replace(target, positive=kept)
    log.warning(
        "data.positive is %r, but the probability of %s has been that of the other class. Whoever "
        "uses its latest version now gets this one's.",
        target.positive_class,
        name,
    )
    return target


POPULATION_ROWS = 5000


def read_labels(pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Labels:
    labels = with_positive(Labels.read(pipeline, budgets))
    check_methods(pipeline.report.baselines, labels.target.task, bool(pipeline.data.unlabeled))
    return labels


def store_holding(pipeline: Pipeline, backbone_uri: str) -> str:
    """Return the pipeline's store or, for another pipeline's backbone, that one's."""
    return open_experiment(pipeline).store.holding(backbone_uri, pipeline.workdir)


def open_backbone(pipeline: Pipeline, uri: str, label: str, rows: Table | LabeledTable) -> Backbone:
    """Load it, with the columns that the pipeline gives a model."""
    backbone = load_backbone(uri, store_holding(pipeline, uri))
    if "recipe" in pipeline.model_fields_set and pipeline.recipe != backbone.recipe:
        raise UserError(
            f"The pipeline says `recipe: {pipeline.recipe}`, but {backbone.source} was "
            f"pretrained with `recipe: {backbone.recipe}`. Change it, or pretrain again."
        )
    refuse_leak(backbone, label)
    return with_new_columns(with_roles(backbone, pipeline.data, rows.columns), pipeline, rows)


@dataclass(frozen=True)
class FinetuneContext:
    pipeline: Pipeline
    experiment: Experiment
    methods: Methods
    labels: Labels
    labeled: Examples
    test: Examples | None
    validation: Examples | None
    random: Examples | None
    layout: Layout  # of the labeled rows
    found_groups: FoundGroups | None

    def drawn_rows(self, count: int) -> np.ndarray:
        if self.labels.are_chosen:
            return np.arange(count)
        return drawn_rows(self.labeled.labels, count, self.pipeline.seed)

    @cached_property
    def held_out(self) -> HeldOut | None:
        table, rows, kind = self.labels.test, self.test, "test"
        if rows is None and self.random and len(np.unique(self.random.labels)) > 1:
            table, rows, kind = self.labels.random, self.random, "random"
        if table is None or rows is None:
            return None
        return HeldOut(rows, self.units_of(table), kind)

    def units_of(self, table: LabeledTable) -> np.ndarray:
        """Give one number to the rows of a test table that are not independent."""
        layout, found = (
            layout_of(table, self.pipeline.data.group, self.pipeline.data.time),
            self.found_groups,
        )
        if found and match([found.column], table.columns):
            layout = layout.with_groups(found.groups_of(table))
        return layout.units(len(table))

    def trials(self, count: int) -> Trials:
        """Return the rows that the report fits and scores each method on."""
        if self.labels.are_chosen:
            rows = np.arange(count)
            trials = Trials.of_chosen(
                self.labeled.take(rows), self.held_out, self.layout.take(rows)
            )
        else:
            draws, seed = self.pipeline.report.draws, self.pipeline.seed
            trials = Trials.plan(self.labeled, self.held_out, count, draws, seed, self.layout)
        if self.held_out is None:
            trials = trials.without_repeats(self.methods.backbone.vocabulary)
        return replace(trials, shares=None if trials.kind == "random" else self.labels.shares)

    def unlabeled(self, rows: int) -> np.ndarray:
        """Return about so many of the shards' rows."""
        vocabulary = self.methods.backbone.vocabulary
        vocabulary.check(table := scan_source(self.pipeline, "unlabeled"))
        return sample_ids(table, vocabulary, rows, self.pipeline.seed)

    @cached_property
    def population(self) -> np.ndarray:
        """Rows like those that a model will score, in random order. No test row is among them."""
        shares, seed = self.labels.shares, self.pipeline.seed
        if self.labels.are_chosen or shares is not None:  # the labeled rows are unlike the table's
            if self.pipeline.data.unlabeled:
                return self.shard_rows
            if shares is not None:
                return resampled(self.labeled, shares, POPULATION_ROWS, seed)
        ids = (self.random or self.labeled).ids if self.labels.are_chosen else self.labeled.ids
        return ids[np.random.RandomState(seed).permutation(len(ids))[:POPULATION_ROWS]]

    @cached_property
    def shard_rows(self) -> np.ndarray:
        return self.unlabeled(POPULATION_ROWS)

    @classmethod
    def open(cls, pipeline: Pipeline, labels: Labels, backbone_uri: str) -> Self:
        experiment = open_experiment(pipeline)
        backbone = open_backbone(pipeline, backbone_uri, labels.target.name, labels.labeled)
        backbone = with_marks(backbone, pipeline.data, labels.labeled)
        vocabulary, layout = backbone.vocabulary, labels.layout
        labels.check_features(vocabulary)
        labels.labeled.check_likeness(vocabulary)
        labels = labels.held_apart(vocabulary)
        methods = Methods(backbone, labels.target, pipeline.finetune, pipeline.seed)
        if found := FoundGroups.of(labels, replace(methods, settings=HeadSettings(head="gp"))):
            labels, layout = (
                found.held_apart(labels),
                layout.with_groups(found.groups_of(labels.labeled)),
            )
        labeled = labels.labeled.encode(vocabulary)
        test, validation, random = (
            part.encode(vocabulary) if part else None
            for part in (labels.test, labels.validation, labels.random)
        )
        if pipeline.finetune.kind(backbone.recipe) == "mlp":
            methods = replace(methods, validation=validation)
        rows = labeled, test, validation, random
        context = cls(pipeline, experiment, methods, labels, *rows, layout, found)
        return replace(context, methods=replace(methods, base_rates=context._base_rates()))

    def _base_rates(self) -> BaseRates | None:
        if (shares := self.labels.shares) is not None:
            return BaseRates(shares, self.population[:SAMPLED_ROWS], are_given=True)
        is_sample = self.labels.target.classes and not self.labels.are_chosen
        return BaseRates.of(self.labeled, self.pipeline.seed) if is_sample else None
