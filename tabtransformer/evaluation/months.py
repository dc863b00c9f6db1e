"""One month's labels against one version: its score, and whether its threshold's aim held."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tabtransformer.evaluation.metrics import Flags, Predictions, metrics_of, proportion
from tabtransformer.evaluation.results import AimCheck, MonthScore
from tabtransformer.scoring.model import Model

Z = 1.645  # of a 90% interval
SLACK = 0.05  # a recall or a precision that is no further below its aim has held
GAP = 0.1  # the least shortfall that fresh labels are counted for. Of a share, it is half the aim
AUC_MARGIN, AUC_VARIANCE = 0.05, 0.05  # Hanley and McNeil's, near 0.8, times n p (1 - p)
RMSE_MARGIN = 0.1  # relative


def month_score(uri: str, model: Model, rows: Predictions, aim: Any) -> MonthScore:
    """Score a version. `aim` is its `finetune.threshold`."""
    target = model.target
    is_varied = len(np.unique(rows.labels)) > 1 and len(np.unique(rows.units)) > 1
    score = rows.estimate(metrics_of(target.task)[0].key) if is_varied else None
    positives = target.positives_among(rows.labels)
    return MonthScore(uri, len(rows.labels), positives, score, _checked(model, rows, aim))


def named_aim(aim: Any) -> tuple[str, float] | None:
    """Return the measure and the value of an aim that labels can check; costs are none."""
    return next(iter(aim.items())) if isinstance(aim, Mapping) and len(aim) == 1 else None


def _checked(model: Model, rows: Predictions, aim: Any) -> AimCheck | None:
    if not (named := named_aim(aim)) or (positive := model.target.positive) is None:
        return None
    (measure, wanted), flags = named, Flags.at(model.threshold, rows, positive)
    chances, is_positive = rows.predicted[:, positive], rows.labels == positive
    share = proportion(chances >= flags.threshold, rows.units)
    if not (found := {"recall": flags.recall, "precision": flags.precision}.get(measure, share)):
        return None
    slack, most = (wanted / 4, wanted * 1.25) if measure == "share" else (SLACK, 1.0)
    is_off = found.high < wanted or (measure == "share" and found.low > wanted)
    is_near = wanted - slack <= found.value <= most
    held = False if is_off and not is_near else None
    if wanted - 2 * slack <= found.low and found.high <= 2 * most - wanted and is_near:
        held = True
    remedy = None if is_near else _meeting(measure, wanted, chances, is_positive)
    return AimCheck(
        measure,
        wanted,
        found,
        held,
        not is_near,
        flags.threshold,
        None if remedy is None else Flags.at(remedy, rows, positive),
    )


def _meeting(
    measure: str, wanted: float, chances: np.ndarray, is_positive: np.ndarray
) -> float | None:
    """Return a threshold, of three digits, at which these rows meet the aim; None if none does."""
    order = (-chances).argsort(kind="stable")
    hits, flagged = is_positive[order].cumsum(), np.arange(1, len(order) + 1)
    if measure == "precision":
        places = np.flatnonzero(hits / flagged >= wanted)[::-1]
    else:
        reached = hits / hits[-1] if measure == "recall" else flagged / len(order)
        places = np.flatnonzero(reached >= wanted)
    if not len(places) or (chance := float(chances[order[places[0]]])) <= 0:
        return None
    unit = 10.0 ** (math.floor(math.log10(chance)) - 2)
    return float(f"{math.floor(chance / unit) * unit:.3g}")


def labels_to_tell(model: Model, predicted: np.ndarray, aim: Any) -> tuple[int, str]:
    """Return how many random labels would tell how a model does, and what they would tell.

    `predicted` is for rows like those that it scores.
    """
    target = model.target
    if not target.classes:
        return math.ceil(
            (Z / RMSE_MARGIN) ** 2 / 2
        ), f"the newest version's RMSE to within {RMSE_MARGIN:.0%}"
    shares = predicted.mean(axis=0).clip(1e-4, 1 - 1e-4)
    if not (named := named_aim(aim)) or target.positive is None:
        rows = (Z / AUC_MARGIN) ** 2 * AUC_VARIANCE / (shares * (1 - shares)).min()
        return math.ceil(rows), f"the newest version's AUC to within {AUC_MARGIN:g}"
    measure, wanted = named
    flagged = max(float(np.mean(model.decide(predicted) == target.positive)), 1e-3)
    counted = {"recall": shares[target.positive], "precision": flagged}.get(measure, 1.0)
    gap = wanted / 2 if measure == "share" else min(GAP, wanted / 2)
    rows = (Z / gap) ** 2 * (wanted - gap) * (1 - wanted + gap) / counted
    return math.ceil(rows), f"a {measure} of {wanted:.0%} from one of {wanted - gap:.0%}"
