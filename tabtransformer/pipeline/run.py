"""The commands that run stages. Each makes every check that it can before any long work."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

from tabtransformer.cluster.joblog import Answer, BudgetSummary
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.listing import NoFilesError
from tabtransformer.errors import OutageError, UserError
from tabtransformer.evaluation.champion import standing
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult, HintCheck, Report
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import ClassValue, Target
from tabtransformer.pipeline.config import Budget, Pipeline, open_experiment
from tabtransformer.pipeline.finetune import (
    BudgetModel,
    has_challenged,
    plan_of,
    registered_models,
)
from tabtransformer.pipeline.finetune_inputs import FinetuneInputs, open_backbone, read_labels
from tabtransformer.pipeline.hints import check_hints
from tabtransformer.pipeline.hints_alone import HintsAlone, target_without_labels
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.continuation import News
from tabtransformer.pipeline.pretrain.stage import PretrainingInputs
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.pipeline.report import (
    PAGE,
    methods_to_compare,
    read_result,
    scoring_inputs,
    write_report,
)
from tabtransformer.pipeline.run_record import RESULTS
from tabtransformer.pipeline.vocabulary import VocabularyStage
from tabtransformer.registry.store import Store, is_yet_to_create
from tabtransformer.storage import formats, locking

log = logging.getLogger(__name__)

NO_LABEL = "There is no data.label, so the pipeline ends at the backbone."


@dataclass(frozen=True)
class Outcome:
    """What a command registered and wrote, for the command line to show."""

    store: Store
    backbone: str
    results: list[BudgetResult] = field(default_factory=list)
    report: str | None = None
    positive: dict[str, ClassValue] = field(default_factory=dict)  # by each model's name
    hints: list[HintCheck] = field(default_factory=list)
    ranked: ClassValue | None = None  # the positive class of a model that has no probabilities
    halves: bool = False  # whether the contest takes half of the random rows
    remark: str = ""  # on what was left undone
    pretrains: bool = False  # the command took in the backbone, and not only the models
    is_earlier: bool = False  # the results are those of an earlier run, which still hold

    @property
    def champions(self) -> list[str]:
        """For each backbone or model but a first one: which version is the champion, and why."""
        uris = [self.backbone] * self.pretrains + [each.model for each in self.results]
        return [line for uri in uris if (line := standing(self.store, uri))]


def run(pipeline: Pipeline) -> Outcome:
    """Run every stage that the pipeline has, unless it is up to date."""
    if not pipeline.pretrains:
        return finetune(pipeline)
    if pipeline.ends_at_backbone:
        return replace(pretrain(pipeline), remark=NO_LABEL)
    labels = labels_or_target(pipeline, pipeline.finetune.budgets)
    backbone = pretrain(pipeline, labels if isinstance(labels, Labels) else None).backbone
    return replace(finetune_on(pipeline, labels, backbone), pretrains=True)


def vocab(pipeline: Pipeline) -> Vocabulary:
    """Build the vocabulary, and log it."""
    related, stage = _vocabulary_stage(pipeline)
    experiment = open_experiment(pipeline)
    with locking.hold(pipeline.lock("pretrain")), RaySession(pipeline.workdir) as ray:
        stage = stage or VocabularyStage(pipeline, *related.build(ray))
        vocabulary = stage.build(ray)
        stage.record(vocabulary, experiment)
    return vocabulary


def pretrain(pipeline: Pipeline, labels: Labels | None = None, news: News | None = None) -> Outcome:
    """Build the vocabulary, pretrain and register. `labels` are checked to fit before training.

    With `news`, it is a refresh: it continues from the latest backbone, if anything is new.
    """
    if news is not None and not news:
        return Outcome(open_experiment(pipeline).store, str(news.backbone), pretrains=True)
    inputs = news.inputs(pipeline, labels) if news else PretrainingInputs(pipeline, labels)
    experiment = cache(partial(open_experiment, pipeline))  # tried again until MLflow answers
    with RaySession(pipeline.workdir, pipeline.compute) as ray:
        if inputs.has_steps_left():
            ray.resources()
        # A new store holds nothing to look for, so `train` creates it while the workers start.
        is_first = is_yet_to_create(pipeline.tracking_uri, pipeline.workdir)
        try:
            if not is_first:
                experiment()
        except OutageError as error:
            log.warning("%s\nTraining goes on. Registering its result will need MLflow.", error)
        with locking.hold(pipeline.lock("pretrain")) as lock:
            vocabulary = (stage := inputs.stage(ray)).build(ray)
            check_hints(pipeline, vocabulary, stage.table, labels.target if labels else None)
            if labels:
                labels.check_features(used := labels.without_lacking(vocabulary))
                labels.held_apart(used, quietly=True)
            pretraining = inputs.pretraining(stage.table, vocabulary, ray)
            with suppress(OutageError):
                if not is_first:
                    stage.record(vocabulary, experiment())
                    if version := pretraining.up_to_date(experiment()):
                        return Outcome(experiment().store, version.uri, pretrains=True)
            pretraining.train(ray, experiment)
            try:
                stage.record(vocabulary, experiment())
                version = pretraining.register(experiment(), lock)
                return Outcome(experiment().store, version.uri, pretrains=True)
            except OutageError as error:
                raise OutageError(
                    f"{error}\nThe trained weights are safe in {pipeline.workdir}. When MLflow is "
                    "back, run the command again: it registers them without training."
                ) from error


def finetune(pipeline: Pipeline) -> Outcome:
    """Fine-tune and register a model for each budget, and write the report."""
    return _finetune(_open_finetuning(pipeline))


def finetune_on(pipeline: Pipeline, labels: Labels | Target, backbone: str) -> Outcome:
    """Run `finetune` on labels that are read already, and on one version of the backbone."""
    return _finetune(_opened(pipeline, labels, backbone))


def report(pipeline: Pipeline) -> Outcome:
    """Write the report on the models that are registered."""
    if isinstance(labels := labels_or_target(pipeline, pipeline.finetune.budgets), Target):
        raise UserError("A report needs labels of both classes, also on a model from hints alone.")
    context = FinetuneInputs.open(pipeline, labels, pipeline.backbone_uri)
    found = (plan_of(context, budget).find() for budget in pipeline.finetune.budgets)
    return _report(context, [model for model in found if model])


def as_reported(pipeline: Pipeline, store: Store, backbone: str) -> Outcome:
    """Return the models and scores of the last report, if there is one."""
    written = None if pipeline.ends_at_backbone else read_result(pipeline.path(RESULTS), Report)
    if not written:
        return Outcome(store, backbone, is_earlier=True)
    results, positive = written.budgets, written.positive
    outcome = Outcome(store, written.backbone, results, pipeline.path(PAGE), is_earlier=True)
    if positive is None:
        return outcome
    names = [pipeline.model_name(result.budget) for result in results]
    return replace(outcome, positive=dict.fromkeys(names, positive), ranked=positive)


# What a job on a cluster would have to do


def check(pipeline: Pipeline, stage: str) -> bool:
    """Check a stage's inputs without running it, and say whether it has work to do."""
    if stage == "run" and (pipeline.ends_at_backbone or not pipeline.pretrains):
        stage = "pretrain" if pipeline.pretrains else "finetune"
    if stage == "vocab":
        ready = _vocabulary_stage(pipeline)[1]
        return not ready or ready.stored() is None
    if stage in ("run", "pretrain"):
        labels = labels_or_target(pipeline, pipeline.finetune.budgets) if stage == "run" else None
        own = labels if isinstance(labels, Labels) else None
        return PretrainingInputs(pipeline, own).has_steps_left()
    if pipeline.data.related:  # encoding the labels would read the events
        RelatedStage(pipeline)
        if isinstance(labels := labels_or_target(pipeline, pipeline.finetune.budgets), Target):
            return True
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
    if isinstance(labels := labels_or_target(pipeline, budgets=()), Target):
        alone = HintsAlone.without_labels(pipeline, labels, pipeline.backbone_uri)
        return Answer(backbone=alone.lineage["backbone"], inputs={"0": alone.inputs})
    context = FinetuneInputs.open(pipeline, labels, pipeline.backbone_uri)
    methods, written = methods_to_compare(context), read_result(pipeline.path(RESULTS), Report)
    reported = {result.model: result for result in written.budgets} if written else {}
    answer = Answer(backbone=context.backbone.source)
    for budget in pipeline.finetune.budgets:
        with suppress(UserError):  # its job will fail with this message, and the others go on
            labels.check((budget,))
            plan = plan_of(context, budget)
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
        standing=standing(store, result.model),
        scores=formats.plain(result.own_scores.get("pretrained", {})),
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


def labels_or_target(pipeline: Pipeline, budgets: tuple[Budget, ...]) -> Labels | Target:
    """Read the labels. The budget 0 alone goes on without, if they are not there or too few."""
    data = pipeline.data
    if pipeline.finetune.budgets != (0,):
        return read_labels(pipeline, budgets)
    try:
        return read_labels(pipeline, budgets) if data.labeled else target_without_labels(pipeline)
    except UserError as error:
        is_absent = isinstance(error.__cause__, NoFilesError)
        if not (data.labeled and (data.classes or is_absent)):
            raise
        target = target_without_labels(pipeline)
        if not is_absent:
            log.warning("The model from hints alone goes unscored. %s", error)
        return target


def _opened(
    pipeline: Pipeline, labels: Labels | Target, backbone: str
) -> FinetuneInputs | HintsAlone:
    if isinstance(labels, Target):
        return HintsAlone.without_labels(pipeline, labels, backbone)
    return FinetuneInputs.open(pipeline, labels, backbone)


def _open_finetuning(pipeline: Pipeline) -> FinetuneInputs | HintsAlone:
    labels = labels_or_target(pipeline, pipeline.finetune.budgets)
    return _opened(pipeline, labels, pipeline.backbone_uri)


def _finetune(context: FinetuneInputs | HintsAlone) -> Outcome:
    """Register every model before any comparison, so that a failure there loses none."""
    if isinstance(context, HintsAlone):
        result = context.register()
        outcome = Outcome(context.experiment.store, result.backbone, [result])
        return _with_class(outcome, context.name, context.target, result.only_ranks)
    with registered_models(context) as models:
        return _report(context, models)


def _report(context: FinetuneInputs, models: list[BudgetModel]) -> Outcome:
    written, page = write_report(context, models), context.pipeline.path(PAGE)
    for warning in written.findings.warnings if written.findings else ():
        log.warning("%s", warning)
    store, backbone = context.experiment.store, context.backbone.source
    hints = written.findings.hints if written.findings else []
    halves = not context.pipeline.data.validation
    outcome = Outcome(store, backbone, written.budgets, page, hints=hints, halves=halves)
    for plan in (model.plan for model in models):
        outcome = _with_class(outcome, plan.name, plan.target, plan.only_ranks)
    return outcome


def _with_class(outcome: Outcome, name: str, target: Target, only_ranks: bool) -> Outcome:
    """Note the class that a model's scores are about, if it has two."""
    if (own := target.positive_class) is None:
        return outcome
    if only_ranks:
        return replace(outcome, ranked=own)
    return replace(outcome, positive=outcome.positive | {name: own})
