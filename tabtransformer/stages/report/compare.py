"""Scoring one budget's model beside the baselines, into that budget's own result file."""

import logging
from dataclasses import replace

import numpy as np

from tabtransformer.config.sources import scan_source
from tabtransformer.evaluation.methods import NEED_UNLABELED, Methods, title
from tabtransformer.evaluation.metrics import Scores, score
from tabtransformer.evaluation.results import BudgetResult
from tabtransformer.stages.finetune.budget import BudgetModel, BudgetPlan
from tabtransformer.stages.finetune.context import FinetuneContext
from tabtransformer.stages.identity import fingerprint
from tabtransformer.stages.report.result_files import FOLDER, read_result, write_result
from tabtransformer.storage import formats
from tabtransformer.table.row_order import RowOrder

log = logging.getLogger(__name__)

UNLABELED_ROWS = 50_000


def methods_to_compare(context: FinetuneContext) -> Methods:
    """Return the job's methods, with unlabeled rows if a baseline needs them."""
    if not NEED_UNLABELED & set(context.pipeline.report.baselines):
        return context.methods
    vocabulary = context.methods.backbone.vocabulary
    vocabulary.check(table := scan_source(context.pipeline, "unlabeled"))
    order = RowOrder(table.row_groups, context.pipeline.seed, UNLABELED_ROWS)
    return replace(context.methods, unlabeled=order.read_window(0, vocabulary))


def scoring_inputs(plan: BudgetPlan, methods: Methods) -> dict[str, str]:
    """Return, for each method to score, a digest of all that its scores depend on."""
    rows = [fingerprint(*trial.train, *trial.test) for trial in plan.trials.each]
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
    scored: dict[str, list[Scores]] = {}
    for method in inputs:
        if earlier and earlier.inputs.get(method) == inputs[method]:
            scored[method] = earlier.trials[method]
        else:
            scored[method] = _score_trials(model, methods, method)
    means = {
        method: {key: float(np.mean([trial[key] for trial in each])) for key in each[0]}
        for method, each in scored.items()
    }
    firsts = {method: each[0] for method, each in scored.items()}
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
        scores=means,
        own_scores=means if trials.cross_validated else firsts,
        trials=scored,
        inputs=inputs,
        random_labels=plan.random_labels,
    )
    if result != earlier:
        _log_metrics(plan, result)
        write_result(path, result)
    return result


def _score_trials(model: BudgetModel, methods: Methods, method: str) -> list[Scores]:
    log.info("  scoring at %s labels: %s", model.plan.budget, title(method, methods.target.task))
    scores = []
    for index, trial in enumerate(model.plan.trials.each):
        if method == "pretrained" and index == 0:
            predicted = model.first_trial_model.predict_encoded(trial.test.ids)
        else:
            predicted = methods.fit(method, trial.train)(trial.test.ids)
        scores.append(score(trial.test.labels, predicted))
    return scores


def _log_metrics(plan: BudgetPlan, result: BudgetResult) -> None:
    metrics = {
        key if method == "pretrained" else f"{method}_{key}": value
        for method, scores in result.own_scores.items()
        for key, value in scores.items()
    }
    with plan.run() as run:
        run.log_metrics(metrics, model_id=result.model_id)
