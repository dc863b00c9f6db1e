"""What the report says of the largest budget's model: flags, drivers, growth and warnings."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from tabtransformer.evaluation.decisions import Calibration, Decisions
from tabtransformer.evaluation.drivers import drivers
from tabtransformer.evaluation.estimates import Predictions
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult, Doubling, Findings
from tabtransformer.stages.finetune.budget import BudgetModel
from tabtransformer.stages.identity import fingerprint
from tabtransformer.stages.report.result_files import FOLDER, read_result, write_result
from tabtransformer.storage import formats

log = logging.getLogger(__name__)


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
    columns = drivers(model.model, context.population, context.labeled.labels)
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
