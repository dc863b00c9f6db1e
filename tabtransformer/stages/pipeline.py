"""The commands that run stages. Each makes every check that it can before any long work."""

import os
import tempfile
from dataclasses import dataclass, field

from tabtransformer import storage
from tabtransformer.cluster.session import RaySession
from tabtransformer.config import Compute, Pipeline
from tabtransformer.errors import UserError
from tabtransformer.evaluation.methods import check_methods
from tabtransformer.finetuning.labels import Labels
from tabtransformer.model.encoder import token_positions
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store
from tabtransformer.stages.compare import Result
from tabtransformer.stages.finetune import BudgetModel, Finetuning
from tabtransformer.stages.pretrain import pretrain_backbone
from tabtransformer.stages.report import PAGE, write_report
from tabtransformer.stages.vocabulary import build_vocabulary, plan_vocabulary
from tabtransformer.table.builder import Builder
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class Outcome:
    store: Store
    backbone: str
    results: list[Result] = field(default_factory=list)
    report: str | None = None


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
    return _finetune(_open(pipeline, _labels(pipeline), pipeline.finetune.backbone))


def report(pipeline: Pipeline) -> Outcome:
    return _report(_open(pipeline, _labels(pipeline), pipeline.finetune.backbone))


def run(pipeline: Pipeline) -> Outcome:
    labels = _labels(pipeline)
    if pipeline.finetune.backbone not in (None, _own_backbone(pipeline)):
        raise UserError(
            f"finetune.backbone is {pipeline.finetune.backbone}, so the backbone that `run` "
            "pretrains would go unused. Remove that key, or use `tabtransformer finetune`."
        )
    return _finetune(_open(pipeline, labels, pretrain(pipeline, labels).backbone))


def _own_backbone(pipeline: Pipeline) -> str:
    return f"models:/{pipeline.backbone_name}/latest"


def _labels(pipeline: Pipeline) -> Labels:
    labels = Labels.read(pipeline.data, pipeline.finetune.budgets)
    check_methods(pipeline.report.baselines, labels.target.task, bool(pipeline.data.unlabeled))
    return labels


def _open(pipeline: Pipeline, labels: Labels, uri: str | None) -> Finetuning:
    return Finetuning.open(pipeline, labels, uri or _own_backbone(pipeline), _experiment(pipeline))


def _finetune(job: Finetuning) -> Outcome:
    """Register every model before any comparison, so that a failure there loses none."""
    for budget in job.pipeline.finetune.budgets:
        BudgetModel(job, budget).register()
    return _report(job)


def _report(job: Finetuning) -> Outcome:
    results, page = write_report(job), job.pipeline.path(PAGE)
    return Outcome(job.experiment.store, job.methods.backbone.source, results, page)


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
