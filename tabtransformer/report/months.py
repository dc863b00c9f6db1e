"""The months in plain words."""

from tabtransformer.evaluation.results import AimCheck, Month, Months, MonthScore
from tabtransformer.finetuning.select import MOST_COUNT

HELD = {True: "held", False: "missed", None: "too few labels to tell"}


def last_check(months: Months) -> tuple[Month, MonthScore, AimCheck] | None:
    """Return the latest month in which an aim was checked: the champion's, or else the newest's."""
    for month in reversed(months.each):
        for own in sorted(month.scores, key=lambda own: own.model != months.champion):
            if own.aim:
                return month, own, own.aim
    return None


def shortfall(months: Months) -> str | None:
    """Say that the latest check fell short of its aim, and what to do; None if it did not."""
    if not (last := last_check(months)) or not last[2].is_short:
        return None
    month, own, aim = last
    text = (
        f"In {month.title}, {own.model} had a {aim.measure} of {aim.found.percent}, against its "
        f"aim of {aim.wanted:.0%}."
    )
    if aim.held is None:
        text += " With so few labels, that may be chance."
    if flags := aim.remedy:
        text += (
            f" A threshold of {flags.threshold:g}, in place of {aim.threshold:.3g}, would have met "
            f"it on those rows, and flagged {flags.share:.0%} of them. For that version, give "
            f"`predict --threshold {flags.threshold:g}`."
        )
    else:
        text += " No threshold would have met it on those rows."
    return (
        f"{text} For a model that knows the newest rows, label some with `tabtransformer select "
        "--newest`, and run `tabtransformer refresh`."
    )


def fresh_labels(months: Months) -> str:
    count = min(months.labels_needed, MOST_COUNT)
    return (
        f"About {months.labels_needed:,} random labels of a later month would tell "
        f"{months.to_tell}. Give `select` the flags `--newest --random {count}`."
    )


def drifted(months: Months) -> dict[str, tuple[dict[str, float], str]]:
    """Return for each drifted column its sizes by month, and its latest drift in words."""
    found: dict[str, tuple[dict[str, float], str]] = {}
    for month in reversed(months.each):
        for own in month.drift:
            sizes, _ = found.setdefault(own.column, ({}, f"In {month.title}, it {own.words}."))
            sizes[month.title] = own.size
    return found
