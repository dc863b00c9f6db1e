"""The report's results in plain words. Each comparison rests on a paired difference."""

from collections.abc import Sequence
from dataclasses import dataclass

from tabtransformer.errors import listing
from tabtransformer.evaluation.comparison import title
from tabtransformer.evaluation.hints import RISK as HINT_RISK
from tabtransformer.evaluation.metrics import Decisions, Difference, Flags, Metric, metrics_of
from tabtransformer.evaluation.results import BudgetResult, Findings, HintCheck, Report

LEAST_ROWS = 10  # independent ones, outside the commonest class
# The risk of naming a winner between equals: at one budget, and anywhere in a report.
RISK, REPORT_RISK = 0.05, 0.1
NAMED_DRIVERS = 3
OURS = "pretrained", "untrained", "no_hints"  # the model and its variants, which are no rivals
TOO_FEW = "too few labels to tell"


@dataclass(frozen=True)
class Verdict:
    """A sentence for the reader, marked as good or bad news."""

    text: str
    good: bool | None = None  # for the pretrained model; None where it is neither


def side(result: BudgetResult, lead: Difference, budgets: int = 1, rivals: int = 1) -> int:
    """Return 1 if the model is surely ahead, -1 if it is surely behind, and else 0.

    A loss needs more evidence than a win, since any of the `rivals` could be ahead by luck.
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


def _outcome(
    result: BudgetResult, lead: Difference, found: int, won: str, lost: str
) -> tuple[str, bool | None]:
    """Put a `side` in words, and say if it is good news. With no winner, say why there is none."""
    if found:
        return (won, True) if found > 0 else (lost, False)
    own = result.intervals["pretrained"][metrics_of(result.task)[0].key].value
    reach = max(abs(lead.at().low), abs(lead.at().high))
    is_small = reach <= (0.02 * own if result.task == "regression" else 0.01)
    is_level = is_small and result.independent_rows >= LEAST_ROWS
    return "they are about level" if is_level else f"there are {TOO_FEW}", None


def contest(result: BudgetResult, budgets: int = 1) -> Verdict | None:
    """Say whether the model beats the baselines at one of a report's `budgets`, if any ran."""
    metric, leads = metrics_of(result.task)[0], result.leads
    if not (rivals := [method for method in leads if method not in OURS]):
        return None
    sides = {method: side(result, leads[method], budgets, len(rivals)) for method in rivals}
    best = min(rivals, key=lambda method: (sides[method], leads[method].value))
    ours, theirs = (result.intervals[m][metric.key].shown for m in ("pretrained", best))
    words = "the pretrained model wins", "a baseline wins"
    outcome, good = _outcome(result, leads[best], sides[best], *words)
    rival = title(best, result.task)
    if best == "single_column":
        rival = f"the best single column, at first {result.single_column!r}"
        rival = rival if len(result.trials[best]) > 1 else rival.replace(" at first", "", 1)
    return Verdict(
        f"At {result.labels:,} labels {outcome}: {metric.title} {ours} against {theirs} for "
        f"{rival}. The model's lead is {_lead(leads[best], good is not None)}.",
        good,
    )


def contests(results: Sequence[BudgetResult]) -> list[Verdict]:
    fitted = [result for result in results if result.labels]
    return [verdict for result in fitted if (verdict := contest(result, len(fitted)))]


def by_metric(scored: Sequence[BudgetResult]) -> dict[Metric, list[BudgetResult]]:
    """Return the results that have each metric. A model that only ranks has just the first."""
    found: dict[Metric, list[BudgetResult]] = {}
    for result in scored:
        for metric in metrics_of(result.task, result.only_ranks):
            found.setdefault(metric, []).append(result)
    return found


def pretraining(results: Sequence[BudgetResult]) -> list[Verdict]:
    """Say for each budget whether the pretrained backbone beat an untrained one."""
    return _against(results, "untrained", "no pretraining", "it paid", "it did not pay")


def hint_gains(results: Sequence[BudgetResult]) -> list[Verdict]:
    """Say for each budget whether the model beat the same one without hints."""
    words = "the model without hints", "the hints helped", "the hints did harm"
    return _against(results, "no_hints", *words)


def _against(
    results: Sequence[BudgetResult], method: str, name: str, won: str, lost: str
) -> list[Verdict]:
    verdicts, fitted = [], [result for result in results if result.labels]
    for result in fitted:
        if lead := result.leads.get(method):
            outcome, good = _outcome(result, lead, side(result, lead, len(fitted)), won, lost)
            text = f"The lead over {name} is {_lead(lead, good is not None)}."
            verdicts.append(Verdict(f"At {result.labels:,} labels {outcome}. {text}", good))
    return verdicts


def hint_note(checks: Sequence[HintCheck]) -> str:
    """Say how the hints were judged."""
    how = ", with the other columns held equal, since `select` chose them" * checks[0].is_adjusted
    return (
        f"Each hint is judged by {checks[0].labels:,} labels{how}. One that says nothing gets a "
        f"verdict by chance about once in {1 / HINT_RISK:.0f} times."
    )


def _hints(report: Report, checks: Sequence[HintCheck]) -> list[Verdict]:
    if not checks:
        return []
    right = sum(check.support == "borne out" for check in checks)
    verdicts = [Verdict(f"The labels bear out {right} of {len(checks)}.")]
    if wrong := [check.hint for check in checks if check.support == "contradicted"]:
        verdicts.append(Verdict(f"They contradict {listing(wrong)}.", False))
    return [*verdicts, *hint_gains(report.budgets)]


def answers(report: Report) -> dict[str, list[Verdict]]:
    """Answer the questions at the top of the page, for the model of the largest budget."""
    result, found = report.budgets[-1], report.findings
    assert found
    hints = _hints(report, found.hints)
    if not result.scores:
        unscored = {
            "How good is it?": [Verdict(result.unscored)],
            "What drives it?": _drivers(found),
        }
        return unscored | ({"Are the hints right?": hints} if hints else {})
    answered = {
        "How good is it?": _how_good(report, result),
        "How sure is that?": _how_sure(result),
        "Does it beat simpler methods?": contests(report.budgets),
        "What should we flag?": _flags(report, found.decisions) if found.decisions else [],
        "What drives it?": _drivers(found),
        "What would more labels buy?": _more_labels(result, found) if result.labels else [],
        "Are the hints right?": hints,
    }
    return {question: answer for question, answer in answered.items() if answer}


def _how_good(report: Report, result: BudgetResult) -> list[Verdict]:
    own, model = result.own_intervals["pretrained"], f"The model of {result.labels:,} labels"
    model = model if result.labels else "The model from hints alone"
    if report.task == "regression":
        return [
            Verdict(f"{model} misses {report.label} by {own['mae'].shown} on average."),
            Verdict(f"Its RMSE, which weighs large misses more, is {own['rmse'].shown}."),
        ]
    auc = own["auc"]
    one = "of some class" if report.positive is None else f"that is {report.positive!r}"
    verdicts = [
        Verdict(
            f"Given a row {one} and one that is not, {model.lower()} tells which is which "
            f"{100 * auc.value:.0f} times in 100. That is an AUC of {auc.shown}. Guessing gets 50."
        )
    ]
    if result.only_ranks:
        verdicts.append(Verdict("It only ranks rows. For probabilities, set finetune.base_rate."))
    if auc.low <= 0.5:
        verdicts.append(Verdict("These labels do not show that it beats guessing.", False))
    return verdicts


def _how_sure(result: BudgetResult) -> list[Verdict]:
    metric = metrics_of(result.task)[0]
    own = result.own_intervals["pretrained"][metric.key]
    verdicts = [
        Verdict(f"On new rows like these, expect an {metric.title} of {own.span} (90% interval)."),
        Verdict(f"That rests on {result.sample}."),
    ]
    if result.independent_rows < LEAST_ROWS:
        verdicts.append(Verdict(f"Those are {TOO_FEW} much. Label more rows first.", False))
    return verdicts


def flagging(flags: Flags, positive: object) -> str:
    start = f"From a probability of {flags.threshold:.3g}, it flags"
    if not (flags.precision and flags.recall):
        return f"{start} {'no row' if not flags.share else f'{flags.share:.1%} of the rows'}."
    return (
        f"{start} {flags.share:.1%} of the rows. Those hold {flags.recall.percent} of all "
        f"{positive!r}, and {flags.precision.percent} of the flags are right."
    )


def _flags(report: Report, decisions: Decisions) -> list[Verdict]:
    flags, is_set = decisions.flags, report.findings and report.findings.threshold is not None
    verdicts = [Verdict(flagging(flags, report.positive), None if flags.share else False)]
    if not is_set:
        usual = min(decisions.options, key=lambda each: abs(each.share - decisions.rate))
        if flags.share < decisions.rate / 2:
            verdicts.append(Verdict(flagging(usual, report.positive)))
        verdicts.append(Verdict("finetune.threshold sets another threshold, or an aim."))
    return verdicts


def _drivers(found: Findings) -> list[Verdict]:
    if not (strongest := [each for each in found.drivers[:NAMED_DRIVERS] if each.share]):
        return [Verdict("No column moves its score.")]
    names, share = listing(each.column for each in strongest), sum(each.share for each in strongest)
    return [
        Verdict(f"Most of all {names}, with {share:.0%} of what moves its score."),
        Verdict("That is what the model goes by. It need not be a cause."),
    ]


def _more_labels(result: BudgetResult, found: Findings) -> list[Verdict]:
    if not (doubling := found.doubling):
        return [Verdict(f"There are {TOO_FEW}.")]
    metric, gain = metrics_of(result.task)[0], doubling.gain.at()
    text = (
        f"On the same rows, going from {doubling.fewer:,} to {doubling.more:,} labels improved "
        f"{metric.title} by {gain}."
    )
    if side(result, doubling.gain) > 0:
        advice = "Gains shrink as labels grow, so expect less from the next doubling."
    else:
        advice = "That may be chance, so it does not show what another doubling would buy."
    return [Verdict(text), Verdict(advice)]
