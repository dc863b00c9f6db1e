"""What a job tells its client through its log, which is the one way back from a cluster.

The log holds text for the user, and records for the client: lines that start with a tag.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel

from tabtransformer.errors import Failure

_RECORD = re.compile(r"tabtransformer-(results|answer|error) (.*)")
_FROM_RAY = re.compile(r"Running entrypoint for job |.*-- Runtime env is setting up")


class BudgetSummary(BaseModel):
    """A budget's line in the table that `schedule` prints."""

    model: str = ""
    score: str = ""
    champion: str = ""
    standing: str = ""  # why that is the champion
    scores: dict[str, float | None] = {}


class Answer(BaseModel):
    """What a check or a stage found out on the cluster, for the command that submitted it."""

    tracking_uri: str | None = None  # the nodes' address for the client's MLflow store
    warnings: list[str] = []
    backbone: str = ""  # the URI to fine-tune, pinned to one version
    inputs: dict[str, str] = {}  # the digest of each budget's inputs
    done: dict[str, BudgetSummary] = {}  # the budgets that need no more work
    fields: dict[str, Any] = {}  # what the job's command would print with --json


def _print_record(kind: Literal["results", "answer", "error"], text: str) -> None:
    print(f"tabtransformer-{kind} {json.dumps(text)}", flush=True)


def start_results() -> None:
    """Mark the end of progress, for the client's stderr, and the start of results, for stdout."""
    _print_record("results", "")


def print_answer(answer: Answer) -> None:
    _print_record("answer", answer.model_dump_json())


@contextmanager
def recording_errors() -> Iterator[None]:
    """Record an error's message for the client, and let the error go on."""
    try:
        yield
    except Exception as error:
        _print_record("error", Failure.of(error).message)
        raise


@dataclass(frozen=True)
class JobLog:
    """A job's log so far, taken apart by the client."""

    progress: list[str]
    results: list[str]
    answer: Answer | None
    error: str | None  # the message that the job ended with

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a log, leaving out a last line that is still being written."""
        progress: list[str] = []
        results: list[str] = []
        records: dict[str, str] = {}
        for line in text.split("\n")[:-1]:
            if record := _RECORD.fullmatch(line):
                records[record[1]] = json.loads(record[2])
            elif not _FROM_RAY.match(line):
                (results if "results" in records else progress).append(line)
        answer = Answer.model_validate_json(records["answer"]) if "answer" in records else None
        return cls(progress, results, answer, records.get("error"))
