"""Finding a table's rows again: by their key, by their cells or by their name.

A row's name is a digest of its file, and its number in that file. It holds while that file stays
the same, also if the folder moves or gains other files.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tabtransformer.data.arrays import as_array
from tabtransformer.data.readers import LakePart
from tabtransformer.data.reading import read_piece, read_table
from tabtransformer.data.schema import Table
from tabtransformer.data.values import (
    Columns,
    ValueType,
    as_series,
    as_text,
    as_written,
    lists_as_text,
)
from tabtransformer.errors import UserError, setting
from tabtransformer.storage import formats, fs

ABSENT, AMBIGUOUS = -1, -2  # in place of a row's number
_BETWEEN = " \x1f"  # the parts of a key of several columns
_ZEROS = r"( 00:00:00)?(\.0+)?(Z|\+00:00)?$"  # in which spellings of one time differ
_MOMENT = (  # a key's day, its time of day unless that is midnight, and the end of that part
    r"(\d{4}-\d\d-\d\d)(?:[T ](?:00:00:00|(\d\d:\d\d:\d\d))(?:\.0+)?(?:Z|\+00:00)?)?"
    f"({_BETWEEN}|$)"
)
_HASHED_VALUES = 32  # of a list, which may be a long vector
_ENDS = 1 << 14  # bytes of a file's start and end, which stand for its content


def text_parts(key: Sequence[str], *tables: Table) -> set[str]:
    """Return the key's columns that are compared as they are written.

    Refuse one with two readings, such as 2.000, where another table has plain numbers or times.
    """
    texts = set()
    for name in key:
        unsure, has_plain = None, False
        for table in tables:
            column = table.columns[table.require([name], "data.key")[name]]
            if (own := column.inferred).doubt or own.point_or_group:
                unsure = table, own
            elif ValueType.TEXT in column.value_types:
                texts.add(name)
            else:
                has_plain |= not own.is_respelled
        if unsure and has_plain:
            table, own = unsure
            marks = f" Give either {setting('decimal', '.')} or {setting('thousands', '.')}."
            raise UserError(
                f"In {table.source}, the key {name!r} holds "
                f"{own.doubt or f'{own.point_or_group!r}, which has two readings'}."
                f"{own.advice if own.doubt else marks}"
            )
        if unsure:
            texts.add(name)
    return texts


def keys_in(batch: Columns, key: Sequence[str], texts: set[str]) -> pl.Series:
    """Return each row's key, spelled as a category is; null if any part of it is missing."""
    cells = (as_written(batch, name) if name in texts else batch[name] for name in key)
    return joined([as_text(as_series(part), name) for part, name in zip(cells, key, strict=True)])


def joined(parts: Sequence[pl.Series]) -> pl.Series:
    """Join the columns of a key into one text per row."""
    named = [part.alias(str(place)) for place, part in enumerate(parts)]
    return pl.select(pl.concat_str(named, separator=_BETWEEN)).to_series()


def parts_of(keys: pl.Series, count: int) -> list[pl.Series]:
    """Undo `joined`."""
    return keys.str.splitn(_BETWEEN, count).struct.unnest().get_columns()


def shown(key: str | None) -> str:
    return (key or "").replace(_BETWEEN, ", ")


def find_keys(shards: Table, key: Sequence[str], wanted: pl.Series, texts: set[str]) -> np.ndarray:
    """Return the row number in the shards of each wanted key, or ABSENT or AMBIGUOUS."""
    rows, start = np.full(len(wanted), ABSENT), 0
    held = (shards.columns[name].value_types for name in shards.require(key, "data.key").values())
    has_times = any(ValueType.TIME in each for each in held)

    def spelled(keys: pl.Series) -> pl.Series:
        return keys.str.replace_all(_MOMENT, "${1} ${2}${3}") if has_times else keys

    places = pl.DataFrame({"key": spelled(wanted)}).with_row_index("place").drop_nulls()
    for batch in read_table(shards, key):
        keys = spelled(keys_in(batch, key, texts))
        found = pl.DataFrame({"key": keys}).with_row_index("row").join(places, on="key")
        place = found["place"].to_numpy()
        again = found["place"].is_duplicated().to_numpy() | (rows[place] != ABSENT)
        rows[place] = np.where(again, AMBIGUOUS, start + found["row"].to_numpy().astype(np.int64))
        start += len(keys)
    return rows


def content_hashes(batch: Columns, names: Sequence[str], shards: Table) -> np.ndarray:
    """Return a hash per row that does not depend on the types of its cells. It is never stored."""
    cells = {}
    for place, name in enumerate(names):
        values = as_series(batch[name])
        if shards.columns[name].value_types.keys() == {ValueType.NUMBER}:
            cells[str(place)] = values.cast(pl.Float64, strict=False).fill_nan(None)
        elif shards.columns[name].value_types.keys() == {ValueType.TIME}:
            cells[str(place)] = values.cast(pl.String).str.replace("T", " ").str.replace(_ZEROS, "")
        else:
            values = values.list.head(_HASHED_VALUES) if values.dtype == pl.List else values
            cells[str(place)] = as_text(lists_as_text(values), name)
    return pl.DataFrame(cells).hash_rows().to_numpy()


def find_contents(
    shards: Table, names: Sequence[str], wanted: np.ndarray, taken: np.ndarray
) -> np.ndarray:
    """Return the number of a row with each of the `wanted` content hashes, or ABSENT.

    Where rows repeat, each gets another of them, and none gets one that is `taken`.
    """
    rows, start, waiting = np.full(len(wanted), ABSENT), 0, defaultdict(deque)  # type: ignore[var-annotated]
    for place, each in enumerate(wanted.tolist()):
        waiting[each].append(place)
    for batch in read_table(shards, names):
        hashes = content_hashes(batch, names, shards)
        is_wanted = np.isin(hashes, wanted[rows == ABSENT])
        for at in np.setdiff1d(np.flatnonzero(is_wanted), taken - start).tolist():
            if places := waiting[int(hashes[at])]:
                rows[places.popleft()] = start + at
        if rows.min() >= 0:
            break
        start += len(hashes)
    return rows


def read_rows(table: Table, names: Sequence[str], rows: np.ndarray) -> Iterator[Columns]:
    """Yield the rows with these rising numbers. Row groups that hold none are not read."""
    start = 0
    for piece in table.row_groups:
        first, last = rows.searchsorted([start, start + piece.rows])
        mine = rows[first:last] - start
        start += piece.rows
        for batch in read_piece(piece, names) if len(mine) else ():
            length = len(batch[names[0]])
            if len(taken := mine[mine < length]):
                yield {name: as_array(values).take(taken) for name, values in batch.items()}
            mine = mine[len(taken) :] - length


def _shard_rows(table: Table) -> np.ndarray:
    rows: Counter[str] = Counter()
    for piece in table.row_groups:
        rows[piece.shard.file.uri] += piece.rows
    return np.array([rows[file.uri] for file in table.files])


def _place(table: Table, index: int) -> str:
    return formats.digest(*table.files[index].fingerprint[:3])[:6]


def _content(table: Table, index: int) -> str:
    shard = table.shards[index]
    is_copied = isinstance(shard.file, LakePart)  # since only its library can open it
    filesystem, path = fs.locate(shard.parquet_uri if is_copied else shard.file.uri)
    with filesystem.open_input_file(path) as handle:
        ends = [handle.read_at(_ENDS, start) for start in (0, max(handle.size() - _ENDS, 0))]
    return formats.digest([each.hex() for each in ends], table.shards[index].reader.settings())[:6]


def names_of(table: Table, rows: np.ndarray) -> list[str]:
    """Return the names of the rows with these numbers."""
    starts = np.cumsum([0, *_shard_rows(table)])
    shards = (starts.searchsorted(rows, side="right") - 1).tolist()
    digests = {index: _place(table, index) + _content(table, index) for index in set(shards)}
    return [f"r{digests[at]}-{row - starts[at]}" for at, row in zip(shards, rows, strict=True)]


def find_named(table: Table, names: pl.Series) -> np.ndarray:
    """Return each name's row number in the table, or -1."""
    parts = names.str.extract_groups(r"^r([0-9a-f]{12})-([0-9]{1,15})$").struct.unnest()
    digests, offsets = parts[:, 0], parts[:, 1].cast(pl.Int64).fill_null(0).to_numpy()
    places, sizes = set(digests.drop_nulls().str.head(6)), _shard_rows(table)
    rows = np.full(len(names), -1)
    for index, start in enumerate(np.cumsum([0, *sizes])[:-1]):
        if (place := _place(table, index)) in places:
            is_own = (digests == place + _content(table, index)).fill_null(False).to_numpy()
            rows = np.where(is_own & (offsets < sizes[index]), start + offsets, rows)
    return rows
