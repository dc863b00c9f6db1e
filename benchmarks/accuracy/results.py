"""The results: one sorted CSV per study, with a line for each method on each draw."""

import csv
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy import recipe
from benchmarks.accuracy.studies import Study
from tabtransformer.evaluation.metrics import Scores
from tabtransformer.storage import fs, locking

PUBLISHED = Path(__file__).parent / "results"
stamp = cache(recipe.stamp)


class Key(NamedTuple):
    table: str
    method: str
    budget: str
    draw: int

    def order(self) -> tuple[str, str, float, int]:
        labels = math.inf if self.budget == "all" else int(self.budget)
        return self.table, self.method, labels, self.draw


class Result(NamedTuple):
    recipe: str  # the stamp of what it was measured with
    scores: Scores


@lru_cache(maxsize=32)
def _from_csv(text: str) -> Mapping[Key, Result]:
    results = {}
    for line in csv.DictReader(io.StringIO(text)):
        key = Key(line.pop("table"), line.pop("method"), line.pop("budget"), int(line.pop("draw")))
        measured_with = line.pop("recipe")
        results[key] = Result(measured_with, {name: float(v) for name, v in line.items() if v})
    return results


def _to_csv(results: Mapping[Key, Result]) -> str:
    metrics = sorted({metric for result in results.values() for metric in result.scores})
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*Key._fields, "recipe", *metrics])
    for key in sorted(results, key=Key.order):
        writer.writerow([*key, results[key].recipe, *map(results[key].scores.get, metrics)])
    return text.getvalue()


@dataclass(frozen=True)
class Results:
    study: Study
    folder: Path = PUBLISHED
    any_recipe: bool = False

    @property
    def path(self) -> Path:
        return self.folder / f"{self.study.name}.csv"

    def _stored(self) -> Mapping[Key, Result]:
        return _from_csv(self.path.read_text() if self.path.exists() else "")

    def _stamp(self, table: str, method: str) -> str:
        return stamp(self.study.methods[method].family, table)

    def _draws(self, table: str, budget: str, method: str) -> list[Scores | None]:
        """Return each draw's scores, or None unless the present recipe measured it."""
        stored, current = self._stored(), self._stamp(table, method)
        draws = (stored.get(Key(table, method, budget, n)) for n in self.study.numbers(budget))
        return [
            draw.scores if draw and (self.any_recipe or draw.recipe == current) else None
            for draw in draws
        ]

    def write(self, table: str, budget: str, number: int, method: str, scores: Scores) -> None:
        """Add or replace one line. Tables are measured at once, so writers take turns."""
        rounded = {metric: round(float(value), 5) for metric, value in scores.items()}
        line = {Key(table, method, budget, number): Result(self._stamp(table, method), rounded)}
        with locking.hold(f"{self.path}.lock", remove=True):
            fs.write(str(self.path), _to_csv({**self._stored(), **line}).encode())

    def values(self, table: str, budget: str, method: str, metric: str) -> list[float]:
        """Return a value per draw; none unless all the draws are measured."""
        draws = self._draws(table, budget, method)
        if not all(draws):
            return []
        return [scores[metric] for scores in draws if scores and metric in scores]

    def missing(self, table: str) -> Iterator[tuple[str, str, int]]:
        """Yield a method, a budget and a draw's number. A method's come together."""
        for name, method in self.study.methods.items():
            for budget in method.budgets or self.study.budgets:
                for number, scores in enumerate(self._draws(table, budget, name)):
                    if not scores:
                        yield name, budget, number
