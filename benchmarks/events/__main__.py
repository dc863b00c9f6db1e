"""Measure the draws that have no result of the present recipe, then rewrite the pages' tables."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.events.results import Results, keys_of
from benchmarks.events.sets import SPECS, EventSet, Scored
from benchmarks.events.studies import METHODS


def _measure(options: argparse.Namespace, results: Results, table: str, method: str) -> None:
    measured = results.current()
    missing = [key for key in keys_of(table, method) if key not in measured]
    if missing and not (options.data / "events").is_dir():
        sys.exit("Give as --data the folder that has events/.")
    events = EventSet(table, options.data)
    which: Scored = "validation" if options.trial else "test"
    for key in missing:
        print(
            f"{table}, {method}, {key.label}, {key.budget} labels, draw {key.draw}", file=sys.stderr
        )
        labeled = events.draw(key.label, key.budget, key.draw)
        scored = np.setdiff1d(events.scored(key.label, which), labeled)
        predicted = METHODS[method].predict(events, options.work, key.label, labeled, scored)
        results.write(key, float(roc_auc_score(events.labels(key.label)[scored], predicted)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.events", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that has events/")
    parser.add_argument("--work", type=Path, default=Path("runs/events"), help="for backbones")
    parser.add_argument("--sets", nargs="+", choices=SPECS, default=list(SPECS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--trial", help="score on validation rows, and keep that under this name")
    options = parser.parse_args()
    if options.trial:  # its features are made for the test rows only
        options.methods = [each for each in options.methods if each != "featuretools"]
    results = Results(options.work / f"{options.trial}.csv") if options.trial else Results()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for method in options.methods if options.data else ():
            for table in options.sets:
                _measure(options, results, table, method)
    print(*results.tables().values(), sep="\n\n")
    if not options.trial:
        results.rewrite_pages()


if __name__ == "__main__":
    main()
