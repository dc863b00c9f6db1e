"""The result files: one per draw, in which each method's scores carry their recipe's stamp."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.accuracy import recipe
from benchmarks.accuracy.studies import Study
from tabtransformer.evaluation.metrics import Scores
from tabtransformer.storage import fs

PUBLISHED = Path(__file__).parent / "results"
stamp = cache(recipe.stamp)


@dataclass(frozen=True)
class Results:
    study: Study
    folder: Path = PUBLISHED
    any_recipe: bool = False

    def _path(self, table: str, budget: str, number: int) -> Path:
        return self.folder / self.study.name / table / f"{budget}-{number}.json"

    def _stored(self, table: str, budget: str, number: int) -> dict[str, dict[str, float | str]]:
        path = self._path(table, budget, number)
        return json.loads(path.read_text()) if path.exists() else {}

    def read(self, table: str, budget: str, number: int, method: str) -> Scores | None:
        """Return None unless the present recipe measured it."""
        scores = self._stored(table, budget, number).get(method, {})
        measured_by = scores.pop("recipe", None)
        is_current = measured_by == stamp(self.study.methods[method].family, table)
        if is_current or (scores and self.any_recipe):
            return {metric: float(value) for metric, value in scores.items()}
        return None

    def write(self, table: str, budget: str, number: int, method: str, scores: Scores) -> None:
        own = {metric: round(value, 5) for metric, value in scores.items()}
        stamped = {"recipe": stamp(self.study.methods[method].family, table), **own}
        content = json.dumps(self._stored(table, budget, number) | {method: stamped}) + "\n"
        fs.write(str(self._path(table, budget, number)), content.encode())

    def values(self, table: str, budget: str, method: str, metric: str) -> list[float]:
        """Return a value per draw; none unless all the draws are measured."""
        draws = [self.read(table, budget, number, method) for number in self.study.numbers(budget)]
        return (
            [scores[metric] for scores in draws if scores and metric in scores]
            if all(draws)
            else []
        )

    def missing(self, table: str) -> Iterator[tuple[str, str, int]]:
        """Yield a method, a budget and a draw's number. A method's come together."""
        for name, method in self.study.methods.items():
            for budget in method.budgets or self.study.budgets:
                for number in self.study.numbers(budget):
                    if not self.read(table, budget, number, name):
                        yield name, budget, number
