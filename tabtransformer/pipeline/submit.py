"""Sending a pipeline to a cluster: as one job, as a fine-tune job per budget, or as a CronJob."""

import dataclasses
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from tabtransformer.cluster.joblog import Answer, BudgetSummary
from tabtransformer.cluster.jobs import CHECK, Jobs, exit_status, failure
from tabtransformer.errors import INPUT, Failure, JobError, OutageError, UserError
from tabtransformer.pipeline.config import Budget, Pipeline, open_experiment
from tabtransformer.pipeline.config_data import LABELED
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

PIPELINE_FILE = "pipeline.yaml"


def submit(jobs: Jobs, pipeline: Pipeline, stage: str, *arguments: str, run_id: str = "") -> str:
    """Check the pipeline on the cluster, start a job for one stage or all, and return its id."""
    if stage == "run" and not pipeline.pretrains:
        stage = "finetune"
    pipeline, _ = preflight(jobs, pipeline, stage, run_id)
    cpus = pipeline.compute.cpus_per_finetune if stage in ("finetune", "report") else 0
    return start_job(jobs, pipeline, stage, ["job", stage, f"--run-id={run_id}", *arguments], cpus)


@dataclass
class Scheduled:
    """One budget of `schedule`: its job, and how that ended."""

    budget: Budget
    job: str | None = None  # none if the budget is up to date
    summary: BudgetSummary = field(default_factory=BudgetSummary)
    failure: Failure | None = None

    @property
    def outcome(self) -> str:
        return "failed" if self.failure else "done" if self.job else "up to date"


def schedule(jobs: Jobs, pipeline: Pipeline, run_id: str = "") -> list[Scheduled]:
    """Start a job for each budget that lacks a current model, unless one is at work on it."""
    pipeline, plan = preflight(jobs, pipeline, "schedule", run_id)
    log.info("Backbone: %s", plan.backbone)
    at_work = {
        (job.metadata or {}).get("inputs"): job.submission_id
        for job in jobs.all()
        if not job.status.is_terminal()
    }
    scheduled = []
    for budget in pipeline.finetune.budgets:
        if summary := plan.done.get(str(budget)):
            scheduled.append(Scheduled(budget, summary=summary))
            continue
        own = dataclasses.replace(pipeline.finetune, budgets=(budget,), backbone=plan.backbone)
        single = pipeline.model_copy(update={"finetune": own})
        inputs = formats.digest(single.to_yaml(), plan.inputs.get(str(budget), ""))
        cpus = pipeline.compute.cpus_per_finetune
        job = at_work.get(inputs) or start_job(
            jobs, single, f"finetune-{budget}", ["job", "finetune"], cpus, inputs=inputs
        )
        log.info("Budget %s: %s %s", budget, "joined" if inputs in at_work else "submitted", job)
        scheduled.append(Scheduled(budget, job))
    return scheduled


def wait_for_all(jobs: Jobs, scheduled: list[Scheduled]) -> None:
    """Wait for the jobs, and note each outcome at once, since a log is lost with its node."""
    waiting = {each.job: each for each in scheduled if each.job}

    def collect() -> None:
        for job, each in list(waiting.items()):
            if (details := jobs.details(job)).status.is_terminal():
                its_log = jobs.last_log(job)
                done = its_log.answer.done if its_log.answer else {}
                each.summary = done.get(str(each.budget), each.summary)
                if status := exit_status(details):
                    each.failure = Failure.with_status(status, failure(details, its_log))
                log.info("Budget %s: %s", each.budget, details.status.lower())
                del waiting[job]

    while waiting:
        jobs.wait(next(iter(waiting)), collect)
        collect()


def preflight(
    jobs: Jobs, pipeline: Pipeline, purpose: str, run_id: str = ""
) -> tuple[Pipeline, Answer]:
    """Run the checks as a job. Returns the pipeline with the nodes' store, and the answer."""
    refuse_credentials(pipeline)
    command = ["preflight", purpose, f"--run-id={run_id}"]
    if not pipeline.tracking_uri and os.environ.get("MLFLOW_TRACKING_URI"):
        store = open_experiment(pipeline).store  # which the nodes may know by another address
        command += [
            f"--store={store.shown}",
            f"--identity={store.identity(pipeline.experiment_name)}",
        ]
    if not fs.is_remote(pipeline.workdir):
        with suppress(OSError):  # if the cluster then has this folder, the disk is shared
            os.makedirs(pipeline.workdir, exist_ok=True)
    log.info("Checking the pipeline on the cluster at %s.", jobs.address)
    job = start_job(jobs, pipeline, CHECK, command)
    details, its_log = jobs.wait(job), jobs.last_log(job)
    if (status := exit_status(details)) and its_log.error:
        raise JobError(f"Nothing was submitted. {its_log.error}", status)
    if status:
        raise JobError(
            f"The check could not run. {failure(details, its_log)}\nEvery node needs a `python` "
            f"with this package's dependencies. `tabtransformer logs {job}` shows more.",
            status if Failure.with_status(status, "").retry else INPUT,
        )
    if not (answer := its_log.answer):
        raise OutageError(
            f"Nothing was submitted: the check ran, but {jobs.address} did not give its log. "
            "Run the command again."
        )
    for warning in answer.warnings:
        log.warning("%s", warning)
    if uri := answer.tracking_uri:
        pipeline = pipeline.model_copy(update={"tracking_uri": uri})
    return pipeline, answer


def start_job(
    jobs: Jobs, pipeline: Pipeline, title: str, command: list[str], cpus: int = 0, **metadata: str
) -> str:
    """Start `tabtransformer COMMAND` in a folder that has the pipeline's file. Returns its id."""

    def write(folder: Path) -> None:
        (folder / PIPELINE_FILE).write_text(pipeline.to_yaml(), encoding="utf-8")

    name, *arguments = command
    return jobs.ship(pipeline.name, title, [name, PIPELINE_FILE, *arguments], write, cpus, metadata)


def refuse_credentials(pipeline: Pipeline) -> None:
    """Refuse a pipeline that holds a password: anyone on the cluster can read its file."""
    # Other inputs than paths have refused passwords themselves, and may name a user.
    paths: dict[str, Any] = {
        own: pipeline.data.source(own).paths for own in (*LABELED, "unlabeled")
    }
    paths["related"] = {
        name: table.model_copy(update={"path": pipeline.data.related_source(name).paths})
        for name, table in pipeline.data.related.items()
    }
    text = pipeline.model_copy(update={"data": pipeline.data.model_copy(update=paths)}).to_yaml()
    if fs.without_credentials(text) != text:
        raise UserError(
            "A URI in the pipeline holds a user or a password, which the cluster would show. "
            "Nodes take theirs from their own environment: MLFLOW_TRACKING_URI, AWS_* and the like."
        )


SECRET = "tabtransformer"
_MACROS = ("@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly")
_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of the month", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("day of the week", 0, 6, "sun mon tue wed thu fri sat"),
)


def checked(expression: str) -> str:
    """Return a cron expression with single spaces, or refuse one that Kubernetes would."""
    parts = expression.split()
    if len(parts) == 1 and parts[0] in _MACROS:
        return parts[0]
    if len(parts) != len(_FIELDS):
        raise UserError(
            f"--cron takes five fields in quotes, as in '0 3 * * *', not {expression!r}."
        )
    for part, (title, least, most, names) in zip(parts, _FIELDS, strict=True):
        values = {text: n for n in range(least, most + 1) for text in (str(n), f"{n:02}")}
        values |= {name: number for number, name in enumerate(names.split(), least)}
        for item in part.lower().split(","):
            match = re.fullmatch(r"(?:[*?]|(\w+)(?:-(\w+))?)(?:/0*[1-9][0-9]*)?", item)
            ends = [values.get(end, -1) for end in match.groups() if end] if match else [-1]
            if -1 in ends or ends != sorted(ends):
                raise UserError(f"--cron: {part!r} is no {title}, which is {least} to {most}.")
    return " ".join(parts)


class _Dumper(yaml.SafeDumper):
    """Writes a text of several lines as a block."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def manifest(pipeline: Pipeline, address: str, expression: str, image: str, stage: str) -> str:
    """Return a ConfigMap with the pipeline, and a CronJob that schedules or refreshes it."""
    expression = checked(expression)
    refuse_credentials(pipeline)
    if urlsplit(address).hostname in ("localhost", "127.0.0.1", "::1"):
        log.warning(
            "In the CronJob's pod, %s is that pod. Give the head's Service instead, such as "
            "http://tabtransformer-head-svc:8265.",
            address,
        )
    data = pipeline.data
    labeled = [path for own in LABELED for path in data.source(own).paths]
    shards = data.source("unlabeled").paths if stage == "refresh" else ()
    for path in dict.fromkeys((pipeline.workdir, *labeled, *shards, *data.related_paths)):
        if not fs.is_remote(path):
            log.warning("Every Ray node must have %s mounted. An s3:// URI needs no mount.", path)
    stem = re.sub(r"[^a-z0-9]+", "-", pipeline.name.lower())[:43].strip("-")
    title, command = "schedule", ["schedule", f"/pipeline/{PIPELINE_FILE}"]
    if stage == "refresh":
        title, command = stage, ["submit", *command[1:], f"--stage={stage}"]
    name = f"{stem}-{title}"  # a CronJob's name has at most 52 characters
    container = {
        "name": title,
        "image": image,
        "command": ["tabtransformer", *command],
        "args": ["--address", address.replace("$", "$$")],  # Kubernetes would expand $(NAME)
        "envFrom": [{"secretRef": {"name": SECRET}}],
        "volumeMounts": [{"name": "pipeline", "mountPath": "/pipeline"}],
        "resources": {"requests": {"cpu": "250m", "memory": "1Gi"}},
    }
    pod = {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": "pipeline", "configMap": {"name": name}}],
    }
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name},
        "data": {PIPELINE_FILE: pipeline.to_yaml()},
    }
    cron_job = {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": name},
        "spec": {
            "schedule": expression,
            "concurrencyPolicy": "Forbid",
            "jobTemplate": {"spec": {"backoffLimit": 1, "template": {"spec": pod}}},
        },
    }
    return yaml.dump_all([config_map, cron_job], Dumper=_Dumper, sort_keys=False)


def write_manifest(uri: str, text: str) -> None:
    """Write a manifest, replacing only an empty file or an earlier one of the same resources."""
    if fs.info(uri).size and _resources(fs.read(uri)) != _resources(text):
        raise UserError(
            f"{uri} is no earlier manifest of this pipeline, and would be lost. Name another."
        )
    fs.write(uri, text.encode())


def _resources(text: str | bytes) -> list[tuple[str, str]] | None:
    try:
        return [(each["kind"], each["metadata"]["name"]) for each in yaml.safe_load_all(text)]
    except (yaml.YAMLError, KeyError, TypeError):
        return None
