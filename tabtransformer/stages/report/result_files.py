"""The JSON files that hold scores, in the work directory."""

import json
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import TypeAdapter

from tabtransformer.storage import formats, fs

FOLDER = "results"  # a file per budget, and one for the analyses
RESULTS, PAGE = "results.json", "report.html"

Result = TypeVar("Result")


def read_result(path: str, kind: type[Result]) -> Result | None:
    """Return a file as one of the dataclasses of `evaluation.results`; None if it is not there."""
    if not fs.exists(path):
        return None
    return TypeAdapter(kind).validate_python(formats.parse(fs.read(path), "result", path))


def write_result(path: str, result: Any) -> str:
    """Write such a dataclass, and return the file's text."""
    text = json.dumps(formats.stamp("result") | asdict(result), indent=2, ensure_ascii=False) + "\n"
    fs.write(path, text.encode())
    return text
