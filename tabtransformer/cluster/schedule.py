"""One fine-tune job per budget, side by side, all on one version of the backbone."""

import dataclasses
import logging
from dataclasses import dataclass, field

from tabtransformer.cluster.job_messages import BudgetSummary, StageAnswer
from tabtransformer.cluster.jobs import PIPELINE_FILE, Jobs, exit_status, failure
from tabtransformer.cluster.submit import preflight
from tabtransformer.config.schema import Budget, Pipeline
from tabtransformer.storage import formats

log = logging.getLogger(__name__)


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
