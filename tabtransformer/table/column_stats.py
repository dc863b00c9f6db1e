"""Each column's type and counts in a sample, for a user to look over."""

from dataclasses import dataclass

import polars as pl

from tabtransformer.table.files.picked import read_sample
from tabtransformer.table.schema import Table
from tabtransformer.table.values import ValueType, as_numbers, as_series, written_text

COLUMNS_AT_ONCE = 50
LEAST_ID_ROWS = 100


@dataclass(frozen=True)
class ColumnStats:
    type: str
    distinct: int | None = None  # None for nested values, as is `missing`
    missing: int | None = None
    like_an_id: bool = False  # text or whole numbers, none of which repeats


def column_stats(table: Table) -> dict[str, ColumnStats]:
    """Describe the rows of `table.sample()`."""
    pieces, held = table.sample(), {name: c.value_types.keys() for name, c in table.columns.items()}
    types = {name: " and ".join(own) or "empty" for name, own in held.items()}
    found = {name: ColumnStats(types[name]) for name in held}
    flat = [name for name in held if ValueType.NESTED not in held[name]]
    for start in range(0, len(flat), COLUMNS_AT_ONCE):
        parts: dict[str, list[pl.Series]] = {n: [] for n in flat[start : start + COLUMNS_AT_ONCE]}
        for batch in read_sample(pieces, list(parts)):
            for name in parts:
                if held[name] & {ValueType.TEXT, ValueType.BOOLEAN}:
                    text = written_text(batch, name)
                    parts[name].append(text.hash().set(text.is_null(), None))
                else:
                    numbers = as_numbers(as_series(batch[name]), name)
                    parts[name].append(pl.Series(numbers, nan_to_null=True))
        for name, series in parts.items():
            cells = pl.concat(series)
            filled = cells.drop_nulls()
            distinct = filled.n_unique()
            may_name = held[name] in ({ValueType.TEXT}, {ValueType.NUMBER})
            is_whole = may_name and bool((filled % 1 == 0).all())
            like_an_id = is_whole and LEAST_ID_ROWS <= distinct == len(filled)
            found[name] = ColumnStats(types[name], distinct, cells.null_count(), like_an_id)
    return found
