"""Hints: what an expert knows of the label beforehand, such as that it falls with `tenure`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtri

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.data.names import match
from tabtransformer.data.values import as_text
from tabtransformer.errors import UserError, listing, nearest
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import Target

SIGNS = {"up": 1, "down": -1}
# Added to a hint's variance before it is standardised, so that a rare value gets no huge effect.
LEAST_VARIANCE = 0.04


@dataclass(frozen=True, eq=False)
class Hint:
    """A direction in one feature, along which a class gets likelier or a value larger."""

    name: str  # as the user would write it
    place: int  # of the feature, in the vocabulary
    per_id: np.ndarray  # how far each id lies along it: mean 0 and a deviation of up to 1
    number: int  # of the class; 0 for a regression
    is_of_value: bool  # it singles out one value

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        """Return how far each of the (rows, features) ids' rows lies along the direction."""
        return self.per_id[ids[:, self.place]]


def standardised(per_id: np.ndarray, feature: Feature) -> np.ndarray:
    """Centre and scale a number per id, by the unlabeled rows."""
    counts = feature.id_counts + 1e-9
    centred = per_id - np.average(per_id, weights=counts)
    return centred / np.sqrt(np.average(centred**2, weights=counts) + LEAST_VARIANCE)


def hints_of(given: Mapping[Any, Any] | None, vocabulary: Vocabulary, target: Target) -> list[Hint]:
    """Resolve `finetune.hints`. Refuse an unknown class, column or value."""
    if target.task != "multiclass":
        return list(_of_class(given or {}, vocabulary, target.positive or 0, ""))
    hints: list[Hint] = []
    for name, own in (given or {}).items():
        if (number := target.place_of(name)) is None or not isinstance(own, Mapping):
            raise UserError(
                f"The label has the classes {listing(target.classes)}, so a hint names its class "
                f"first, as in {{{target.classes[0]}: {{COLUMN: up}}}}. {name!r} is none of them."
            )
        hints += _of_class(own, vocabulary, number, f"{name}: ")
    return hints


def _of_class(
    given: Mapping[Any, Any], vocabulary: Vocabulary, number: int, prefix: str
) -> Iterator[Hint]:
    names = [each.name for each in vocabulary.features if each.column not in vocabulary.unused]
    for column, said in given.items():
        if not (found := match([column], names)):
            raise UserError(
                f"A hint names {column!r}, which is no feature. The nearest is "
                f"{nearest(column, names)!r}."
            )
        place = vocabulary.names.index(found[column])
        feature = vocabulary.features[place]
        if not isinstance(said, Mapping):
            per_id = SIGNS[said] * standardised(_ranks(feature), feature)
            yield Hint(f"{prefix}{column}: {said}", place, per_id, number, False)
            continue
        for value, way in said.items():
            is_it = np.arange(len(feature.id_counts)) == _id_of(value, feature)
            per_id = SIGNS[way] * standardised(1.0 * is_it, feature)
            yield Hint(f"{prefix}{column}: {{{value}: {way}}}", place, per_id, number, True)


def _ranks(feature: Feature) -> np.ndarray:
    """Return each id's normal score. Categories have one if they are all numbers or flags."""
    if isinstance(feature, Numeric):
        return feature.normal_scores
    assert isinstance(feature, Categorical)
    values = pl.Series(feature.values).replace({"true": "1", "false": "0"})
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        raise UserError(
            f"{feature.name!r} has categories with no order, so a hint names one, as in "
            f"{{{feature.name}: {{{feature.values[0]}: up}}}}."
        )
    order, counts = numbers.arg_sort().to_numpy(), np.array(feature.counts)
    scores = np.zeros(len(feature.id_counts))
    scores[FIRST_VALUE + order] = ndtri((counts[order].cumsum() - counts[order] / 2) / counts.sum())
    return scores


def _id_of(value: Any, feature: Feature) -> int:
    text = as_text(pl.Series([value]), feature.name)
    found = int(feature.encode(feature.parse(text, feature.name))[0])
    if found < FIRST_VALUE:
        assert isinstance(feature, Categorical)
        raise UserError(
            f"A hint names the value {value!r} of {feature.name!r}, which the backbone does not "
            f"know. The nearest is {nearest(str(value), feature.values)!r}."
        )
    return found


def directions(hints: Sequence[Hint], classes: int) -> np.ndarray:
    """Return (outputs, hints): 1 where a hint raises an output, -1 where it lowers it, else 0.

    Two classes have one output, which is that of the second. So has a regression.
    """
    numbers = np.array([hint.number for hint in hints], dtype=int)
    if classes > 2:
        return (np.arange(classes)[:, None] == numbers).astype(np.float32)
    return np.where((numbers == 1) | (classes == 0), 1.0, -1.0).astype(np.float32)[None]
