"""The report stage: registered models in, results.json and report.html out."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from tabtransformer.errors import UserError
from tabtransformer.evaluation.analyses import analyse, column_effects
from tabtransformer.evaluation.comparison import NEED_UNLABELED, Methods, title
from tabtransformer.evaluation.decisions import Calibration, Decisions
from tabtransformer.evaluation.metrics import (
    Predictions,
    Scores,
    independent_rows,
    metrics_of,
    score,
)
from tabtransformer.evaluation.results import (
    Analyses,
    BudgetResult,
    Doubling,
    Estimates,
    Findings,
    Report,
)
from tabtransformer.pipeline.config import Budget
from tabtransformer.pipeline.finetune import BudgetModel, BudgetPlan
from tabtransformer.pipeline.finetune_inputs import FinetuneContext
from tabtransformer.pipeline.identity import fingerprint
from tabtransformer.report import render
from tabtransformer.storage import formats, fs, locking

FOLDER = "results"  # a file per budget, and one for the analyses
RESULTS, PAGE = "results.json", "report.html"

Result = TypeVar("Result")


def read_result(path: str, kind: type[Result]) -> Result | None:
    """Return a file as one of the dataclasses of `evaluation.results`; None if it is not there."""
    if not fs.exists(path):
        return None
    return TypeAdapter(kind).validate_python(formats.parse(fs.read(path), "result", path))


def write_result(path: str, result: Any) -> str:
    """Write such a dataclass, and return the file's text."""
    text = json.dumps(formats.stamp("result") | asdict(result), indent=2, ensure_ascii=False) + "\n"
    fs.write(path, text.encode())
    return text


log = logging.getLogger(__name__)

UNLABELED_ROWS = 50_000


def methods_to_compare(context: FinetuneContext) -> Methods:
    """Return the job's methods, with unlabeled rows if a baseline needs them."""
    if not NEED_UNLABELED & set(context.pipeline.report.baselines):
        return context.methods
    return replace(context.methods, unlabeled=context.unlabeled(UNLABELED_ROWS))


def scoring_inputs(plan: BudgetPlan, methods: Methods) -> dict[str, str]:
    """Return, for each method to score, a digest of all that its scores depend on."""
    rows = [fingerprint(*trial.train, *trial.test, trial.units) for trial in plan.trials.each]
    rows = [f"{each} {plan.trials.kind}" for each in rows]
    unlabeled = "" if methods.unlabeled is None else fingerprint(methods.unlabeled)
    return {
        method: formats.digest(plan.inputs, rows, unlabeled if method in NEED_UNLABELED else "")
        for method in ("pretrained", *plan.context.pipeline.report.baselines)
        if rows
    }


def compare(model: BudgetModel, methods: Methods) -> BudgetResult:
    """Score each method on each trial. Those in the result file with the same inputs are kept."""
    plan, trials = model.plan, model.plan.trials
    path = plan.context.pipeline.path(FOLDER, f"{plan.budget}.json")
    earlier, inputs = read_result(path, BudgetResult), scoring_inputs(plan, methods)
    ranking, _ = metrics = metrics_of(methods.target.task)
    each, intervals, own_intervals, leads = {}, {}, {}, {}
    for method in inputs:
        if earlier and earlier.inputs.get(method) == inputs[method]:
            each[method], intervals[method] = earlier.trials[method], earlier.intervals[method]
            own_intervals[method], leads[method] = (
                earlier.own_intervals[method],
                earlier.leads[method],
            )
            continue
        log.info("  scoring at %s labels: %s", plan.budget, title(method, methods.target.task))
        scored = model.scored if method == "pretrained" else methods.scored(method, trials)
        each[method] = [
            score(trial.labels, trial.predicted, trial.given_weights) for trial in scored.trials
        ]
        intervals[method] = {m.key: scored.estimate(m.key) for m in metrics}
        own_intervals[method] = {m.key: scored.own.estimate(m.key) for m in metrics}
        difference = model.scored.minus(scored, ranking.key)
        leads[method] = replace(difference, value=ranking.sign * difference.value)
    result = BudgetResult(
        budget=plan.budget,
        labels=plan.count,
        labels_beyond_budget=plan.beyond_budget,
        task=methods.target.task,
        backbone=methods.backbone.source,
        model=model.version.uri,
        model_id=model.version.model_id,
        scored_on=trials.scored_on,
        cross_validated=trials.cross_validated,
        scores=_values(intervals),
        own_scores=_values(own_intervals),
        trials=each,
        inputs=inputs,
        random_labels=plan.random_labels,
        intervals=intervals,
        own_intervals=own_intervals,
        leads=leads,
        unscored=trials.unscored,
    )
    result = _with_counts(result, plan) if trials.each else result
    if result != earlier:
        _log_metrics(plan, result)
        write_result(path, result)
    return result


def _values(intervals: dict[str, Estimates]) -> dict[str, Scores]:
    return {method: {k: e.value for k, e in own.items()} for method, own in intervals.items()}


def _with_counts(result: BudgetResult, plan: BudgetPlan) -> BudgetResult:
    trials = plan.trials
    own = trials.each if trials.cross_validated else trials.each[:1]
    labels = np.concatenate([trial.test.labels for trial in own])
    return replace(
        result,
        rows=len(labels),
        positives=plan.target.positives_among(labels),
        independent_rows=independent_rows(labels, np.concatenate([trial.units for trial in own])),
        scored_rows=fingerprint(*(array for trial in own for array in trial.test)),
    )


def _log_metrics(plan: BudgetPlan, result: BudgetResult) -> None:
    metrics = {
        key if method == "pretrained" else f"{method}_{key}": value
        for method, scores in result.own_scores.items()
        for key, value in scores.items()
    }
    for key, own in result.own_intervals.get("pretrained", {}).items():
        metrics |= {f"{key}_low": own.low, f"{key}_high": own.high}
    with plan.run() as run:
        run.log_metrics(metrics, model_id=result.model_id)


@dataclass(frozen=True)
class _FindingsFile:
    inputs: str
    findings: Findings


def findings_of(model: BudgetModel, result: BudgetResult) -> Findings:
    plan, context = model.plan, model.plan.context
    files = [table.fingerprint for table in context.labels.tables]
    notes = [context.found_groups.note] if context.found_groups else []
    inputs = formats.digest(
        plan.inputs, result.inputs.get("pretrained"), fingerprint(context.population), files, notes
    )
    path = context.pipeline.path(FOLDER, "findings.json")
    if (earlier := read_result(path, _FindingsFile)) and earlier.inputs == inputs:
        return earlier.findings
    log.info("  explaining the model of %s labels", plan.budget)
    threshold, positive = model.model.threshold, plan.target.positive
    columns = column_effects(model.model, context.population, context.labeled.labels)
    found = Findings(plan.budget, threshold, columns, None, None, None, notes)
    if plan.trials.each:
        rows = Predictions.joined(model.scored.own.trials)
        found = replace(
            found,
            decisions=None if positive is None else Decisions.of(rows, positive, threshold),
            calibration=Calibration.of(rows, positive),
            doubling=_doubling(model),
        )
    write_result(path, _FindingsFile(inputs, found))
    return found


def _doubling(model: BudgetModel) -> Doubling | None:
    context, trials = model.plan.context, model.plan.trials
    halved = trials.halved(context.labels.are_chosen, context.pipeline.seed)
    fewer, more = (round(np.mean([len(t.train.ids) for t in of.each])) for of in (halved, trials))
    is_varied = all(len(np.unique(trial.train.labels)) > 1 for trial in halved.each)
    if fewer < context.labels.least_budget or not is_varied:
        return None
    metric = metrics_of(model.plan.target.task)[0]
    gain = model.scored.minus(context.methods.scored("pretrained", halved), metric.key)
    return Doubling(fewer, more, replace(gain, value=metric.sign * gain.value))


MOST_ANALYSED_LABELS = 1000


def write_report(context: FinetuneContext, models: list[BudgetModel]) -> Report:
    """Report on these models, and on other budgets' that are current. Fewest labels come first."""
    methods = methods_to_compare(context)
    results = {model: compare(model, methods) for model in models}
    with locking.hold(
        context.pipeline.lock("report")
    ):  # jobs side by side take turns only to merge
        results |= {model: compare(model, methods) for model in _other_models(context, models)}
        if not results:
            raise UserError(
                f"No budget has a model from {methods.backbone.source} with these labels and "
                "settings. Run `tabtransformer finetune` first."
            )
        reported = {model.plan.budget for model in results}
        for budget in context.pipeline.finetune.budgets:
            if budget not in reported:
                log.warning("Left out the budget %s: it has no current model.", budget)
        ordered = sorted(results, key=lambda model: model.plan.count)
        is_analysed = context.pipeline.report.analyses and ordered[0].plan.trials.each
        target = ordered[-1].plan.target
        report = Report(
            name=context.pipeline.name,
            label=methods.target.name,
            task=methods.target.task,
            classes=methods.target.classes,
            features=methods.backbone.vocabulary.size,
            backbone=methods.backbone.source,
            budgets=[results[model] for model in ordered],
            pretraining=methods.backbone.pretraining,
            analyses=_analyses(ordered) if is_analysed else None,
            findings=findings_of(ordered[-1], results[ordered[-1]]),
            positive=None if target.positive is None else target.classes[target.positive],
        )
        _publish(context, report)
    return report


def _other_models(context: FinetuneContext, known: list[BudgetModel]) -> Iterator[BudgetModel]:
    """Yield the current model of each other budget that has a result file."""
    budgets = {model.plan.budget for model in known}
    for name in fs.names_in(context.pipeline.path(FOLDER)):
        if match := re.fullmatch(r"(all|\d+)\.json", name):
            budget: Budget = "all" if match[1] == "all" else int(match[1])
            if budget not in budgets and (model := BudgetPlan(context, budget).find()):
                yield model


@dataclass(frozen=True)
class _AnalysesFile:
    inputs: str
    analyses: Analyses


def _analyses(ordered: list[BudgetModel]) -> Analyses | None:
    small = [model for model in ordered if model.plan.count <= MOST_ANALYSED_LABELS]
    model = small[-1] if small else ordered[0]
    plan, trial = model.plan, model.plan.trials.each[0]
    if len(np.unique(trial.train.labels)) < len(plan.target.classes):  # as in a fold by time
        return None
    inputs = formats.digest(plan.inputs, fingerprint(*trial.train, *trial.test))
    path = plan.context.pipeline.path(FOLDER, "analyses.json")
    if (earlier := read_result(path, _AnalysesFile)) and earlier.inputs == inputs:
        return earlier.analyses
    log.info("  analysing the model of %s labels", plan.budget)
    analyses = analyse(plan.context.methods, model.first_trial_model, trial)
    write_result(path, _AnalysesFile(inputs, analyses))
    return analyses


def _publish(context: FinetuneContext, report: Report) -> None:
    page = render(report)
    fs.write(context.pipeline.path(PAGE), page.encode())
    text = write_result(context.pipeline.path(RESULTS), report)
    inputs = formats.digest("report", asdict(report))
    if not context.experiment.has_finished(inputs):
        params = {"backbone": report.backbone, "models": [each.model for each in report.budgets]}
        with context.experiment.run("report", inputs, params) as run:
            run.log_text(text, RESULTS)
            run.log_text(page, PAGE)
