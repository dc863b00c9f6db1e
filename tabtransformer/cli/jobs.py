"""The commands that send jobs to a Ray cluster and look after them."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tabtransformer import __version__
from tabtransformer.cli import display
from tabtransformer.cli.arguments import Count, Newest, Overrides, PipelineFile, PoolRows, Random
from tabtransformer.cli.stages import load, run_stage
from tabtransformer.cluster import joblog, process
from tabtransformer.errors import UserError

if TYPE_CHECKING:
    from tabtransformer.cluster.jobs import Jobs

Address = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The Ray dashboard. Default: RAY_API_SERVER_ADDRESS, else RAY_ADDRESS."
    ),
]
Wait = Annotated[bool, typer.Option(help="Wait for the end, or print the job ids and return.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="An id from `submit` or `schedule`.")]


def submit(
    file: PipelineFile,
    overrides: Overrides = None,
    address: Address = None,
    stage: Annotated[
        Literal["run", "refresh", "vocab", "pretrain", "select", "finetune", "report"],
        typer.Option(help="One stage, `run` for all, or `refresh` for what is new."),
    ] = "run",
    wait: Wait = True,
    count: Count = 0,
    random: Random = 0,
    pool: PoolRows = None,
    newest: Newest = False,
    output: Annotated[str | None, typer.Option(help="The file that `select` writes.")] = None,
) -> None:
    """Run a pipeline on a Ray cluster, follow its log, and exit with its status."""
    pipeline = load(file, overrides)
    from tabtransformer.cluster.jobs import Jobs
    from tabtransformer.pipeline import submit
    from tabtransformer.storage import fs

    if (stage == "select") != bool(output) or (stage == "select") != bool(count + random):
        raise UserError("--stage select goes with --output, and with --count or --random.")
    if (pool or newest) and stage != "select":
        raise UserError(f"{'--pool' if pool else '--newest'} goes with --stage select.")
    jobs, of_select = Jobs(address), []
    if output:
        _, path = fs.locate(output)  # or refuses one with credentials
        output = output if fs.is_remote(output) else path
        of_select = [f"--count={count}", f"--random={random}", f"--output={output}"]
        of_select += [f"--pool={pool}"] if pool else []
        of_select += ["--newest"] if newest else []
    job = submit.submit(jobs, pipeline, stage, *of_select)
    if wait:
        _say(f"Submitted {job}.")
        follow(jobs, job)
    else:
        print(job)


def schedule(
    file: PipelineFile,
    overrides: Overrides = None,
    address: Address = None,
    wait: Wait = True,
    cron: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Submit nothing: write a Kubernetes CronJob that does."),
    ] = None,
    stage: Annotated[
        Literal["finetune", "refresh"],
        typer.Option(help="With --cron, `refresh` also pretrains on new rows."),
    ] = "finetune",
    image: Annotated[str, typer.Option(help="The CronJob's.")] = f"tabtransformer:{__version__}",
    output: Annotated[Path | None, typer.Option(help="Its file. Default: stdout.")] = None,
) -> None:
    """Fine-tune one backbone version on a Ray cluster, with a job for each budget that needs it."""
    pipeline = load(file, overrides)
    from tabtransformer.cluster.jobs import Jobs, jobs_address
    from tabtransformer.pipeline import submit
    from tabtransformer.pipeline.submit import manifest, write_manifest

    if cron is not None:
        text = manifest(pipeline, jobs_address(address), cron, image, stage)
        if output:
            write_manifest(str(output), text)
        print(f"Wrote {output}" if output else text.rstrip())
        return
    if output:
        raise UserError("--output names the file for --cron.")
    if stage == "refresh":
        raise UserError("To refresh once, use `submit --stage refresh`. To repeat it, give --cron.")
    jobs = Jobs(address)
    scheduled = submit.schedule(jobs, pipeline)
    if not wait:
        for each in scheduled:
            if each.job:
                print(each.job)
            else:
                _say(f"Budget {each.budget}: up to date")
        return
    with _leaving(jobs, "JOB"):
        submit.wait_for_all(jobs, scheduled)
    display.print_schedule(scheduled)
    if not all(each.failure for each in scheduled):
        print(f"\nReport: {pipeline.path('report.html')}")
    raise typer.Exit(any(each.failure for each in scheduled))


def status(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: all.")] = None,
    address: Address = None,
) -> None:
    """Show the state of a job, or list the jobs."""
    from tabtransformer.cluster.jobs import Jobs, exit_status, failure

    def when(milliseconds: int | None) -> str:
        return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%F %T}" if milliseconds else ""

    jobs = Jobs(address)
    found = [jobs.details(job)] if job else jobs.all()
    rows = [(j.submission_id or "", j.status, when(j.start_time), when(j.end_time)) for j in found]
    display.print_table(("Job", "Status", "Started (UTC)", "Ended"), rows, range(0))
    if job and exit_status(found[0]):
        print(f"\n{failure(found[0], jobs.last_log(job))}")


def logs(
    job: JobId,
    address: Address = None,
    to_end: Annotated[bool, typer.Option("--follow", help="To its end, as `submit` does.")] = False,
) -> None:
    """Show a job's log."""
    from tabtransformer.cluster.jobs import Jobs

    jobs = Jobs(address)
    if to_end:
        follow(jobs, job)
    else:
        so_far = jobs.log(job)
        if lines := [*so_far.progress, *so_far.results]:
            print(*lines, sep="\n")
        else:
            _say(f"{job} is {jobs.details(job).status}, and has logged nothing. --follow waits.")


def stop(job: JobId, address: Address = None) -> None:
    """Stop a job. Pretraining saves a checkpoint first, and resumes when it is submitted again."""
    from tabtransformer.cluster.jobs import Jobs

    print(f"{job}: {Jobs(address).stop(job).status}")


def _say(text: str) -> None:
    process.stderr.print(text, soft_wrap=True)


@contextmanager
def _leaving(jobs: "Jobs", job: str) -> Iterator[None]:
    """On Ctrl-C, say that the job goes on, and how to stop it."""
    try:
        yield
    except KeyboardInterrupt:
        command = shlex.join(["tabtransformer", "stop", job, "--address", jobs.address])
        _say(f"The work goes on. `{command}` ends it.")
        raise


def follow(jobs: "Jobs", job: str) -> None:
    """Show a job's log until it ends, and exit with its status."""
    from tabtransformer.cluster.jobs import exit_status, failure

    with _leaving(jobs, job):
        details, its_log = jobs.follow(job, _say)
    for line in its_log.results:
        print(line)
    if exit_status(details) and not its_log.error:
        _say(f"Error: {job} did not finish. {failure(details, its_log)}\nSubmit again to resume.")
    raise typer.Exit(exit_status(details))


# The hidden commands that a job runs on the cluster


@joblog.recording_errors()
def preflight(file: PipelineFile, purpose: str, store: str = "", identity: str = "") -> None:
    from tabtransformer.pipeline.preflight import preflight

    joblog.print_answer(preflight(load(file), purpose, store, identity))


@joblog.recording_errors()
def job(
    file: PipelineFile,
    stage: str,
    count: int = 0,
    random: int = 0,
    output: str = "",
    pool: int | None = None,
    newest: bool = False,
) -> None:
    from tabtransformer.pipeline import run, select

    if stage == "select":
        chosen = select.select(load(file), count, random, output, pool, newest)
        joblog.start_results()
        display.print_round(chosen)
    elif stage == "vocab":
        vocabulary = run.vocab(load(file))
        joblog.start_results()
        display.print_roles(vocabulary)
    else:
        outcome = run_stage(stage, load(file))
        done = {str(each.budget): run.summarise(each, outcome.store) for each in outcome.results}
        joblog.start_results()
        display.print_outcome(outcome)
        joblog.print_answer(joblog.Answer(done=done))
