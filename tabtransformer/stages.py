"""A pipeline's stages as functions. Each returns the dict that its command prints with `--json`.

They take the path of a pipeline file, and overrides either as `{"pretrain.steps": 500}` or as
`["pretrain.steps=500"]`. A failure that a retry may cure raises `errors.TemporaryError`, and a
mistake in the input any other `errors.UserError`.

`run_id` is what results.json calls the run; by default, a new name. `show` is for the command line.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tabtransformer.cluster import process
from tabtransformer.errors import Failure, TemporaryError, UserError
from tabtransformer.storage.formats import plain

if TYPE_CHECKING:  # a mistake in the file shows before torch and Ray load
    from tabtransformer.pipeline.config import Pipeline

__all__ = ["finetune", "pretrain", "refresh", "report", "run", "select", "vocab"]

File = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str] | None
Result = dict[str, Any]
Show = Callable[[Any], None] | None  # takes what the stage itself returns


def run(
    file: File, overrides: Overrides = None, *, run_id: str | None = None, show: Show = None
) -> Result:
    """Run every stage that the pipeline has. Finished ones are skipped, and pretraining resumes."""
    return _registering("run", file, overrides, run_id, show)


def refresh(
    file: File, overrides: Overrides = None, *, run_id: str | None = None, show: Show = None
) -> Result:
    """Take in new rows and labels: pretrain on, refit, choose the champion and report."""
    return _registering("refresh", file, overrides, run_id, show)


def pretrain(file: File, overrides: Overrides = None, *, show: Show = None) -> Result:
    """Pretrain and register NAME-backbone, building the vocabulary if need be."""
    return _registering("pretrain", file, overrides, None, show)


def finetune(
    file: File, overrides: Overrides = None, *, run_id: str | None = None, show: Show = None
) -> Result:
    """Fine-tune a registered backbone, register NAME-BUDGET for each budget, and report."""
    return _registering("finetune", file, overrides, run_id, show)


def report(
    file: File, overrides: Overrides = None, *, run_id: str | None = None, show: Show = None
) -> Result:
    """Compare the registered models with the baselines, into results.json and report.html."""
    return _registering("report", file, overrides, run_id, show)


def vocab(file: File, overrides: Overrides = None, *, show: Show = None) -> Result:
    """Build the vocabulary, and give each column's role."""
    with _opened("vocab", file, overrides) as (pipeline, result):
        from tabtransformer.pipeline import run, summary

        vocabulary = run.vocab(pipeline)
        result |= summary.of_vocabulary(pipeline, vocabulary)
    return _ended(result, vocabulary, show)


def select(
    file: File,
    overrides: Overrides = None,
    *,
    output: File,
    count: int = 0,
    random: int = 0,
    pool: int | None = None,
    newest: bool = False,
    show: Show = None,
) -> Result:
    """Choose `count` rows to label, draw `random` more, and write them to `output`."""
    if min(count, random) < 0:
        raise UserError("count and random are numbers of rows, and cannot be negative.")
    with _opened("select", file, overrides) as (pipeline, result):
        from tabtransformer.pipeline import select, summary

        chosen = select.select(pipeline, count, random, os.fspath(output), pool, newest)
        result |= summary.of_round(chosen)
    return _ended(result, chosen, show)


def _registering(
    stage: str, file: File, overrides: Overrides, run_id: str | None, show: Show
) -> Result:
    with _opened(stage, file, overrides, run_id) as (pipeline, result):
        from tabtransformer.pipeline import refresh, run, summary

        outcome = getattr(refresh if stage == "refresh" else run, stage)(pipeline)
        result |= summary.of_outcome(pipeline, outcome, every_budget=stage == "report")
    return _ended(result, outcome, show)


@contextmanager
def _opened(
    stage: str, file: File, overrides: Overrides, run_id: str | None = None
) -> Iterator[tuple["Pipeline", Result]]:
    """Yield the pipeline, and a result to fill. Any error but a bug leaves as a UserError."""
    process.keep_to_quota()
    from tabtransformer.pipeline.run_record import REPORTING, new_run_id, recorded

    result: Result = {"ok": True, "command": stage}
    if stage in REPORTING:
        result["run_id"] = run_id = run_id or new_run_id()
    try:
        with (
            process.brief_retries(),
            recorded(stage, run_id or "", os.fspath(file), _as_texts(overrides)) as pipeline,
        ):
            yield pipeline, result
    except Exception as error:
        failure = Failure.of(error)
        kind = TemporaryError if failure.retry else UserError
        if failure.kind == "bug" or isinstance(error, kind):
            raise
        raise kind(failure.message) from error


def _ended(result: Result, outcome: Any, show: Show) -> Result:
    if show:
        show(outcome)
    return dict(plain(result))


def _as_texts(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides or ())
    values = {key: plain(_with_null_keys(own)) for key, own in overrides.items()}
    return [f"{key}={json.dumps(own, ensure_ascii=False)}" for key, own in values.items()]


def _with_null_keys(value: Any) -> Any:
    """Spell the key None, which is a hint's missing cell, as "". Else it would be a word."""
    if not isinstance(value, Mapping):
        return value
    return {"" if key is None else key: _with_null_keys(own) for key, own in value.items()}
