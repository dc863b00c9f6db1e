"""The classes' shares of the table: correcting a model to them, and checking labels by them.

Class weights are here too, since they make a model take the classes for more or less common.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import logit, softmax
from scipy.stats import norm
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from tabtransformer.backbone.ids import MISSING
from tabtransformer.errors import UserError, listing
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.gp.basis import trends_of
from tabtransformer.labels.splits import LEAST_PER_CLASS
from tabtransformer.labels.target import Examples, Target, evident_positive

POPULATION_ROWS = 5000
SAMPLED_ROWS, LEAST_ROWS = 2000, 20
ROUNDS = 200
FALSE_ALARMS = 0.001  # how often a plain sample lies so far from its table
WIDE_MARGIN = 2.5  # as a ratio of odds
PENALTY, FOLDS = 10.0, 5


def class_shares(target: Target, rate: float | Mapping[Any, float], setting: str) -> np.ndarray:
    """Return each class's share, from the positive class's share or a map of class to share."""
    if not isinstance(rate, Mapping):
        target.require_two_classes(f"{setting} as one number")
        return np.where(np.arange(2) == target.positive, rate, 1 - rate)
    places, count = {target.place_of(name): rate[name] for name in rate}, len(target.classes)
    left = 1 - sum(places.values())
    adds_up = abs(left) < 0.02 if len(places) == count else len(places) == count - 1 and left > 0
    if None in places or not adds_up or min(places.values()) <= 0:
        raise UserError(
            f"{setting} needs shares that add up to 1, for the classes "
            f"{listing(target.classes)}. One of them may be left out."
        )
    shares = np.array([places.get(number, left) for number in range(count)])
    return shares / shares.sum()


def with_positive_under(target: Target, rate: float | Mapping[Any, float]) -> Target:
    """Return the target with the positive class that goes with `base_rate`, where none is named.

    Labels that need a base rate are no sample, so their counts do not show the rarer class.
    """
    if target.positive is None:
        return target
    is_map = isinstance(rate, Mapping)
    counts = 1e6 * class_shares(target, rate, "base_rate") if is_map else np.zeros(2)
    if (positive := evident_positive(target.classes, counts)) is None and not is_map:
        first, second = target.classes
        raise UserError(
            f"Is base_rate={rate:g} the share of {first!r} or of {second!r}? Name that class in "
            f"positive=, or give a map, as in base_rate={{{first!r}: {rate:g}}}."
        )
    return target if positive is None else replace(target, positive=positive)


def class_weights_of(
    target: Target, given: str | Mapping[Any, float] | None, train: Examples
) -> np.ndarray | None:
    """Return a factor on each class's weights, from `class_weight`; None if all are 1."""
    if given is None:
        return None
    if isinstance(given, str):  # "balanced"
        totals = np.bincount(train.labels, train.weights)
        return totals.mean() / totals
    places, count = {target.place_of(name): given[name] for name in given}, len(target.classes)
    # As in scikit-learn, a fold of the rows may lack one of the map's classes.
    if None in places and len(places) <= count:
        unknown = [name for name in given if target.place_of(name) is None]
        raise UserError(
            f"class_weight names {listing(unknown)}, but the classes are "
            f"{listing(target.classes)}. Correct the name, or give every class a weight."
        )
    weights = [places.get(number, 1.0) for number in range(count)]
    if not all(isinstance(w, Real) and 0 <= float(w) < np.inf for w in weights) or not any(weights):
        raise UserError(
            f"class_weight needs finite numbers from 0 up, not all zero, but is {given}."
        )
    return None if set(weights) == {1} else np.array(weights, dtype=float)


def population_of(labeled: Examples, shares: np.ndarray | None, seed: int) -> np.ndarray:
    """Return labeled rows' ids to stand for the table, by their weights and any class shares."""
    random, rows = np.random.RandomState(seed), len(labeled.ids)
    if shares is None and labeled.is_even:
        return labeled.ids[random.permutation(rows)[:POPULATION_ROWS]]
    weights = labeled.relative_weights
    if shares is None:
        weights = weights / rows
    else:
        weights = weights * (shares / np.bincount(labeled.labels, weights))[labeled.labels]
    return labeled.ids[random.choice(rows, POPULATION_ROWS, p=weights)]


def shifted(probabilities: np.ndarray, offsets: list[float]) -> np.ndarray:
    return softmax(np.log(probabilities.clip(min=1e-300)) + offsets, axis=1)


@dataclass(frozen=True)
class BaseRates:
    """The table's class shares, and a sample of its rows on which to match them."""

    shares: np.ndarray
    ids: np.ndarray
    are_given: bool = False  # by the user. Otherwise they are the labeled file's

    @classmethod
    def of(cls, labels: np.ndarray, population: np.ndarray, given: np.ndarray | None) -> Self:
        """Take the given shares, or else those of `labels`, a random sample of the table."""
        shares = np.bincount(labels) / len(labels) if given is None else given
        return cls(shares, population[:SAMPLED_ROWS], given is not None)

    def apply_to(self, drawn: np.ndarray) -> bool:
        """Say whether a model fitted on these labels needs correcting to the base rates.

        It does if the user gave the shares, or if a rare class is over-represented because every
        draw takes at least two rows of each class.
        """
        due = self.shares * len(drawn)
        held = np.bincount(drawn, minlength=len(due))
        return self.are_given or bool(((due < LEAST_PER_CLASS) & (held > due + 0.25)).any())

    def offsets(self, predict: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        """Return what to add to the logits, so that the mean probabilities are the shares."""
        probabilities, offsets = predict(self.ids), np.zeros(len(self.shares))
        for _ in range(ROUNDS):
            step = np.log(self.shares / shifted(probabilities, offsets.tolist()).mean(axis=0))
            offsets += step
            if np.abs(step).max() < 1e-4:
                break
        return offsets.tolist()


def doubt_of_shares(
    vocabulary: Vocabulary,
    target: Target,
    labeled: Examples,
    units: np.ndarray,
    is_sample: np.ndarray,
    source: str,
) -> str | None:
    """Return a message for the user if `contradicted_share` finds a class."""
    if not (found := contradicted_share(vocabulary, labeled, units, is_sample)):
        return None
    (number, implied), share = found, np.mean(labeled.labels[is_sample] == found[0])
    if len(target.classes) > 2:  # then the estimate is too rough to show
        estimate = "far fewer" if implied < share else "far more"
        example = "as a map of each class to its share"
    else:
        if share + implied > 1:  # speak of the rare class
            number, share, implied = 1 - number, 1 - share, 1 - implied
        estimate = f"about {implied:.0%}" if implied > 0.01 else "few"
        example = f"as in {{{str(target.classes[number])!r}: {np.clip(implied, 0.01, 0.99):.2f}}}"
        example += ", where that figure is only a rough estimate"
    aside = "" if is_sample.all() else ", apart from the rounds,"
    return (
        f"{share:.0%} of the labels in {source}{aside} are {target.classes[number]!r}, but the "
        f"unlabeled rows look as if {estimate} were. If the labels are no plain sample, every "
        f"probability would be off. Give the table's own shares in finetune.base_rate, {example}."
    )


def contradicted_share(
    vocabulary: Vocabulary,
    labeled: Examples,
    units: np.ndarray,
    is_sample: np.ndarray | None = None,
) -> tuple[int, float] | None:
    """Return a class whose share of the table is clearly unlike its share of the labels.

    It comes with a rough estimate of that share, too unsure to correct a model with. The estimate
    compares a linear score's mean in each class with its mean in the unlabeled rows, which follows
    from the vocabulary's counts.

    Args:
        units: Each row's group, or its own number.
        is_sample: Which rows claim to be a plain sample; else all. The others only teach the score.
    """
    rows = np.random.RandomState(0).permutation(len(units))[:SAMPLED_ROWS]
    (ids, labels), units = labeled.take(rows), np.unique(units[rows], return_inverse=True)[1]
    classes = np.unique(labels)
    is_sample = np.ones(len(rows), dtype=bool) if is_sample is None else is_sample[rows]
    if len(np.unique(units[is_sample])) < LEAST_ROWS or len(classes) < 2:
        return None
    is_of = (labels[:, None] == classes).astype(float)
    features, usual = _features(vocabulary, ids)
    scores = np.zeros_like(is_of)  # of held-out rows, less the unlabeled rows' mean
    for _, held_units in KFold(FOLDS).split(np.arange(units.max() + 1)):
        is_held = np.isin(units, held_units)
        fitted = Ridge(PENALTY).fit(features[~is_held], is_of[~is_held])
        scores[is_held] = (features[is_held] @ fitted.coef_.T) - usual @ fitted.coef_.T
    least_z, found = norm.isf(FALSE_ALARMS / 2 / (len(classes) - 1)), []
    for number, own, score in zip(classes.tolist(), is_of.T, scores.T, strict=True):
        sampled, count = score[is_sample], is_sample.sum()
        share, gap = (own[is_sample].sum() + 0.5) / (count + 1), sampled.mean()
        error = np.linalg.norm(np.bincount(units[is_sample], sampled - gap)) / count
        # A small sample that happens to lack a class also understates its own error.
        error = max(error, score.std() / count**0.5, 1e-12)
        apart = score[own > 0].mean() - score[own == 0].mean()
        tells_apart = apart * np.sqrt(len(score) * own.var()) > least_z * score.std()
        if tells_apart and abs(gap) > least_z * error:
            implied = share - gap / apart
            ratio = abs(logit(share) - logit(np.clip(implied, 1e-3, 1 - 1e-3)))
            # Far outside 0 and 1, the rows differ in another way than by their classes. But chosen
            # rows lie near the boundary, and so make the classes seem closer.
            is_possible = abs(implied - 0.5) < 0.5 + least_z * error / apart or not is_sample.all()
            if ratio > np.log(WIDE_MARGIN) and is_possible:
                found.append((implied / share, number, float(np.clip(implied, 0, 1))))
    return min(found)[1:] if found else None


def _features(vocabulary: Vocabulary, ids: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the rows as one-hot categories and normal scores, and the unlabeled rows' mean."""
    parts, means = [], []
    for feature, cells in zip(vocabulary.features, ids.T, strict=True):
        counts = feature.id_counts
        by_id = sparse.eye_array(len(counts), format="csr")
        if trends := trends_of(feature):
            by_id = sparse.csr_array(np.stack([*trends, np.arange(len(counts)) == MISSING], axis=1))
        if feature.column not in vocabulary.unused:
            parts.append(by_id[cells])
            means.append(by_id.T @ (counts / counts.sum()))
    return sparse.hstack(parts, format="csr", dtype=np.float64), np.concatenate(means)
