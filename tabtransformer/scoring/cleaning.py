"""The scorers of `impute` and `audit`, and their outputs: a whole table, and a list of cells."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import MISSING
from tabtransformer.cleaning.audit import SAMPLE_ROWS, Audit, Survey
from tabtransformer.cleaning.imputation import Imputation, every_value, fillable, in_rows
from tabtransformer.data import writing
from tabtransformer.data.arrays import as_array, covered, parents_of
from tabtransformer.data.filling import Spelling, as_type, own_schema, put_within, type_for
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table, common_type, converted
from tabtransformer.data.values import (
    WRITTEN,
    Columns,
    ValueType,
    as_series,
    as_written,
    value_type_of,
)
from tabtransformer.errors import UserError, listing
from tabtransformer.features.encoding import batch_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.scorers import Predictor, Scorer, shown
from tabtransformer.scoring.streaming import BATCH_ROWS, Place, Scoring, kept_schema, refuse_nested

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone

DRAW = "_draw"
DRAW_BITS = 20  # of a draw's seed. The others number its row
MOST_LISTED = 100_000  # cells, unless --top asks for more
BATCH_CELLS = 1 << 21
LIST = pa.schema(
    [("file", pa.string()), ("row", pa.int64())]
    + [(name, pa.string()) for name in ("column", "value", "expected", "fault")]
    + [("chance", pa.float32())]
)


def _sample(table: Table, vocabulary: Vocabulary) -> tuple[np.ndarray, Columns]:
    """Return the ids and the cells of a fair sample. Cells of several types come as text."""
    batches = list(read_sample(table.sample(SAMPLE_ROWS), vocabulary.columns))
    ids = [np.zeros((0, len(vocabulary.names)), np.int32)]
    ids += [batch_ids(batch, vocabulary) for batch in batches]

    def joined(parts: list[Any]) -> pl.Series:
        own = [as_series(each) for each in parts] or [pl.Series(dtype=pl.String)]
        types = {each.dtype for each in own if each.null_count() < len(each)}
        dtype = types.pop() if len(types) == 1 else pl.String
        return pl.concat(each.cast(dtype) if dtype != pl.String else shown(each) for each in own)

    cells = {name: joined([batch[name] for batch in batches]) for name in vocabulary.columns}
    for name in vocabulary.columns:
        if any(WRITTEN + name in batch for batch in batches):
            cells[WRITTEN + name] = joined([as_written(batch, name) for batch in batches])
    return np.concatenate(ids), cells


def _spellings(
    table: Table, vocabulary: Vocabulary, names: Sequence[str], ids: np.ndarray, cells: Columns
) -> dict[str, Spelling]:
    places = {name: vocabulary.names.index(name) for name in names}
    return {
        name: Spelling.of(
            as_series(as_written(cells, name)),
            as_series(cells[name]),
            vocabulary.features[place].decode(ids[:, place]),
            table,
        )
        for name, place in places.items()
    }


def left_alone(names: Sequence[str], reasons: Mapping[str, str]) -> Iterator[str]:
    """Yield a line for each reason for which some of these columns are left alone."""
    known = {own: reasons[name] for name, own in match(reasons, names).items()}
    whys = {name: known.get(name, "not in the backbone") for name in names}
    whys |= {name: "the key, or ignored" for name in names if whys[name] == "listed in data.ignore"}
    for why in dict.fromkeys(whys.values()):
        yield f"Left alone: {listing((n for n in names if whys[n] == why), 30)} ({why})."


# impute


@dataclass(frozen=True)
class Filler(Scorer["Backbone"]):
    """The values for each row's gaps, in these columns or in all. Other cells are null."""

    names: Sequence[str] = ()
    draws: int = 0  # 0 for the best guess
    certainty: bool = False

    @cached_property
    def imputation(self) -> Imputation:
        return Imputation(self.on_device)

    def columns(self, ids: np.ndarray, cells: Columns) -> pa.Table:
        found = self.fillings(ids, fillable(self.imputation, self.names), np.arange(len(ids)))
        return pa.table({name: own["value"].to_arrow() for name, own in found.items()})

    def fillings(
        self, ids: np.ndarray, names: Sequence[str], rows: np.ndarray
    ) -> dict[str, dict[str, pl.Series]]:
        """Return by column its `value` and its certainty. With draws, each row has so many.

        `rows` numbers the rows in their table, which is all that a draw's chance depends on.
        """
        if self.draws:
            seeds = ((rows[:, None] << DRAW_BITS) + np.arange(self.draws)).ravel()
            ids = ids.repeat(self.draws, axis=0)
            found = self.imputation.draw(ids, names, seeds.astype(np.uint64))
        else:
            found = self.imputation.fill(ids, names)
        return {
            name: {
                part: in_rows(values, own.rows, len(ids))
                for part, values in ({"value": own.values} | own.certainty).items()
            }
            for name, own in found.items()
        }


@dataclass(frozen=True, kw_only=True)
class FilledTable(Scoring):
    """The whole table with its gaps filled. It keeps every column, and adds only what is asked."""

    scorer: Filler
    names: dict[str, str]  # of the columns to fill, each with the table's spelling of it
    types: dict[str, pa.DataType]  # of their values
    spellings: dict[str, Spelling]
    respelled: frozenset[str]  # the columns of text that are written in the plain notation
    is_verbatim: bool  # it goes from CSV to CSV
    notes: list[str]

    @classmethod
    def plan(cls, scorer: Scorer, table: Table, keep: Sequence[str], uri: str) -> Self:
        assert isinstance(scorer, Filler)
        vocabulary, is_text = scorer.source.vocabulary, writing.is_text(uri)
        common, schema = cls._settled(scorer, table), own_schema(table, is_text)
        refuse_nested(table, schema.names, is_text)
        held = [n for n in table.columns if {n, *parents_of(n)} & {*schema.names}]
        table.require([name for name in keep if not covered([name], held)], "given to --keep")
        asked = match(fillable(scorer.imputation, scorer.names), held)
        names = {name: own for name, own in asked.items() if own not in covered(keep, held)}
        if scorer.names and (both := asked.keys() - names.keys()):
            raise UserError(f"--keep leaves {listing(both)} as it is, so --columns cannot name it.")
        is_typed = {n: not is_text and table.columns[n].is_inferred for n in held}
        respelled = {
            own.name
            for own in schema
            if (is_typed.get(own.name) and value_type_of(own.type) is not ValueType.TEXT)
            or table.has_several_notations(own.name)
        }
        spellings = _spellings(table, vocabulary, list(names), *_sample(table, vocabulary))
        spellings |= {name: Spelling() for name, own in names.items() if own in respelled}
        types = {}
        for name, own in names.items():
            possible = every_value(vocabulary.features[vocabulary.names.index(name)])
            if (at := schema.get_field_index(own)) < 0:  # a field of a struct
                types[name] = common_type(own, table.columns[own])
            else:
                types[name] = type_for(schema[at].type, possible)
                schema = schema.set(at, schema[at].with_type(types[name]))
        reasons = dict.fromkeys(scorer.imputation.columns, "as asked") | scorer.imputation.skipped
        notes = list(left_alone([n for n in held if n not in names.values()], reasons))
        planned = cls(
            scorer=scorer,
            kept=schema,
            scores=pa.schema([]),
            names=names,
            notes=notes,
            types=types,
            spellings=spellings,
            respelled=frozenset(respelled),
            is_verbatim=is_text and writing.TextStyle.as_it_is(table).is_verbatim,
            **common,
        )
        none = np.zeros((0, len(vocabulary.names)), np.int32)
        added = planned._added(scorer.fillings(none, list(names), np.arange(0)), 0)
        if both := added.keys() & {*schema.names}:
            raise UserError(f"The output has its own {listing(sorted(both))}. Rename the input's.")
        return replace(planned, scores=pa.table(added).schema)

    @property
    def row_bytes(self) -> int:
        return 8 * len(self.schema) * max(self.scorer.draws, 1)

    def style(self, table: Table) -> writing.TextStyle:
        return writing.TextStyle.as_it_is(table)

    def _output(
        self, ids: np.ndarray, batch: Columns, place: Place
    ) -> tuple[pa.Table, dict[str, float]]:
        rows, copies = np.arange(len(ids)), max(self.scorer.draws, 1)
        found = self.scorer.fillings(ids, list(self.names), place.in_table + rows)
        values = {self.names[name]: self._typed(name, own["value"]) for name, own in found.items()}
        columns = []
        for own in self.kept:
            cells = self._cells(batch, own)
            cells = put_within(
                own.name, cells.take(rows.repeat(copies)) if copies > 1 else cells, values
            )
            columns.append(cells if cells.type == own.type else converted(cells, own))
        sums = {f"filled {n}": (len(own) - own.null_count) / copies for n, own in values.items()}
        sums |= {f"gaps {self.names[n]}": own["value"].count() / copies for n, own in found.items()}
        added = self._added(found, len(ids))
        return pa.table([*columns, *added.values()], schema=self.schema), sums

    def _cells(self, batch: Columns, own: pa.Field) -> pa.Array:
        name = self.read_as.get(own.name, own.name)
        if own.name in self.respelled:
            return converted(as_series(batch[name]).cast(pl.String).to_arrow(), own)
        cells = as_written(batch, name)
        assert isinstance(cells, pa.Array)
        return cells if cells.type == own.type else converted(cells, own)

    def _typed(self, name: str, values: pl.Series) -> pa.Array:
        if self.is_verbatim and values.dtype == pl.String:
            spelling = self.spellings[name]  # a category that the file lacks brings no formula in
            is_new = ~values.is_in(list(spelling.categories)).fill_null(True)
            values = writing.as_plain_text(values).zip_with(is_new, values)
        return as_type(values, self.types[name], self.spellings[name])

    def _added(
        self, found: Mapping[str, Mapping[str, pl.Series]], rows: int
    ) -> dict[str, pa.Array]:
        draws, added = self.scorer.draws, {}
        if draws:
            added[DRAW] = pa.array(np.tile(np.arange(1, draws + 1, dtype=np.int32), rows))
        for name, parts in found.items() if self.scorer.certainty else ():
            for part, values in parts.items():
                own = values.to_arrow() if part == "probability" else self._typed(name, values)
                if part == "value":
                    part, own = "filled", own.is_valid()
                added[f"{self.names[name]}_{part}"] = own
        return added

    def report(self, rows: int, sums: Counter[str]) -> Iterator[str]:
        """Yield what was left alone, and how many cells of these rows were filled."""
        yield from self.notes
        gaps = {name: round(sums[f"gaps {name}"]) for name in self.names.values()}
        filled = {name: round(sums[f"filled {name}"]) for name in gaps}
        each = " in each draw" if self.scorer.draws else ""
        yield f"Filled {sum(filled.values()):,} cells of {rows:,} rows{each}."
        for name in filter(gaps.get, gaps):
            left = gaps[name] - filled[name]
            rest = f". {left:,} stay empty, since the column's type cannot hold their values"
            yield f"  {name}: {filled[name]:,}{rest if left else ''}"


# audit


@dataclass(frozen=True)
class Auditor(Scorer["Backbone"]):
    """Each row's worst cell: the chance that it is wrong, and its column."""

    top: int | None = None  # how many cells to list; None for all that are probably wrong

    @cached_property
    def audit(self) -> Audit:
        if not (audit := Audit(self.on_device)).columns:
            raise UserError("The backbone has learned none of these columns' values.")
        return audit

    def columns(self, ids: np.ndarray, cells: Columns) -> pa.Table:
        names = pa.array(self.audit.columns)
        chances = np.zeros((0, len(names)), np.float32)
        if len(ids):
            chances = self.audit.findings(ids, cells).chances
        worst = chances.max(axis=1)
        places = pa.array(chances.argmax(axis=1), mask=worst == 0)
        return pa.table({"audit_chance": worst, "audit_column": names.take(places)})


@dataclass(frozen=True)
class AuditedPredictor(Predictor):
    """A prediction, and then its row's worst cell among those that the model reads."""

    backbone: "Backbone" = field(kw_only=True)

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"backbone": self.backbone.digest}

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.backbone.save(f"{folder}-backbone")

    @classmethod
    def rebuilt(cls, source: Model, folder: str, options: Mapping[str, Any]) -> Self:
        from tabtransformer.scoring.backbone import Backbone

        return cls(source, **{**options, "backbone": Backbone.load(f"{folder}-backbone")})

    @cached_property
    def auditor(self) -> Auditor:
        own, known = self.source.vocabulary, self.backbone.vocabulary
        known = replace(known, null_values=own.null_values, takes_marks=own.takes_marks)
        if not (read := set(known.columns) & set(own.columns)):
            raise UserError(f"{self.backbone.source} has none of the model's columns.")
        vocabulary = known.without(set(known.columns) - read)
        return Auditor(replace(self.backbone, vocabulary=vocabulary), device=self.device)

    def columns(self, ids: np.ndarray, cells: Columns) -> pa.Table:
        vocabulary, table = self.auditor.source.vocabulary, super().columns(ids, cells)
        odd = self.auditor.columns(batch_ids(cells, vocabulary) if cells else ids, cells)
        return pa.table([*table.columns, *odd.columns], [*table.column_names, *odd.column_names])


def _excused(survey: Survey) -> Iterator[str]:
    if survey.moved:
        yield (
            f"Not judged: {listing(survey.moved, 30)}, where many cells lie outside the known "
            "range. Check the units, or pretrain on the new rows."
        )
    for name in filter(survey.new.get, survey.new):
        yield f"Taken as new values of {name!r}, being common: {listing(survey.new[name])}."


@dataclass(frozen=True, kw_only=True)
class OddCells(Scoring):
    """Of each batch, the cells that may belong on the list, worst first."""

    scorer: Auditor
    survey: Survey
    names: dict[str, str]  # of the judged columns, each with the table's spelling of it
    spellings: dict[str, Spelling]
    source: str
    notes: list[str]

    @classmethod
    def plan(cls, scorer: Scorer, table: Table, keep: Sequence[str], uri: str) -> Self:
        assert isinstance(scorer, Auditor)
        vocabulary, audit = scorer.source.vocabulary, scorer.audit
        key = match(json.loads(scorer.source.lineage.get("key", "[]")), table.columns).values()
        common = cls._settled(scorer, table)
        kept = kept_schema(table, [*key, *keep], not uri.lower().endswith(".parquet"))
        ids, cells = _sample(table, vocabulary)
        survey = audit.survey(ids, cells)
        names = {name: name for name in audit.columns} | match(audit.columns, table.columns)
        others = [
            name
            for name in table.order
            if name in table.columns.keys() - {*names.values(), *kept.names}
        ]
        return cls(
            scorer=scorer,
            kept=kept,
            scores=LIST,
            survey=survey,
            names=names,
            spellings=_spellings(table, vocabulary, audit.columns, ids, cells),
            source=table.source,
            notes=[*left_alone(others, audit.skipped), *_excused(survey)],
            **common,
        )

    @property
    def schema(self) -> pa.Schema:
        """A kept column gives way to the list's own of the same name."""
        kept = (f.with_name(f"{f.name} (kept)") if f.name in LIST.names else f for f in self.kept)
        return pa.schema([*kept, *LIST])

    @property
    def batch_rows(self) -> int:
        return max(1, min(BATCH_ROWS, BATCH_CELLS // len(self.names)))

    @property
    def limit(self) -> int:
        return self.scorer.top or MOST_LISTED

    def name_of(self, uri: str) -> str:
        """Return what users call a file. They do not know the copy of a query's rows."""
        return self.source if "/_copies/" in uri else uri

    def _output(
        self, ids: np.ndarray, batch: Columns, place: Place
    ) -> tuple[pa.Table, dict[str, float]]:
        found, features = (
            self.scorer.audit.findings(ids, batch, self.survey),
            self.scorer.source.vocabulary.names,
        )
        chances, is_odd = found.chances.ravel(), found.chances > 0.5
        listed = np.flatnonzero(chances > 0 if self.scorer.top else is_odd)
        listed = listed[np.argsort(-chances[listed], kind="stable")[: self.limit]]
        rows, places = np.divmod(listed, len(self.names))
        texts = {part: np.full(len(rows), None, object) for part in ("value", "expected", "fault")}
        sums = {}
        for at, (name, own) in enumerate(self.names.items()):
            sums[f"odd {own}"] = is_odd[:, at].sum()
            sums[f"judged {own}"] = (ids[:, features.index(name)] != MISSING).sum()
            if len(mine := rows[places == at]):
                cells = as_array(as_written(batch, name)).take(mine)
                values, spelling = found.expected[name].gather(mine), self.spellings[name]
                expected = shown(as_type(values, cells.type, spelling)).fill_null(spelling(values))
                parts = shown(cells), expected, found.faults[name].gather(mine)
                for part, text in zip(texts.values(), parts, strict=True):
                    part[places == at] = text.to_list()
        columns = [
            *(each.take(rows) for each in self._kept(batch)),
            pa.repeat(self.name_of(place.file.uri), len(rows)),
            pa.array(place.in_file + rows),
            pa.array(list(self.names.values())).take(places),
            *(pa.array(each, pa.string()) for each in texts.values()),
            pa.array(chances[listed]),
        ]
        return pa.table(columns, schema=self.schema), sums
