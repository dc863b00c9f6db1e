"""The column kinds. Each module says how its kind is recognised, counted, stored, encoded,
embedded and exported. `base` lists what a new one must define.
"""

from collections.abc import Mapping
from typing import Any

from tabtransformer.errors import UserError
from tabtransformer.table.columns.base import ColumnCounter, Feature
from tabtransformer.table.columns.categorical import CategoricalCounter
from tabtransformer.table.columns.datetime import DatetimeCounter
from tabtransformer.table.columns.ignored import Ignored
from tabtransformer.table.columns.numeric import NumericCounter
from tabtransformer.table.columns.text import Sentence, TextCounter
from tabtransformer.table.columns.untyped import UntypedCounter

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
