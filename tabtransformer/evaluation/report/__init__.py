"""results.json as one self-contained page."""

import jinja2

from tabtransformer.evaluation.methods import title
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.report import charts
from tabtransformer.evaluation.report.verdict import verdicts, winner
from tabtransformer.evaluation.results import Report

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def render(report: Report) -> str:
    task, budgets, analyses = report.task, report.budgets, report.analyses
    metrics, pretraining = metrics_of(task), report.pretraining
    pictures = {"budgets": charts.budgets(budgets, metrics, task)} if budgets[0].scores else {}
    if pretraining:
        pictures["curves"] = charts.curves(pretraining)
    if analyses:
        pictures["inside"] = charts.inside(analyses, metrics[0], task)
    if analyses and analyses.map.points:
        pictures["map"] = charts.maps(analyses.map, report.classes, task)
    return _PAGES.get_template("page.html").render(
        vars(report),
        metrics=metrics,
        titles={method: title(method, task) for method in budgets[0].scores},
        verdicts=verdicts(budgets, task),
        winner=winner,
        pictures=pictures,
    )
