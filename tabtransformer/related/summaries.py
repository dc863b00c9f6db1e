"""Summaries of a key's events before a cut-off, as columns of the main table.

`events` have KEY, TIME (unless the table has none) and value columns, which are Float64 or String.
`rows` have KEY and CUT_OFF.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import polars as pl

KEY, TIME, CUT_OFF = "_key", "_time", "_cut_off"


@dataclass(frozen=True)
class Output:
    """A column that a related table adds to the main table."""

    # Float32, String, Array(Float32, n), or a looked-up cell, whose role is inferred as any other's
    kind: Literal["number", "category", "mix", "cell"]
    group: str  # the outputs of one source column or measurement share it
    is_token: bool  # the encoders take it; else only the head does


@dataclass(frozen=True)
class Summariser:
    """How one table's events are summarised."""

    name: str
    is_timed: bool
    numbers: list[str]

    @classmethod
    def fit(
        cls,
        name: str,
        rows: pl.DataFrame,
        events: pl.DataFrame,
        *,
        is_dated: bool,
        roles: Mapping[str, str],
    ) -> Self:
        """Fit on a sample of whole keys. `roles` has the user's, by column."""
        numbers = [c for c, held in events.schema.items() if held == pl.Float64 and c != TIME]
        return cls(name, TIME in events.columns, numbers)

    @property
    def columns(self) -> list[str]:
        """The value columns that it reads."""
        return self.numbers

    @property
    def outputs(self) -> dict[str, Output]:
        own = ["count", "recency"] if self.is_timed else ["count"]
        found = {f"{self.name}.{each}": Output("number", self.name, True) for each in own}
        for column in self.numbers:
            group = f"{self.name}.{column}"
            found |= {f"{group}.{each}": Output("number", group, True) for each in ("mean", "last")}
        return found

    def describe(self) -> str:
        return f"{len(self.outputs)} summaries"

    def summarise(self, rows: pl.DataFrame, slices: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """Return the outputs of each row, in order."""
        schema = {KEY: pl.String, TIME: pl.Float64} | dict.fromkeys(self.numbers, pl.Float64)
        timed = (each if self.is_timed else each.with_columns(_time=0.0) for each in slices)
        events = pl.concat([pl.DataFrame(schema=schema), *(e.select(*schema) for e in timed)])
        running = {"count": pl.col(TIME).cum_count()}
        for column in self.numbers:
            cells = pl.when(pl.col(column).is_finite()).then(pl.col(column))
            running[f"{column}.mean"] = cells.fill_null(0).cum_sum() / cells.cum_count()
            running[f"{column}.last"] = cells.forward_fill()
        states = events.sort(TIME, *self.numbers).select(
            KEY, TIME, **{f"{self.name}.{name}": own.over(KEY) for name, own in running.items()}
        )
        found = (
            rows.select(KEY, CUT_OFF)
            .with_row_index("_row")
            .sort(CUT_OFF)
            .join_asof(
                states,
                left_on=CUT_OFF,
                right_on=TIME,
                by=KEY,
                allow_exact_matches=False,
                check_sortedness=False,
            )
            .sort("_row")
            .with_columns(
                (pl.col(CUT_OFF) - pl.col(TIME)).alias(f"{self.name}.recency"),
                pl.col(f"{self.name}.count").fill_null(0),
            )
        )
        return found.select(pl.col(*self.outputs).cast(pl.Float32).fill_nan(None))

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**stored)
