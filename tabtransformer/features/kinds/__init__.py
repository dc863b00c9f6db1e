"""The column kinds. Each module says how its kind is recognised, counted, stored, encoded,
embedded and exported. `base` lists what a new one must define.
"""

from collections.abc import Mapping
from typing import Any

from tabtransformer.errors import UserError
from tabtransformer.features.kinds.base import ColumnCounter, Feature
from tabtransformer.features.kinds.categorical import CategoricalCounter
from tabtransformer.features.kinds.datetime import DatetimeCounter
from tabtransformer.features.kinds.ignored import Ignored
from tabtransformer.features.kinds.numeric import NumericCounter
from tabtransformer.features.kinds.text import Sentence, TextCounter
from tabtransformer.features.kinds.untyped import UntypedCounter

# A column is of the first kind that recognises it.
KINDS: tuple[type[ColumnCounter], ...] = (
    UntypedCounter,
    DatetimeCounter,
    NumericCounter,
    TextCounter,
    CategoricalCounter,
)
ROLES = tuple(sorted({kind.feature.role for kind in KINDS}))  # each is a key of `data`


def feature_from(stored: Mapping[str, Any]) -> Feature:
    """Return the feature whose `stored()` gave these fields."""
    kinds: list[type[Feature]] = [Ignored, Sentence, *(counter.feature for counter in KINDS)]
    for kind in kinds:
        if feature := kind.from_stored(stored):
            return feature
    raise UserError(
        f"The column {stored['name']!r} has the unknown role {stored['role']!r}. "
        "Upgrade tabtransformer."
    )
