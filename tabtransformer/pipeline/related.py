"""The related stage: the main table and its related tables in, the table with more columns out."""

import json
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Self

import pyarrow as pa

from tabtransformer.cluster.session import RaySession
from tabtransformer.data.arrays import with_fields
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table, schema_of
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.labels.cut_offs import fixed_cut_off
from tabtransformer.pipeline.config import Pipeline, related_tables, scan_source
from tabtransformer.pipeline.config_data import Data
from tabtransformer.pipeline.labels import refuse_unknown_ignored
from tabtransformer.related import (
    Link,
    Relations,
    Run,
    fit_relations,
    key_rows,
    with_related,
)
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.storage import formats, fs, locking

log = logging.getLogger(__name__)

FOLDER = "related"
PREVIEW_ROWS, PREVIEW_GROUPS = 20_000, 16
METHOD = 1  # raise it when the same tables would give other relations


def links_of(data: Data) -> dict[str, Link]:
    return {name: Link.parse(own.by, own.time, own.of) for name, own in data.related.items()}


def refuse_other_relations(data: Data, backbone: Backbone) -> None:
    """Refuse a pipeline whose related tables are not those that a backbone was pretrained with."""
    relations, ours = backbone.vocabulary.relations, links_of(data)
    theirs = {name: own.link for name, own in relations.tables.items()} if relations else {}
    again = "Or pretrain a new backbone, without pretrain.continue_from and finetune.backbone."
    if extra := [name for name in ours if name not in theirs]:
        raise UserError(
            f"{backbone.source} was pretrained without the related table {listing(extra)}. Take "
            f"that out of data.related. {again}"
        )
    for name, link in theirs.items():
        if ours.get(name) != link:
            keys = {"by": dict(link.by), "time": link.time, "of": link.of}
            shown = json.dumps({"path": "..."} | {key: own for key, own in keys.items() if own})
            raise UserError(
                f"{backbone.source} was pretrained with data.related.{name}: {shown}. Give it so. "
                + again
            )
    read = {
        f"{name}.{column}": held
        for name, own in (relations.tables.items() if relations else ())
        for column, held in own.types.items()
        if f"{name}.{column}" not in backbone.vocabulary.roles  # whose roles are checked as any's
    }
    for role, names in data.roles.items():
        for name, own in match(names, read).items():
            if (read[own] == "text") == (role == "numeric"):
                raise UserError(
                    f"{backbone.source} summarises {name!r} in another role than {role}. Take it "
                    f"off that list. {again}"
                )


class Rows(NamedTuple):
    """The unlabeled rows with all their columns, and how the related ones among them are made."""

    table: Table
    relations: Relations | None


class RelatedStage:
    """Fits the relations, or takes a backbone's, and adds their columns to the unlabeled rows.

    Both are kept in the work directory by their inputs. With no related table, it adds nothing.
    """

    def __init__(self, pipeline: Pipeline, also: Sequence[str] = ()) -> None:
        """Scan the tables, and refuse what is wrong with their columns. It reads no event."""
        self.pipeline, data = pipeline, pipeline.data
        self.given: Relations | None = None
        is_given = data.unlabeled or not data.related
        self.main = scan_source(pipeline, "unlabeled", also) if is_given else None
        keys = {name: pa.nulls(0) for name in data.key}
        self.schema = self.main or schema_of(keys, "The table of keys")
        self.tables = related_tables(pipeline)
        if data.as_of and not data.is_timed:
            message = "data.as_of goes unused: no table in data.related has a time."
            log.warning(message, extra={"once": True})
        for name, own in data.related.items():
            table, wanted_as = self.tables[name], f"named in data.related.{name}"
            table.require([*own.by.values(), *filter(None, [own.timed_by])], wanted_as)
            if self.main and not own.of:
                self.main.require(own.by, wanted_as)
        if data.is_timed and data.as_of and not fixed_cut_off(data.as_of):
            if not self.main:
                raise UserError(
                    f"data.as_of is {data.as_of!r}, which is no number and no time such as "
                    "2026-03-01. If it is a column, give the rows that have it as data.unlabeled."
                )
            self.main.require([data.as_of], "data.as_of, which is no time and no number")
        if self.tables:
            self._check_ignored()

    def _check_ignored(self) -> None:
        """Refuse slips in data.ignore, but for the names that only fitting will know."""
        data = self.pipeline.data
        for name, table in self.tables.items():
            unplaced = set(data.ignore) - {
                data.label,
                *with_fields(data.ignore, self.schema.columns),
            }
            if bare := sorted(match(unplaced, table.columns)):
                raise UserError(
                    f"data.ignore lists {bare[0]!r}, which only {name} has. Write {name}.{bare[0]}."
                )
        known = [name for name in data.ignore if name in data.related or data.is_related(name)]
        refuse_unknown_ignored(self.pipeline, self.schema, known)

    def take_relations_of(self, backbone: Backbone) -> Self:
        """Make the columns as a backbone has learned them, and fit no new relations."""
        refuse_other_relations(self.pipeline.data, backbone)
        self.given = backbone.vocabulary.relations
        return self

    def _note(self, given: Relations | None) -> str:
        """Return the file of the relations. It is written once their columns are there too."""
        data = self.pipeline.data
        links = [[name, own.by, own.time, own.of] for name, own in data.related.items()]
        tables = [table.fingerprint for table in (self.main, *self.tables.values()) if table]
        recipe = given.digest if given else [data.label, data.ignore, self._roles]
        inputs = formats.digest(METHOD, links, tables, data.as_of, recipe)
        return self.pipeline.path(FOLDER, "relations", f"{inputs}.json")

    @property
    def _roles(self) -> dict[str, str]:
        data = self.pipeline.data
        listed = {name: role for role, names in data.roles.items() for name in names}
        return {name: role for name, role in listed.items() if data.is_related(name)}

    def stored(self) -> Rows | None:
        """Return the result, if that needs no event to be read."""
        if self.main and not self.tables:
            return Rows(self.main, None)
        return self._with(relations, map) if (relations := self._done()) else None

    def _done(self) -> Relations | None:
        if not fs.exists(note := self._note(self.given)):
            return None
        return self.given or Relations.from_stored(json.loads(fs.read(note)))

    def build(self, ray: RaySession) -> Rows:
        """Return the stored result, or compute it: on Ray, if the tables are large."""
        return self._build(ray.map)

    def build_here(self) -> Rows:
        """Return the stored result, or compute it in this process."""
        return self._build(map)

    def _build(self, run: Run) -> Rows:
        if not self.tables:
            return Rows(self.rows(map), None)
        with locking.hold(self.pipeline.lock(FOLDER)):
            if relations := self._done():
                log.info("Related tables: up to date.", extra={"once": True})
                return self._with(relations, run)
            sizes = (f"{table.rows:,} rows of {name}" for name, table in self.tables.items())
            log.info("Related tables: reading %s.", ", ".join(sizes))
            relations = self.given or self._fit(self.rows(run), self.pipeline.path(FOLDER), run)
            for line in () if self.given else relations.describe().splitlines():
                log.info("  %s", line)
            rows = self._with(relations, run)
            for note in {self._note(self.given), self._note(relations)}:
                fs.write(note, json.dumps(relations.stored()).encode())
        return rows

    def rows(self, run: Run) -> Table:
        """Return the main table, without the related columns: as given, or the first one's keys."""
        if self.main:
            return self.main
        data, folder = self.pipeline.data, self.pipeline.path(FOLDER)
        name, link = next(iter(links_of(data).items()))
        return key_rows(link, self.tables[name], data.as_of, folder, run)

    @contextmanager
    def preview(self, run: Run = map) -> Iterator[Rows]:
        """Yield the stored result, or else a quick one for a few rows, which is not kept."""
        if stored := self.stored():
            yield stored
            return
        table, as_of = self.rows(run), self.pipeline.data.as_of
        groups = table.row_groups[:: math.ceil(len(table.row_groups) / PREVIEW_GROUPS)]
        groups = [replace(own, stop=min(own.stop, PREVIEW_ROWS // len(groups))) for own in groups]
        few = replace(table, row_groups=groups, rows=sum(own.rows for own in groups))
        with tempfile.TemporaryDirectory(prefix="tt-related-") as folder:
            relations = self._fit(few, folder, map)
            yield Rows(with_related(few, relations, self.tables, as_of, folder), relations)

    def _fit(self, rows: Table, folder: str, run: Run) -> Relations:
        data = self.pipeline.data
        given = rows, links_of(data), self.tables, data.as_of
        relations = fit_relations(
            *given, label=data.label, ignore=data.ignore, roles=self._roles, folder=folder, run=run
        )
        known = {*relations.source_columns, *relations.outputs, *rows.columns}
        listed = [name for name in (*data.ignore, *self._roles) if data.is_related(name)]
        if unknown := [name for name in listed if name not in with_fields(listed, known)]:
            hint = suggestion(unknown[0], known)
            raise UserError(f"The pipeline lists {listing(unknown)}, which is no column.{hint}")
        return relations

    def _with(self, relations: Relations, run: Run) -> Rows:
        as_of, folder = self.pipeline.data.as_of, self.pipeline.path(FOLDER)
        return Rows(
            with_related(self.rows(run), relations, self.tables, as_of, folder, run), relations
        )
