"""The comparison in words: who wins, whether pretraining paid, and what more labels bought."""

import math
from dataclasses import dataclass
from itertools import pairwise

from tabtransformer.evaluation.methods import title
from tabtransformer.evaluation.metrics import Metric, metrics_of
from tabtransformer.evaluation.results import BudgetResult
from tabtransformer.evaluation.trials import UNSCORED
from tabtransformer.table.target import Task


@dataclass(frozen=True)
class Verdict:
    text: str
    good: bool | None  # for the pretrained model; None where it is neither


def winner(result: BudgetResult, metric: Metric) -> str:
    """Return the method with the best mean score. A tie is no win for the pretrained model."""
    scores = result.scores
    return max(reversed(scores), key=lambda method: metric.sign * scores[method][metric.key])


def _gain(result: BudgetResult, method: str, metric: Metric) -> float:
    scores = result.scores
    return float(metric.sign * (scores["pretrained"][metric.key] - scores[method][metric.key]))


def _ahead(result: BudgetResult, method: str, metric: Metric) -> list[bool]:
    """Say, per draw, whether the one of the pair that is ahead on average is ahead."""
    pairs = zip(result.trials["pretrained"], result.trials[method], strict=True)
    side = metric.sign if _gain(result, method, metric) > 0 else -metric.sign
    return [side * (ours[metric.key] - theirs[metric.key]) > 0 for ours, theirs in pairs]


def _record(result: BudgetResult, method: str, metric: Metric) -> str:
    ahead = _ahead(result, method, metric)
    trials = "folds" if result.cross_validated else "draws"
    return f", ahead on {sum(ahead)} of {len(ahead)} {trials}" if len(ahead) > 1 else ""


def contest(result: BudgetResult, task: Task) -> Verdict | None:
    """Compare with the best baseline, if any ran."""
    metric, scores = metrics_of(task)[0], result.scores
    if not (rivals := [method for method in scores if method not in ("pretrained", "untrained")]):
        return None
    best = min(rivals, key=lambda method: _gain(result, method, metric))
    ours, theirs = (metric.show(scores[method][metric.key]) for method in ("pretrained", best))
    start, rival = f"At {result.labels:,} labels", title(best, task)
    record = _record(result, best, metric)
    clear = all(_ahead(result, best, metric))
    verb = "wins" if clear else "leads on average"
    if _gain(result, best, metric) > 0:
        text = f"{start} the pretrained model {verb}: {metric.title} {ours} against {theirs}"
        return Verdict(f"{text} ({rival}){record}.", True if clear else None)
    if ours == theirs:
        return Verdict(f"{start} a baseline does as well: {rival}, {metric.title} {ours}.", None)
    text = f"{start} a baseline {verb}: {rival}, with {metric.title} {theirs} against {ours}"
    return Verdict(f"{text}{record}.", False)


def _pretraining(result: BudgetResult, metric: Metric) -> Verdict:
    gain, record = _gain(result, "untrained", metric), _record(result, "untrained", metric)
    start, size = f"At {result.labels:,} labels", f"{metric.show(abs(gain))} in {metric.title}"
    if gain == 0:
        return Verdict(f"{start} it made no difference.", None)
    if gain > 0:
        clear = all(_ahead(result, "untrained", metric))
        return Verdict(f"{start} it gained {size}{record}.", True if clear else None)
    return Verdict(
        f"{start} it did not pay: the untrained network is better by {size}{record}.", False
    )


def _more_labels(results: list[BudgetResult], metric: Metric) -> list[Verdict]:
    texts, gain = [], 0.0
    for fewer, more in pairwise(results):
        if more.labels == fewer.labels:
            continue
        before, after = (r.scores["pretrained"][metric.key] for r in (fewer, more))
        gain = metric.sign * (after - before) / math.log2(more.labels / fewer.labels)
        texts.append(
            f"From {fewer.labels:,} to {more.labels:,} labels, {metric.title} went from "
            f"{metric.show(before)} to {metric.show(after)}."
        )
    if not texts:
        texts.append("One budget cannot tell. Add others to finetune.budgets.")
    elif gain > 0:
        texts.append(
            f"The last doubling gained about {metric.show(gain)}. Gains shrink as labels grow, so "
            f"expect less than that from {2 * results[-1].labels:,} labels."
        )
    else:
        texts.append("The last labels gained nothing that these draws can show.")
    return [Verdict(text, None) for text in texts]


def verdicts(results: list[BudgetResult], task: Task) -> dict[str, list[Verdict]]:
    """Answer each question that the results can. They are in order of rising budget."""
    if not results[0].scores:
        return {"How good is it?": [Verdict(UNSCORED, None)]}
    metric = metrics_of(task)[0]
    answers = {
        "Does it beat the baselines?": [v for r in results if (v := contest(r, task))],
        "Did pretraining pay?": [
            _pretraining(result, metric) for result in results if "untrained" in result.scores
        ],
        "What would more labels buy?": _more_labels(results, metric),
    }
    return {question: answer for question, answer in answers.items() if answer}
