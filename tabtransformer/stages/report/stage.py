"""All current budgets' results, merged into results.json and report.html."""

import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from tabtransformer.config.schema import Budget
from tabtransformer.errors import UserError
from tabtransformer.evaluation.analyses import analyse
from tabtransformer.evaluation.report import render
from tabtransformer.evaluation.results import Analyses, Report
from tabtransformer.stages.finetune.budget import BudgetModel, BudgetPlan
from tabtransformer.stages.finetune.context import FinetuneContext
from tabtransformer.stages.identity import fingerprint
from tabtransformer.stages.report.compare import compare, methods_to_compare
from tabtransformer.stages.report.findings import findings_of
from tabtransformer.stages.report.result_files import (
    FOLDER,
    PAGE,
    RESULTS,
    read_result,
    write_result,
)
from tabtransformer.storage import formats, fs, locking

log = logging.getLogger(__name__)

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
