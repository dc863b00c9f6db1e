"""With --data, measure what has no result of the present recipe. Then rewrite the page's tables."""

import argparse
import sys
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.cleaning import results
from benchmarks.cleaning.studies import stamp, studies
from benchmarks.pages import with_tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cleaning", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that has tables.json and dirty/")
    parser.add_argument("--work", type=Path, default=Path("runs/cleaning"), help="for backbones")
    parser.add_argument("--tables", nargs="+", help="measure only these")
    parser.add_argument("--methods", nargs="+", help="measure only these")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for table, method, study in studies() if options.data else ():
        is_wanted = table in (options.tables or [table]) and method in (options.methods or [method])
        if (
            is_wanted
            and results.read().filter(table=table, method=method, recipe=stamp(method)).is_empty()
        ):
            print(f"{table}, {method}", file=sys.stderr)
            with threadpool_limits(1):
                results.write(table, method, study(options.data, options.work))
    print(*(tables := results.tables()).values(), sep="\n\n")
    results.PAGE.write_text(with_tables(results.PAGE.read_text(), tables))


if __name__ == "__main__":
    main()
