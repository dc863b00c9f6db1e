"""What all of a pipeline's budgets share: the backbone, and the labels encoded for it."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np

from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.errors import OutageError, UserError, listing
from tabtransformer.evaluation.comparison import (
    CHOSEN,
    HeldOut,
    Methods,
    Trial,
    Trials,
    check_methods,
)
from tabtransformer.evaluation.groups import HiddenGroup, hidden_group_of
from tabtransformer.evaluation.hints import check_hints
from tabtransformer.evaluation.results import HintCheck
from tabtransformer.features.builder import Builder, Summary
from tabtransformer.features.counting import tagged_in, time_of
from tabtransformer.features.encoding import sample_ids
from tabtransformer.finetuning.base_rate import POPULATION_ROWS, BaseRates, population_of
from tabtransformer.finetuning.fit import (
    Roles,
    builder_of,
    with_counting,
    with_hinted_words,
    with_label_masked,
    with_missing_marks,
    with_roles,
    without_hinted_words,
)
from tabtransformer.labels.cut_offs import entity_of
from tabtransformer.labels.held_out import FittedRows, held_out, split_by_of, with_hidden_group
from tabtransformer.labels.hints import are_of_the_positive_class, hints_of
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.splits import SplitBy, drawn_rows
from tabtransformer.labels.target import Examples, Target
from tabtransformer.migrations import old_threshold_aim
from tabtransformer.pipeline.config import Budget, Pipeline, open_experiment, scan_source
from tabtransformer.pipeline.hints import refuse_wrong_hints, sample_of, unlabeled_table
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.own import own_backbone
from tabtransformer.pipeline.related import refuse_other_relations
from tabtransformer.registry.loading import load_backbone, load_model
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store, Version
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.masking import pretrained_with, without_ignored
from tabtransformer.settings import HeadSettings, Threshold

log = logging.getLogger(__name__)

TARGET_TAG, AIM_TAG = "target", "threshold_aim"


@dataclass(frozen=True)
class FinetuneInputs:
    """The backbone and the checked labels, from which every budget's model and scores follow."""

    pipeline: Pipeline
    experiment: Experiment
    backbone: Backbone
    labels: Labels
    hidden_group: HiddenGroup | None

    @classmethod
    def open(cls, pipeline: Pipeline, labels: Labels, backbone_uri: str) -> Self:
        experiment, data = open_experiment(pipeline), pipeline.data
        backbone = open_backbone(
            pipeline, backbone_uri, labels.target.name, labels.labeled, labels.target
        )
        marks = {*data.csv.of("labeled").null_values, *data.csv.of("unlabeled").null_values}
        backbone = replace(backbone, vocabulary=labels.without_lacking(backbone.vocabulary))
        backbone = with_missing_marks(backbone, marks, labels.labeled)
        hints = hints_of(pipeline.finetune.hints, vocabulary := backbone.vocabulary, labels.target)
        hinted = [vocabulary.features[hint.place].column for hint in hints]
        vocabulary = labels.new_columns.without_empty(vocabulary, labels.labeled, kept=hinted)
        backbone = replace(backbone, vocabulary=vocabulary)
        labels.check_features(backbone.vocabulary, backbone.lineage.get("as_of"))
        backbone = with_counting(
            backbone, labels.labeled.encode(backbone.vocabulary).ids, data.time
        )
        labels.labeled.check_likeness(backbone.vocabulary, tagged_in(backbone.lineage))
        labels, found = labels.held_apart(backbone.vocabulary), None
        # Random rows from `select` are a fair sample, whatever groups the others come in.
        is_exposed = labels.test or labels.validation or not labels.are_chosen
        if is_exposed and pipeline.report.find_groups:
            plain = without_hinted_words(backbone)  # hints have no say in which rows may score
            if pretrained_with(plain.vocabulary, labels.target.name, data.ignore):
                plain = plain.untrained(pipeline.seed)  # or no group would be new to it
            methods = Methods(plain, labels.target, HeadSettings(head="gp"), pipeline.seed)
            named = [*data.group, data.time or ""]
            if found := hidden_group_of(methods, labels.labeled, labels.split_by, named):
                fitted = with_hidden_group(FittedRows(), labels.labeled, found.column)
                test, validation = (
                    _apart(part, fitted) for part in (labels.test, labels.validation)
                )
                labels = replace(labels, test=test, validation=validation)
        inputs = cls(pipeline, experiment, backbone, labels, found)
        _ = inputs.base_rates  # so that shards which cannot be read are refused before any fit
        return inputs

    @property
    def notes(self) -> list[str]:
        """What a reader of the scores must know of the rows' groups."""
        data, found = self.pipeline.data, self.hidden_group
        groups = [*data.group, *([found.column] if found else [])]
        learned = pretrained_with(self.backbone.vocabulary, self.labels.target.name, data.ignore)
        if not groups or not (learned := [name for name in learned if name not in groups]):
            return [found.note] if found else []
        return [
            f"The labeled rows come in groups by {listing(groups)}, and the backbone was "
            f"pretrained with {listing(learned)}. It may recall those for a group that it has met, "
            "though they are masked. If they give the label away, the scores hold only for such "
            "groups. For new ones, use a backbone that was pretrained without them."
        ]

    @cached_property
    def labeled(self) -> Examples:
        return self.labels.labeled.encode(self.backbone.vocabulary)

    @cached_property
    def validation(self) -> Examples | None:
        table = self.labels.validation
        return table.encode(self.backbone.vocabulary) if table else None

    @cached_property
    def random(self) -> Examples | None:
        return self.labels.random.encode(self.backbone.vocabulary) if self.labels.random else None

    @property
    def stopping_rows(self) -> Examples | None:
        """The validation rows, if the head is one that stops early on them."""
        stops_early = self.pipeline.finetune.kind(self.backbone.recipe) == "mlp"
        return self.validation if stops_early else None

    @cached_property
    def base_rates(self) -> BaseRates | None:
        labels = self.labels
        if labels.shares is None and (labels.are_chosen or not labels.target.classes):
            return None
        return BaseRates.of(self.labeled.labels, self.population, labels.shares)

    @cached_property
    def methods(self) -> Methods:
        """The model and the baselines for the report, set up as the registered models are."""
        shared = self.backbone, self.labels.target, self.pipeline.finetune, self.pipeline.seed
        return Methods(*shared, self.stopping_rows, base_rates=self.base_rates)

    @property
    def time(self) -> str | None:
        """The column that tells how late a row is: data.time, or else one that counts up."""
        counting = tagged_in(self.backbone.lineage)
        return self.pipeline.data.time or time_of(self.backbone.vocabulary, counting)

    @cached_property
    def split_by(self) -> SplitBy:
        return self.split_by_of(self.labels.labeled)

    def split_by_of(self, table: LabeledTable) -> SplitBy:
        """Read a table's groups and times, with the hidden group if the table has its column."""
        named = split_by_of(table, self.pipeline.data.group, self.pipeline.data.time)
        if not (self.hidden_group and match([self.hidden_group.column], table.columns)):
            return named
        (groups,) = table.group_texts([self.hidden_group.column])
        return named.with_groups(groups.fill_null("").to_numpy())

    def units_of(self, table: LabeledTable) -> np.ndarray:
        return self.split_by_of(table).units(len(table))

    @cached_property
    def held_out(self) -> HeldOut | None:
        """The test rows or, failing those, the report's half of the random rows from `select`."""
        table, kind, random = self.labels.test, "test", self.labels.random_for_the_report
        if not table and random and len(np.unique(random.labels)) > 1:
            table, kind = random, "random"
        if not table:
            return None
        return HeldOut(table.encode(self.backbone.vocabulary), self.units_of(table), kind)

    def drawn_rows(self, count: int) -> np.ndarray:
        if self.labels.are_chosen:
            return np.arange(count)
        return drawn_rows(self.labeled.labels, count, self.pipeline.seed)

    def trials(self, count: int) -> Trials:
        """Return the rows that the report fits and scores each method on."""
        draws, seed, test = self.pipeline.report.draws, self.pipeline.seed, self.held_out
        are_chosen = self.labels.are_chosen
        trials = Trials.plan(self.labeled, test, count, draws, seed, self.split_by, are_chosen)
        table = self.labels.labeled
        # With related tables, rows that have no events are alike. Their keys tell them apart.
        if test is None and (not table.events or table.keys(key=entity_of(table)).has_nulls()):
            trials = trials.without_repeats(self.backbone.vocabulary)
        return replace(trials, shares=None if trials.kind == "random" else self.labels.shares)

    def trials_without_training(self) -> Trials:
        """Return the one trial of the budget 0. Any labeled rows that were not chosen can score."""
        test, table = self.held_out, self.labels.labeled
        if test is None and self.labels.are_chosen:
            return Trials([], unscored=CHOSEN)
        test = test or HeldOut(self.labeled, self.units_of(table), "labeled")
        trial = Trial(self.labeled.take(slice(0)), test.rows, test.units)
        return Trials(
            [trial], test.kind, shares=None if test.kind == "random" else self.labels.shares
        )

    def hint_checks(self) -> list[HintCheck]:
        """Judge each hint by the labeled and the random rows. Test rows have no say."""
        tables = [table for table in (self.labels.labeled, self.labels.random) if table]
        parts = [table.encode(self.backbone.vocabulary) for table in tables]
        rows = Examples(*map(np.concatenate, zip(*parts, strict=True)))
        units = [2 * self.units_of(table) + at for at, table in enumerate(tables)]
        is_chosen = np.concatenate([table.picks.is_chosen for table in tables])
        hints, vocabulary = self.methods.hints, self.backbone.vocabulary
        return check_hints(hints, vocabulary, rows, np.concatenate(units), is_chosen)

    def unlabeled(self, rows: int) -> np.ndarray:
        """Return the ids of a sample of about so many unlabeled rows."""
        return unlabeled_ids(self.pipeline, self.backbone, rows)

    @cached_property
    def shard_rows(self) -> np.ndarray:
        return self.unlabeled(POPULATION_ROWS)

    @cached_property
    def population(self) -> np.ndarray:
        """Rows like those that a model will score, in random order. No test row is among them."""
        shares, are_chosen = self.labels.shares, self.labels.are_chosen
        if self.pipeline.data.has_rows and (are_chosen or shares is not None):
            return self.shard_rows  # the labeled rows are unlike the table's
        random = self.random if are_chosen and shares is None else None
        return population_of(random or self.labeled, shares, self.pipeline.seed)


def unlabeled_ids(pipeline: Pipeline, backbone: Backbone, rows: int) -> np.ndarray:
    table = unlabeled_table(pipeline, backbone)
    backbone.vocabulary.check(table)
    return sample_ids(table, backbone.vocabulary, rows, pipeline.seed)


def _apart(table: LabeledTable | None, fitted: FittedRows) -> LabeledTable | None:
    """Drop the rows that share a group with a training row; None if too few are left."""
    if not table:
        return None
    rest, why_none = held_out(table, fitted, None)
    if len(np.unique(rest.labels)) > 1:
        return rest
    log.warning("%s", why_none or f"Too few rows of {table.source} are left to score.")
    return None


# The labels and their positive class


def read_labels(pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Labels:
    """Read and check the labels, and settle which of two classes is the positive one."""
    labels = Labels.read(pipeline, budgets)
    if labels.target.positive is not None:
        positive = settled_positive(pipeline, labels.target, labels.evident_positive())
        labels = replace(labels, target=replace(labels.target, positive=positive))
    check_methods(pipeline.report.baselines, labels.target.task, pipeline.data.has_rows)
    return labels


def settled_positive(pipeline: Pipeline, target: Target, positive: int | None) -> int:
    """Return the positive class's number: the given or evident one, or a registered model's.

    Refuse if none of them settles it.
    """
    shapes_the_model = pipeline.finetune.base_rate or pipeline.finetune.hints
    if pipeline.data.positive is None and (positive is None or shapes_the_model):
        with suppress(OutageError):  # pretraining goes on without MLflow
            store = open_experiment(pipeline).store
            of_hints = [0] if pipeline.finetune.hints else []  # it may have come before any label
            names = map(pipeline.model_name, [*pipeline.finetune.budgets, *of_hints])
            registered = (registered_positive(name, target, store) for name in names)
            positive = next((each for each in registered if each is not None), positive)
    if positive is None:
        first, second = target.classes
        raise UserError(
            f"Is `probability` to be that of {first!r} or of {second!r}? Their names do not say, "
            "and the labels do not show which the table has fewer of. Set data.positive."
        )
    return positive


def registered_positive(name: str, target: Target, store: Store) -> int | None:
    """Return the positive class of a name's champion, or else of its latest version."""
    latest = store.latest(name)
    return positive_of(store.champion(name) or latest, target, store) if latest else None


def positive_of(version: Version, target: Target, store: Store) -> int | None:
    """Return a version's positive class, as its number among the target's; None if it has none."""
    tag = version.tags.get(TARGET_TAG)
    old = Target(**json.loads(tag)) if tag else load_model(version.uri, store.uri).target
    return None if old.positive_class is None else target.place_of(old.positive_class)


def keeping_positive(target: Target, name: str, store: Store, pipeline: Pipeline) -> Target:
    """Return the target with the champion's positive class, unless the user has chosen another."""
    kept = None if target.positive is None else registered_positive(name, target, store)
    if kept in (None, target.positive):
        return target
    if pipeline.data.positive is None:
        if are_of_the_positive_class(pipeline.finetune.hints, target):
            raise UserError(
                f"The probability of {name} has been that of {target.classes[kept or 0]!r}, but "
                "another budget's is not. Say which the hints are about, in data.positive."
            )
        return replace(target, positive=kept)
    log.warning(
        "data.positive is %r, but the probability of %s has been that of the other class. Whoever "
        "uses its latest version now gets this one's.",
        target.positive_class,
        name,
    )
    return target


def threshold_aim(
    given: Threshold | Literal["auto"] | None, name: str, target: Target, store: Store
) -> Threshold | None:
    """Return the given threshold aim, or else the last version's if it has this positive class."""
    if target.positive is None or given is not None:
        return None if given == "auto" else given
    latest = store.latest(name)
    if not latest or positive_of(latest, target, store) != target.positive:
        return None
    if AIM_TAG in latest.tags:
        return json.loads(latest.tags[AIM_TAG])
    return old_threshold_aim(latest.tags, partial(store.params_of, latest))


# The backbone and its columns


def store_holding(pipeline: Pipeline, backbone_uri: str) -> str:
    """Return the URI of the MLflow store that holds a backbone, which may be another pipeline's."""
    store = open_experiment(pipeline).store
    store.leave_word_with(uri := store.holding(backbone_uri, pipeline.workdir))  # for its `prune`
    return uri


def open_backbone(
    pipeline: Pipeline,
    uri: str,
    label: str,
    rows: Table | LabeledTable,
    target: Target | None = None,
) -> Backbone:
    """Load a backbone, and return it `as_used`."""
    uri = own_backbone(pipeline, uri)
    return as_used(pipeline, load_backbone(uri, store_holding(pipeline, uri)), label, rows, target)


def as_used(
    pipeline: Pipeline,
    backbone: Backbone,
    label: str,
    rows: Table | LabeledTable,
    target: Target | None,
) -> Backbone:
    """Mask a backbone's label and ignored columns, and add newly listed ones and hints' words.

    It refuses a wrong hint, and with the labels' `target` also one that names a wrong class.
    """
    if "recipe" in pipeline.model_fields_set and pipeline.recipe != backbone.recipe:
        raise UserError(
            f"The pipeline says `recipe: {pipeline.recipe}`, but {backbone.source} was "
            f"pretrained with `recipe: {backbone.recipe}`. Change it, or pretrain again."
        )
    refuse_other_relations(pipeline.data, backbone)
    data = pipeline.data
    if data.group and pretrained_with(backbone.vocabulary, label):
        raise UserError(
            f"{backbone.source} was pretrained with the label {label!r}, and may recall it for "
            f"each {' and '.join(data.group)} that it has met. Neither a model nor its score would "
            "hold for new ones. Pretrain a backbone without the label or, if new rows will be of "
            "the same groups, remove data.group."
        )
    how = data.ignore, "data.ignore", rows.columns, data.left_out
    used = without_ignored(backbone.vocabulary, backbone.source, *how)
    count = partial(_count_new_columns, pipeline, backbone.source, rows)
    backbone = with_roles(replace(backbone, vocabulary=used), data.roles_among(used.columns), count)
    backbone = with_label_masked(backbone, label)
    if message := pipeline.finetune.unused_hints(backbone.recipe):
        raise UserError(message)
    hints = pipeline.finetune.hints
    backbone = with_hinted_words(backbone, hints, partial(sample_of, pipeline, backbone, rows))
    refuse_wrong_hints(pipeline, backbone.vocabulary, target)
    return backbone


def _count_new_columns(
    pipeline: Pipeline, backbone: str, rows: Table | LabeledTable, roles: Roles
) -> Iterator[tuple[Builder, Summary]]:
    """Count each column in a sample of the unlabeled rows or, failing that, of the labeled ones."""
    listed = [name for own in roles.values() for name in own]
    names = match(listed, rows.features if isinstance(rows, LabeledTable) else rows.columns)
    if absent := [name for name in listed if name not in names]:
        log.warning("Left out %s, which %s and %s lack.", listing(absent), backbone, rows.source)
    if not names:
        return
    log.info("The head also takes %s, which the backbone lacks.", listing(names))
    labeled = next(rows.rows.by_table())[0] if isinstance(rows, LabeledTable) else rows
    shards = scan_source(pipeline, "unlabeled") if pipeline.data.unlabeled else labeled
    in_shards = match(names, shards.columns).keys()
    for table, own in ((shards, in_shards), (labeled, names.keys() - in_shards)):
        if own:
            chosen = {role: [name for name in each if name in own] for role, each in roles.items()}
            builder = builder_of(table, pipeline.vocabulary, chosen)
            yield builder, builder.summarise(table.sample())
