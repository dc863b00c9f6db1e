"""Measure how far the product's statements hold, and rewrite the pages' tables."""

import argparse
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.pages import ROOT, markdown, with_tables
from benchmarks.trust import (
    amounts,
    classes,
    drift,
    explanations,
    groups,
    intervals,
    later_rows,
    noise,
    refusals,
    thresholds,
    verdicts,
)
from benchmarks.trust.tables import Tables

PAGES = ROOT / "docs/reference/trust.md", ROOT / "benchmarks/trust/README.md"
STUDIES = {
    "auc": intervals.auc,
    "values": intervals.values,
    "noise": noise.noise,
    "probabilities": intervals.probabilities,
    "segments": amounts.segments,
    "skewed": amounts.skewed,
    "generated-classes": classes.generated_classes,
    "real-classes": classes.real_classes,
    "winners": verdicts.winners,
    "groups": groups.groups,
    "refusals": refusals.refusals,
    "recall": thresholds.recall,
    "explanations": explanations.explanations,
    "drift": drift.drift,
    "far": drift.far,
    "later-rows": later_rows.later_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make trust ARGS=...", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as for `make accuracy`")
    parser.add_argument("--work", type=Path, default=Path("runs/accuracy"), help="for backbones")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--trial", action="store_true", help="use validation rows, and only print")
    options = parser.parse_args()
    tables = Tables(options.data, options.work, "validation" if options.trial else "test")
    torch.set_num_threads(1)
    for name in options.studies:
        with threadpool_limits(1):
            header, *rows = STUDIES[name](tables)
        print(table := markdown(header, rows), end="\n\n", flush=True)
        if not options.trial:
            for page in PAGES:
                page.write_text(with_tables(page.read_text(), {name: table}))


if __name__ == "__main__":
    main()
