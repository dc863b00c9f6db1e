"""The comparisons in words. Each rests on a paired difference, and may be left open."""

from collections.abc import Sequence
from dataclasses import dataclass

from tabtransformer.evaluation.estimates import Difference
from tabtransformer.evaluation.methods import title
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult

LEAST_ROWS = 10  # independent ones, outside the commonest class
# Of naming a winner between equals: at one budget, and anywhere in a report.
RISK, REPORT_RISK = 0.05, 0.1
TOO_FEW = "too few labels to tell"


@dataclass(frozen=True)
class Verdict:
    text: str
    good: bool | None = None  # for the pretrained model; None where it is neither


def side(result: BudgetResult, lead: Difference, budgets: int = 1, rivals: int = 1) -> int:
    """Return 1 if the model is surely ahead, -1 if it is surely behind, and else 0.

    It wins only against all rivals, but any one of them could beat it by luck.
    """
    if result.independent_rows < LEAST_ROWS:
        return 0
    risk = min(RISK, REPORT_RISK / budgets)
    return 1 if lead.at(1 - risk).low > 0 else -1 if lead.at(1 - risk / rivals).high < 0 else 0


def _lead(lead: Difference, is_settled: bool) -> str:
    shown = lead.at()
    text = f"{'+' * (lead.value > 0)}{shown.shown}, with a 90% interval of {shown.span}"
    looks_settled = shown.low > 0 or shown.high < 0
    return f"{text}. A verdict needs more evidence" if looks_settled and not is_settled else text


def _open(result: BudgetResult, lead: Difference) -> str:
    """Say why nobody wins: the difference is small, or the labels are few."""
    own = result.intervals["pretrained"][metrics_of(result.task)[0].key].value
    reach = max(abs(lead.at().low), abs(lead.at().high))
    is_small = reach <= (0.02 * own if result.task == "regression" else 0.01)
    is_level = is_small and result.independent_rows >= LEAST_ROWS
    return "they are about level" if is_level else f"there are {TOO_FEW}"


def contest(result: BudgetResult, budgets: int = 1) -> Verdict | None:
    """Compare with the baselines, if any ran. The report has so many `budgets`."""
    metric, leads = metrics_of(result.task)[0], result.leads
    if not (rivals := [method for method in leads if method not in ("pretrained", "untrained")]):
        return None
    sides = {method: side(result, leads[method], budgets, len(rivals)) for method in rivals}
    best = min(rivals, key=lambda method: (sides[method], leads[method].value))
    ours, theirs = (result.intervals[m][metric.key].shown for m in ("pretrained", best))
    outcome, good = {
        1: ("the pretrained model wins", True),
        -1: ("a baseline wins", False),
        0: (_open(result, leads[best]), None),
    }[sides[best]]
    return Verdict(
        f"At {result.labels:,} labels {outcome}: {metric.title} {ours} against {theirs} for "
        f"{title(best, result.task)}. The model's lead is {_lead(leads[best], good is not None)}.",
        good,
    )


def contests(results: Sequence[BudgetResult]) -> list[Verdict]:
    return [verdict for result in results if (verdict := contest(result, len(results)))]


def pretraining(results: Sequence[BudgetResult]) -> list[Verdict]:
    verdicts = []
    for result in results:
        if lead := result.leads.get("untrained"):
            outcome, good = {
                1: ("it paid", True),
                -1: ("it did not pay", False),
                0: (_open(result, lead), None),
            }[side(result, lead, len(results))]
            text = f"The lead over no pretraining is {_lead(lead, good is not None)}."
            verdicts.append(Verdict(f"At {result.labels:,} labels {outcome}. {text}", good))
    return verdicts
