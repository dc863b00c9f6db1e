"""Rows from shards, in batches of columns."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tabtransformer.data.arrays import as_array, fields_of, is_struct
from tabtransformer.data.names import match
from tabtransformer.data.schema import Piece, Shard, Table
from tabtransformer.data.values import WRITTEN, Columns, as_series
from tabtransformer.errors import OutageError, UserError
from tabtransformer.storage import fs

BATCH_ROWS, BATCH_CELLS = 65_536, 1 << 23
PIECES_AT_ONCE = 4

Batch = dict[str, pa.Array]


def read_table(table: Table, names: Sequence[str]) -> Iterator[Columns]:
    """Yield all rows, in order, in batches."""
    for piece in table.row_groups:
        yield from read_piece(piece, names)


def read_piece(
    piece: Piece, names: Sequence[str], batch_rows: int = BATCH_ROWS
) -> Iterator[dict[str, pa.Array]]:
    """Yield a piece's rows in batches. A column that its shard lacks is missing in every row.

    A respelled column also comes as the file has it, under its name with the prefix WRITTEN.
    """
    added = [name for name in names if piece.added and name in piece.added.names]
    if not added:
        yield from _read_own(piece, names, batch_rows)
        return
    coming = _read_added(piece, added)
    held: list[pa.Table] = []
    own = [name for name in names if name not in added]
    starts = range(piece.start, piece.stop, batch_rows)
    sized: Iterator[tuple[Batch, int]] = (({}, min(batch_rows, piece.stop - at)) for at in starts)
    if own:
        sized = ((batch, len(batch[own[0]])) for batch in _read_own(piece, own, batch_rows))
    for batch, rows in sized:
        while sum(len(each) for each in held) < rows:
            held.append(next(coming))
        table = pa.concat_tables(held)
        held = [table[rows:]]
        batch |= {name: as_array(table[name][:rows]) for name in added}
        yield {name: batch[name] for name in names} | batch


def _read_added(piece: Piece, names: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the added columns from the piece's first row on, a row group at a time."""
    assert piece.added
    number, skipped = divmod(piece.rows_before + piece.start, piece.added.file_rows)
    for uri in map(piece.added.uri, count(number)):
        with open_shard(replace(piece.shard, parquet_uri=uri)) as parquet:
            for group in range(parquet.num_row_groups):
                if skipped < (rows := parquet.metadata.row_group(group).num_rows):
                    yield parquet.read_row_group(group, names, use_threads=False)[skipped:]
                skipped = max(skipped - rows, 0)


def _read_own(piece: Piece, names: Sequence[str], batch_rows: int) -> Iterator[Batch]:
    file = piece.shard.file
    folders = dict(file.partition)
    partition = {name: folders[key] for name, key in match(names, folders).items()}
    with open_shard(piece.shard, piece.row_group) as parquet:
        in_file = {*parquet.schema_arrow.names, *dict(fields_in(parquet.schema_arrow))}
        held = match(names, in_file)
        written = {name: WRITTEN + own for name, own in held.items() if WRITTEN + own in in_file}
        stored, position = [*held.values(), *written.values()], 0
        for batch in parquet.iter_batches(batch_rows, [piece.row_group], stored, use_threads=False):
            start, stop = max(piece.start - position, 0), min(piece.stop - position, len(batch))
            position += len(batch)
            if start < stop:
                read = dict(zip(batch.column_names, batch.columns, strict=True))
                read = dict(pair for each in read.items() for pair in fields_of(*each)) | read
                columns = {
                    name: read[held[name]][start:stop]
                    if name in held
                    else pa.repeat(pa.scalar(partition.get(name), pa.string()), stop - start)
                    for name in names
                }
                for name, own in written.items():
                    if (changed := read[own][start:stop]).null_count < len(changed):
                        both = (each.cast(pa.large_string()) for each in (changed, columns[name]))
                        columns[WRITTEN + name] = pc.coalesce(*both)
                for name, own in held.items():
                    if notation := piece.shard.notations.get(own):
                        columns[WRITTEN + name] = cells = as_series(columns[name]).to_arrow()
                        columns[name] = notation.respelled(pl.Series(cells)).to_arrow()
                yield columns
            if position >= piece.stop:
                return
    raise UserError(f"{file.uri} changed while it was in use. Run the command again.")


def fields_in(schema: pa.Schema) -> Iterator[tuple[str, pa.DataType]]:
    """Yield the full name and the type of each field of a file's structs."""
    for struct in (each for each in schema if is_struct(each.type)):
        for name, cells in fields_of(struct.name, pa.nulls(0, struct.type)):
            yield name, cells.type


@contextmanager
def open_shard(shard: Shard, row_group: int | None = None) -> Iterator[pq.ParquetFile]:
    """Open a shard. A failure to read it, in the block too, becomes a message that names it.

    Text that repeats in `row_group` is read as a dictionary and indices.
    """
    uri = shard.parquet_uri
    try:
        with _opened(uri, row_group) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        if _is_outage(error, uri, row_group):
            raise OutageError(f"Cannot read {uri}: {error}") from error
        cause = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"Cannot read {uri} as parquet: {cause}.") from error


@contextmanager
def _opened(uri: str, row_group: int | None) -> Iterator[pq.ParquetFile]:
    filesystem, path = fs.locate(uri)
    with filesystem.open_input_file(path) as handle:
        footer = pq.read_metadata(handle)
        if b"pandas" in (footer.metadata or {}):
            _register_pandas_types(footer.metadata[b"pandas"])
        yield pq.ParquetFile(
            handle,
            metadata=footer,
            read_dictionary=None if row_group is None else _repeating(footer, row_group),
            buffer_size=1 << 20,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # nanoseconds end in 2262, and Spark's times don't
        )


def _register_pandas_types(description: bytes) -> None:
    """Import pandas' own types if the file has some, or Arrow would give a period as a number."""
    if b"period[" in description or b"interval[" in description:
        import pandas.core.arrays.arrow.extension_types  # noqa: F401


def _repeating(footer: pq.FileMetaData, row_group: int) -> list[int]:
    """Return the columns to read as a dictionary and indices, which is quicker.

    Large ones are left out, since an id's dictionary would grow with every batch. So are those with
    a delta encoding and those in a struct or a list, which Arrow cannot always read that way.
    """
    group = footer.row_group(row_group)
    most = max(4 * group.num_rows, 1 << 20)
    return [
        place
        for place, column in enumerate(map(group.column, range(group.num_columns)))
        if column.total_uncompressed_size <= most
        and "DELTA" not in "".join(column.encodings)
        and column.path_in_schema == footer.schema.column(place).name
    ]


def _is_outage(error: Exception, uri: str, row_group: int | None) -> bool:
    """Say whether a failed read was the server's fault, not the file's.

    Arrow raises OSError for both. The file is to blame if the server answers but a retry fails.
    """
    if not fs.is_remote(uri) or type(error) is not OSError:
        return False
    filesystem, path = fs.locate(uri)
    try:
        with filesystem.open_input_file(path) as handle:
            handle.read(1)
    except OSError:
        return True
    try:
        with _opened(uri, row_group) as parquet:
            if row_group is not None:
                for _ in parquet.iter_batches(row_groups=[row_group], use_threads=False):
                    pass
    except (pa.ArrowException, OSError):
        return False
    return True


def batch_rows_for(names: Sequence[str]) -> int:
    return min(BATCH_ROWS, BATCH_CELLS // len(names))


def read_sample(pieces: Sequence[Piece], names: Sequence[str]) -> Iterator[Batch]:
    """Yield the rows of a sample's pieces, in order. Threads read the scattered ones ahead."""
    if all(piece.picked is None for piece in pieces):
        yield from (batch for piece in pieces for batch in read_piece(piece, names))
        return
    coming: deque[Future[list[Batch]]] = deque()
    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        for piece in pieces:
            coming.append(pool.submit(list, read_picked(piece, names, batch_rows_for(names))))
            if len(coming) == PIECES_AT_ONCE:
                yield from coming.popleft().result()
        for each in coming:
            yield from each.result()


def read_picked(
    piece: Piece, names: Sequence[str], batch_rows: int = BATCH_ROWS
) -> Iterator[Batch]:
    """Yield only a piece's `picked` rows, in batches; all of them if it has no such list."""
    start = piece.start
    for batch in read_piece(piece, names, batch_rows):
        if piece.picked is None:
            yield batch
            continue
        stop = start + len(batch[names[0]])
        first, last = piece.picked.searchsorted(np.array([start, stop], piece.picked.dtype))
        if first < last:  # Arrow cannot take from every type, but from the plain ones
            rows = piece.picked[first:last] - start
            yield {name: as_array(values).take(rows) for name, values in batch.items()}
        start = stop
