"""What the report says of the largest budget's model: flags, drivers, growth and warnings."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tabtransformer.evaluation.bunching import SCREENED_ROWS, bunching_warning
from tabtransformer.evaluation.decisions import Calibration, Decisions
from tabtransformer.evaluation.drivers import drivers
from tabtransformer.evaluation.estimates import Predictions
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult, Doubling, Findings
from tabtransformer.finetuning.labeled_table import LabeledTable
from tabtransformer.stages.finetune.budget import BudgetModel, BudgetPlan
from tabtransformer.stages.identity import fingerprint
from tabtransformer.stages.report.result_files import FOLDER, read_result, write_result
from tabtransformer.storage import formats
from tabtransformer.table.rounds import COLUMNS as OF_ROUNDS
from tabtransformer.table.values import Columns, ValueType, as_series, as_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FindingsFile:
    inputs: str
    findings: Findings


def findings_of(model: BudgetModel, result: BudgetResult) -> Findings:
    plan, context = model.plan, model.plan.context
    files = [table.origin.fingerprint for table in context.labels.tables]
    roles = context.pipeline.data.group, context.pipeline.data.time
    inputs = formats.digest(
        plan.inputs, result.inputs.get("pretrained"), fingerprint(context.population), files, roles
    )
    path = context.pipeline.path(FOLDER, "findings.json")
    if (earlier := read_result(path, _FindingsFile)) and earlier.inputs == inputs:
        return earlier.findings
    log.info("  explaining the model of %s labels", plan.budget)
    threshold, positive = model.model.threshold, plan.target.positive
    columns = drivers(model.model, context.population, context.labeled.labels)
    found = Findings(plan.budget, threshold, columns, None, None, None, [])
    if plan.trials.each:
        rows = Predictions.joined(model.scored.own.trials)
        found = replace(
            found,
            decisions=None if positive is None else Decisions.of(rows, positive, threshold),
            calibration=Calibration.of(rows, positive),
            doubling=_doubling(model),
            warnings=[warning] if (warning := _bunching(plan)) else [],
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


def _bunching(plan: BudgetPlan) -> str | None:
    context, labels = plan.context, plan.context.labels
    if labels.are_chosen:  # their random rows are a sample of the table, whatever its bunches
        return None
    random = np.random.RandomState(context.pipeline.seed)
    rows = random.permutation(len(context.labeled.ids))[:SCREENED_ROWS]
    data = context.pipeline.data
    skipped = {plan.target.name, *OF_ROUNDS, *data.group, data.time}
    columns = _cells(labels.labeled.take(rows), skipped)
    fitted = _cells(labels.labeled.take(plan.drawn_rows[:SCREENED_ROWS]), skipped)
    if labels.test:
        scored = _cells(labels.test.take(np.arange(len(labels.test.rows))[:SCREENED_ROWS]), skipped)
        shared = {name: _share(scored.get(name), fitted[name], 0) for name in columns}
    else:  # a drawn row finds itself
        is_drawn = np.isin(rows, plan.drawn_rows[:SCREENED_ROWS])
        shared = {name: _share(columns[name], fitted[name], is_drawn) for name in columns}
    if context.layout.groups is not None or context.layout.times is not None:
        shared = _unless_split(plan, rows, columns, shared)
    cells = {name: values.to_numpy() for name, values in columns.items()}
    return bunching_warning(context.methods, context.labeled.take(rows), cells, shared)


def _unless_split(
    plan: BudgetPlan, rows: np.ndarray, columns: dict[str, pl.Series], shared: dict[str, float]
) -> dict[str, float]:
    """Count only the values that still lie on both sides of a split by group or time."""
    context = plan.context
    folds = context.layout.take(rows).folds(context.labeled.labels[rows], context.pipeline.seed)
    return {
        name: min([shared[name], *(_share(cells[held], cells[kept], 0) for kept, held in folds)])
        for name, cells in columns.items()
    }


def _share(scored: pl.Series | None, fitted: pl.Series, own: np.ndarray | int) -> float:
    if scored is None:
        return 0.0
    values, counts = fitted.value_counts().get_columns()
    return float((scored.replace_strict(values, counts, default=0).to_numpy() > own).mean())


def _cells(table: LabeledTable, skipped: set[str | None]) -> dict[str, pl.Series]:
    """Return the columns as text, with a time as its day. Those of fractions come last."""
    held = {name: column.value_types for name, column in table.columns.items()}
    names = [name for name in held if name not in skipped and ValueType.NESTED not in held[name]]

    def read(batch: Columns, name: str) -> pl.Series:
        text = as_text(as_series(batch[name]), name).fill_null("")
        return text.str.head(len("2026-01-31")) if ValueType.TIME in held[name] else text

    cells = dict(zip(names, table.cells(names, read), strict=True))
    return dict(sorted(cells.items(), key=lambda pair: pair[1].str.contains(r"\.\d").any()))
