"""Measure the draws that have no result file yet, then rewrite the tables of docs/accuracy.md."""

import argparse
import json
import sys
from itertools import product
from pathlib import Path

from benchmarks.accuracy.splits import Split
from benchmarks.accuracy.studies import STUDIES, Draw
from benchmarks.accuracy.tables import rewrite_page
from tabtransformer.storage import fs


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
        if not path.exists() and table in (options.tables or study.tables)
    ]
    if missing and not (options.data and (options.data / "split.py").is_file()):
        sys.exit(f"{len(missing)} draws are not measured yet. Give DATA, the folder of split.py.")
    for study, table, budget, number, path in missing:
        if not path.exists():  # another process may share the work
            print(f"{study.name}: {table}, {budget} labels, draw {number}", file=sys.stderr)
            scores = study.measure(Draw(Split(table, options.data, options.work), budget, number))
            rounded = {m: {k: round(v, 5) for k, v in s.items()} for m, s in scores.items()}
            fs.write(str(path), (json.dumps(rounded) + "\n").encode())
    rewrite_page()


if __name__ == "__main__":
    main()
