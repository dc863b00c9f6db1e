"""The commands that send jobs to a Ray cluster and look after them."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tabtransformer import __version__, stages
from tabtransformer.cli import display
from tabtransformer.cli.answer import answer
from tabtransformer.cli.arguments import (
    Count,
    Newest,
    Overrides,
    PipelineFile,
    PoolRows,
    Random,
    RunId,
)
from tabtransformer.cli.stages import named_run
from tabtransformer.cluster import joblog, process
from tabtransformer.errors import TEMPORARY, JobError, UserError

if TYPE_CHECKING:
    from tabtransformer.cluster.jobs import Jobs
    from tabtransformer.pipeline.config import Pipeline
    from tabtransformer.pipeline.submit import Scheduled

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
    run_id: RunId = None,
) -> None:
    """Run a pipeline on a Ray cluster, follow its log, and exit with its status."""
    from tabtransformer.pipeline.run_record import RunRecord, failure_recorded

    answer(stage=stage)
    record = RunRecord(named_run(run_id), stage)
    with failure_recorded(record, file, overrides or (), is_client=True) as pipeline:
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
        job = submit.submit(jobs, pipeline, stage, *of_select, run_id=record.id)
        answer(job=job)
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
    from tabtransformer.pipeline.config_file import load_pipeline
    from tabtransformer.pipeline.run_record import RunRecord, failure_recorded, new_run_id

    if cron is not None:
        pipeline = load_pipeline(file, overrides or ())
        from tabtransformer.cluster.jobs import jobs_address
        from tabtransformer.pipeline.submit import manifest, write_manifest

        text = manifest(pipeline, jobs_address(address), cron, image, stage)
        if output:
            write_manifest(str(output), text)
        answer(manifest=text, output=output)
        print(f"Wrote {output}" if output else text.rstrip())
        return
    if output:
        raise UserError("--output names the file for --cron.")
    if stage == "refresh":
        raise UserError("To refresh once, use `submit --stage refresh`. To repeat it, give --cron.")
    record = RunRecord(new_run_id(), "schedule")
    with failure_recorded(record, file, overrides or (), is_client=True) as pipeline:
        _schedule(pipeline, address, wait, record.id)


def _schedule(pipeline: "Pipeline", address: str | None, wait: bool, run_id: str) -> None:
    from tabtransformer.cluster.jobs import Jobs
    from tabtransformer.pipeline import submit

    jobs = Jobs(address)
    scheduled = submit.schedule(jobs, pipeline, run_id)
    answer(models=[_budget(each, has_ended=False) for each in scheduled])
    if not wait:
        for each in scheduled:
            if each.job:
                print(each.job)
            else:
                _say(f"Budget {each.budget}: up to date")
        return
    with _leaving(jobs, "JOB"):
        submit.wait_for_all(jobs, scheduled)
    answer(models=[_budget(each, has_ended=True) for each in scheduled])
    display.print_schedule(scheduled)
    failures = {each.budget: each.failure for each in scheduled if each.failure}
    if len(failures) < len(scheduled):
        answer(report=(report := pipeline.path("report.html")))
        print(f"\nReport: {report}")
    if failures:  # a retry is of use only if it may cure them all
        lasting = (each.exit_code for each in failures.values() if not each.retry)
        message = "\n".join(f"Budget {budget}: {own.message}" for budget, own in failures.items())
        raise JobError(message, next(lasting, TEMPORARY), is_shown=True)


def _budget(each: "Scheduled", has_ended: bool) -> dict[str, Any]:
    return {
        "budget": each.budget,
        "outcome": each.outcome if has_ended or not each.job else "submitted",
        "job": each.job,
        "uri": each.summary.model or None,
        "champion": each.summary.champion or None,
        "scores": each.summary.scores,
        "error": each.failure,
    }


def status(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: all.")] = None,
    address: Address = None,
) -> None:
    """Show the state of a job, or list the jobs."""
    from tabtransformer.cluster.jobs import Jobs, exit_status, failure

    def when(milliseconds: int | None) -> datetime | None:
        return datetime.fromtimestamp(milliseconds // 1000, UTC) if milliseconds else None

    jobs, rows, listed = Jobs(address), [], []
    for each in (found := [jobs.details(job)] if job else jobs.all()):
        times = {"started": when(each.start_time), "ended": when(each.end_time)}
        shown = (f"{time:%F %T}" if time else "" for time in times.values())
        rows.append((each.submission_id or "", each.status, *shown))
        code = exit_status(each) if each.status.is_terminal() else None
        about = {"job": each.submission_id, "status": each.status.value, "exit_code": code}
        listed.append(about | {key: time and time.isoformat() for key, time in times.items()})
    display.print_table(("Job", "Status", "Started (UTC)", "Ended"), rows, range(0))
    if job and exit_status(found[0]):
        listed[0]["message"] = message = failure(found[0], jobs.last_log(job))
        print(f"\n{message}")
    answer(jobs=listed)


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
        answer(job=job, log=(lines := [*so_far.progress, *so_far.results]))
        if lines:
            print(*lines, sep="\n")
        else:
            _say(f"{job} is {jobs.details(job).status}, and has logged nothing. --follow waits.")


def stop(job: JobId, address: Address = None) -> None:
    """Stop a job. Pretraining saves a checkpoint first, and resumes when it is submitted again."""
    from tabtransformer.cluster.jobs import Jobs

    answer(job=job, status=(ended := Jobs(address).stop(job).status).value)
    print(f"{job}: {ended}")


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

    answer(job=job)
    with _leaving(jobs, job):
        details, its_log = jobs.follow(job, _say)
    for line in its_log.results:
        print(line)
    if its_log.answer:
        answer(**{key: own for key, own in its_log.answer.fields.items() if key != "command"})
    if not (status := exit_status(details)):
        return
    if its_log.error:
        raise JobError(its_log.error, status, is_shown=True)
    message = f"{job} did not finish. {failure(details, its_log)}\nSubmit again to resume."
    raise JobError(message, status)


# The hidden commands that a job runs on the cluster


@joblog.recording_errors()
def preflight(
    file: PipelineFile, purpose: str, store: str = "", identity: str = "", run_id: str = ""
) -> None:
    from tabtransformer.pipeline.preflight import preflight
    from tabtransformer.pipeline.run_record import RunRecord, failure_recorded, sign

    with failure_recorded(record := RunRecord(run_id, purpose), file, ()) as pipeline:
        found = preflight(pipeline, purpose, store, identity)
        if purpose != "schedule":  # whose jobs are runs of their own
            sign(pipeline, record)
    joblog.print_answer(found)


@joblog.recording_errors()
def job(
    file: PipelineFile,
    stage: str,
    count: int = 0,
    random: int = 0,
    output: str = "",
    pool: int | None = None,
    newest: bool = False,
    run_id: str = "",
) -> None:
    from tabtransformer.pipeline.run import Outcome, summarise
    from tabtransformer.pipeline.run_record import REPORTING

    printers: dict[str, Any] = {"select": display.print_round, "vocab": display.print_roles}
    options: dict[str, Any] = {"run_id": run_id} if stage in REPORTING else {}
    if stage == "select":
        options = {"count": count, "random": random, "pool": pool, "newest": newest}
        options["output"] = output
    done: dict[str, joblog.BudgetSummary] = {}

    def show(outcome: Any) -> None:
        if isinstance(outcome, Outcome):
            done.update({str(r.budget): summarise(r, outcome.store) for r in outcome.results})
        joblog.start_results()
        printers.get(stage, display.print_outcome)(outcome)

    result = getattr(stages, stage)(file, **options, show=show)
    joblog.print_answer(joblog.Answer(done=done, fields=result))
