"""From a source's shards to a table: one schema and one list of row groups, from their footers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import reduce

import polars as pl
import pyarrow as pa

from tabtransformer.data import cells
from tabtransformer.data.arrays import clash, is_struct, parents_of
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.names import match
from tabtransformer.data.notation import COMMA, FRACTION, Election, Notation, Reading, Survey
from tabtransformer.data.reading import fields_in, open_shard
from tabtransformer.data.schema import Column, Piece, Shard, Table
from tabtransformer.data.sources import THREADS, Source
from tabtransformer.data.values import WRITTEN, ValueType, value_type_of
from tabtransformer.errors import UserError, listing

log = logging.getLogger(__name__)

COPIES = "_copies"  # a folder of shards is listed without it
MOST_WARNINGS = 10


def scan(source: Source, workdir: str = ".", expected: Sequence[str] = ()) -> Table:
    """Return a source's table, without reading the rows of any parquet file.

    Args:
        workdir: Rows that are not in parquet are copied below it.
        expected: Columns that the table may have. They show a text file's header.
    """
    shards = source.shards(f"{workdir.rstrip('/')}/{COPIES}", expected)
    with ThreadPoolExecutor(THREADS) as pool:
        footers = list(pool.map(_read_footer, shards))
    warnings = (each for footer in footers for each in footer.survey.warnings)
    for warning in list(dict.fromkeys(warnings))[:MOST_WARNINGS]:
        log.warning("%s", warning, extra={"once": True})
    # Shards of no rows often have stand-in types, so they count only if there are no others.
    footers = [footer for footer in footers if any(footer.sizes)] or footers[:1]
    _refuse_strangers(footers)
    election = Election([footer.survey for footer in footers], shards[0].reader.dialect)
    footers = [_with_readings(footer, election) for footer in footers]
    pieces = [
        Piece(footer.shard, index, 0, rows)
        for footer in footers
        for index, rows in enumerate(footer.sizes)
        if rows
    ]
    columns, structs = _columns(footers), _structs(footers)
    names = list(dict.fromkeys(name for footer in footers for name in footer.names))
    spelled = (
        match([name], [*columns, *structs]) if name not in columns else {name: name}
        for name in names
    )
    return Table(
        source=source.name,
        shards=[footer.shard for footer in footers if pieces],
        row_groups=pieces,
        columns=columns,
        rows=sum(piece.rows for piece in pieces),
        dialect=_as_read(footers[0], election),
        structs=structs,
        order=tuple(dict.fromkeys(own for each in spelled for own in each.values())),
    )


@dataclass(frozen=True)
class _Footer:
    shard: Shard
    types: dict[str, pa.DataType]
    folders: dict[str, str | None]  # the columns that only its path has, with their values
    categories: set[str]  # the columns that pandas was told are categories
    survey: Survey
    sizes: list[int]  # of its row groups
    structs: dict[str, pa.DataType]
    fields: set[str]  # of those. They are among `types`
    names: list[str]  # of its columns and structs, in order. Those of its folders come last
    readings: dict[str, Reading] = field(default_factory=dict)  # of its columns of untyped text

    @property
    def folded_names(self) -> frozenset[str]:
        return frozenset(map(str.casefold, [*self.types, *self.structs]))


def _read_footer(shard: Shard) -> _Footer:
    with open_shard(shard) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise UserError(f"{shard.file.uri} has more than one column named {listing(repeated)}.")
    folders = {key: value for key, value in shard.file.partition if key not in schema.names}
    types = dict.fromkeys(folders, pa.string())
    names = [n for n in (*schema.names, *folders) if not n.startswith(("__index_level_", WRITTEN))]
    folders = {key: value for key, value in folders.items() if key not in shard.file.text_keys}
    types |= {f.name: f.type for f in schema if not f.name.startswith(("__index_level_", WRITTEN))}
    described = (schema.pandas_metadata or {}).get("columns", ())
    categories = {str(each["name"]) for each in described if each["pandas_type"] == "categorical"}
    sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    structs = {name: types.pop(name) for name, own in list(types.items()) if is_struct(own)}
    survey, fields = shard.reader.survey(metadata), set()
    for name, own in fields_in(schema):
        if name in types:
            survey.faults[name] = clash(shard.file.uri, name)
        else:
            types[name] = own
            fields.add(name)
    return _Footer(shard, types, folders, categories, survey, sizes, structs, fields, names)


def _with_readings(footer: _Footer, election: Election) -> _Footer:
    """Return it with the decision on how its numbers, dates and missing cells are written."""
    readings, layout = election.readings(footer.survey), footer.survey.layout
    notations = {name: own.notation for name, own in readings.items() if own.notation != Notation()}
    above = sum(int(layout.get(key, 0)) for key in ("skip_rows", "skip_after_header"))
    above += bool(layout) and election.dialect.has_header
    shard = replace(footer.shard, notations=notations, lines_above=above)
    return replace(footer, shard=shard, readings=readings)


def _as_read(footer: _Footer, election: Election) -> Dialect:
    """Return the user's settings, with those that were found."""
    layout, notations = footer.survey.layout, footer.shard.notations
    sign = COMMA if layout.get("separator") == ";" else FRACTION
    has_commas = any(
        own.decimal == COMMA and sign in footer.survey.votes[name]
        for name, own in notations.items()
    )
    return election.dialect.but(**layout, **({"decimal": COMMA} if has_commas else {}))


def _columns(footers: list[_Footer]) -> dict[str, Column]:
    """Merge the shards' columns. Letter case counts only if one shard has both spellings."""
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
    # A struct that is null throughout a shard is an empty column there.
    parents = {each for name, own in columns.items() if own.is_field for each in parents_of(name)}
    return {name: own for name, own in columns.items() if own.value_types or name not in parents}


def _structs(footers: list[_Footer]) -> dict[str, Column]:
    """Describe each struct as one column."""
    structs = {}
    for name in sorted({name for footer in footers for name in footer.structs}):
        own = {f.shard.file.uri: f.structs[name] for f in footers if name in f.structs}
        types = tuple(dict.fromkeys(own.values()))
        structs[name] = Column({ValueType.NESTED: next(iter(own))}, len(own), types)
    return structs


def _column(holders: list[tuple[_Footer, str]]) -> Column:
    """Describe one column, from the shards that have it and each one's spelling of its name."""
    in_files = [(footer, name) for footer, name in holders if name not in footer.folders]
    in_folders = {f.shard.file.uri: f.folders[name] for f, name in holders if name in f.folders}
    readings = {f.shard.file.uri: f.readings[name] for f, name in in_files if name in f.readings}
    patterns = {uri: reading.patterns for uri, reading in readings.items()}
    inferred = _inferred(list(readings.values()), holders[0][0].shard.reader.dialect)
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
        is_field=all(name in footer.fields for footer, name in holders),
        fault=next(filter(None, (f.survey.faults.get(name) for f, name in holders)), None),
        is_category=all(
            name in footer.categories or pa.types.is_dictionary(footer.types[name])
            for footer, name in holders
        ),
    )
    return _with_folders(column, in_folders) if in_folders else column


def _inferred(readings: list[Reading], given: Dialect) -> cells.InferredType:
    inferred = cells.infer_type(reduce(cells.merge, (each.patterns for each in readings), {}))
    is_found = any(
        r.notation.decimal and not given.decimal_mark and not given.thousands for r in readings
    )
    is_found |= any(r.notation.day_first is not None and not given.date_formats for r in readings)
    return replace(
        inferred,
        is_respelled=inferred.is_respelled or is_found,
        is_amount=any(each.is_amount for each in readings),
        advice=next((each.advice for each in readings if each.advice), ""),
        point_or_group=next((r.point_or_group for r in readings if r.point_or_group), None),
    )


def _with_folders(column: Column, values: dict[str, str | None]) -> Column:
    """Add a column's values from folders such as month=06, which is the number 6."""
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
    """Refuse a file that shares no column with the other shards: its rows would be all missing."""
    usual = Counter(footer.folded_names for footer in footers).most_common(1)[0][0]
    for footer in footers:
        if usual.isdisjoint(footer.folded_names):
            file = footer.shard.file
            other = next(each.shard.file for each in footers if each.folded_names == usual)
            advice = " Move the stray one, or name the shards with a glob."
            raise UserError(f"{file.uri} shares no column with {other.uri}.{advice}")
