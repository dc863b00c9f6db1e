"""The report's opening: what a manager asks, answered in plain words."""

from tabtransformer.errors import listing
from tabtransformer.evaluation.decisions import Decisions, Flags
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.report.verdict import LEAST_ROWS, TOO_FEW, Verdict, contests, side
from tabtransformer.evaluation.results import BudgetResult, Findings, Report

NAMED_DRIVERS = 3


def answers(report: Report) -> dict[str, list[Verdict]]:
    """Answer each question that the results can, for the model of the largest budget."""
    result, found = report.budgets[-1], report.findings
    assert found
    if not result.scores:
        return {"How good is it?": [Verdict(result.unscored)], "What drives it?": _drivers(found)}
    answered = {
        "How good is it?": _how_good(report, result),
        "How sure is that?": _how_sure(result),
        "Does it beat simpler methods?": contests(report.budgets),
        "What should we flag?": _flags(report, found.decisions) if found.decisions else [],
        "What drives it?": _drivers(found),
        "What would more labels buy?": _more_labels(result, found),
    }
    return {question: answer for question, answer in answered.items() if answer}


def _how_good(report: Report, result: BudgetResult) -> list[Verdict]:
    own, model = result.own_intervals["pretrained"], f"The model of {result.labels:,} labels"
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
