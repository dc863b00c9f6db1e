"""Ids for the cells of a few rows, one by one, since a call on a column has a high fixed cost.

A shortcut only knows plain numbers and known categories. For any other cell it gives None, and the
feature's own `encode` decides.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING
from tabtransformer.data.values import EXACT_INTEGERS, without_marks
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric

Shortcut = Callable[[Any], int | None]
_NARROW = pa.float32(), pa.float16()


def shortcut_for(feature: Feature, marks: Sequence[str]) -> Shortcut | None:
    """Return a feature's shortcut, if its kind has one. It knows no mark for missing."""
    if type(feature) is Categorical:
        texts = without_marks(pl.Series(list(feature.ids), dtype=pl.String), marks).drop_nulls()
        ids = dict(zip(texts.to_list(), feature.encode(texts).tolist(), strict=True))
        return partial(_category_id, ids)
    if type(feature) is Numeric and feature.counts:
        numbers = pl.Series(marks, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
        # A narrow float holds a mark such as -999.9 only roughly.
        rounded = (pa.array(numbers.to_numpy()).cast(width).to_pylist() for width in _NARROW)
        return partial(_number_id, feature.cuts, set(numbers).union(*rounded))
    return None


def _category_id(ids: dict[str, int], cell: Any) -> int | None:
    if type(cell) is str:
        return ids.get(cell)
    if type(cell) is bool:
        return ids.get("true" if cell else "false")
    if _is_number(cell) and cell % 1 == 0:
        return ids.get(str(int(cell)))
    return MISSING if _is_missing(cell) else None


def _number_id(cuts: list[float], marks: set[float], cell: Any) -> int | None:
    if _is_number(cell) and cell not in marks:
        return FIRST_VALUE + bisect_right(cuts, cell)
    return MISSING if _is_missing(cell) else None


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float) and abs(cell) < EXACT_INTEGERS


def _is_missing(cell: Any) -> bool:
    return cell is None or (type(cell) is float and cell != cell)
