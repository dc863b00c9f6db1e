"""The commands that send jobs to a Ray cluster and look after them."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tabtransformer import __version__
from tabtransformer.cli import scoring
from tabtransformer.cli.arguments import Count, Overrides, PipelineFile, Random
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
        Literal["run", "vocab", "pretrain", "select", "finetune", "report"],
        typer.Option(help="One stage, or `run` for all."),
    ] = "run",
    wait: Wait = True,
    count: Count = 0,
    random: Random = 0,
    output: Annotated[str | None, typer.Option(help="The file that `select` writes.")] = None,
) -> None:
    """Run a pipeline on a Ray cluster, follow its log, and exit with its status."""
    from tabtransformer.pipeline.config_file import load_pipeline

    pipeline = load_pipeline(file, overrides or ())
    from tabtransformer.cluster.jobs import Jobs
    from tabtransformer.pipeline import submit

    if (stage == "select") != bool(output) or (stage == "select") != bool(count + random):
        raise UserError("--stage select goes with --output, and with --count or --random.")
    jobs = Jobs(address)
    if stage == "select":
        job = submit.submit_select(jobs, pipeline, count, random, output or "")
    else:
        job = submit.submit(jobs, pipeline, stage)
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
    image: Annotated[str, typer.Option(help="The CronJob's.")] = f"tabtransformer:{__version__}",
    output: Annotated[Path | None, typer.Option(help="Its file. Default: stdout.")] = None,
) -> None:
    """Fine-tune one backbone version on a Ray cluster, with a job for each budget that needs it."""
    from tabtransformer.pipeline.config_file import load_pipeline

    pipeline = load_pipeline(file, overrides or ())
    from tabtransformer.cli import display
    from tabtransformer.cluster.jobs import Jobs, jobs_address
    from tabtransformer.pipeline import submit as schedule
    from tabtransformer.pipeline.cronjob import manifest, write_manifest

    if cron is not None:
        text = manifest(pipeline, jobs_address(address), cron, image)
        if output:
            write_manifest(str(output), text)
        print(f"Wrote {output}" if output else text.rstrip())
        return
    if output:
        raise UserError("--output names the file for --cron.")
    jobs = Jobs(address)
    scheduled = schedule.schedule(jobs, pipeline)
    if not wait:
        for each in scheduled:
            if each.job:
                print(each.job)
            else:
                _say(f"Budget {each.budget}: up to date")
        return
    with _leaving(jobs, "JOB"):
        schedule.wait_for_all(jobs, scheduled)
    display.print_schedule(scheduled)
    if not all(each.failure for each in scheduled):
        print(f"\nReport: {pipeline.path('report.html')}")
    raise typer.Exit(any(each.failure for each in scheduled))


def status(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: all.")] = None,
    address: Address = None,
) -> None:
    """Show the state of a job, or list the jobs."""
    from tabtransformer.cli import display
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
    try:
        yield
    except KeyboardInterrupt:
        command = shlex.join(["tabtransformer", "stop", job, "--address", jobs.address])
        _say(f"The work goes on. `{command}` ends it.")
        raise


def follow(jobs: "Jobs", job: str) -> None:
    from tabtransformer.cluster.jobs import exit_status, failure

    with _leaving(jobs, job):
        details, its_log = jobs.follow(job, _say)
    for line in its_log.results:
        print(line)
    if exit_status(details) and not its_log.error:
        _say(f"Error: {job} did not finish. {failure(details, its_log)}\nSubmit again to resume.")
    raise typer.Exit(exit_status(details))


@joblog.recording_errors()
def preflight(file: PipelineFile, request: str) -> None:
    from tabtransformer.cluster.joblog import CheckRequest
    from tabtransformer.pipeline.config_file import load_pipeline
    from tabtransformer.pipeline.preflight import preflight

    answer = preflight(load_pipeline(file), CheckRequest.model_validate_json(request))
    joblog.print_answer(answer.model_dump_json())


@joblog.recording_errors()
def job(stage: str, file: PipelineFile) -> None:
    from tabtransformer.cli import display
    from tabtransformer.cluster.joblog import StageAnswer
    from tabtransformer.pipeline import run
    from tabtransformer.pipeline.config_file import load_pipeline
    from tabtransformer.pipeline.preflight import summarise

    outcome = getattr(run, stage)(load_pipeline(file))
    if stage == "vocab":
        joblog.start_results()
        display.print_roles(outcome)
        return
    budgets = {str(result.budget): summarise(result, outcome.store) for result in outcome.results}
    joblog.start_results()
    display.print_outcome(outcome)
    joblog.print_answer(StageAnswer(budgets=budgets).model_dump_json())


@joblog.recording_errors()
def select_job(file: PipelineFile, count: int, random: int, output: str) -> None:
    from tabtransformer.cli import display
    from tabtransformer.pipeline.config_file import load_pipeline
    from tabtransformer.pipeline.select import select

    chosen = select(load_pipeline(file), count, random, output)
    joblog.start_results()
    display.print_round(chosen)


@joblog.recording_errors()
def score_job(folder: str, request: str) -> None:
    from tabtransformer.pipeline.predict import Request, score_files
    from tabtransformer.registry.loading import load_either

    asked = Request.of(**json.loads(request))
    count, unseen = score_files(load_either(folder), asked, on_ray=True)
    scoring.show_unseen(unseen)
    joblog.start_results()
    scoring.show_written(count, asked.output)
