"""The results: one sorted CSV, with a line for each method on each draw. And the pages' tables."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.events.sets import BUDGETS, DRAWS, SPECS
from benchmarks.events.studies import METHODS, SIZES
from benchmarks.pages import ROOT, markdown, with_tables
from tabtransformer.storage import fs, locking

PUBLISHED = Path(__file__).with_name("results.csv")
NOT_RUN = "not run"
# Each table by the name that it stands below, with the methods of its columns.
TABLES = {
    "events": {
        "own_row": "Own row only",
        "featuretools": "CatBoost on featuretools",
        "model": "With events",
    },
    "events-unlabeled": {f"unlabeled_{size}": f"{size:,} unlabeled rows" for size in SIZES}
    | {"model": "All", "untrained": "All, with no pretraining"},
    "events-long": {"model": "Wide form", "long": "Long form"},
}


class Key(NamedTuple):
    table: str  # the set
    method: str
    label: str
    budget: int
    draw: int


@cache
def _stamp(method: str) -> str:
    return METHODS[method].stamp()


def keys_of(table: str, method: str) -> Iterator[Key]:
    for label in SPECS[table].labels if table in METHODS[method].sets else ():
        yield from (Key(table, method, label, b, draw) for b in BUDGETS for draw in range(DRAWS))


@dataclass(frozen=True)
class Results:
    path: Path = PUBLISHED

    def _stored(self) -> dict[Key, tuple[str, float]]:
        lines = csv.reader(self.path.read_text().splitlines()[1:] if self.path.exists() else ())
        return {
            Key(table, method, label, int(budget), int(draw)): (stamp, float(auc))
            for table, method, label, budget, draw, stamp, auc in lines
        }

    def current(self) -> set[Key]:
        """Return the draws that the present recipe measured."""
        stored = ((key, own) for key, (own, _) in self._stored().items() if key.method in METHODS)
        return {key for key, stamp in stored if stamp == _stamp(key.method)}

    def write(self, key: Key, auc: float) -> None:
        """Add or replace one line. Several runs may write at once."""
        with locking.hold(f"{self.path}.lock", remove=True):
            results = self._stored() | {key: (_stamp(key.method), round(auc, 5))}
            writer = csv.writer(text := io.StringIO(), lineterminator="\n")
            writer.writerow([*Key._fields, "recipe", "auc"])
            writer.writerows([*each, *results[each]] for each in sorted(results))
            fs.write(str(self.path), text.getvalue().encode())

    def tables(self) -> dict[str, str]:
        """Return each table by its name. A cell has the mean AUC at each budget."""
        found = {key: auc for key, (_, auc) in self._stored().items()}

        def cell(table: str, method: str) -> str:
            keys: Sequence[Key] = list(keys_of(table, method))
            if not keys or not all(key in found for key in keys):
                return NOT_RUN if keys else ""
            means = (mean(found[key] for key in keys if key.budget == b) for b in BUDGETS)
            return " / ".join(f"{100 * each:.1f}" for each in means)

        tables = {}
        for name, titles in TABLES.items():
            rows = ([table, *(cell(table, method) for method in titles)] for table in SPECS)
            shown = (row for row in rows if sum(map(bool, row[1:])) > ("long" in titles))
            tables[name] = markdown(["Set", *titles.values()], shown)
        return tables

    def rewrite_pages(self) -> None:
        tables = self.tables()
        for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))):
            if (text := with_tables(page.read_text(), tables)) != page.read_text():
                page.write_text(text)
                print(f"Rewrote the tables of {page}")
