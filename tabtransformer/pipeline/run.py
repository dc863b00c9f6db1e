"""The commands that run stages. Each makes every check that it can before any long work."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial

from tabtransformer.backbone.encoder import token_positions
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.schema import Table
from tabtransformer.errors import OutageError, UserError
from tabtransformer.evaluation.results import BudgetResult
from tabtransformer.features.kinds.categorical import CategoricalCounter
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import ClassValue
from tabtransformer.pipeline.config import Pipeline, scan_source
from tabtransformer.pipeline.finetune import BudgetModel, BudgetPlan, registered_models
from tabtransformer.pipeline.finetune_inputs import FinetuneContext, read_labels, store_holding
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.stage import Pretraining, open_parent
from tabtransformer.pipeline.report import PAGE
from tabtransformer.pipeline.vocabulary import Growth, VocabularyStage, show_as_current, stored
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import locking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    store: Store
    backbone: str
    results: list[BudgetResult] = field(default_factory=list)
    report: str | None = None
    positive: dict[str, ClassValue] = field(default_factory=dict)  # by each model's name


def vocab(pipeline: Pipeline) -> Vocabulary:
    stage = _vocabulary_stage(pipeline)
    experiment = Experiment.of(pipeline)
    # Counting needs none of the workers' resources.
    with (
        locking.hold(pipeline.lock("pretrain")),
        RaySession(pipeline.workdir, ComputeSettings()) as ray,
    ):
        vocabulary = stage.build(ray)
        stage.record(vocabulary, experiment)
    return vocabulary


def pretrain(pipeline: Pipeline, labels: Labels | None = None) -> Outcome:
    """Build the vocabulary and pretrain. `labels` are checked to fit before training starts."""
    experiment = cache(partial(Experiment.of, pipeline))
    table, stage, parent = _open_shards(pipeline, labels)
    with ExitStack() as held:
        ray = held.enter_context(RaySession(pipeline.workdir, pipeline.compute))
        if _has_steps_left(pipeline, table, stage, parent):
            ray.resources()
        try:
            experiment()
        except OutageError as error:
            log.warning("%s\nTraining goes on. Registering its result will need MLflow.", error)
        lock = held.enter_context(locking.hold(pipeline.lock("pretrain")))
        if stage:
            vocabulary = stage.build(ray)
        elif parent:
            growth = _growth(pipeline, table, parent)
            vocabulary = growth.build(ray.start) if growth else parent.vocabulary
            show_as_current(pipeline, vocabulary)
        if labels:
            labels.check_features(vocabulary)
            labels.held_apart(vocabulary, quietly=True)
        pretraining = Pretraining(pipeline, table, vocabulary, parent)

        def already_done() -> Outcome | None:
            if stage:
                stage.record(vocabulary, experiment())
            if not (version := pretraining.registered(experiment())):
                return None
            experiment().finish(pretraining.inputs)
            log.info("Pretraining: up to date, as %s.", version.uri)
            return Outcome(experiment().store, version.uri)

        with suppress(OutageError):
            if outcome := already_done():
                return outcome
        pretraining.train(ray, experiment)
        try:
            return already_done() or Outcome(
                experiment().store, pretraining.register(experiment(), lock).uri
            )
        except OutageError as error:
            raise OutageError(
                f"{error}\nThe trained weights are safe in {pipeline.workdir}. When MLflow is "
                "back, run the command again: it registers them without training."
            ) from error


def finetune(pipeline: Pipeline) -> Outcome:
    return _finetune(_open_finetuning(pipeline))


def report(pipeline: Pipeline) -> Outcome:
    context = _open_finetuning(pipeline)
    found = (BudgetPlan(context, budget).find() for budget in pipeline.finetune.budgets)
    return _report(context, [model for model in found if model])


def run(pipeline: Pipeline) -> Outcome:
    labels = _labels_of_a_run(pipeline)
    return _finetune(FinetuneContext.open(pipeline, labels, pretrain(pipeline, labels).backbone))


def check(pipeline: Pipeline, stage: str) -> bool:
    """Make the checks of a stage's inputs. Returns whether it has work that needs other nodes."""
    if stage == "vocab":
        return stored(pipeline, _vocabulary_stage(pipeline).inputs) is None
    if stage in ("run", "pretrain"):
        labels = _labels_of_a_run(pipeline) if stage == "run" else None
        return _has_steps_left(pipeline, *_open_shards(pipeline, labels))
    _open_finetuning(pipeline)
    return True


def _has_steps_left(
    pipeline: Pipeline, table: Table, stage: VocabularyStage | None, parent: Backbone | None
) -> bool:
    """Tell from what is stored, with no counting."""
    counting = stage or (parent and _growth(pipeline, table, parent))
    if counting and counting.inputs:
        vocabulary = stored(pipeline, counting.inputs)
    else:
        vocabulary = parent.vocabulary if parent else None
    if vocabulary is None:
        return True
    pretraining = Pretraining(pipeline, table, vocabulary, parent)
    with suppress(OutageError):
        if pretraining.registered(Experiment.of(pipeline)):
            return False
    checkpoint = pretraining.checkpoints.latest(quietly=True)
    return not checkpoint or checkpoint.step < pipeline.pretrain.steps


def _vocabulary_stage(pipeline: Pipeline) -> VocabularyStage:
    if pipeline.pretrain.continue_from:
        raise UserError(
            "With pretrain.continue_from, the vocabulary grows from that backbone's, in `pretrain`."
        )
    return VocabularyStage(pipeline, scan_source(pipeline, "unlabeled"))


def _open_shards(
    pipeline: Pipeline, labels: Labels | None
) -> tuple[Table, VocabularyStage | None, Backbone | None]:
    """Return the shards with the stage that builds their vocabulary or an earlier backbone."""
    if pipeline.pretrain.batch_size < pipeline.compute.workers:
        raise UserError("pretrain.batch_size is shared among compute.workers, so it is too small.")
    table = scan_source(pipeline, "unlabeled")
    if uri := pipeline.pretrain.continue_from:
        tracking_uri = store_holding(pipeline, uri) if uri.startswith("models:") else None
        return table, None, open_parent(pipeline, table, uri, tracking_uri)
    stage = VocabularyStage(pipeline, table)
    _check_features(pipeline, stage, labels)
    return table, stage, None


def _growth(pipeline: Pipeline, table: Table, parent: Backbone) -> Growth | None:
    """A run that began with its parent's vocabulary keeps it."""
    growth = Growth(pipeline, table, parent.vocabulary)
    has_begun = Pretraining(pipeline, table, parent.vocabulary, parent).has_begun
    return None if has_begun and not any(growth.listed.values()) else growth


def _open_finetuning(pipeline: Pipeline) -> FinetuneContext:
    labels = read_labels(pipeline, pipeline.finetune.budgets)
    return FinetuneContext.open(pipeline, labels, pipeline.backbone_uri)


def _labels_of_a_run(pipeline: Pipeline) -> Labels:
    labels = read_labels(pipeline, pipeline.finetune.budgets)
    if pipeline.backbone_uri != f"models:/{pipeline.backbone_name}/latest":
        raise UserError(
            f"finetune.backbone is {pipeline.finetune.backbone}, so the backbone that `run` "
            "pretrains would go unused. Remove that key, or use `tabtransformer finetune`."
        )
    return labels


def _finetune(context: FinetuneContext) -> Outcome:
    """Register every model before any comparison, so that a failure there loses none."""
    with registered_models(context) as models:
        return _report(context, models)


def _report(context: FinetuneContext, models: list[BudgetModel]) -> Outcome:
    from tabtransformer.pipeline.report import write_report

    written, page = write_report(context, models), context.pipeline.path(PAGE)
    for warning in written.findings.warnings if written.findings else ():
        log.warning("%s", warning)
    classes = {model.plan.name: model.plan.target.positive_class for model in models}
    positive = {name: own for name, own in classes.items() if own is not None}
    store, backbone = context.experiment.store, context.methods.backbone.source
    return Outcome(store, backbone, written.budgets, page, positive)


def _check_features(pipeline: Pipeline, stage: VocabularyStage, labels: Labels | None) -> None:
    """Refuse what does not fit the columns which, going by a sample, will be features."""
    builder, table = stage.builder, stage.table
    for part in labels.tables if labels else ():
        lacking = builder.features_lacking_in(part.features, table)
        part.require(lacking, "a feature, unless in data.ignore")
    has_categories = any(isinstance(each, CategoricalCounter) for each in builder.counters.values())
    if not pipeline.model.numeric_tokens and not has_categories:
        token_positions(builder.preview(table).specs(pipeline.model), pipeline.model)  # or refuses
