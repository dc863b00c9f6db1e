"""What all of a pipeline's budgets share: the backbone, and the labels encoded for it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tabtransformer.config.schema import Budget, Pipeline
from tabtransformer.config.sources import scan_source
from tabtransformer.errors import UserError
from tabtransformer.evaluation.methods import Methods, check_methods
from tabtransformer.evaluation.trials import HeldOut, Trials
from tabtransformer.finetuning.base_rates import SAMPLED_ROWS, BaseRates, resampled
from tabtransformer.finetuning.draws import drawn_rows
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.labels import Labels, layout_of
from tabtransformer.finetuning.splits import Layout
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import Experiment
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import HeadSettings
from tabtransformer.stages.finetune.groups import FoundGroups
from tabtransformer.stages.finetune.positive_class import with_positive
from tabtransformer.stages.finetune.roles import with_marks, with_new_columns, with_roles
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary.sampling import sample_ids
from tabtransformer.training.examples import Examples

POPULATION_ROWS = 5000


def read_labels(pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Labels:
    labels = with_positive(Labels.read(pipeline, budgets))
    check_methods(pipeline.report.baselines, labels.target.task, bool(pipeline.data.unlabeled))
    return labels


def store_holding(pipeline: Pipeline, backbone_uri: str) -> str:
    """Return the pipeline's store or, for another pipeline's backbone, that one's."""
    return Experiment.of(pipeline).store.holding(backbone_uri, pipeline.workdir)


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
        experiment = Experiment.of(pipeline)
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
