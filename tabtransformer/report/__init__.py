"""Renders results.json, or an audit's counts, as one self-contained HTML page."""

from typing import Any, NamedTuple

import jinja2

from tabtransformer.evaluation.comparison import title
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import Report
from tabtransformer.report import months, verdict

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def render(report: Report) -> str:
    from tabtransformer.report import charts  # here, so that only a page waits for matplotlib

    task, analyses, found = report.task, report.analyses, report.findings
    assert found
    metrics, pretraining = metrics_of(task), report.pretraining
    scored = [result for result in report.budgets if result.scores]
    are_comparable = len({result.scored_rows for result in scored}) == 1
    by_metric = verdict.by_metric(scored)
    pictures = {
        "budgets": [charts.budgets(own, m, are_comparable) for m, own in by_metric.items()],
        "decisions": charts.decisions(found.decisions) if found.decisions else [],
        "shapes": [charts.shape(d.column, d.shape, task) for d in found.drivers if d.shape],
        "curves": charts.curves(pretraining) if "curves" in pretraining else [],
        "inside": charts.inside(analyses, metrics[0], task) if analyses else [],
        "maps": charts.maps(analyses.map, report.classes, task) if analyses else [],
    }
    if found.calibration:
        pictures["decisions"].append(charts.calibration(found.calibration, task))
    return _PAGES.get_template("page.html").render(
        vars(report),
        scored=scored,
        are_comparable=are_comparable,
        metrics=metrics,
        by_metric=by_metric,
        titles={method: title(method, task) for result in scored for method in result.scores},
        hint_note=verdict.hint_note(found.hints) if found.hints else "",
        answers=verdict.answers(report),
        paid=verdict.pretraining(report.budgets),
        pictures=pictures,
        of_months=months,
    )


class Share(NamedTuple):
    """How many cells of a column or a shard an audit found odd."""

    name: str
    odd: int
    judged: int
    worst: str = ""  # a shard's column with the most

    @property
    def share(self) -> float:
        return self.odd / max(self.judged, 1)


def render_audit(source: str, columns: list[Share], shards: list[Share], **facts: Any) -> str:
    columns, shards = (sorted(each, key=lambda own: -own.share) for each in (columns, shards))
    return _PAGES.get_template("audit.html").render(
        facts, source=source, columns=columns, shards=shards
    )
