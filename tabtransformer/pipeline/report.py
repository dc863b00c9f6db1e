"""The report stage: registered models in, results.json and report.html out."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from tabtransformer.errors import UserError
from tabtransformer.evaluation.analyses import analyse, column_effects
from tabtransformer.evaluation.baselines import best_column
from tabtransformer.evaluation.comparison import NEED_UNLABELED, Methods, doubling, with_scores
from tabtransformer.evaluation.metrics import Calibration, Decisions, Predictions, independent_rows
from tabtransformer.evaluation.results import Analyses, BudgetResult, Findings, Months, Report
from tabtransformer.pipeline.config import Budget
from tabtransformer.pipeline.finetune import BudgetModel, BudgetPlan, plan_of
from tabtransformer.pipeline.finetune_inputs import FinetuneInputs
from tabtransformer.pipeline.identity import fingerprint
from tabtransformer.pipeline.months import MonthByMonth
from tabtransformer.pipeline.run_record import RESULTS, write_results
from tabtransformer.report import render
from tabtransformer.report.months import shortfall
from tabtransformer.storage import formats, fs, locking

log = logging.getLogger(__name__)

FOLDER = "results"  # a file per budget, and one each for the findings, analyses and months
PAGE = "report.html"
UNLABELED_ROWS, MOST_ANALYSED_LABELS = 50_000, 1000

Result = TypeVar("Result")


def write_report(context: FinetuneInputs, models: list[BudgetModel]) -> Report:
    """Report on these models, and on other budgets' that are current. Fewest labels come first."""
    pipeline, backbone, methods = context.pipeline, context.backbone, methods_to_compare(context)
    results = {model: _compare(model, methods) for model in models}
    with locking.hold(pipeline.lock("report")):  # jobs side by side take turns only to merge
        results |= {model: _compare(model, methods) for model in _other_models(context, models)}
        if not results:
            raise UserError(
                f"No budget has a model from {backbone.source} with these labels and "
                "settings. Run `tabtransformer finetune` first."
            )
        for budget in pipeline.finetune.budgets:
            if budget not in {model.plan.budget for model in results}:
                log.warning("Left out the budget %s: it has no current model.", budget)
        ordered = sorted(results, key=lambda model: model.plan.count)
        fitted = [model for model in ordered if model.plan.count]
        is_analysed = pipeline.report.analyses and fitted and fitted[0].plan.trials.each
        target = ordered[-1].plan.target
        report = Report(
            name=pipeline.name,
            label=target.name,
            task=target.task,
            classes=target.classes,
            features=backbone.vocabulary.size,
            backbone=backbone.source,
            budgets=[results[model] for model in ordered],
            pretraining=backbone.pretraining,
            analyses=_analyses(fitted) if is_analysed else None,
            findings=_findings(ordered[-1], results[ordered[-1]]),
            positive=target.positive_class,
            months=_months(fitted[-1]) if fitted else None,
        )
        page, inputs = render(report), formats.digest("report", asdict(report))
        fs.write(pipeline.path(PAGE), page.encode())
        write_results(pipeline, asdict(report))
        if not context.experiment.has_finished(inputs):
            params = {"backbone": backbone.source, "models": [r.model for r in report.budgets]}
            with context.experiment.run("report", inputs, params) as run:
                run.log_text(_as_text(asdict(report)), RESULTS)
                run.log_text(page, PAGE)
    return report


def methods_to_compare(context: FinetuneInputs) -> Methods:
    """Return the job's methods, with unlabeled rows if a baseline needs them."""
    if not NEED_UNLABELED & set(context.pipeline.report.baselines):
        return context.methods
    return replace(context.methods, unlabeled=context.unlabeled(UNLABELED_ROWS))


def scoring_inputs(plan: BudgetPlan, methods: Methods) -> dict[str, str]:
    """Return, for each method to score, a digest of all that its scores depend on."""
    rows = [fingerprint(*trial.train, *trial.test, trial.units) for trial in plan.trials.each]
    rows = [f"{each} {plan.trials.kind}" for each in rows]
    unlabeled = "" if methods.unlabeled is None else fingerprint(methods.unlabeled)
    pipeline = plan.context.pipeline
    others = [*(["no_hints"] if pipeline.finetune.hints else []), *pipeline.report.baselines]
    return {
        method: formats.digest(plan.inputs, rows, unlabeled if method in NEED_UNLABELED else "")
        for method in ("pretrained", *(others if plan.count else ()))
        if rows
    }


def _other_models(context: FinetuneInputs, known: list[BudgetModel]) -> Iterator[BudgetModel]:
    """Yield the current model of each other budget that has a result file."""
    budgets = {model.plan.budget for model in known}
    is_binary = context.labels.target.task == "binary"
    for name in fs.names_in(context.pipeline.path(FOLDER)):
        if match := re.fullmatch(r"(all|\d+)\.json", name):
            budget: Budget = "all" if match[1] == "all" else int(match[1])
            if budget == 0 and not (context.pipeline.finetune.hints and is_binary):
                continue
            if budget not in budgets and (model := plan_of(context, budget).find()):
                yield model


def _compare(model: BudgetModel, methods: Methods) -> BudgetResult:
    """Score a budget's methods. If that changes its result file, log the scores to MLflow too."""
    plan, trials = model.plan, model.plan.trials
    result = BudgetResult(
        budget=plan.budget,
        labels=plan.count,
        labels_beyond_budget=plan.beyond_budget,
        task=plan.target.task,
        backbone=methods.backbone.source,
        model=model.version.uri,
        model_id=model.version.model_id,
        scored_on=trials.scored_on,
        cross_validated=trials.cross_validated,
        inputs=scoring_inputs(plan, methods),
        random_labels=plan.random_labels,
        unscored=trials.unscored,
        only_ranks=plan.only_ranks,
    )
    if "single_column" in result.inputs:
        vocabulary = methods.backbone.vocabulary
        feature = vocabulary.features[best_column(vocabulary, trials.each[0].train)[0]]
        result = replace(result, single_column=feature.heading or feature.column)
    if own := (trials.each if trials.cross_validated else trials.each[:1]):
        labels = np.concatenate([trial.test.labels for trial in own])
        result = replace(
            result,
            rows=len(labels),
            positives=plan.target.positives_among(labels),
            independent_rows=independent_rows(labels, np.concatenate([t.units for t in own])),
            scored_rows=fingerprint(*(array for trial in own for array in trial.test)),
        )
    path = plan.context.pipeline.path(FOLDER, f"{plan.budget}.json")
    earlier = read_result(path, BudgetResult)
    result = with_scores(result, earlier, methods, trials, lambda: model.predictions)
    if result != earlier:
        metrics = {
            key if method == "pretrained" else f"{method}_{key}": value
            for method, scores in result.own_scores.items()
            for key, value in scores.items()
        }
        for key, interval in result.own_intervals.get("pretrained", {}).items():
            metrics |= {f"{key}_low": interval.low, f"{key}_high": interval.high}
        with plan.run() as run:
            run.log_metrics(metrics, model_id=result.model_id)
        _write_result(path, asdict(result))
    return result


def _findings(model: BudgetModel, result: BudgetResult) -> Findings:
    plan, context = model.plan, model.plan.context
    notes = context.notes

    def find() -> Findings:
        log.info("  explaining the model of %s labels", plan.budget)
        threshold, positive = model.model.threshold, plan.target.positive
        columns = column_effects(model.model, context.population, context.labeled.labels)
        decisions = calibration = gain = None
        if plan.trials.each and not plan.only_ranks:
            rows = Predictions.joined(model.predictions.own.trials)
            decisions = None if positive is None else Decisions.of(rows, positive, threshold)
            calibration, in_order = Calibration.of(rows, positive), context.labels.are_chosen
            if plan.count:
                gain = doubling(context.methods, plan.trials, model.predictions, in_order)
        hints = context.hint_checks() if context.pipeline.finetune.hints else []
        return Findings(plan.budget, threshold, columns, decisions, calibration, gain, notes, hints)

    files = [table.fingerprint for table in context.labels.tables]
    scores, population = result.inputs.get("pretrained"), fingerprint(context.population)
    inputs = formats.digest(plan.inputs, scores, population, files, notes)
    return _cached(context, Findings, inputs, find)


def _analyses(ordered: list[BudgetModel]) -> Analyses | None:
    """Analyse the model of the largest budget that is small enough, or else of the smallest."""
    small = [model for model in ordered if model.plan.count <= MOST_ANALYSED_LABELS]
    model = small[-1] if small else ordered[0]
    plan, methods, trial = model.plan, model.plan.context.methods, model.plan.trials.each[0]
    if len(np.unique(trial.train.labels)) < len(plan.target.classes):  # as in a fold by time
        return None

    def analysed() -> Analyses:
        log.info("  analysing the model of %s labels", plan.budget)
        if plan.trials.cross_validated:  # the registered model has seen the fold's test rows
            return analyse(methods, methods.model(trial.train, trial.split_by), trial)
        return analyse(methods, model.model, trial)

    inputs = formats.digest(plan.inputs, fingerprint(*trial.train, *trial.test))
    return _cached(plan.context, Analyses, inputs, analysed)


def _months(model: BudgetModel) -> Months | None:
    """Follow the versions of a model's budget over the months, if the rows have a time."""
    if not (time := (context := model.plan.context).time):
        return None
    follower = MonthByMonth(model, time)
    months = _cached(context, Months, formats.digest(follower.inputs), follower.months)
    if message := shortfall(months):
        log.warning("%s", message)
    return months if len(months.each) > 1 or any(each.scores for each in months.each) else None


def _cached(
    context: FinetuneInputs, kind: type[Result], inputs: str, compute: Callable[[], Result]
) -> Result:
    """Return a stored part of the report if it has these inputs; else compute and store it."""
    key = kind.__name__.lower()
    path = context.pipeline.path(FOLDER, f"{key}.json")
    if (earlier := read_result(path, dict)) and earlier["inputs"] == inputs:
        return TypeAdapter(kind).validate_python(earlier[key])
    result: Any = compute()
    _write_result(path, {"inputs": inputs, key: asdict(result)})
    return result


def read_result(path: str, kind: type[Result]) -> Result | None:
    """Read a result file as one of the types in `evaluation.results`; None if it is not there."""
    if not fs.exists(path):
        return None
    return TypeAdapter(kind).validate_python(formats.parse(fs.read(path), "result", path))


def _write_result(path: str, result: dict[str, Any]) -> None:
    fs.write(path, _as_text(result).encode())


def _as_text(result: dict[str, Any]) -> str:
    return json.dumps(formats.stamp("result") | result, indent=2, ensure_ascii=False) + "\n"
