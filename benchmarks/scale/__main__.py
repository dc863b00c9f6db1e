"""`make scale`: the vocabulary against polars, pretraining against its bare step, and scoring."""

import argparse
import re
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import torch

from benchmarks.scale import (
    busy,
    command,
    csv,
    events,
    latency,
    nodes,
    order,
    public,
    race,
    scoring,
    start,
    step,
    tables,
    text,
    whole,
    wide,
    work,
)
from tabtransformer.backbone import timing
from tabtransformer.backbone.timing import Timer
from tabtransformer.cluster.process import local_cores
from tabtransformer.cluster.session import RaySession, embedded_ray
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.evaluation import speed
from tabtransformer.features.builder import Builder
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.in_memory import new_backbone
from tabtransformer.pipeline.vocabulary import count
from tabtransformer.settings import VocabularySettings

CPU = torch.device("cpu")
ON_PUBLIC_TABLES = "public", "whole", "start", "latency"
PARTS = (
    "work",
    "csv",
    "vocabulary",
    "text",
    "events",
    "select",
    "pretraining",
    "order",
    "scoring",
    "cleaning",
    "wide",
    "busy",
    "feed",
    "step",
    "nodes",
    *ON_PUBLIC_TABLES,
)


def build_vocabulary(folder: Path) -> Vocabulary:
    table = scan(Files([str(folder)]))
    builder = Builder.for_table(table, VocabularySettings())
    with tempfile.TemporaryDirectory() as logs, RaySession(logs) as ray:
        return builder.build(count(builder, table, ray))


@contextmanager
def pipeline_of(table: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pipeline.yaml")
        file.write_text(f"name: scale\ntracking_uri: sqlite:///{folder}/mlflow.db\n")
        with file.open("a") as lines:
            lines.write(f"data: {{unlabeled: '{table.absolute()}'}}\n")
        yield file


def vocabulary(named: dict[str, Path]) -> str:
    timer, seconds = Timer(CPU, warm_ups=1, repeats=3), {}
    with embedded_ray(cpus=local_cores() + 2):
        for name, table in named.items():
            ours, theirs = partial(build_vocabulary, table), partial(tables.count_by_hand, table)
            seconds[name] = timer.interleaved({"ours": ours, "polars": theirs}).values()
    rows = []
    for name, table in named.items():
        with pipeline_of(table) as file:
            done, (own, polars) = command.run("vocab", file, weigh_every=0.25), seconds[name]
        times = (f"{own:.1f}", f"{polars:.1f}", f"{own / polars:.2f}", f"{done.seconds:.0f}")
        rows.append([name, *times, f"{done.peak_bytes / 1e9:.2f}"])
    header = (
        "Vocabulary",
        "Ours, s",
        "polars, s",
        "Ours / polars",
        "The whole `vocab` command, s",
        "Peak GB",
    )
    return speed.table(header, rows)


def with_text(folder: Path) -> str:
    rows = []
    for size in (200_000, 2_000_000):
        with pipeline_of(text.write(folder, size)) as file:
            done = command.run("vocab", file, weigh_every=0.25)
        rows.append([f"{size:,} rows", f"{done.seconds:.0f}", f"{done.peak_bytes / 1e9:.2f}"])
    return speed.table(("With a text column", "The `vocab` command, s", "Peak GB"), rows)


def selection(folder: Path) -> str:
    """Time the second round, which scores every row."""
    rows = []
    for size in (100_000, 1_000_000):
        with pipeline_of(table := tables.write(folder, size, 10)) as file:
            labels, backbone = file.with_name("labels"), file.with_name("backbone")
            new_backbone(build_vocabulary(table), None, 0, 0).save(backbone)  # untrained
            given = "data.label=large", f"data.labeled={labels}", f"finetune.backbone={backbone}"
            command.run("select", file, *given, "--count=100", f"--output={labels}/1.parquet")
            first = pl.read_parquet(labels / "1.parquet")
            first.with_columns(large=pl.col("amount_0") > 3).write_parquet(labels / "1.parquet")
            output = f"--output={labels}/2.xlsx"
            done = command.run("select", file, *given, "--count=25", output, weigh_every=1)
        rows.append([f"{size:,} rows", f"{done.seconds:.0f}", f"{done.peak_bytes / 1e9:.2f}"])
    return speed.table(("A round", "The `select` command, s", "Peak GB"), rows)


def pretraining(named: dict[str, Path], overrides: list[str]) -> str:
    rows = []
    for name, table in named.items():
        with pipeline_of(table) as file:
            command.run("vocab", file)
            rate, bare, fixed = race.against_the_bare_step(file, overrides)
            # Weighing a process stalls it, so memory has a run of its own.
            weighed = command.run("pretrain", file, *overrides, "seed=1", weigh_every=2)
        wait = statistics.mean(map(int, re.findall(r"data wait (\d+)%", weighed.log)[1:]))
        rates = (f"{rate:,.0f}", f"{bare:,.0f}", f"{rate / bare:.0%}", f"{wait:.1f}%")
        rows.append([name, *rates, f"{fixed:.0f}", f"{weighed.peak_bytes / 1e9:.2f}"])
    header = (
        "Pretraining",
        "Command, rows/s",
        "Bare step, rows/s",
        "Command / bare step",
        "Data wait",
        "Fixed cost, s",
        "Peak GB",
    )
    return speed.table(header, rows)


def sorted_lake(folder: Path) -> str:
    rows, lakes = [], order.write(folder)
    for seed in order.SEEDS:
        with pipeline_of(lakes[0]) as first, pipeline_of(lakes[1]) as second:
            by_day, shuffled = (order.held_out_losses(file, seed) for file in (first, second))
        losses = (f"{mlm:.3f} / {rtd:.3f}" for mlm, rtd in (by_day, shuffled, by_day / shuffled))
        rows.append([str(seed), *losses])
    return speed.table(("Seed", "Daily shards", "The same rows shuffled", "Ratio"), rows)


def the_feed(named: dict[str, Path]) -> str:
    with embedded_ray(cpus=local_cores()):
        from benchmarks.scale import feed

        rows = [[name, *feed.measure(at, build_vocabulary(at))] for name, at in named.items()]
    return speed.table(feed.HEADER, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make scale ARGS=...", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for pretraining")
    parser.add_argument("--folder", type=Path, default=Path("runs/scale"))
    parser.add_argument("--data", type=Path, help="the tables of `make accuracy`")
    parser.add_argument("--work", type=Path, default=Path("runs/accuracy"), help="for backbones")
    parser.add_argument("--autogluon", type=Path, metavar="PYTHON", help="one that has it")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    options = parser.parse_args()

    def named() -> dict[str, Path]:
        return {
            f"{millions} million rows, {shards:,} shards": tables.write(
                options.folder, millions * 1_000_000, shards
            )
            for millions, shards in ((5, 5), (50, 50), (50, 5000))
        }

    print(f"{timing.hardware(CPU)}. {timing.software()}.\n", flush=True)
    parts = {
        "work": lambda: work.per_row(next(iter(named().values()))),
        "csv": lambda: csv.rates(tables.write(options.folder, csv.ROWS, 1)),
        "vocabulary": lambda: vocabulary(named()),
        "text": lambda: with_text(options.folder),
        "events": lambda: events.growth(options.folder),
        "select": lambda: selection(options.folder),
        "pretraining": lambda: pretraining(named(), options.overrides),
        "order": lambda: sorted_lake(options.folder),
        "scoring": lambda: scoring.growth(next(iter(named().values()))),
        "cleaning": lambda: scoring.cleaning(tables.write(options.folder, 1_000_000, 1)),
        "wide": wide.growth,
        "busy": busy.shares,
        "feed": lambda: the_feed(named()),
        "step": step.by_vocabulary,
        "nodes": lambda: nodes.received(tables.write(options.folder, 5_000_000, 5)),
        "start": lambda: start.commands(options.data, options.work),
        "latency": lambda: latency.beside_catboost(options.data, options.work),
        "public": lambda: public.scoring(options.data, options.work),
        "whole": lambda: whole.beside_others(options.data, options.work, options.autogluon),
    }
    for name in options.only or parts:
        if name in ON_PUBLIC_TABLES and not options.data:
            print(f"Left out {name}, which needs --data.")
        else:
            print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
