"""Measure the draws that have no result of the present recipe, then rewrite the pages' tables."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.accuracy.measuring import measure, missing
from benchmarks.accuracy.paired import compare
from benchmarks.accuracy.studies import SET_ASIDE, STUDIES
from benchmarks.accuracy.tables import rewrite_pages


def main() -> None:
    parser = argparse.ArgumentParser(prog="make accuracy ARGS=...", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of split.py and tables.json")
    parser.add_argument("--work", type=Path, default=Path("runs/accuracy"), help="for backbones")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--tables", nargs="+", help="measure only these")
    parser.add_argument("--methods", nargs="+", help="measure only these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="tables at once")
    parser.add_argument("--trial", help="score on validation rows, and keep that under this name")
    parser.add_argument("--against", help="an earlier trial, to print the paired difference from")
    options = parser.parse_args()
    if options.trial:  # nothing is tuned on the tables that are set aside
        every = (table for study in STUDIES.values() for table in study.tables)
        options.tables = [table for table in options.tables or every if table not in SET_ASIDE]

    tables = [
        table
        for study in options.studies
        for table in STUDIES[study].tables
        if table in ([table] if options.tables is None else options.tables)
        and missing(options, study, table)
    ]
    if tables and not (options.data and (options.data / "split.py").is_file()):
        sys.exit("Some draws are stale or not measured. Give DATA, the folder of split.py.")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        each = pool.map if options.jobs > 1 else map
        list(each(partial(measure, options), dict.fromkeys(tables)))
    if not options.trial:
        rewrite_pages()
    elif options.against:
        trials = (options.work / "trials" / name for name in (options.trial, options.against))
        print(compare([STUDIES[name] for name in options.studies], *trials))


if __name__ == "__main__":
    main()
