"""`make faults`: inject each fault several times, and print runs survived and steps lost."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.faults.injections import FAULTS, storm, trial
from benchmarks.faults.runs import Broken, Run, write_table
from infra.stack import BUCKET, QUIET, Stack
from tabtransformer.cli.display import print_table
from tabtransformer.cluster import process
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.scoring.backbone import Backbone

SHARDS = f"s3://{BUCKET}/shards"
STORM, STORM_FAULTS = "storm", 20
STORM_LENGTH: dict[str, Any] = {"steps": 1000, "checkpoint_every": 20, "shuffle_rows": 10**5}
PIPELINE = Pipeline.model_validate(
    {
        "name": "faults",
        "workdir": "",
        "data": {"unlabeled": SHARDS},
        "pretrain": {"steps": 400, "checkpoint_every": 50, "log_every": 5, "shuffle_rows": 20_000},
        "compute": {"workers": 2},
    }
)


def _unharmed(stack: Stack, pipeline: Pipeline, name: str) -> Backbone:
    run = Run(stack, pipeline, name)
    run.start()
    return run.backbone()


def _survives(run: Run, harm: Callable[[Run], int]) -> int | None:
    """Return the steps lost."""
    try:
        lost = harm(run)
        print(f"{run.pipeline.name}: survived, {lost} steps lost", file=sys.stderr)
        return lost
    except Broken as broken:
        print(f"{run.pipeline.name}: FAILED: {broken}\n{run.log()}", file=sys.stderr)
        for job in run.started:
            run.jobs.stop(job)
        return None
    finally:
        run.stack.up()


def measure(stack: Stack, names: list[str], times: int, seed: int) -> bool:
    write_table(SHARDS)
    found: dict[str, list[int | None]] = {}
    if singles := [name for name in names if name != STORM]:
        reference = _unharmed(stack, PIPELINE, "unharmed")
    for name, index in product(singles, range(times)):
        harm = partial(
            trial, faults=[FAULTS[name]], seed=f"{seed} {name} {index}", reference=reference
        )
        found.setdefault(name, []).append(_survives(Run(stack, PIPELINE, f"{name}-{index}"), harm))
    if STORM in names:
        longer = PIPELINE.model_copy(
            update={"pretrain": replace(PIPELINE.pretrain, **STORM_LENGTH)}
        )
        reference = _unharmed(stack, longer, "calm")
        harm = partial(storm, count=STORM_FAULTS, seed=str(seed), reference=reference)
        found[STORM] = [_survives(Run(stack, longer, STORM), harm)]
    rows = []
    for name, each in found.items():
        lost = [str(steps) for steps in each if steps is not None]
        rows.append((name, f"{len(lost)} of {len(each)}", ", ".join(lost)))
    print_table(("Fault", "Runs survived", "Steps lost"), rows, range(1, 3))
    return all(None not in each for each in found.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    names = [*FAULTS, STORM]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FAULT")
    parser.add_argument("--times", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, process.terminate)
    with tempfile.TemporaryDirectory(prefix="tt-faults-") as folder:
        stack = Stack(Path(folder))
        try:
            stack.up()
            for name in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_"))]:
                del os.environ[name]
            os.environ.update(QUIET | stack.environment)
            sys.exit(not measure(stack, options.only, options.times, options.seed))
        finally:
            stack.down()


if __name__ == "__main__":
    main()
