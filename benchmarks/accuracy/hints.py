"""A table's hints: by themselves, and with some of them reversed."""

from typing import Any

import numpy as np
from scipy.special import softmax

from benchmarks.accuracy.draws import Draw, encoded, target_of
from tabtransformer.evaluation.metrics import Scores, score
from tabtransformer.labels.hints import hints_of, summed
from tabtransformer.scoring.backbone import Backbone


def reversed_hints(hints: dict[str, Any], count: int, first: int) -> dict[str, Any]:
    """Reverse the hints on `count` columns, from the one at `first` on and then from the start."""

    def opposite(said: Any) -> Any:
        if isinstance(said, str):
            return "down" if said == "up" else "up"
        return {value: opposite(way) for value, way in said.items()}

    return {
        column: opposite(said) if (at - first) % len(hints) < count else said
        for at, (column, said) in enumerate(hints.items())
    }


def hints_alone(draw: Draw, backbone: Backbone) -> Scores:
    """Score the sum of the hints, which is how the budget 0 ranks rows."""
    hints = hints_of(draw.split.hints, backbone.vocabulary, target_of(draw.split))
    ids, labels = encoded(draw.split, backbone, draw.scored)
    sums = summed(hints, 2, ids)
    return {"auc": score(labels, softmax(np.hstack([-sums, sums]) / 10, axis=1))["auc"]}
