"""The column kinds. To add one, write a module that fills in `base`, and list it in `KINDS`."""

from tabtransformer.features.kinds.base import ColumnCounter
from tabtransformer.features.kinds.categorical import CategoricalCounter
from tabtransformer.features.kinds.datetime import DatetimeCounter
from tabtransformer.features.kinds.lists import ListCounter
from tabtransformer.features.kinds.numeric import NumericCounter
from tabtransformer.features.kinds.text import TextCounter
from tabtransformer.features.kinds.untyped import UntypedCounter

# A column is of the first kind that recognises it.
KINDS: tuple[type[ColumnCounter], ...] = (
    ListCounter,
    UntypedCounter,
    DatetimeCounter,
    NumericCounter,
    TextCounter,
    CategoricalCounter,
)
ROLES = ("categorical", "numeric", "text")  # what a user can list a column as: keys of `data`
