"""The sets of events: their tables and links, their test rows, and the draws of their labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from tabtransformer.labels.splits import drawn_rows
from tabtransformer.related import Link

BUDGETS, DRAWS = (50, 200), 10
VALIDATION_ROWS = 2000
Scored = Literal["test", "validation"]


@dataclass(frozen=True)
class Spec:
    """A set, as a pipeline file would describe it. A table is in the file of its name."""

    main: str
    key: str
    labels: tuple[str, ...]
    as_of: str | int
    links: Mapping[str, Link]
    files: Mapping[str, str] = field(default_factory=dict)  # of the tables that are named otherwise
    known_until: datetime | None = None  # later rows are neither labeled nor pretrained on


def _one(main: str, key: str, label: str, as_of: str | int, table: str, time: str) -> Spec:
    return Spec(main, key, (label,), as_of, {table: Link.parse(key, time)})


_BY_FLIGHT = {f"departures_by_{by}": by for by in ("origin", "carrier", "tailnum")}
SPECS = {
    "retail": _one("customers", "CustomerID", "churned", "2011-09-10", "purchases", "InvoiceDate"),
    "credit": _one("clients", "client_id", "defaulted", "2005-10-01", "statements", "month"),
    "oulad": _one("enrolments", "enrolment_id", "failed", 101, "submissions", "date_submitted"),
    "icu": _one("stays", "stay_id", "died", 2881, "measurements", "minute"),
    "flights": Spec(
        "flights",
        "flight_id",
        ("late",),
        "judged_at",
        {name: Link.parse(by, "left_at") for name, by in _BY_FLIGHT.items()}
        | {"weather": Link.parse("origin", "time_hour"), "planes": Link.parse("tailnum")},
        files=dict.fromkeys(_BY_FLIGHT, "departures"),
        known_until=datetime(2013, 9, 1, tzinfo=UTC),
    ),
    "journey": Spec(
        "households",
        "household_id",
        ("has_kids", "age_45_plus", "income_75k_plus", "married"),
        "2018-01-02",
        {
            "purchases": Link.parse("household_id", "transaction_timestamp"),
            "products": Link.parse("product_id", of="purchases"),
        },
    ),
}


@dataclass(frozen=True)
class EventSet:
    """One set's rows. Methods give places in `rows`, so that features are made only once.

    Args:
        data: The folder that holds `events/`.
        is_long: The measurements come as a column of names and one of values.
    """

    name: str
    data: Path
    is_long: bool = False

    @property
    def spec(self) -> Spec:
        return SPECS[self.name]

    def _read(self, file: str) -> pl.DataFrame:
        return pl.read_parquet(self.data / "events" / self.name / f"{file}.parquet")

    @cached_property
    def _labeled(self) -> pl.DataFrame:
        return self._read(self.spec.main)

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The main table, with its key and without any label."""
        return self._labeled.drop(self.spec.labels)

    @cached_property
    def tables(self) -> dict[str, pl.DataFrame]:
        """The related tables by name, with any later events left in."""
        found = {name: self._read(self.spec.files.get(name, name)) for name in self.spec.links}
        for name, link in self.spec.links.items() if self.is_long else ():
            found[name] = found[name].unpivot(index=[*link.by, str(link.time)]).drop_nulls()
        return found

    def labels(self, label: str) -> np.ndarray:
        """Return each row's class: 0, 1, or -1 if it has none."""
        return self._labeled[label].fill_null(-1).to_numpy().astype(np.int64)

    @cached_property
    def _is_test(self) -> np.ndarray:
        keys = self._read("test")[self.spec.key]
        return self.rows[self.spec.key].is_in(keys.implode()).to_numpy()

    def unlabeled(self, count: int | None = None) -> np.ndarray:
        """Return the rows to fit features and pretrain on, or so many. None is a test row."""
        is_known = ~self._is_test
        if until := self.spec.known_until:
            is_known &= (self.rows[str(self.spec.as_of)] < until).to_numpy()
        return np.sort(np.random.RandomState(0).permutation(np.flatnonzero(is_known))[:count])

    def draw(self, label: str, budget: int, number: int) -> np.ndarray:
        """Return the labeled rows of a draw, as the product draws them: stratified and nested."""
        labels, pool = self.labels(label), self.unlabeled()
        pool = pool[labels[pool] >= 0]
        return pool[drawn_rows(labels[pool], budget, number)]

    def scored(self, label: str, which: Scored = "test") -> np.ndarray:
        """Return the test rows that have this label, or others. Take a draw out of the others."""
        has_label = self.labels(label) >= 0
        if which == "test":
            return np.flatnonzero(self._is_test & has_label)
        others = np.flatnonzero(~self._is_test & has_label)
        return np.sort(np.random.RandomState(1).permutation(others)[:VALIDATION_ROWS])
