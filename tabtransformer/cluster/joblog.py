"""What a job tells its client through its log, which is the one way back from a cluster.

It holds text for the user, and records for the client: lines that start with a tag.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel

from tabtransformer.errors import REPORTED


class StoreIdentity(BaseModel):
    """The client's MLflow store, which the nodes may know by another address."""

    uri: str
    identity: str


class CheckRequest(BaseModel):
    purpose: str  # a stage, or `schedule`
    store: StoreIdentity | None


class BudgetSummary(BaseModel):
    """A budget's line in the table of `schedule`."""

    model: str = ""
    score: str = ""
    champion: str = ""


class BudgetState(BaseModel):
    inputs: str = ""
    summary: BudgetSummary | None = None  # None if it needs a job


class SchedulePlan(BaseModel):
    backbone: str  # pinned to one version
    budgets: dict[str, BudgetState]


class CheckAnswer(BaseModel):
    tracking_uri: str | None  # the nodes' address for the client's store
    warnings: list[str] = []
    schedule: SchedulePlan | None = None


class StageAnswer(BaseModel):
    budgets: dict[str, BudgetSummary] = {}


Record = Literal["results", "answer", "error"]
_RECORD = re.compile(r"tabtransformer-(results|answer|error) (.*)")
_FROM_RAY = re.compile(r"Running entrypoint for job |.*-- Runtime env is setting up")


def _print_record(kind: Record, text: str) -> None:
    print(f"tabtransformer-{kind} {json.dumps(text)}", flush=True)


def start_results() -> None:
    """What follows belongs on the client's stdout, and what came before on its stderr."""
    _print_record("results", "")


def print_answer(answer_json: str) -> None:
    _print_record("answer", answer_json)


@contextmanager
def recording_errors() -> Iterator[None]:
    try:
        yield
    except REPORTED as error:
        _print_record("error", str(error))
        raise


@dataclass(frozen=True)
class JobLog:
    progress: list[str]
    results: list[str]
    answer: str  # the JSON of one of `job_messages`
    error: str | None  # the message that the job ended with

    @property
    def has_answer(self) -> bool:
        return self.answer != "{}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """A last line that is still being written is left out."""
        progress: list[str] = []
        results: list[str] = []
        records: dict[str, str] = {}
        for line in text.split("\n")[:-1]:
            if record := _RECORD.fullmatch(line):
                records[record[1]] = json.loads(record[2])
            elif not _FROM_RAY.match(line):
                (results if "results" in records else progress).append(line)
        return cls(progress, results, records.get("answer", "{}"), records.get("error"))
