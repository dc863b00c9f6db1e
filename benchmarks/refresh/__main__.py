"""Pretrain on eleven months, refresh with the twelfth, and rewrite the table in method.md."""

import argparse
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.pages import ROOT, markdown, with_tables
from benchmarks.refresh.backbones import Months, backbones
from benchmarks.refresh.losses import Losses

PAGE = ROOT / "docs/reference/method.md"
HEADER = "Backbone", "Steps", "MLM, old months", "MLM, new month", "RTD, old", "RTD, new"
TITLES = "Afresh", "Refreshed", "Not refreshed", "New rows only"


def measure(data: Path, work: Path, seed: int) -> str:
    months = Months.read(data)
    found = backbones(months, work, seed)
    rows: list[list[str]] = []
    first: list[float] = []
    reference = Losses(found["Afresh"], months.trained)
    for title in TITLES:
        backbone = found[title]
        assert backbone.vocabulary.names == found["Afresh"].vocabulary.names
        own = Losses(backbone, months.trained) if rows else reference
        losses = [
            loss(held_out, reference).mean()
            for loss in (own.mlm, own.rtd)
            for held_out in months.held_out.values()
        ]
        first = first or losses
        cells = [
            f"{loss:.3f} ({loss / afresh - 1:+.1%})" if rows else f"{loss:.3f}"
            for loss, afresh in zip(losses, first, strict=True)
        ]
        steps = 0 if title == "Not refreshed" else backbone.pretraining["curves"]["mlm_loss"][-1][0]
        rows.append([title, f"{steps:,}", *cells])
    return markdown(HEADER, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refresh", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that has events/")
    parser.add_argument("--work", type=Path, default=Path("runs/refresh"), help="for backbones")
    parser.add_argument("--seed", type=int, default=0, help="any other than 0 rewrites no page")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        print(table := measure(options.data, options.work.absolute(), options.seed))
    if not options.seed:
        PAGE.write_text(with_tables(PAGE.read_text(), {"refresh": table}))


if __name__ == "__main__":
    main()
