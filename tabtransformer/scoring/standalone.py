"""Scores rows with the exported model in this folder. Needs only numpy and onnxruntime.

    from score import predict, score
    score([{"plan": "pro", "tenure": 12, "signed_up": "2026-01-31"}])

`export` copies this file, so it imports nothing of its package. It is also the encoding's
specification, for a port to another language.
"""

import base64
import json
import math
import os
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?,? ?\+?|(?P<minus>-))?"
    r"(?:(?P<hours>\d{1,3}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])?)?"
)
_ISO_DURATION = re.compile(r"-?P(\d+D|(\d+D)?T(\d+(\.\d+)?[HMS])+)")
_SECONDS = {"D": 86_400, "H": 3600, "M": 60, "S": 1}


def _plain(value: Any) -> Any:
    """Return None for a missing value of Python, numpy or pandas, and Python's types for times."""
    if type(value).__name__ == "NAType" or value is None or value != value:
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    return None if str(value).strip() in ("", "NaN", "nan") else getattr(value, "start_time", value)


def _category(value: Any, longest: int) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    if isinstance(value, Decimal):
        value = re.sub(r"(\.\d+?)0+$", r"\1", format(value, "f"))
    text = unicodedata.normalize("NFC", str(value).strip()).replace("\xa0", " ")
    text = re.sub(r"^(0|-?[1-9]\d*)\.0+$", r"\1", text[:longest])
    return _BOOLEANS.get(text, text)


def _duration(text: str) -> float | None:
    """Return the seconds of a length of time, or of a time of day since midnight."""
    if _ISO_DURATION.fullmatch(text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(.)", text))
        return -seconds if text.startswith("-") else seconds
    if not (clock := _CLOCK.fullmatch(text)) or not (clock["days"] or clock["hours"]):
        return None
    days, hours, minutes = (int(clock[part] or 0) for part in ("days", "hours", "minutes"))
    if clock["half"]:
        hours = hours % 12 + 12 * (clock["half"].lower() == "pm")
    seconds = ((days * 24 + hours) * 60 + minutes) * 60 + float(clock["seconds"] or 0)
    return round(seconds * 1e6) / (-1e6 if clock["minus"] else 1e6)


def _number(value: Any, feature: Mapping[str, Any]) -> float:
    """Times and durations give seconds, in a feature that `takes` them."""
    part, text = feature.get("part"), str(value).strip()
    with suppress(ValueError, TypeError):
        if part is None:
            return float(value)
    seconds = value.total_seconds() if isinstance(value, timedelta) else _duration(text)
    held = "time" if seconds is None else "duration"
    if held not in feature["takes"] or re.fullmatch(r"[\d.]+", text):
        raise ValueError(f"The column {feature['column']!r} cannot hold {text[:40]!r}.")
    if seconds is not None:
        return seconds
    moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    if part in (None, "time"):
        return moment.timestamp()
    return moment.isoweekday() if part == "weekday" else getattr(moment, str(part))


def _embed(text: str, embedder: dict[str, Any]) -> np.ndarray:
    """Return a text's directions, from its distinct words and pairs of words."""
    if "places" not in embedder:
        flat = np.frombuffer(base64.b64decode(embedder["vectors"]), "<f2").astype(np.float64)
        embedder["matrix"] = flat.reshape(len(embedder["terms"]), -1)
        embedder["places"] = {term: place for place, term in enumerate(embedder["terms"])}
    places, vectors = embedder["places"], embedder["matrix"]
    words = re.findall(embedder["word"], unicodedata.normalize("NFKC", text).casefold())
    total, squares = np.zeros(vectors.shape[1]), 0.0
    for term in dict.fromkeys([*words, *map(" ".join, pairwise(words))]):
        if term in places:
            weight, vector = embedder["weights"][places[term]], vectors[places[term]]
        elif " " in term:
            continue
        else:  # a new word counts as its runs of three and four characters
            ends = f"<{term}>"
            grams = ["#" + ends[at : at + n] for n in (3, 4) for at in range(len(ends) - n + 1)]
            known = vectors[[places[gram] for gram in grams if gram in places]]
            weight, vector = embedder["unseen"], known.sum(axis=0) / math.sqrt(len(grams))
        total, squares = total + weight * vector, squares + weight**2
    return total / max(math.sqrt(squares), 1e-9)


def _ids(row: Mapping[str, Any], encoding: Mapping[str, Any]) -> Iterator[int]:
    """A feature with no column is one that the model does not use."""
    directions = {}
    for feature in encoding["features"]:
        column = feature["column"]
        is_absent = column is None or (column in encoding["optional"] and column not in row)
        if is_absent or (value := _plain(row[column])) is None:
            yield encoding["missing"]
        elif "ids" in feature:
            text = _category(value, encoding["longest_category"])
            yield feature["ids"].get(text, encoding["unseen"])
        elif "direction" in feature:
            if "embedder" in feature:
                text = _category(value, encoding["longest_category"])
                directions[column] = _embed(text, feature["embedder"])
            number = directions[column][feature["direction"]]
            yield encoding["first_level"] + bisect_right(feature["cuts"], number)
        elif feature["cuts"] is None or math.isnan(number := _number(value, feature)):
            yield encoding["missing"]
        else:
            yield encoding["first_level"] + bisect_right(feature["cuts"], number)


def encode(rows: Iterable[Mapping[str, Any]], encoding: Mapping[str, Any]) -> np.ndarray:
    """Return the graph's input: (rows, features) ids."""
    ids = [list(_ids(row, encoding)) for row in rows]
    return np.array(ids, dtype=np.int64).reshape(-1, len(encoding["features"]))


@cache
def _load(folder: Path) -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    encoding = json.loads((folder / "encoding.json").read_bytes())
    return onnxruntime.InferenceSession(folder / "model.onnx"), encoding


def score(rows: Iterable[Mapping[str, Any]], folder: Path = Path(__file__).parent) -> np.ndarray:
    """Return probabilities in the order of the encoding's `classes`, values, or embeddings."""
    session, encoding = _load(folder)
    return session.run(None, {"ids": encode(rows, encoding)})[0]


def predict(rows: Iterable[Mapping[str, Any]], folder: Path = Path(__file__).parent) -> list[Any]:
    """Return each row's class, by the model's threshold if it has one; or its value."""
    scores, encoding = score(rows, folder), _load(folder)[1]
    if not (classes := encoding.get("classes")):
        return list(scores.tolist())
    numbers, positive = scores.argmax(axis=1), encoding["positive"]
    if encoding.get("threshold") is not None:
        numbers = np.where(scores[:, positive] >= encoding["threshold"], positive, 1 - positive)
    return [classes[number] for number in numbers]
