"""The commands that run stages. Each makes every check that it can before any long work."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from tabtransformer.cluster.joblog import Answer, BudgetSummary
from tabtransformer.cluster.session import RaySession
from tabtransformer.errors import OutageError, UserError
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult, Report
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import ClassValue
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.finetune import (
    BudgetModel,
    BudgetPlan,
    has_challenged,
    registered_models,
)
from tabtransformer.pipeline.finetune_inputs import FinetuneInputs, open_backbone, read_labels
from tabtransformer.pipeline.hints import check_hints
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.stage import Pretraining, PretrainingInputs
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.pipeline.report import (
    PAGE,
    RESULTS,
    methods_to_compare,
    read_result,
    scoring_inputs,
    write_report,
)
from tabtransformer.pipeline.vocabulary import VocabularyStage
from tabtransformer.registry.store import Store
from tabtransformer.storage import locking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What a command registered and wrote, for the command line to show."""

    store: Store
    backbone: str
    results: list[BudgetResult] = field(default_factory=list)
    report: str | None = None
    positive: dict[str, ClassValue] = field(default_factory=dict)  # by each model's name


def run(pipeline: Pipeline) -> Outcome:
    """Run every stage that is not up to date."""
    labels = _labels_of_a_run(pipeline)
    return _finetune(FinetuneInputs.open(pipeline, labels, pretrain(pipeline, labels).backbone))


def vocab(pipeline: Pipeline) -> Vocabulary:
    """Build the vocabulary, and log it."""
    related, stage = _vocabulary_stage(pipeline)
    experiment = open_experiment(pipeline)
    with locking.hold(pipeline.lock("pretrain")), RaySession(pipeline.workdir) as ray:
        stage = stage or VocabularyStage(pipeline, *related.build(ray))
        vocabulary = stage.build(ray)
        stage.record(vocabulary, experiment)
    return vocabulary


def pretrain(pipeline: Pipeline, labels: Labels | None = None) -> Outcome:
    """Build the vocabulary, pretrain and register. `labels` are checked to fit before training."""
    inputs = PretrainingInputs(pipeline, labels)
    experiment = cache(partial(open_experiment, pipeline))  # tried again until MLflow answers
    with RaySession(pipeline.workdir, pipeline.compute) as ray:
        if inputs.has_steps_left():
            ray.resources()
        try:
            experiment()
        except OutageError as error:
            log.warning("%s\nTraining goes on. Registering its result will need MLflow.", error)
        with locking.hold(pipeline.lock("pretrain")) as lock:
            vocabulary = (stage := inputs.stage(ray)).build(ray)
            check_hints(pipeline, vocabulary, stage.table, labels.target if labels else None)
            if labels:
                labels.check_features(vocabulary)
                labels.held_apart(vocabulary, quietly=True)
            pretraining = Pretraining(pipeline, stage.table, vocabulary, inputs.parent)
            with suppress(OutageError):
                stage.record(vocabulary, experiment())
                if version := pretraining.up_to_date(experiment()):
                    return Outcome(experiment().store, version.uri)
            pretraining.train(ray, experiment)
            try:
                stage.record(vocabulary, experiment())
                return Outcome(experiment().store, pretraining.register(experiment(), lock).uri)
            except OutageError as error:
                raise OutageError(
                    f"{error}\nThe trained weights are safe in {pipeline.workdir}. When MLflow is "
                    "back, run the command again: it registers them without training."
                ) from error


def finetune(pipeline: Pipeline) -> Outcome:
    """Fine-tune and register a model for each budget, and write the report."""
    return _finetune(_open_finetuning(pipeline))


def report(pipeline: Pipeline) -> Outcome:
    """Write the report on the models that are registered."""
    context = _open_finetuning(pipeline)
    found = (BudgetPlan(context, budget).find() for budget in pipeline.finetune.budgets)
    return _report(context, [model for model in found if model])


# What a job on a cluster would have to do


def check(pipeline: Pipeline, stage: str) -> bool:
    """Check a stage's inputs without running it, and say whether it has work to do."""
    if stage == "vocab":
        ready = _vocabulary_stage(pipeline)[1]
        return not ready or ready.stored() is None
    if stage in ("run", "pretrain"):
        labels = _labels_of_a_run(pipeline) if stage == "run" else None
        return PretrainingInputs(pipeline, labels).has_steps_left()
    if pipeline.data.related:  # encoding the labels would read the events
        RelatedStage(pipeline)
        labels = read_labels(pipeline, pipeline.finetune.budgets)
        open_backbone(
            pipeline, pipeline.backbone_uri, labels.target.name, labels.labeled, labels.target
        )
    else:
        _open_finetuning(pipeline)
    return True


def plan_schedule(pipeline: Pipeline) -> Answer:
    """Pin the backbone to one version, and find the budgets that need no job.

    A budget is done once it is registered, has met the champion, and is in the report.
    """
    labels = read_labels(pipeline, budgets=())
    context = FinetuneInputs.open(pipeline, labels, pipeline.backbone_uri)
    methods, written = methods_to_compare(context), read_result(pipeline.path(RESULTS), Report)
    reported = {result.model: result for result in written.budgets} if written else {}
    answer = Answer(backbone=context.backbone.source)
    for budget in pipeline.finetune.budgets:
        with suppress(UserError):  # its job will fail with this message, and the others go on
            labels.check((budget,))
            plan = BudgetPlan(context, budget)
            answer.inputs[str(budget)], model = plan.inputs, plan.find()
            result = reported.get(model.version.uri) if model and has_challenged(model) else None
            if result and result.inputs == scoring_inputs(plan, methods):
                answer.done[str(budget)] = summarise(result, context.experiment.store)
    return answer


def summarise(result: BudgetResult, store: Store) -> BudgetSummary:
    """Return a budget's line in the table that `schedule` prints."""
    metric = metrics_of(result.task)[0]
    own = result.own_intervals.get("pretrained")
    champion = store.champion(store.resolve(result.model).name)
    return BudgetSummary(
        model=result.model,
        score=f"{metric.title} {own[metric.key]}" if own else "not scored",
        champion=champion.uri if champion else "",
    )


# Steps that several commands share


def _vocabulary_stage(pipeline: Pipeline) -> tuple[RelatedStage, VocabularyStage | None]:
    """Return the first two stages, but the second only if the first has no work to do."""
    if pipeline.pretrain.continue_from:
        raise UserError(
            "With pretrain.continue_from, the vocabulary grows from that backbone's, in `pretrain`."
        )
    rows = (related := RelatedStage(pipeline)).stored()
    return related, VocabularyStage(pipeline, *rows) if rows else None


def _open_finetuning(pipeline: Pipeline) -> FinetuneInputs:
    labels = read_labels(pipeline, pipeline.finetune.budgets)
    return FinetuneInputs.open(pipeline, labels, pipeline.backbone_uri)


def _labels_of_a_run(pipeline: Pipeline) -> Labels:
    labels = read_labels(pipeline, pipeline.finetune.budgets)
    if pipeline.backbone_uri != f"models:/{pipeline.backbone_name}/latest":
        raise UserError(
            f"finetune.backbone is {pipeline.finetune.backbone}, so the backbone that `run` "
            "pretrains would go unused. Remove that key, or use `tabtransformer finetune`."
        )
    return labels


def _finetune(context: FinetuneInputs) -> Outcome:
    """Register every model before any comparison, so that a failure there loses none."""
    with registered_models(context) as models:
        return _report(context, models)


def _report(context: FinetuneInputs, models: list[BudgetModel]) -> Outcome:
    written, page = write_report(context, models), context.pipeline.path(PAGE)
    for warning in written.findings.warnings if written.findings else ():
        log.warning("%s", warning)
    classes = {model.plan.name: model.plan.target.positive_class for model in models}
    positive = {name: own for name, own in classes.items() if own is not None}
    store, backbone = context.experiment.store, context.backbone.source
    return Outcome(store, backbone, written.budgets, page, positive)
