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
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

Json = Mapping[str, Any]  # encoding.json, or one of its features

_BATCH_ROWS = 1024
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?(?:$|,? \+?(?=\d))|(?P<minus>-))?"
    r"(?:(?P<hours>\d{1,3}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"(?: ?(?P<half>[AaPp])[Mm])?)?",
    re.ASCII,
)
_ISO_DURATION = re.compile(r"-?P(\d+D|(\d+D)?T(\d+(\.\d+)?[HMS])+)", re.ASCII)
_MOMENT = re.compile(r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.0+)?(Z|\+00:00)?$")
_SECONDS = {"D": 86_400, "H": 3600, "M": 60, "S": 1}
_SINGLE = str, Real, np.bool_, Decimal, date, time, timedelta, UUID, Enum
_LISTS = list, tuple, Set, np.ndarray


# Finding the columns


def _type_of(cells: Any) -> str:
    return str(getattr(cells, "dtype", getattr(cells, "type", "object"))).lower()


def _python(cells: Any) -> list[Any]:
    """Return any library's column as a list. A float32 stays one, or its 0.1 would gain digits."""
    kind = _type_of(getattr(cells, "categories", cells))
    if hasattr(cells, "to_pylist"):  # Arrow
        cells = cells.to_pylist()
    cells = cells.to_list() if hasattr(cells, "to_list") else list(cells)

    def narrow(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(narrow, cell))
        return np.float32(cell) if isinstance(cell, float) else cell

    return narrow(cells) if re.search(r"\bfloat(32)?\b", kind) else cells


def _fields(name: str, cells: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a column of structs or dicts at any depth, as in `account.spend`."""
    kind, fields = _type_of(cells), {}
    if kind.startswith("struct("):  # polars
        fields = cells.struct.unnest().to_dict()
    elif kind.startswith("struct<"):  # Arrow, which may lie within pandas
        cells = cells.array.__arrow_array__() if hasattr(cells, "iloc") else cells
        fields = dict(zip((each.name for each in cells.type), cells.flatten(), strict=True))
    elif kind == "object" and all(isinstance(c, Mapping) or _is_missing(c) for c in cells):
        objects = [cell if isinstance(cell, Mapping) else {} for cell in cells]
        keys = dict.fromkeys(key for each in objects for key in each)
        fields = {key: [each.get(key) for each in objects] for key in keys}
    for key, own in fields.items():
        yield f"{name}.{key}", own
        yield from _fields(f"{name}.{key}", own)


def _columns(rows: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return the named columns of a list of dicts, a dict of columns, a data frame or Arrow."""
    parents = {name: [name[:at] for at, c in enumerate(name) if c == "."] for name in names}
    structs = {parent for own in parents.values() for parent in own}
    needed = structs.union(names)
    rows = rows.collect() if hasattr(rows, "collect") else rows  # polars' lazy frame
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        keys = getattr(rows, "column_names", getattr(rows, "columns", rows))
        keys = [key for key in keys if str(key) in needed]
    else:
        records = list(rows)
        keys = list({key for row in records for key in row if str(key) in needed})
        keys = keys if records else list(names)
        rows = {key: [row.get(key) for row in records] for key in keys}
    if len(keys) > len({*map(str, keys)}):
        raise ValueError("The rows have more than one column of the same name.")
    held = {str(key): rows[key] for key in keys}
    if len({len(cells) for cells in held.values()}) > 1:
        raise ValueError("The rows have columns of different lengths.")
    for struct in structs & held.keys():
        for name, cells in _fields(struct, held[struct]):
            if name in held and name in names:
                raise ValueError(f"The rows have {name!r} twice, as a column and as a field.")
            held[name] = cells
    for name in (name for name in names if name not in held):
        # The fields of a struct that is always missing are missing too.
        above = (_python(held[parent]) for parent in parents[name] if parent in held)
        empty = [own for own in above if all(_is_missing(c) or _is_empty(c) for c in own)]
        if not empty:
            raise KeyError(f"The rows lack the column {name!r}.")
        held[name] = [None] * len(empty[0])
    return {name: held[name] for name in names}


def _is_empty(cell: Any) -> bool:
    return isinstance(cell, Mapping) and not cell


def _distinct(cells: Any) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct values, and each cell's place among them."""
    if hasattr(cells, "factorize") and not re.search("object|<", _type_of(cells)):  # pandas
        places, values = cells.factorize(use_na_sentinel=False)
        return _python(values), places
    cells = _python(cells)
    keys = list(zip(map(type, cells), cells, strict=True))  # since 1 and True are equal
    with suppress(TypeError):  # lists have no hash
        place_of = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        return [cell for _, cell in place_of], np.fromiter(map(place_of.get, keys), int, len(keys))
    return cells, np.arange(len(cells))


def _plain_numbers(cells: Any) -> np.ndarray | None:
    """Return a column of nothing but numbers as an array, which is much quicker to encode."""
    if isinstance(cells, list):
        is_plain = {*map(type, cells)} <= {int, float, type(None)}
        return np.array(cells, dtype=float) if is_plain else None
    is_plain = bool(re.match(r"u?int(8|16|32|64)|float|double", _type_of(cells)))
    numbers = np.asarray(cells if is_plain else [""])
    return numbers.astype(float, copy=False) if numbers.dtype.kind in "iuf" else None


# One cell


def _refusal(cell: Any, feature: Json) -> ValueError:
    return ValueError(f"The column {feature['column']!r} cannot hold {str(cell)[:40]!r}.")


def _is_missing(cell: Any) -> bool:
    """Say whether a cell is the missing value of Python, numpy or pandas."""
    if isinstance(cell, Real | Decimal | datetime | np.datetime64 | np.timedelta64):
        return bool(cell != cell)
    return cell is None or type(cell).__name__ == "NAType"


def _plain(cell: Any, feature: Json) -> Any:
    """Return a single value in Python's types for times, or None for a missing one."""
    if _is_missing(cell) or _is_empty(cell) or str(cell).strip() in ("", "NaN", "nan"):
        return None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").item()
    if type(cell).__name__ == "MonthDayNano":  # Arrow's interval
        return timedelta(cell.months * 365.2425 / 12 + cell.days, 0, cell.nanoseconds // 1000)
    if not (isinstance(cell, _SINGLE) or type(cell).__name__ in ("Period", "Interval")):
        raise _refusal(cell, feature)
    return str.__str__(cell) if isinstance(cell, str) else getattr(cell, "start_time", cell)


def _category(value: Any, encoding: Json) -> str:
    """Return the text under which a value is looked up, so that 3, 3.0 and "3" are one."""
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    if isinstance(value, timedelta):
        value = value // timedelta(microseconds=1)
    if isinstance(value, datetime):
        value = value.isoformat(" ", "microseconds")
    if isinstance(value, Decimal):
        value = re.sub(r"(\.\d+?)0+$", r"\1", format(value, "f"))
    text = unicodedata.normalize("NFC", str(value).strip()).replace("\xa0", " ")
    text = re.sub(r"^(0|-?[1-9]\d*)\.0+$", r"\1", text[: encoding["longest_category"]])
    return _BOOLEANS.get(text, text)


def _category_id(value: Any, feature: Json, encoding: Json) -> int:
    if value is None:
        return int(encoding["missing"])
    text = _category(value, encoding)
    is_gap = feature["takes_markers"] and _is_marker(text, encoding)
    return int(feature["ids"].get(text, encoding["missing" if is_gap else "unseen"]))


def _is_marker(value: Any, encoding: Json) -> bool:
    """Say whether a value is a word such as NA, which is missing unless it is a known category."""
    return isinstance(value, str) and bool(re.fullmatch(encoding["marker"], value.strip()))


def _float(value: Any) -> float | None:
    """Return a number, or the text of one. Python alone would take 1_000 and any digits."""
    if isinstance(value, str) and ("_" in value or not value.strip().isascii()):
        return None
    with suppress(ValueError, TypeError):
        return float(value)
    return None


def _duration(text: str) -> float | None:
    """Return the seconds of a length of time, or of a time of day since midnight."""
    if _ISO_DURATION.fullmatch(text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(.)", text))
    elif (clock := _CLOCK.fullmatch(text)) and (clock["days"] or clock["hours"]):
        days, hours, minutes = (int(clock[part] or 0) for part in ("days", "hours", "minutes"))
        if clock["half"]:
            hours = hours % 12 + 12 * (clock["half"] in "Pp")
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + float(clock["seconds"] or 0)
    else:
        return None
    is_negative = text.startswith("-") and "day" not in text
    return round(seconds * 1e6) / (-1e6 if is_negative else 1e6)


def _number(value: Any, feature: Json, encoding: Json) -> float:
    """Return a value as a number. A time gives seconds since 1970, and a duration its seconds."""
    if value is None or _is_marker(value, encoding):
        return math.nan
    if (number := _float(value)) is not None:
        if "part" not in feature or math.isnan(number):
            return number
        if encoding["milliseconds"][0] <= number < encoding["milliseconds"][1]:
            return number / 1000
        raise _refusal(value, feature)
    text, takes_any = str(value).strip(), feature["cuts"] is None and "part" not in feature
    seconds = value.total_seconds() if isinstance(value, timedelta) else _duration(text)
    if seconds is not None and "midnight" in feature:
        return float(seconds + feature["midnight"])
    if takes_any or ("time" if seconds is None else "duration") in feature["takes"]:
        if seconds is not None:
            return seconds
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise _refusal(value, feature)


def _part(seconds: float, part: str) -> float:
    """Return a calendar part of a time, in UTC. January and Monday are 1."""
    if part == "time" or math.isnan(seconds):
        return seconds
    cycle = 146_097 * 86_400  # 400 years, after which dates and weekdays repeat
    moment = datetime(1970, 1, 1) + timedelta(seconds=math.floor(seconds) % cycle)
    return moment.isoweekday() if part == "weekday" else getattr(moment, part)


def _list(cell: Any, feature: Json, encoding: Json) -> list[str] | None:
    """Return a list's values as categories, without the missing ones. Text must be JSON."""
    if not isinstance(cell, _LISTS) and _plain(cell, feature) is None:
        return None
    with suppress(ValueError):
        cell = json.loads(cell) if isinstance(cell, str) else cell
    if not isinstance(cell, _LISTS):
        raise _refusal(cell, feature)
    values = (_plain(value, feature) for value in cell)
    texts = (_category(value, encoding) for value in values if value is not None)
    return [_MOMENT.sub(r"\1 \2", text).replace("\x1f", " ") for text in texts]


def _words(text: str, pattern: str) -> list[str]:
    return re.findall(pattern, unicodedata.normalize("NFKC", text).casefold())


def _terms(text: str, embedder: Json) -> list[str]:
    """Return a text's words, and its pairs of neighbouring words."""
    words = _words(text, embedder["word"])
    return [*words, *map(" ".join, pairwise(words))]


def _hash(term: str) -> str:
    return hashlib.sha256(term.encode()).hexdigest()[:16]


def _embed(terms: Iterable[str], embedder: dict[str, Any]) -> np.ndarray:
    """Return the directions of a text or a list, from its distinct terms."""
    if "places" not in embedder:
        flat = np.frombuffer(base64.b64decode(embedder["vectors"]), "<f2").astype(np.float64)
        embedder["matrix"] = flat.reshape(len(embedder["terms"]), -1)
        embedder["places"] = {term: place for place, term in enumerate(embedder["terms"])}
    places, vectors = embedder["places"], embedder["matrix"]
    total, squares = np.zeros(vectors.shape[1]), 0.0
    for term in dict.fromkeys(terms):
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


def _parse(cell: Any, feature: Json, encoding: Json) -> Any:
    """Return what all features of a column share: a number or directions. None is missing."""
    if "list" in feature:
        if (values := _list(cell, feature, encoding)) is None or feature["list"] == "length":
            return None if values is None else len(values)
        return _embed((f" {value}" for value in sorted(values)), feature["embedder"])
    if (value := _plain(cell, feature)) is None or "embedder" not in feature:
        return _number(value, feature, encoding)
    return _embed(_terms(_category(value, encoding), feature["embedder"]), feature["embedder"])


def _term_id(cell: Any, feature: Json, encoding: Json) -> int:
    """Return the id that says whether a text has some words in a row, or a list a value."""
    if "list" in feature:
        values = _list(cell, feature, encoding)
        has = None if values is None else feature["has"] in values
    elif (value := _plain(cell, feature)) is None:
        has = None
    else:
        words = " ".join(_words(_category(value, encoding), feature["word"]))
        has = f" {feature['has']} " in f" {words} "
    return int(encoding["missing"] if has is None else encoding["first_level"] + has)


# From columns to ids, and to scores


def _unmarked(cells: Any, marks: list[str]) -> Any:
    """Return a column with None for what meant missing in the model's own files."""

    def spelled(value: Any) -> Any:
        return text if (number := _float(text := str(value).strip())) is None else number

    if not marks:
        return cells
    (values, places), missing = _distinct(cells), set(map(spelled, marks))
    kept = [None if spelled(value) in missing else value for value in values]
    return [kept[place] for place in places]


def _levels(numbers: np.ndarray, cuts: list[float] | None, encoding: Json) -> np.ndarray:
    """A feature with no `cuts` was always empty, and so takes every number as missing."""
    levels = encoding["first_level"] + np.searchsorted(cuts or [], numbers, side="right")
    return np.where(np.isnan(numbers) | (cuts is None), encoding["missing"], levels)


def _ids(columns: Mapping[str, Any], encoding: Json) -> Iterator[np.ndarray | int]:
    """Yield each feature's ids. One with no column is a feature that the model does not use."""
    distinct, parsed = cache(lambda column: _distinct(columns[column])), {}
    for feature in encoding["features"]:
        if (column := feature["column"]) is None:
            yield encoding["missing"]
            continue
        kind = column, *sorted(feature.keys() & {"ids", "direction", "part", "list", "has"})
        if len(kind) == 1 and (numbers := _plain_numbers(columns[column])) is not None:
            yield _levels(numbers, feature["cuts"], encoding)
            continue
        values, places = distinct(column)
        if "ids" in feature:
            ids = [_category_id(_plain(value, feature), feature, encoding) for value in values]
            yield np.array(ids, dtype=int)[places]
            continue
        if "has" in feature:
            yield np.array([_term_id(value, feature, encoding) for value in values], int)[places]
            continue
        if kind not in parsed:
            parsed[kind] = [_parse(value, feature, encoding) for value in values]
        own = parsed[kind]
        if "direction" in feature:
            own = [d[feature["direction"]] if isinstance(d, np.ndarray) else None for d in own]
        elif "part" in feature:
            own = [_part(seconds, feature["part"]) for seconds in own]
        yield _levels(np.array(own, dtype=float), feature["cuts"], encoding)[places]


def encode(rows: Any, encoding: Json) -> np.ndarray:
    """Return the graph's input: (rows, features) ids."""
    names = dict.fromkeys(f["column"] for f in encoding["features"] if f["column"] is not None)
    columns = _columns(rows, list(names))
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
    """Return probabilities in the order of the encoding's `classes`, values, or embeddings.

    A model from hints alone may have no probabilities. Its scores only rank the rows.
    """
    session, encoding = _load(folder)
    ids = encode(rows, encoding)
    batches = (ids[at : at + _BATCH_ROWS] for at in range(0, max(len(ids), 1), _BATCH_ROWS))
    return np.concatenate([session.run(None, {"ids": batch})[0] for batch in batches])


def predict(rows: Any, folder: Path = Path(__file__).parent) -> list[Any]:
    """Return each row's class, by the model's threshold if it has one; or its value."""
    scores, encoding = score(rows, folder), _load(folder)[1]
    if encoding["output"] == "hint_score":
        raise ValueError("This model has no probabilities and no classes. Rank rows by `score`.")
    if not (classes := encoding.get("classes")):
        return list(scores.tolist())
    numbers, positive = scores.argmax(axis=1), encoding["positive"]
    if encoding.get("threshold") is not None:
        numbers = np.where(scores[:, positive] >= encoding["threshold"], positive, 1 - positive)
    return [classes[number] for number in numbers]
