"""Settling one schema and one list of row groups from every shard's footer."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce

import polars as pl
import pyarrow as pa

from tabtransformer.data import cells
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.listing import list_files
from tabtransformer.data.readers import reader_for
from tabtransformer.data.readers.base import File, Findings
from tabtransformer.data.reading import open_shard
from tabtransformer.data.schema import Column, Piece, Shard, Table
from tabtransformer.data.values import WRITTEN, ValueType, value_type_of
from tabtransformer.errors import UserError, listing

log = logging.getLogger(__name__)

COPIES = "_copies"  # a folder of shards is listed without it
MOST_WARNINGS = 10


def scan(sources: Sequence[str], dialect: Dialect | None = None, workdir: str = ".") -> Table:
    """List the shards and read all their footers. Other formats are copied below `workdir`."""
    return scan_files(list_files(sources), ", ".join(sources), dialect or Dialect(), workdir)


def scan_files(files: Sequence[File], source: str, dialect: Dialect, workdir: str) -> Table:
    """`source` is what messages call the table."""
    folder = f"{workdir.rstrip('/')}/{COPIES}"
    with ThreadPoolExecutor(16) as pool:
        readers = list(pool.map(partial(reader_for, dialect=dialect), files))
        shards = [
            Shard(file, reader, reader.as_parquet(file, folder))
            for file, reader in zip(files, readers, strict=True)
        ]
        footers = list(pool.map(_read_footer, shards))
    for warning in [each for footer in footers for each in footer.findings.warnings][
        :MOST_WARNINGS
    ]:
        log.warning("%s", warning)
    # Shards of no rows often have stand-in types, so they count only if there are no others.
    filled = [footer for footer in footers if footer.pieces]
    _refuse_strangers(filled or footers[:1])
    pieces = [piece for footer in filled for piece in footer.pieces]
    return Table(
        source=source,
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
    folders: dict[str, str | None]  # the columns that only its path has, with their values
    categories: set[str]  # the columns that pandas was told are categories
    findings: Findings
    pieces: list[Piece]

    @property
    def folded_names(self) -> frozenset[str]:
        return frozenset(map(str.casefold, self.types))


def _read_footer(shard: Shard) -> _Footer:
    with open_shard(shard) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise UserError(f"{shard.file.uri} has more than one column named {listing(repeated)}.")
    folders = {key: value for key, value in shard.file.partition if key not in schema.names}
    types = dict.fromkeys(folders, pa.string())
    types |= {f.name: f.type for f in schema if not f.name.startswith(("__index_level_", WRITTEN))}
    described = (schema.pandas_metadata or {}).get("columns", ())
    categories = {str(each["name"]) for each in described if each["pandas_type"] == "categorical"}
    sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    pieces = [Piece(shard, index, 0, rows) for index, rows in enumerate(sizes) if rows]
    return _Footer(shard, types, folders, categories, shard.reader.findings(metadata), pieces)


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
    columns = {name: _column(holders[name]) for name in sorted(holders)}
    for name, own in holders.items():
        if len(own) < len(footers):
            held = {footer.shard.file.uri for footer, _ in own}
            gap = next(f.shard.file.uri for f in footers if f.shard.file.uri not in held)
            columns[name] = replace(columns[name], first_gap=gap)
    return columns


def _column(holders: list[tuple[_Footer, str]]) -> Column:
    """`holders` are the shards that have the column, each with its own spelling of the name."""
    in_files = [(footer, name) for footer, name in holders if name not in footer.folders]
    in_folders = {f.shard.file.uri: f.folders[name] for f, name in holders if name in f.folders}
    own = {f.shard.file.uri: f.findings.patterns.get(name) for f, name in in_files}
    patterns = {uri: counts for uri, counts in own.items() if counts is not None}
    inferred = cells.infer_type(reduce(cells.merge, patterns.values(), {}))
    value_types: dict[ValueType, str] = {}
    if inferred.value_type:
        types = ((uri, cells.infer_type(counts).value_type) for uri, counts in patterns.items())
        alike = (uri for uri, held in types if held is inferred.value_type)
        value_types[inferred.value_type] = next(alike, next(iter(patterns)))
    for footer, name in in_files:
        if footer.shard.file.uri not in patterns and (held := value_type_of(footer.types[name])):
            value_types.setdefault(held, footer.shard.file.uri)
    column = Column(
        value_types,
        len(holders),
        tuple({str(footer.types[name]): footer.types[name] for footer, name in holders}.values()),
        inferred,
        is_category=all(
            name in footer.categories or pa.types.is_dictionary(footer.types[name])
            for footer, name in holders
        ),
    )
    return _with_folders(column, in_folders) if in_folders else column


def _with_folders(column: Column, values: dict[str, str | None]) -> Column:
    """Folders' names get a type as a file's cells do, but month=06 is a number."""
    written = pl.Series("value", list(values.values()), pl.String)
    plain = written.str.replace("^0([0-9])$", "${1}")
    found = cells.infer_type(cells.patterns_of(plain.value_counts()))
    held = ValueType.TEXT if ValueType.TEXT in column.value_types else found.value_type
    remark = found.remark or (found.doubt and f"{found.doubt}, so all of it is text")
    inferred = column.inferred if column.value_types else cells.InferredType(held, remark=remark)
    return replace(
        column,
        value_types=({held: next(iter(values))} if held else {}) | column.value_types,
        inferred=replace(inferred, is_respelled=True),
        zero_padded=held is ValueType.NUMBER and (plain != written).any(),
    )


def _refuse_strangers(footers: list[_Footer]) -> None:
    """A stray file among the shards would otherwise add rows in which everything is missing."""
    usual = Counter(footer.folded_names for footer in footers).most_common(1)[0][0]
    for footer in footers:
        if usual.isdisjoint(footer.folded_names):
            file = footer.shard.file
            other = next(each.shard.file for each in footers if each.folded_names == usual)
            advice = footer.shard.reader.explain(file, {})
            advice = advice or " Move the stray one, or name the shards with a glob."
            raise UserError(f"{file.uri} shares no column with {other.uri}.{advice}")
