"""`data.where`: the rows of any source for which a condition in SQL holds.

Polars decides, on typed and respelled cells, so that every format gives the same rows.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, groupby, pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data import cells
from tabtransformer.data.names import match
from tabtransformer.data.readers.base import File
from tabtransformer.data.reading import open_shard, read_piece
from tabtransformer.data.scan import COPIES, scan
from tabtransformer.data.schema import Piece, Table
from tabtransformer.data.sources import NOTE, Files, joined, mark_as_used
from tabtransformer.data.values import (
    EXACT_INTEGERS,
    Columns,
    ValueType,
    as_numbers,
    as_series,
    as_text,
    as_written,
)
from tabtransformer.errors import UserError, listing
from tabtransformer.storage import formats, fs

_TOKEN = re.compile(r"""(?s)'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""")
_UNSTEADY = r"(?i)\b(?:(?:now|today|random|rand)\s*\(|(?:current_|local)(?:date|time|timestamp)\b)"
_OTHER_ROWS = r"(?i)\bselect\b|\)\s*over\b"
# Polars would take these as arithmetic, or compare a comparison's result, without complaint.
_BARE_DATE = r"\b(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?/\d\d?/\d{4})\b"
_CHAIN = r"[<>]=?\s*[\w.']+\s*[<>]"
_COMPARED = r"""(?i)(?<![\w.]){0}["`]?\s*([<>=!]+|between|in\s*\()\s*\d|\d\s*[<>=!]+\s*["`]?{0}\b"""
WHERE = " (where "  # in the name of a filtered table
_TESTED = None, ValueType.TEXT, ValueType.NUMBER, ValueType.BOOLEAN, ValueType.TIME
_ROW = "__row__"
_RULES = 1  # raise it when the same condition would keep other rows
THREADS = 4

Types = Mapping[str, ValueType | None]  # by column


def outline(sql: str) -> str:
    """Return SQL of the same length, with comments blanked and quoted text turned to quotes."""
    return _TOKEN.sub(lambda found: (" " if found[0][0] in "-/" else "'") * len(found[0]), sql)


@dataclass(frozen=True)
class Condition:
    """What would follow WHERE. It looks at one row at a time, and always gives the same answer."""

    sql: str

    def __post_init__(self) -> None:
        if re.search(_UNSTEADY, bare := outline(self.sql)):
            raise UserError(
                "it depends on the clock or on chance, so each stage would see other rows. Write "
                "the value out, as in day >= '2026-01-31'"
            )
        if re.search(_BARE_DATE, bare):
            raise UserError("put a date in single quotes, as in day >= '2026-01-31'")
        if re.search(_CHAIN, bare):
            raise UserError("write a range with AND, as in 1 < n and n < 4")
        depths = np.cumsum([0, *((each == "(") - (each == ")") for each in bare)])
        if re.search(_OTHER_ROWS, bare) or depths.min() < 0:
            raise UserError("give one condition on a row's own cells, as in country = 'DE'")

    def parts(self) -> list["Condition"]:
        """Return conditions that all hold just where this one does: those that AND joins."""
        bare = outline(self.sql)
        while (flat := re.sub(r"\([^()]*\)", lambda found: "'" * len(found[0]), bare)) != bare:
            bare = flat
        if re.search(r"(?i)\b(x?or|case)\b", bare):
            return [self]
        words = re.finditer(r"(?is)\bbetween\b.*?\band\b|\b(and)\b", bare)
        cuts = [(0, 0), *(each.span() for each in words if each[1]), (len(bare), 0)]
        return [Condition(self.sql[one[1] : other[0]]) for one, other in pairwise(cuts)]

    def columns_among(self, names: Sequence[str]) -> dict[str, str]:
        """Return the columns that it may name, by its own spelling of each."""
        quoted = (each[1:-1] for each in _TOKEN.findall(self.sql) if each[0] in '"`')
        words = re.findall(r"[^\W\d]\w*(?:\.\w+)*", outline(self.sql))
        return match([*quoted, *words], names)

    def holds(self, batch: Columns, types: Types) -> np.ndarray:
        """Say for each row whether it holds. `types` are the batch's columns'."""
        spelled = self.columns_among([name for name in types if types[name] in _TESTED])
        for own in (own for own, name in spelled.items() if types[name] is ValueType.TIME):
            if re.search(_COMPARED.format(re.escape(own)), self.sql):
                raise UserError(
                    f"data.where compares the times in {own!r} with a number. Give a date in "
                    "single quotes, as in '2026-01-31'."
                )
        frame = pl.DataFrame({own: _typed(batch, n, types[n]) for own, n in spelled.items()})
        rows = np.arange(len(batch[next(iter(types))]))
        frame = frame.with_columns(pl.Series(_ROW, rows)) if spelled else pl.DataFrame({_ROW: rows})
        sql = self.sql
        for found in reversed(list(re.finditer(r"\w+(?:\.\w+)+", outline(sql)))):
            if found[0] in spelled:  # a nested field, and no table's column
                sql = f'{sql[: found.start()]}"{found[0]}"{sql[found.end() :]}'
        kept = frame.lazy().sql(f"select {_ROW} from self where ({sql}\n)")
        return np.isin(rows, kept.collect()[_ROW].to_numpy())


def _typed(batch: Columns, name: str, held: ValueType | None) -> pl.Series:
    """Return a column in the one type that its cells have in every format."""
    if held is ValueType.TEXT:
        written = as_series(as_written(batch, name))
        if written.dtype == pl.String:
            return written.str.strip_chars().replace("", None)
        return as_text(written, name)
    values = as_series(batch[name])
    if held is ValueType.BOOLEAN:
        return as_text(values, name) == "true"
    if held is None:
        return pl.repeat(None, len(values), eager=True)
    if values.dtype == pl.Float32:  # so that 0.1 equals 0.1
        values = values.cast(pl.String)
    numbers = pl.Series(as_numbers(values, name), nan_to_null=True)
    if held is ValueType.TIME:
        return (numbers * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
    if (numbers.abs() >= EXACT_INTEGERS).any():  # long ids
        whole = values.cast(pl.String).cast(pl.Int128, strict=False)
        return whole if whole.null_count() == numbers.null_count() else numbers
    return numbers.cast(pl.Int64) if (numbers % 1 == 0).all() else numbers


def scan_where(source: Files, where: str | None, workdir: str, expected: Sequence[str]) -> Table:
    """Return the table of the rows for which `where` holds; of all rows if it is None.

    Partitions that it rules out are not opened. A shard that loses only some rows is copied.
    """
    if where is None:
        return scan(source, workdir, expected)
    nothing = UserError(f"data.where keeps no row of {source.name}: {where}")
    copies = f"{workdir.rstrip('/')}/{COPIES}"
    files, types, left = _pruned(source.files(copies), Condition(where))
    if not files:
        raise nothing
    table = scan(source.only(files), workdir, expected)
    if left and table.rows:
        condition = Condition(" and ".join(f"({each.sql}\n)" for each in left))
        try:
            table = _narrowed(table, condition, types, copies)
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0]
            if name := re.match('unable to find column "(.*?)"', cause):
                table.require([name[1]], "named in data.where, where text goes in 'single quotes'")
                cause = f"{name[1]!r} holds no text, numbers, booleans or dates."
            elif "string with numeric" in cause:
                cause += ". Write numbers without quotes, also those of a folder such as month=06."
            raise UserError(f"data.where cannot be used on {table.source}: {cause}") from None
    if not table.rows:
        raise nothing
    if left and any(column.first_gap for column in table.columns.values()):
        table = _with_gaps_of(scan(source.only(table.files), workdir, expected), table)
    return replace(table, source=f"{table.source}{WHERE}{' '.join(where.split())[:200]})")


def _with_gaps_of(rest: Table, table: Table) -> Table:
    """Return the table, with only the shards that are left counted for each column."""
    columns = {
        name: replace(table.columns[own], shard_count=new.shard_count, first_gap=new.first_gap)
        for name, own in match(rest.columns, table.columns).items()
        for new in [rest.columns[name]]
    }
    return replace(table, columns=columns)


def _pruned(files: list[File], condition: Condition) -> tuple[list[File], Types, list[Condition]]:
    """Return the files that may hold such rows, their folders' types, and what is still to test."""
    folders = [dict(file.partition) for file in files]
    texts = {key for file in files for key in file.text_keys}
    keys = sorted({key for each in folders for key in each})
    batch = {
        key: pl.Series("value", [each.get(key) for each in folders], pl.String) for key in keys
    }
    types = {k: ValueType.TEXT if k in texts else _type_of_folders(batch[k]) for k in keys}
    if not keys:
        return files, types, [condition]
    is_kept, left = np.ones(len(files), dtype=bool), []
    for part in condition.parts():
        named = set(part.columns_among(keys).values())
        is_told = np.array([named <= each.keys() for each in folders])
        try:
            is_kept &= part.holds(batch, types) | ~is_told
        except pl.exceptions.PolarsError:  # it needs a column of the files, or is refused later
            is_told[:] = False
        left += [] if is_told.all() else [part]
    return list(compress(files, is_kept)), types, left


def _type_of_folders(values: pl.Series) -> ValueType | None:
    plain = values.str.replace("^0([0-9])$", "${1}")  # month=06 is the number 6
    return cells.infer_type(cells.patterns_of(plain.value_counts())).value_type


def _narrowed(table: Table, condition: Condition, of_folders: Types, copies: str) -> Table:
    """Return the table without the rows for which the condition does not hold."""
    types = {}
    for name in [*condition.columns_among(list(table.columns)).values()] or [*table.columns][:1]:
        table.refuse_doubt(name)
        held = table.columns[name].value_types.keys()
        if len(held) > 1:
            raise UserError(
                f"data.where names {name!r}, whose shards hold {listing(map(str, held))}."
            )
        # Folders that were pruned may be all that showed a column to be text.
        is_text = of_folders.get(name) is ValueType.TEXT
        types[name] = ValueType.TEXT if is_text else next(iter(held), None)
    rule = _RULES, condition.sql, types
    folder = f"{copies}/{formats.digest(table.source, condition.sql)}"
    state = f"{folder}/{formats.digest(rule, table.fingerprint, [f.uri for f in table.files])}"
    by_shard = [list(own) for _, own in groupby(table.row_groups, lambda piece: piece.shard.file)]
    # The names hold all that decides a copy's rows, since they go into the table's fingerprint.
    uris = [
        f"{state}/{place:05}-{formats.digest(rule, table.fingerprint)}.parquet"
        for place in range(len(by_shard))
    ]
    if fs.exists(f"{state}/{NOTE}"):
        copied = json.loads(fs.read(f"{state}/{NOTE}"))
    else:
        with ThreadPoolExecutor(THREADS) as pool:
            copied = list(pool.map(partial(_copy, condition, types), by_shard, uris))
    mark_as_used(state, json.dumps(copied))
    shards, pieces = [], []
    for own, uri, copy in zip(by_shard, uris, copied, strict=True):
        if copy is not None:
            old, (size, sizes) = own[0].shard, copy
            file = File(uri, size, None, old.file.partition, old.file.snapshot)
            shard = replace(old, file=file, parquet_uri=uri, lines_above=0)
            own = [Piece(shard, index, 0, rows) for index, rows in enumerate(sizes)]
        shards += [piece.shard for piece in own[:1]]
        pieces += own
    return replace(table, shards=shards, row_groups=pieces, rows=sum(p.rows for p in pieces))


def _taken(values: pa.Array, mask: np.ndarray) -> pa.Array:
    has_views = "_view" in str(values.type)  # from which Arrow cannot take
    return (pl.Series(values).to_arrow() if has_views else values).filter(mask)


def _copy(
    condition: Condition, types: Types, pieces: list[Piece], uri: str
) -> tuple[int, list[int]] | None:
    """Copy the rows that one shard keeps. Return the copy's bytes and its row groups' rows.

    Nothing is written if it keeps no row, or all of them. For all, the result is None.
    """
    masks = [
        np.concatenate([condition.holds(batch, types) for batch in read_piece(piece, list(types))])
        for piece in pieces
    ]
    if all(mask.all() for mask in masks):
        return None
    if not any(mask.any() for mask in masks):
        return 0, []

    def kept(parquet: pq.ParquetFile) -> Iterator[pa.Table]:
        for piece, mask in zip(pieces, masks, strict=True):
            for batch in parquet.iter_batches(row_groups=[piece.row_group]) if mask.any() else ():
                own, mask = np.split(mask, [len(batch)])
                yield pa.table([_taken(each, own) for each in batch.columns], batch.column_names)

    sizes = []
    with open_shard(pieces[0].shard) as parquet, fs.writing(uri) as sink:
        first = next(groups := filter(len, joined(kept(parquet))))
        with pq.ParquetWriter(sink, first.schema) as writer:
            for group in chain([first], groups):
                writer.write_table(group, len(group))
                sizes.append(len(group))
        return sink.tell(), sizes
