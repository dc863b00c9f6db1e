"""The command line. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tabtransformer import __version__
from tabtransformer.cli import benchmark, init, jobs, models, scoring, stages
from tabtransformer.cli.arguments import Command
from tabtransformer.cluster import process
from tabtransformer.errors import REPORTED

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(init.init, stages.run, stages.refresh, stages.vocab, stages.pretrain),
    *(stages.select, stages.finetune, stages.report),
    *(jobs.submit, jobs.schedule, jobs.status, jobs.logs, jobs.stop),
    *(models.models, models.pull, models.promote),
    *(scoring.predict, scoring.evaluate, scoring.embed, models.export),
    *(scoring.impute, scoring.audit),
    benchmark.benchmark,
):
    app.command(cls=Command)(command)
for command in (jobs.preflight, jobs.job, scoring.score_job):
    app.command(hidden=True)(command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Pretrain a TabTransformer on unlabeled rows, then fine-tune it on a few labels."""
    if version:
        print(__version__)
        raise typer.Exit
    process.keep_to_quota()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and turn a user's mistake into one message and exit status 1."""
    process.show_logs()
    # Otherwise the collector spends seconds on torch's and MLflow's modules, loading and leaving.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # MLflow's own seven retries would take minutes to report a server that is down.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    try:
        with process.handling(signal.SIGTERM, process.terminate):
            app(arguments, prog_name="tabtransformer")
    except REPORTED as error:
        process.stderr.print(f"Error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
