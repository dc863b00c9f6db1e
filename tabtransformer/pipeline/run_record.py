"""The keys `run` and `written_by` of results.json, which tell one run's results from another's.

A run signs the file when it starts and when it ends, and leaves the scores in it as they are. So a
run that was killed stays `running`.
"""

import json
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import yaml

from tabtransformer.errors import REPORTED, Failure, UserError
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.config_file import load_pipeline, settle, with_paths
from tabtransformer.storage import formats, fs, locking

log = logging.getLogger(__name__)

RESULTS, SET_ASIDE = "results.json", "results.earlier.json"
REPORTING = ("run", "refresh", "finetune", "report", "schedule")  # the commands that write it


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class RunRecord:
    """The key `run`. Its times are in UTC."""

    id: str
    command: str
    started: str = field(default_factory=_now)
    status: Literal["running", "succeeded", "failed"] = "running"
    ended: str | None = None
    error: Failure | None = None


_current: ContextVar[RunRecord | None] = ContextVar("run", default=None)


@contextmanager
def recorded(
    stage: str, run_id: str, file: str | Path, overrides: Sequence[str]
) -> Iterator[Pipeline]:
    """Read a pipeline, and keep `run` up to date about a stage that the block runs."""
    record = RunRecord(run_id, stage)
    with failure_recorded(record, file, overrides) as pipeline:
        sign(pipeline, record)
        current = _current.set(record)
        try:
            yield pipeline
        finally:
            _current.reset(current)
    sign(pipeline, replace(record, status="succeeded", ended=_now()))


@contextmanager
def failure_recorded(
    record: RunRecord, file: str | Path, overrides: Sequence[str], is_client: bool = False
) -> Iterator[Pipeline]:
    """Read a pipeline, and record a failure of that or of the block.

    A cluster's client has no access to S3 that we know of, and its jobs outlive a signal to it.
    """
    pipeline = None
    try:
        yield (pipeline := load_pipeline(file, overrides))
    except BaseException as error:
        place = pipeline or _place_of(file, overrides)
        is_signal = not isinstance(error, Exception)
        if place and not (is_client and (is_signal or fs.is_remote(place.workdir))):
            with suppress(*REPORTED):
                sign(place, replace(record, status="failed", ended=_now(), error=Failure.of(error)))
        raise


def write_results(pipeline: Pipeline, results: dict[str, Any]) -> None:
    """Replace the scores in results.json with those of the current run."""
    record = _current.get()
    signature = {"run": formats.plain(record), "written_by": record and record.id}
    with locking.hold(pipeline.lock("results")):
        _write(pipeline, formats.stamp("result") | signature | results)


def unsigned_results(pipeline: Pipeline) -> dict[str, Any] | None:
    """Return results.json without the keys that name a run; None if it is absent or damaged."""
    if not fs.exists(path := pipeline.path(RESULTS)):
        return None
    text = fs.read(path)
    try:
        document = formats.parse(text, "result", path)
    except UserError:
        return None
    return {key: own for key, own in document.items() if key not in ("run", "written_by")}


def sign(pipeline: Pipeline, record: RunRecord) -> None:
    """Put a record into results.json, if that is there and this command is one that writes it."""
    if record.command not in REPORTING or not fs.exists(path := pipeline.path(RESULTS)):
        return
    try:
        with locking.hold(pipeline.lock("results")):
            text = fs.read(path)
            try:
                earlier = formats.parse(text, "result", path)
            except UserError:  # damaged, or a later release's: not ours to edit
                return
            _write(pipeline, {"written_by": None} | earlier | {"run": formats.plain(record)})
    except OSError as error:
        if Failure.of(error).retry and not fs.is_remote(path):  # a full disk still takes a rename
            os.replace(path, pipeline.path(SET_ASIDE))
            log.warning("%s could not be updated, so it is now %s.", path, SET_ASIDE)
        raise


def _write(pipeline: Pipeline, document: dict[str, Any]) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    fs.write(pipeline.path(RESULTS), text.encode(errors="backslashreplace"))


def _place_of(file: str | Path, overrides: Sequence[str]) -> Pipeline | None:
    """Return a pipeline with only the work directory of one that was refused, if that is known."""
    folder = Path(file).parent

    def anchored(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    with suppress(*REPORTED, yaml.YAMLError):
        if isinstance(given := yaml.load(Path(file).read_bytes(), yaml.BaseLoader), dict):
            place = {"name": given.get("name")}
            if given.get("workdir", "") not in ("", "~", "null"):
                place["workdir"] = with_paths(given["workdir"], anchored)
            own = [each for each in overrides if each.startswith(("name=", "workdir="))]
            return settle(place, own, folder, "")
    return None


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}"
