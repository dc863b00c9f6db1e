"""The commands that run stages. Each makes every check that it can before any long work."""

import os
import tempfile
from dataclasses import dataclass, field

from tabtransformer import storage
from tabtransformer.cluster.session import RaySession
from tabtransformer.config import Compute, Pipeline
from tabtransformer.errors import UserError
from tabtransformer.finetuning.labels import Labels
from tabtransformer.model.encoder import token_positions
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store
from tabtransformer.stages.finetune import Result, finetune_budgets, open_backbone
from tabtransformer.stages.pretrain import pretrain_backbone
from tabtransformer.stages.vocabulary import build_vocabulary, plan_vocabulary
from tabtransformer.table.builder import Builder
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class Outcome:
    store: Store
    backbone: str
    results: list[Result] = field(default_factory=list)


def vocab(pipeline: Pipeline) -> Vocabulary:
    table, builder = plan_vocabulary(pipeline)
    experiment = _experiment(pipeline)
    with _ray(pipeline, Compute()) as ray:  # counting needs none of the workers' resources
        return build_vocabulary(pipeline, table, builder, ray, experiment)


def pretrain(pipeline: Pipeline, labels: Labels | None = None) -> Outcome:
    """Build the vocabulary and pretrain. `labels` are checked to fit before training starts."""
    table, builder = plan_vocabulary(pipeline)
    if labels:
        _require_features(labels, table, builder)
    if not pipeline.model.numeric_tokens and "categories" not in builder.plan.values():
        token_positions(builder.preview(table).id_counts(), pipeline.model)  # or refuses
    if pipeline.pretrain.batch_size < pipeline.compute.workers:
        raise UserError("pretrain.batch_size is shared among compute.workers, so it is too small.")
    with _ray(pipeline, pipeline.compute) as ray:
        ray.demand()
        experiment = _experiment(pipeline)
        vocabulary = build_vocabulary(pipeline, table, builder, ray, experiment)
        for part in labels.tables if labels else ():
            part.encode(vocabulary)
        version = pretrain_backbone(pipeline, table, vocabulary, ray, experiment)
    return Outcome(experiment.store, version.uri)


def finetune(pipeline: Pipeline) -> Outcome:
    labels = Labels.read(pipeline.data, pipeline.finetune.budgets)
    return _finetune(pipeline, labels, pipeline.finetune.backbone or _own_backbone(pipeline))


def run(pipeline: Pipeline) -> Outcome:
    labels = Labels.read(pipeline.data, pipeline.finetune.budgets)
    if pipeline.finetune.backbone not in (None, _own_backbone(pipeline)):
        raise UserError(
            f"finetune.backbone is {pipeline.finetune.backbone}, so the backbone that `run` "
            "pretrains would go unused. Remove that key, or use `tabtransformer finetune`."
        )
    return _finetune(pipeline, labels, pretrain(pipeline, labels).backbone)


def _own_backbone(pipeline: Pipeline) -> str:
    return f"models:/{pipeline.backbone_name}/latest"


def _finetune(pipeline: Pipeline, labels: Labels, source: str) -> Outcome:
    experiment = _experiment(pipeline)
    backbone = open_backbone(pipeline, source, experiment)
    results = finetune_budgets(pipeline, labels, backbone, experiment)
    return Outcome(experiment.store, backbone.source, results)


def _experiment(pipeline: Pipeline) -> Experiment:
    return Experiment(Store.for_pipeline(pipeline.tracking_uri, pipeline.workdir), pipeline.name)


def _ray(pipeline: Pipeline, compute: Compute) -> RaySession:
    if storage.is_remote(pipeline.workdir):
        name = f"tabtransformer-{pipeline.name}-{os.getpid()}.log"
        return RaySession(compute, os.path.join(tempfile.gettempdir(), name))
    return RaySession(compute, pipeline.path("logs", "ray.log"))


def _require_features(labels: Labels, table: Table, builder: Builder) -> None:
    """Refuse labeled rows that lack a column which, going by a sample, will be a feature."""
    for part in labels.tables:
        if not builder.plan.keys() <= part.table.columns.keys():
            part.table.require(builder.preview(table).names, "a feature, unless in data.ignore")
