"""Scoring one budget's model beside the baselines, into that budget's own result file."""

import logging
from dataclasses import replace

import numpy as np

from tabtransformer.evaluation.estimates import independent_rows
from tabtransformer.evaluation.methods import NEED_UNLABELED, Methods, title
from tabtransformer.evaluation.metrics import Scores, metrics_of, score
from tabtransformer.evaluation.results import BudgetResult, Estimates
from tabtransformer.stages.finetune.budget import BudgetModel, BudgetPlan
from tabtransformer.stages.finetune.context import FinetuneContext
from tabtransformer.stages.identity import fingerprint
from tabtransformer.stages.report.result_files import FOLDER, read_result, write_result
from tabtransformer.storage import formats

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
