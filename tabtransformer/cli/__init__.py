"""The command line. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any, NoReturn

import typer

from tabtransformer import __version__
from tabtransformer.cli import answer, benchmark, init, jobs, models, prune, scoring, stages
from tabtransformer.cli.arguments import Command, UsageError
from tabtransformer.cluster import process
from tabtransformer.errors import BUG, INTERRUPTED, USAGE, Failure, JobError

_EPILOG = f"With {answer.FLAG}, stdout gets one JSON object: the results, or the error."

app = typer.Typer(
    epilog=_EPILOG,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(init.init, stages.run, stages.refresh, stages.vocab, stages.pretrain),
    *(stages.select, stages.finetune, stages.report),
    *(jobs.submit, jobs.schedule, jobs.status, jobs.logs, jobs.stop),
    *(models.models, models.pull, models.promote, prune.prune),
    *(scoring.predict, scoring.evaluate, scoring.embed, models.export),
    *(scoring.impute, scoring.audit),
    benchmark.benchmark,
):
    app.command(cls=Command, epilog=_EPILOG)(command)
for command in (jobs.preflight, jobs.job, scoring.score_job):
    app.command(hidden=True)(command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Pretrain a TabTransformer on unlabeled rows, then fine-tune it on a few labels."""
    if version:
        print(__version__)
        answer.answer(version=__version__)
        raise typer.Exit
    process.keep_to_quota()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command, and turn a failure into one message and the exit status of its kind."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    flags = given[: given.index("--")] if "--" in given else given
    wants_json = answer.FLAG in flags
    given = [each for each in flags if each != answer.FLAG] + given[len(flags) :]
    process.show_logs()
    # Otherwise the collector spends seconds on torch's and MLflow's modules, loading and leaving.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    answer.forget()
    # A signal that comes once the command has ended must not cut its answer short.
    with process.handling(signal.SIGTERM, _ignore), process.handling(signal.SIGINT, _ignore) as own:
        with answer.stdout_reserved() if wants_json else nullcontext():
            failure = _run(given, on_interrupt=own)
        if wants_json:
            print(answer.as_json(failure), flush=True)
    sys.exit(failure.exit_code if failure else 0)


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, child processes do not inherit this."""


def _run(arguments: list[str], on_interrupt: Any) -> Failure | None:
    try:
        with (
            process.handling(signal.SIGTERM, process.terminate),
            process.handling(signal.SIGINT, on_interrupt),
            process.brief_retries(),
        ):
            status = app(arguments, prog_name="tabtransformer", standalone_mode=False)
    except UsageError as error:
        error.show()
        return Failure.with_status(
            USAGE, error.format_message() if arguments else "Give a command."
        )
    except (KeyboardInterrupt, process.Terminated) as error:
        return Failure.of(error)
    except Exception as error:
        failure = Failure.of(error)
        if failure.kind == "bug" and not isinstance(error, JobError):
            traceback.print_exc()
        elif not (isinstance(error, JobError) and error.is_shown):
            process.stderr.print(f"Error: {failure.message}", style="red", soft_wrap=True)
        return failure
    except SystemExit as error:  # a library's, or typer's on a closed pipe
        status = error.code if isinstance(error.code, int) else BUG
    if status == INTERRUPTED:  # typer has caught it
        return Failure.of(KeyboardInterrupt())
    return Failure.with_status(status, f"It ended with status {status}.") if status else None
