"""`make faults`: inject each fault several times, and print runs survived and steps lost."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.faults.injections import FAULTS, trial
from benchmarks.faults.runs import Broken, Run, write_table
from infra.stack import BUCKET, QUIET, Stack
from tabtransformer.cli.display import print_table
from tabtransformer.config.schema import Pipeline
from tabtransformer.process import signals

SHARDS = f"s3://{BUCKET}/shards"
PIPELINE = Pipeline.model_validate(
    {
        "name": "faults",
        "workdir": "",
        "data": {"unlabeled": SHARDS},
        "pretrain": {"steps": 400, "checkpoint_every": 50, "log_every": 5, "shuffle_rows": 20_000},
        "compute": {"workers": 2},
    }
)


def measure(stack: Stack, names: list[str], times: int, seed: int) -> bool:
    write_table(SHARDS)
    unharmed = Run(stack, PIPELINE, "unharmed")
    unharmed.start()
    reference, rows, all_survived = unharmed.backbone(), [], True
    for name in names:
        lost = []
        for index in range(times):
            run = Run(stack, PIPELINE, f"{name}-{index}")
            try:
                lost.append(trial(run, [FAULTS[name]], f"{seed} {name} {index}", reference))
                print(f"{name} {index + 1}: survived, {lost[-1]} steps lost", file=sys.stderr)
            except Broken as broken:
                print(f"{name} {index + 1}: FAILED: {broken}\n{run.log()}", file=sys.stderr)
                all_survived = False
                for job in run.started:
                    run.jobs.stop(job)
            stack.up()
        rows.append((name, f"{len(lost)} of {times}", ", ".join(map(str, lost))))
    print_table(("Fault", "Runs survived", "Steps lost"), rows, range(1, 3))
    print(f"\nA checkpoint every {PIPELINE.pretrain.checkpoint_every} steps.")
    return all_survived


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="FAULT")
    parser.add_argument("--times", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signals.terminate)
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
