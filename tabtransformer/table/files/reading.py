"""Rows from shards, in batches of columns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.errors import OutageError, UserError
from tabtransformer.storage import fs
from tabtransformer.table.names import match
from tabtransformer.table.schema import Piece, Shard, Table
from tabtransformer.table.values import Columns

BATCH_ROWS = 65_536


def read_table(table: Table, names: Sequence[str]) -> Iterator[Columns]:
    """Yield all rows, in order, in batches."""
    for piece in table.row_groups:
        yield from read_piece(piece, names)


def read_piece(
    piece: Piece, names: Sequence[str], batch_rows: int = BATCH_ROWS
) -> Iterator[dict[str, pa.Array]]:
    """Yield a piece's rows in batches. A column that its shard lacks is missing in every row."""
    file = piece.shard.file
    folders = dict(file.partition)
    partition = {name: folders[key] for name, key in match(names, folders).items()}
    with open_shard(piece.shard, piece.row_group) as parquet:
        held = match(names, parquet.schema_arrow.names)
        stored, position = list(held.values()), 0
        for batch in parquet.iter_batches(batch_rows, [piece.row_group], stored, use_threads=False):
            start, stop = max(piece.start - position, 0), min(piece.stop - position, len(batch))
            position += len(batch)
            if start < stop:
                yield {
                    name: batch.column(held[name])[start:stop]
                    if name in held
                    else pa.repeat(pa.scalar(partition.get(name), pa.string()), stop - start)
                    for name in names
                }
            if position >= piece.stop:
                return
    raise UserError(f"{file.uri} changed while it was in use. Run the command again.")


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
        cause = str(error).splitlines()[0].rstrip(".") if shard.file.size else "it has zero bytes"
        raise UserError(f"Cannot read {uri} as parquet: {cause}.") from error


@contextmanager
def _opened(uri: str, row_group: int | None) -> Iterator[pq.ParquetFile]:
    filesystem, path = fs.locate(uri)
    with filesystem.open_input_file(path) as handle:
        footer = pq.read_metadata(handle)
        yield pq.ParquetFile(
            handle,
            metadata=footer,
            read_dictionary=None if row_group is None else _repeating(footer, row_group),
            buffer_size=1 << 20,
            page_checksum_verification=True,
        )


def _repeating(footer: pq.FileMetaData, row_group: int) -> list[int]:
    """Leave out columns too large to be indices: an id's dictionary would grow with every batch."""
    group = footer.row_group(row_group)
    most = max(4 * group.num_rows, 1 << 20)
    return [i for i in range(group.num_columns) if group.column(i).total_uncompressed_size <= most]


def _is_outage(error: Exception, uri: str, row_group: int | None) -> bool:
    """Arrow raises a bare OSError both for a failed request and for a damaged page.

    The file is to blame only if the server answers, and the same read then fails again.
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
