"""What all of a pipeline's budgets share: the backbone, and the labels encoded for it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tabtransformer.config.schema import Budget, Pipeline
from tabtransformer.errors import UserError
from tabtransformer.evaluation.methods import Methods, check_methods
from tabtransformer.evaluation.trials import Trials
from tabtransformer.finetuning.draws import draw
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.labels import Labels
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import Experiment
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.stages.finetune.roles import with_new_columns, with_roles
from tabtransformer.table.schema import Table
from tabtransformer.training.examples import Examples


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

    def draw(self, count: int) -> Examples:
        if self.labels.are_chosen:
            return self.labeled.take(slice(count))
        return draw(self.labeled, count, self.pipeline.seed)

    def trials(self, count: int) -> Trials:
        """Return the rows that the report fits and scores each method on."""
        test, kind, pipeline = self.test, "test", self.pipeline
        if test is None and self.random and len(np.unique(self.random.labels)) > 1:
            test, kind = self.random, "random"
        if self.labels.are_chosen:
            return Trials.of_chosen(self.draw(count), test, kind)
        return Trials.plan(self.labeled, test, count, pipeline.report.draws, pipeline.seed, kind)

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
        random = labels.random.encode(vocabulary) if labels.random else None
        return cls(pipeline, experiment, methods, labels, labeled, test, validation, random)
