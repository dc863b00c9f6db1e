"""Measure the draws that have no result of the present recipe, then rewrite docs/accuracy.md."""

import argparse
import sys
from itertools import product
from pathlib import Path

from benchmarks.accuracy.splits import Split
from benchmarks.accuracy.studies import STUDIES, Draw
from benchmarks.accuracy.tables import rewrite_page


def main() -> None:
    parser = argparse.ArgumentParser(prog="make accuracy ARGS=...", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of split.py and tables.json")
    parser.add_argument("--work", type=Path, default=Path("runs/accuracy"), help="for backbones")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--tables", nargs="+", help="measure only these")
    options = parser.parse_args()

    missing = [
        (study, table, budget, number, path)
        for study in map(STUDIES.__getitem__, options.studies)
        for table, budget in product(study.tables, study.budgets)
        for number, path in study.files(table, budget)
        if not study.read(path) and table in (options.tables or study.tables)
    ]
    if missing and not (options.data and (options.data / "split.py").is_file()):
        sys.exit(
            f"{len(missing)} draws are stale or not measured. Give DATA, the folder of split.py."
        )
    for study, table, budget, number, path in missing:
        if not study.read(path):  # another process may share the work
            print(f"{study.name}: {table}, {budget} labels, draw {number}", file=sys.stderr)
            scores = study.measure(Draw(Split(table, options.data, options.work), budget, number))
            study.write(path, scores)
    rewrite_page()


if __name__ == "__main__":
    main()
