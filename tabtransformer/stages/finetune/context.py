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
from tabtransformer.finetuning.base_rates import BaseRates
from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.labels import Labels
from tabtransformer.finetuning.splits import Layout
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import Experiment
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.stages.finetune.roles import with_new_columns, with_roles
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary.sampling import sample_ids
from tabtransformer.training.examples import Examples

POPULATION_ROWS = 5000


def read_labels(pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Labels:
    labels = Labels.read(pipeline, budgets)
    check_methods(pipeline.report.baselines, labels.target.task, bool(pipeline.data.unlabeled))
    return labels


def store_holding(pipeline: Pipeline, backbone_uri: str) -> str:
    """Return the pipeline's store or, for another pipeline's backbone, that one's."""
    return Experiment.of(pipeline).store.holding(backbone_uri, pipeline.workdir)


def open_backbone(
    pipeline: Pipeline, uri: str, label: str, labels: Table, features: Table
) -> Backbone:
    """Load it, with the columns that the pipeline gives a model."""
    backbone = load_backbone(uri, store_holding(pipeline, uri))
    if "recipe" in pipeline.model_fields_set and pipeline.recipe != backbone.recipe:
        raise UserError(
            f"The pipeline says `recipe: {pipeline.recipe}`, but {backbone.source} was "
            f"pretrained with `recipe: {backbone.recipe}`. Change it, or pretrain again."
        )
    refuse_leak(backbone, label)
    return with_new_columns(with_roles(backbone, pipeline.data, labels), pipeline, features)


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

    def drawn_rows(self, count: int) -> np.ndarray:
        if self.labels.are_chosen:
            return np.arange(count)
        return np.sort(draw_order(self.labeled.labels, self.pipeline.seed)[:count])

    @cached_property
    def layout(self) -> Layout:
        return self.labels.labeled.layout(self.pipeline.data)

    @cached_property
    def held_out(self) -> HeldOut | None:
        table, rows, kind = self.labels.test, self.test, "test"
        if rows is None and self.random and len(np.unique(self.random.labels)) > 1:
            table, rows, kind = self.labels.random, self.random, "random"
        if table is None or rows is None:
            return None
        return HeldOut(rows, table.layout(self.pipeline.data).units(len(rows.labels)), kind)

    def trials(self, count: int) -> Trials:
        """Return the rows that the report fits and scores each method on."""
        if self.labels.are_chosen:
            return Trials.of_chosen(self.labeled.take(slice(count)), self.held_out)
        draws, seed = self.pipeline.report.draws, self.pipeline.seed
        return Trials.plan(self.labeled, self.held_out, count, draws, seed, self.layout)

    def unlabeled(self, rows: int) -> np.ndarray:
        """Return about so many of the shards' rows."""
        vocabulary = self.methods.backbone.vocabulary
        vocabulary.check(table := scan_source(self.pipeline, "unlabeled"))
        return sample_ids(table, vocabulary, rows, self.pipeline.seed)

    @cached_property
    def population(self) -> np.ndarray:
        """Rows like those that a model will score, in random order. No test row is among them."""
        aim = self.pipeline.finetune.threshold
        needs_shards = self.labels.are_chosen or (isinstance(aim, dict) and "share" in aim)
        if needs_shards and self.pipeline.data.unlabeled:
            return self.unlabeled(10 * POPULATION_ROWS)[:POPULATION_ROWS]
        order = np.random.RandomState(self.pipeline.seed).permutation(len(self.labeled.ids))
        return self.labeled.ids[order[:POPULATION_ROWS]]

    @classmethod
    def open(cls, pipeline: Pipeline, labels: Labels, backbone_uri: str) -> Self:
        experiment = Experiment.of(pipeline)
        own = labels.labeled
        backbone = open_backbone(pipeline, backbone_uri, labels.target.name, own.origin, own.table)
        vocabulary = backbone.vocabulary
        validation = labels.validation.encode(vocabulary) if labels.validation else None
        labeled = labels.labeled.encode(vocabulary)
        labels.labeled.warn_if_unlike(vocabulary)
        test = labels.test.encode(vocabulary) if labels.test else None
        stop_on = validation if pipeline.finetune.kind(backbone.recipe) == "mlp" else None
        methods = Methods(backbone, labels.target, pipeline.finetune, pipeline.seed, stop_on)
        if labels.target.classes and not labels.are_chosen:
            methods = replace(methods, base_rates=BaseRates.of(labeled, pipeline.seed))
        random = labels.random.encode(vocabulary) if labels.random else None
        return cls(pipeline, experiment, methods, labels, labeled, test, validation, random)
