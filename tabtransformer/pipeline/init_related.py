"""`init --related`: proposing how each related table joins the rows, and which rows those are."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from tabtransformer.data.keys import content_hashes, keys_in
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.data.values import ValueType
from tabtransformer.errors import UserError
from tabtransformer.labels.cut_offs import PLAIN_AS_OF, fixed_cut_off
from tabtransformer.pipeline.config import related_tables, scan_source
from tabtransformer.pipeline.config_data import Data, Related
from tabtransformer.pipeline.config_file import settle
from tabtransformer.related import AS_OF, Link, match_rate, propose_link

UNSET = "?"  # stands in a draft of the pipeline for what is yet to be proposed


def propose_links(document: dict[str, Any], folder: Path, is_labeled: bool) -> list[str]:
    """Fill in what the user has not said of the related tables. Returns a sentence on each."""
    section, draft = document["data"], deepcopy(document)
    draft["data"] = {"unlabeled": UNSET, "as_of": UNSET} | draft["data"]
    for table in draft["data"]["related"].values():
        if isinstance(table, dict):
            table.setdefault("by", UNSET)
    pipeline = settle(draft, (), folder, "")
    data, tables = pipeline.data, related_tables(pipeline)
    has_main = data.unlabeled != (str(Path.cwd() / UNSET),)
    main = scan_source(pipeline, "unlabeled") if has_main else None
    links = _links(data, main, tables)
    first, sentences = next(iter(links.values())), []
    for name, link in links.items():
        section["related"][name] = section["related"].pop(name, {}) | keys_of_link(link)
        if link.time_column and data.as_of == UNSET:
            raise UserError(
                f"{name} holds events, timed by {link.time!r}. Give --as-of: the time at which the "
                "rows are judged, or a column that has one per row. Only earlier events count, "
                "since later ones would give the label away."
            )
        sentences.append(_sentence(name, link, tables[link.of] if link.of else main, tables[name]))
    if main and is_labeled and data.unlabeled == data.labeled:
        known = match([*first.by, data.label or "", AS_OF, PLAIN_AS_OF], main.columns)
        is_fixed = data.as_of == UNSET or fixed_cut_off(data.as_of)
        if len(known) == len(main.columns) and is_fixed and not first.is_lookup:
            del section["unlabeled"]  # the file has only labels, and the log has far more keys
            main = None
    if not data.key and (main is None or _is_unique(main, list(first.by))):
        section["key"] = list(first.by)
    return sentences


def keys_of_link(link: Link) -> dict[str, Any]:
    """Return a link as a pipeline file has it."""
    by = list(link.by) if list(link.by) == list(link.by.values()) else dict(link.by)
    own = {"by": by[0] if isinstance(by, list) and len(by) == 1 else by}
    return own | {key: value for key, value in (("time", link.time), ("of", link.of)) if value}


def _links(data: Data, main: Table | None, tables: dict[str, Table]) -> dict[str, Link]:
    """Join each table to the main one, or to one that is joined already. The first has no `of`."""
    links: dict[str, Link] = {}
    while waiting := [name for name in tables if name not in links]:
        key = data.key or (() if main or not links else tuple(next(iter(links.values())).by))
        parents: dict[str | None, Table | None] = {None: main} | {n: tables[n] for n in links}
        found = [
            (name, link)
            for name in waiting
            for of, parent in parents.items()
            if (link := _link(data.related[name], tables[name], of, parent, key))
        ]
        if not found:
            raise UserError(
                f"It is unclear how {waiting[0]} joins the rows. Add data.related.{waiting[0]}.by="
                "COLUMN, or {ours: theirs} if the names differ. If it joins another related "
                f"table, add data.related.{waiting[0]}.of=NAME too."
            )

        def doubt(pair: tuple[str, Link], key: Sequence[str] = key) -> tuple[bool, ...]:
            """Prefer the key, then columns that name a single row, then the main table."""
            name, link = pair
            parent = tables[link.of] if link.of else main
            is_exact = _is_unique(tables[name], list(link.by.values())) or (
                parent is None or _is_unique(parent, list(link.by))
            )
            is_keyed = not link.of and set(link.by) == set(key)
            is_roundabout = bool(link.of and link.time and links[link.of].is_lookup)
            return not is_keyed, is_roundabout, not is_exact, bool(link.of), not link.time

        name, link = min(found, key=doubt)
        if link.is_lookup and not _is_unique(tables[name], list(link.by.values())):
            if not (link.of and links[link.of].time):
                raise UserError(
                    f"{name} has many rows per {', '.join(link.by.values())}, and it is unclear "
                    f"when each was known. Add data.related.{name}.time=COLUMN or, if all were "
                    f"known before any label, data.related.{name}.time=none."
                )
            link = replace(link, time="none")  # the items of an event have its time
        links[name] = link
    return links


def _link(
    given: Related, table: Table, of: str | None, parent: Table | None, key: Sequence[str]
) -> Link | None:
    """Return how a table would join this parent, with what the user gave; None if it would not."""
    if given.of not in (None, of):
        return None
    if UNSET in given.by:
        with suppress(UserError):
            link = propose_link(parent, table, () if of else key)
            return replace(link, time=given.time or link.time, of=of)
        return None
    if parent and len(match(given.by, parent.columns)) < len(given.by):
        return None
    theirs = list(table.require(given.by.values(), "given as `by`").values())
    is_lookup = _is_unique(table, theirs) and set(given.by) != set(key)
    return Link(
        given.by, given.time or (None if is_lookup else propose_link(None, table, theirs).time), of
    )


def _is_unique(table: Table, names: Sequence[str]) -> bool:
    """Say whether no two different rows of a sample are alike in these columns."""
    names = list(table.require(names, "given as `by`").values())
    every = list(dict.fromkeys([*names, *table.flat_columns[:20]]))
    parts = [
        pl.DataFrame({"key": keys_in(b, names, set()), "row": content_hashes(b, every, table)})
        for b in read_sample(table.sample(), every)
    ]
    return bool(parts) and not pl.concat(parts).drop_nulls().unique()["key"].is_duplicated().any()


def _sentence(name: str, link: Link, parent: Table | None, table: Table) -> str:
    how = f"{name}: {table.rows:,} rows, by {', '.join(link.by.values())}"
    how += f", timed by {link.time}" if link.time_column else ""
    times = [own for own, column in table.columns.items() if ValueType.TIME in column.value_types]
    if link.time_column and (others := [own for own in times if own != link.time]):
        how += f" (not by {', '.join(others)})"
    if parent is None:
        return f"{how}."
    return f"{how}. They match {match_rate(parent, link, table):.1%} of {link.of or 'the rows'}."
