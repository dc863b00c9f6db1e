"""Settling one schema and one list of row groups from every shard's footer."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce

import pyarrow as pa

from tabtransformer.errors import UserError, listing
from tabtransformer.table.files.listing import list_files
from tabtransformer.table.files.reading import open_shard
from tabtransformer.table.readers import reader_for
from tabtransformer.table.readers.csv import cells
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.schema import Column, Piece, Shard, Table
from tabtransformer.table.values import ValueType, value_type_of

COPIES = "_copies"  # a folder of shards is listed without it


def scan(sources: Sequence[str], dialect: Dialect | None = None, workdir: str = ".") -> Table:
    """List the shards and read all their footers. Other formats are copied below `workdir`."""
    files, dialect = list_files(sources), dialect or Dialect()
    folder = f"{workdir.rstrip('/')}/{COPIES}"
    with ThreadPoolExecutor(16) as pool:
        readers = list(pool.map(partial(reader_for, dialect=dialect), files))
        shards = [
            Shard(file, reader, reader.as_parquet(file, folder))
            for file, reader in zip(files, readers, strict=True)
        ]
        footers = list(pool.map(_read_footer, shards))
    # Shards of no rows often have stand-in types, so they count only if there are no others.
    filled = [footer for footer in footers if footer.pieces]
    _refuse_strangers(filled or footers[:1])
    pieces = [piece for footer in filled for piece in footer.pieces]
    return Table(
        source=", ".join(sources),
        shards=[footer.shard for footer in filled],
        row_groups=pieces,
        columns=_columns(filled or footers),
        rows=sum(piece.rows for piece in pieces),
        dialect=dialect,
    )


@dataclass(frozen=True)
class _Footer:
    shard: Shard
    types: dict[str, pa.DataType]
    patterns: dict[str, cells.PatternCounts]  # of the columns whose type is inferred from text
    pieces: list[Piece]

    @property
    def folded_names(self) -> frozenset[str]:
        return frozenset(map(str.casefold, self.types))


def _read_footer(shard: Shard) -> _Footer:
    with open_shard(shard) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise UserError(f"{shard.file.uri} has more than one column named {listing(repeated)}.")
    types = {key: pa.string() for key, _ in shard.file.partition}
    types |= {f.name: f.type for f in schema if not f.name.startswith("__index_level_")}
    sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    pieces = [Piece(shard, index, 0, rows) for index, rows in enumerate(sizes) if rows]
    return _Footer(shard, types, shard.reader.cell_patterns(metadata), pieces)


def _columns(footers: list[_Footer]) -> dict[str, Column]:
    """Names that differ only in letter case are one column, unless a shard has both."""
    spellings = sorted({name for footer in footers for name in footer.types}, reverse=True)
    one_spelling = {name.casefold(): name for name in reversed(spellings)}
    for footer in footers:
        for folded, count in Counter(map(str.casefold, footer.types)).items():
            if count > 1:
                one_spelling.pop(folded, None)
    holders: dict[str, list[tuple[_Footer, str]]] = defaultdict(list)
    for footer in footers:
        for name in footer.types:
            holders[one_spelling.get(name.casefold(), name)].append((footer, name))
    return {name: _column(holders[name]) for name in sorted(holders)}


def _column(holders: list[tuple[_Footer, str]]) -> Column:
    """`holders` are the shards that have the column, each with its own spelling of the name."""
    patterns = (footer.patterns[name] for footer, name in holders if name in footer.patterns)
    inferred = cells.infer_type(reduce(cells.merge, patterns, {}))
    value_types: dict[ValueType, str] = {}
    for footer, name in holders:
        held = inferred.value_type if name in footer.patterns else value_type_of(footer.types[name])
        if held:
            value_types.setdefault(held, footer.shard.file.uri)
    arrow_types = frozenset(footer.types[name] for footer, name in holders)
    return Column(value_types, len(holders), arrow_types, inferred)


def _refuse_strangers(footers: list[_Footer]) -> None:
    """A stray file among the shards would otherwise add rows in which everything is missing."""
    usual = Counter(footer.folded_names for footer in footers).most_common(1)[0][0]
    for footer in footers:
        if usual.isdisjoint(footer.folded_names):
            file = footer.shard.file
            other = next(each.shard.file for each in footers if each.folded_names == usual)
            advice = footer.shard.reader.explain(file)
            advice = advice or " Move the stray one, or name the shards with a glob."
            raise UserError(f"{file.uri} shares no column with {other.uri}.{advice}")
