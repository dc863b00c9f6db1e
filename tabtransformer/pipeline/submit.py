"""Sending a pipeline to a cluster: as one job, or as one fine-tune job per budget."""

import dataclasses
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from tabtransformer.cluster.joblog import (
    BudgetSummary,
    CheckAnswer,
    CheckRequest,
    StageAnswer,
    StoreIdentity,
)
from tabtransformer.cluster.jobs import CHECK, PIPELINE_FILE, Jobs, exit_status, failure
from tabtransformer.errors import OutageError, UserError
from tabtransformer.pipeline.config import Budget, Pipeline
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

Stage = Literal["run", "vocab", "pretrain", "finetune", "report"]


def refuse_credentials(pipeline: Pipeline) -> None:
    """A pipeline travels as a file that anyone with access to the cluster can read."""
    text = pipeline.to_yaml()
    if fs.without_credentials(text) != text:
        raise UserError(
            "A URI in the pipeline holds a user or a password, which the cluster would show. "
            "Nodes take theirs from their own environment: MLFLOW_TRACKING_URI, AWS_* and the like."
        )


def _own_store(pipeline: Pipeline) -> StoreIdentity | None:
    """Describe the store at MLFLOW_TRACKING_URI, which the nodes may know by another address."""
    if pipeline.tracking_uri or not os.environ.get("MLFLOW_TRACKING_URI"):
        return None
    from tabtransformer.registry.runs import Experiment

    store = Experiment.of(pipeline).store
    return StoreIdentity(uri=store.shown, identity=store.identity(pipeline.experiment_name) or "")


def preflight(jobs: Jobs, pipeline: Pipeline, purpose: str) -> tuple[Pipeline, CheckAnswer]:
    """Return the pipeline with the store that the nodes are to use, and the check's answer."""
    refuse_credentials(pipeline)
    request = CheckRequest(purpose=purpose, store=_own_store(pipeline)).model_dump_json()
    if not fs.is_remote(pipeline.workdir):
        with suppress(OSError):  # if the cluster then has this folder, the disk is shared
            os.makedirs(pipeline.workdir, exist_ok=True)
    log.info("Checking the pipeline on the cluster at %s.", jobs.address)
    job = jobs.start(pipeline, CHECK, ["preflight", PIPELINE_FILE, request])
    details, its_log = jobs.wait(job), jobs.last_log(job)
    if exit_status(details) and not its_log.error:
        raise UserError(
            f"The check could not run. {failure(details, its_log)}\nEvery node needs a `python` "
            f"with this package's dependencies. `tabtransformer logs {job}` shows more."
        )
    if its_log.error:
        raise UserError(f"Nothing was submitted. {its_log.error}")
    if not its_log.has_answer:
        raise OutageError(
            f"Nothing was submitted: the check ran, but {jobs.address} did not give its log. "
            "Run the command again."
        )
    answer = CheckAnswer.model_validate_json(its_log.answer)
    for warning in answer.warnings:
        log.warning("%s", warning)
    if uri := answer.tracking_uri:
        pipeline = pipeline.model_copy(update={"tracking_uri": uri})
    return pipeline, answer


def submit(jobs: Jobs, pipeline: Pipeline, stage: Stage = "run") -> str:
    """Start a job for one stage or for all, and return its id."""
    pipeline, _ = preflight(jobs, pipeline, stage)
    cpus = pipeline.compute.cpus_per_finetune if stage in ("finetune", "report") else 0
    return jobs.start(pipeline, stage, ["job", stage, PIPELINE_FILE], cpus)


def submit_select(jobs: Jobs, pipeline: Pipeline, count: int, random: int, output: str) -> str:
    """Start a job for one round of `select`, and return its id."""
    fs.locate(output)  # or refuses one with credentials
    output = output if fs.is_remote(output) else os.path.abspath(output)
    pipeline, _ = preflight(jobs, pipeline, "select")
    return jobs.start(
        pipeline, "select", ["select-job", PIPELINE_FILE, str(count), str(random), output]
    )


@dataclass
class Scheduled:
    budget: Budget
    job: str | None = None  # none if the budget is up to date
    summary: BudgetSummary = field(default_factory=BudgetSummary)
    failure: str | None = None


def schedule(jobs: Jobs, pipeline: Pipeline) -> list[Scheduled]:
    """Start a job for each budget that lacks a current model, unless one is at work on it."""
    pipeline, answer = preflight(jobs, pipeline, "schedule")
    plan = answer.schedule
    assert plan is not None
    log.info("Backbone: %s", plan.backbone)
    at_work = {
        (job.metadata or {}).get("inputs"): job.submission_id
        for job in jobs.all()
        if not job.status.is_terminal()
    }
    scheduled = []
    for budget in pipeline.finetune.budgets:
        state = plan.budgets[str(budget)]
        if state.summary:
            scheduled.append(Scheduled(budget, summary=state.summary))
            continue
        own = dataclasses.replace(pipeline.finetune, budgets=(budget,), backbone=plan.backbone)
        single = pipeline.model_copy(update={"finetune": own})
        inputs = formats.digest(single.to_yaml(), state.inputs)
        job = at_work.get(inputs) or jobs.start(
            single,
            f"finetune-{budget}",
            ["job", "finetune", PIPELINE_FILE],
            pipeline.compute.cpus_per_finetune,
            {"inputs": inputs},
        )
        log.info("Budget %s: %s %s", budget, "joined" if inputs in at_work else "submitted", job)
        scheduled.append(Scheduled(budget, job))
    return scheduled


def wait_for_all(jobs: Jobs, scheduled: list[Scheduled]) -> None:
    """Fill in each outcome as its job ends: a log lasts only as long as its node."""
    waiting = {each.job: each for each in scheduled if each.job}

    def collect() -> None:
        for job, each in list(waiting.items()):
            if (details := jobs.details(job)).status.is_terminal():
                its_log = jobs.last_log(job)
                answer = StageAnswer.model_validate_json(its_log.answer)
                each.summary = answer.budgets.get(str(each.budget), each.summary)
                each.failure = failure(details, its_log) if exit_status(details) else None
                log.info("Budget %s: %s", each.budget, details.status.lower())
                del waiting[job]

    while waiting:
        jobs.wait(next(iter(waiting)), collect)
        collect()
