"""What all of a pipeline's budgets share: the backbone, and the labels encoded for it."""

from dataclasses import dataclass
from typing import Self

from tabtransformer.config.schema import Budget, Pipeline
from tabtransformer.errors import UserError
from tabtransformer.evaluation.methods import Methods, check_methods
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.labels import Labels
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import Experiment
from tabtransformer.stages.finetune.roles import with_new_columns, with_roles
from tabtransformer.training.examples import Examples


def read_labels(pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Labels:
    labels = Labels.read(pipeline, budgets)
    check_methods(pipeline.report.baselines, labels.target.task, bool(pipeline.data.unlabeled))
    return labels


def store_holding(pipeline: Pipeline, backbone_uri: str) -> str:
    """Return the pipeline's store or, for another pipeline's backbone, that one's."""
    return Experiment.of(pipeline).store.holding(backbone_uri, pipeline.workdir)


@dataclass(frozen=True)
class FinetuneContext:
    pipeline: Pipeline
    experiment: Experiment
    methods: Methods
    labels: Labels
    labeled: Examples
    test: Examples | None
    validation: Examples | None

    @classmethod
    def open(cls, pipeline: Pipeline, labels: Labels, backbone_uri: str) -> Self:
        experiment = Experiment.of(pipeline)
        backbone = load_backbone(backbone_uri, store_holding(pipeline, backbone_uri))
        if "recipe" in pipeline.model_fields_set and pipeline.recipe != backbone.recipe:
            raise UserError(
                f"The pipeline says `recipe: {pipeline.recipe}`, but {backbone.source} was "
                f"pretrained with `recipe: {backbone.recipe}`. Change it, or pretrain again."
            )
        refuse_leak(backbone, labels.target.name)
        backbone = with_roles(backbone, pipeline.data, labels.labeled.origin)
        backbone = with_new_columns(backbone, pipeline, labels.labeled.table)
        vocabulary = backbone.vocabulary
        validation = labels.validation.encode(vocabulary) if labels.validation else None
        labeled = labels.labeled.encode(vocabulary)
        labels.labeled.warn_if_unlike(vocabulary)
        test = labels.test.encode(vocabulary) if labels.test else None
        stop_on = validation if pipeline.finetune.kind(backbone.recipe) == "mlp" else None
        methods = Methods(backbone, labels.target, pipeline.finetune, pipeline.seed, stop_on)
        return cls(pipeline, experiment, methods, labels, labeled, test, validation)
