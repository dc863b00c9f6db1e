"""A Kubernetes manifest that runs `schedule` periodically. Writing it contacts nothing."""

import logging
import re
from typing import Any
from urllib.parse import urlsplit

import yaml

from tabtransformer.errors import UserError
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.submit import PIPELINE_FILE, refuse_credentials
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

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


def manifest(pipeline: Pipeline, address: str, expression: str, image: str) -> str:
    """Return a ConfigMap with the pipeline, and a CronJob that schedules it."""
    expression = checked(expression)
    refuse_credentials(pipeline)
    if urlsplit(address).hostname in ("localhost", "127.0.0.1", "::1"):
        log.warning(
            "In the CronJob's pod, %s is that pod. Give the head's Service instead, such as "
            "http://tabtransformer-head-svc:8265.",
            address,
        )
    data = pipeline.data
    for path in (pipeline.workdir, *data.labeled, *data.test, *data.validation):
        if not fs.is_remote(path):
            log.warning("Every Ray node must have %s mounted. An s3:// URI needs no mount.", path)
    stem = re.sub(r"[^a-z0-9]+", "-", pipeline.name.lower())[:43].strip("-")
    name = f"{stem}-schedule"  # a CronJob's name has at most 52 characters
    container = {
        "name": "schedule",
        "image": image,
        "command": ["tabtransformer", "schedule", f"/pipeline/{PIPELINE_FILE}"],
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
