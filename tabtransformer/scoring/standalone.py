"""Scores rows with the exported model in this folder. Needs only numpy and onnxruntime.

    from score import predict, score
    score([{"plan": "pro", "tenure": 12, "signed_up": "2026-01-31"}])
    score(data_frame)  # or a dict of columns; much quicker for many rows

`export` copies this file, so it imports nothing of its package. It is also the encoding's
specification, for a port to another language.
"""

import base64
import hashlib
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

_BATCH_ROWS = 1024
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
    """Return the text under which a value is looked up, so that 3, 3.0 and "3" are one."""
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
    """Return a cell as a number. A time or a duration gives seconds, or a calendar part."""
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


def _hash(term: str) -> str:
    return hashlib.sha256(term.encode()).hexdigest()[:16]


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
        if (place := places.get(_hash(term))) is not None:
            weight, vector = embedder["weights"][place], vectors[place]
        elif " " in term:
            continue
        else:  # a new word counts as its runs of three and four characters
            ends = f"<{term}>"
            grams = ["#" + ends[at : at + n] for n in (3, 4) for at in range(len(ends) - n + 1)]
            known = vectors[[places[gram] for gram in map(_hash, grams) if gram in places]]
            weight, vector = embedder["unseen"], known.sum(axis=0) / math.sqrt(len(grams))
        total, squares = total + weight * vector, squares + weight**2
    return total / max(math.sqrt(squares), 1e-9)


def _columns(rows: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return the named columns of a list of dicts, a dict of columns, a data frame or Arrow."""
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        return {name: rows[name] for name in names}
    rows = list(rows)
    return {name: [row[name] for row in rows] for name in names}


def _distinct(cells: Any) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct values, and each cell's place among them."""
    if str(getattr(cells, "dtype", getattr(cells, "type", ""))).lower() in ("float32", "float"):
        cells = np.asarray(cells, np.float32)  # as one of Python's floats, 0.1 would gain digits
    if hasattr(cells, "factorize") and cells.dtype != object:  # pandas
        places, values = cells.factorize(use_na_sentinel=False)
        return list(values), places
    if hasattr(cells, "to_pylist"):  # Arrow
        cells = cells.to_pylist()
    cells = cells.to_list() if hasattr(cells, "to_list") else list(cells)
    # With their types, since 1 and True are equal.
    keys = list(zip(map(type, cells), cells, strict=True))
    place_of = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    return [value for _, value in place_of], np.fromiter(map(place_of.get, keys), int, len(keys))


def _plain_numbers(cells: Any) -> np.ndarray | None:
    if isinstance(cells, list) and not {*map(type, cells)} <= {int, float, type(None)}:
        return None
    numbers = np.array(cells, dtype=float) if isinstance(cells, list) else np.asarray(cells)
    return numbers.astype(float, copy=False) if numbers.dtype.kind in "iuf" else None


def _unmarked(cells: Any, marks: list[str]) -> Any:
    """Return a column with None for what meant missing in the model's own files."""

    def spelled(value: Any) -> Any:
        with suppress(ValueError):
            return float(str(value))
        return str(value).strip()

    if not marks:
        return cells
    (values, places), missing = _distinct(cells), set(map(spelled, marks))
    kept = [None if spelled(value) in missing else value for value in values]
    return [kept[place] for place in places]


def _levels(numbers: np.ndarray, cuts: list[float], encoding: Mapping[str, Any]) -> np.ndarray:
    levels = encoding["first_level"] + np.searchsorted(cuts, numbers, side="right")
    return np.where(np.isnan(numbers), encoding["missing"], levels)


def _ids(columns: Mapping[str, Any], encoding: Mapping[str, Any]) -> Iterator[np.ndarray | int]:
    """Yield each feature's ids. One with no column is a feature that the model does not use."""
    longest, missing = encoding["longest_category"], encoding["missing"]
    distinct = cache(lambda column: _distinct(columns[column]))
    directions = {}
    for feature in encoding["features"]:
        if (column := feature["column"]) is None or feature.get("cuts", ()) is None:
            yield missing
            continue
        is_number = not feature.keys() & {"ids", "direction", "part"}
        if is_number and (numbers := _plain_numbers(columns[column])) is not None:
            yield _levels(numbers, feature["cuts"], encoding)
            continue
        values, places = distinct(column)
        if "direction" not in feature or "embedder" in feature:
            values = list(map(_plain, values))
        if "ids" in feature:
            known, unseen = feature["ids"], encoding["unseen"]
            own = [
                missing if v is None else known.get(_category(v, longest), unseen) for v in values
            ]
            yield np.array(own, dtype=int)[places]
            continue
        if "embedder" in feature:
            texts = (None if v is None else _category(v, longest) for v in values)
            directions[column] = [
                None if t is None else _embed(t, feature["embedder"]) for t in texts
            ]
        if "direction" in feature:
            own = [math.nan if d is None else d[feature["direction"]] for d in directions[column]]
        else:
            own = [math.nan if value is None else _number(value, feature) for value in values]
        yield _levels(np.array(own, dtype=float), feature["cuts"], encoding)[places]


def encode(rows: Any, encoding: Mapping[str, Any]) -> np.ndarray:
    """Return the graph's input: (rows, features) ids."""
    names = dict.fromkeys(f["column"] for f in encoding["features"] if f["column"] is not None)
    columns = _columns(rows, names)
    columns = {name: _unmarked(own, encoding["null_values"]) for name, own in columns.items()}
    ids = np.empty((len(encoding["features"]), len(next(iter(columns.values())))), dtype=np.int64)
    for place, own in enumerate(_ids(columns, encoding)):
        ids[place] = own
    return np.ascontiguousarray(ids.T)


@cache
def _load(folder: Path) -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    encoding = json.loads((folder / "encoding.json").read_bytes())
    return onnxruntime.InferenceSession(folder / "model.onnx"), encoding


def score(rows: Any, folder: Path = Path(__file__).parent) -> np.ndarray:
    """Return probabilities in the order of the encoding's `classes`, values, or embeddings."""
    session, encoding = _load(folder)
    ids = encode(rows, encoding)
    batches = (ids[at : at + _BATCH_ROWS] for at in range(0, max(len(ids), 1), _BATCH_ROWS))
    return np.concatenate([session.run(None, {"ids": batch})[0] for batch in batches])


def predict(rows: Any, folder: Path = Path(__file__).parent) -> list[Any]:
    """Return each row's class, by the model's threshold if it has one; or its value."""
    scores, encoding = score(rows, folder), _load(folder)[1]
    if not (classes := encoding.get("classes")):
        return list(scores.tolist())
    numbers, positive = scores.argmax(axis=1), encoding["positive"]
    if encoding.get("threshold") is not None:
        numbers = np.where(scores[:, positive] >= encoding["threshold"], positive, 1 - positive)
    return [classes[number] for number in numbers]
