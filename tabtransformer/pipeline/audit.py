"""The end of `audit`: the worst cells of all batches as one list, and a page beside it."""

import hashlib
import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from tabtransformer.data import writing
from tabtransformer.errors import UserError
from tabtransformer.scoring.cleaning import OddCells
from tabtransformer.scoring.outputs import Written
from tabtransformer.scoring.streaming import BatchSummary, ScoredBatch
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

REMEMBERED = 8  # lists. Those of one name and several formats share a page
_RECORD = re.compile(rb'<meta name="tabtransformer-lists" content="([0-9a-f ]*)">')


def page_of(uri: str) -> str:
    return f"{posixpath.splitext(uri)[0]}.html"


def _digest(uri: str) -> str:
    filesystem, path = fs.locate(uri)
    digest = hashlib.sha256()
    with filesystem.open_input_file(path) as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def _earlier_lists(uri: str, overwrite: bool) -> list[str]:
    """Return the digests that the page has of lists as they were written. Refuse any loss."""
    page = page_of(uri)
    record = _RECORD.search(fs.read(page)) if fs.info(page).size else None
    digests = record[1].decode().split() if record else []
    if not overwrite:
        advice = "Name another output, or give --overwrite."
        if fs.info(page).size and not record:
            raise UserError(f"{page} is no page of an earlier audit, and would be lost. {advice}")
        if fs.info(uri).size and _digest(uri) not in digests:
            raise UserError(
                f"{uri} is not as an audit wrote it, by the record in {page}, so any work in it "
                f"would be lost. {advice}"
            )
    return digests


def _worst(tables: list[pa.Table], limit: int) -> pa.Table:
    """Cells of equal chance stay in the table's order."""
    cells = pa.concat_tables(tables)
    return cells.take(pc.sort_indices(cells["chance"], [("", "descending")])[:limit])


def write_list(
    scoring: OddCells,
    scored: Iterable[ScoredBatch],
    uri: str,
    style: writing.TextStyle,
    overwrite: bool,
) -> Generator[BatchSummary, None, None]:
    """Yield each batch's summary, and write both files after the last.

    It holds little more than twice the cells that the list may have, however many are odd.
    """
    _earlier_lists(uri, overwrite)
    held, count = [scoring.schema.empty_table()], 0
    sums, by_shard = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for cells, summary in scored:
        if len(cells):
            held.append(cells)
        if (count := count + len(cells)) > 2 * scoring.limit:
            held, count = [_worst(held, scoring.limit)], scoring.limit
        sums.update(summary.sums)
        by_shard[scoring.name_of(summary.counts.file.uri)].update(summary.sums)
        yield summary
    from tabtransformer import report

    cells, names = _worst(held, scoring.limit), list(scoring.names.values())
    columns = [report.Share(name, sums[f"odd {name}"], sums[f"judged {name}"]) for name in names]
    shards = []
    for shard, own in by_shard.items():
        odd, judged = (sum(own[f"{part} {name}"] for name in names) for part in ("odd", "judged"))
        shards.append(report.Share(shard, odd, judged, max(names, key=lambda n: own[f"odd {n}"])))
    content = writing.as_file(cells, uri, style)
    digests = [hashlib.sha256(content).hexdigest(), *_earlier_lists(uri, overwrite)[:REMEMBERED]]
    page = report.render_audit(
        scoring.source,
        columns,
        shards,
        backbone=scoring.scorer.source.source,
        list=posixpath.basename(uri),
        listed=len(cells),
        notes=scoring.notes,
        digests=digests,
    )
    fs.write(page_of(uri), page.encode())  # first, so that it knows whichever list is there
    fs.write(uri, content)


def outcome(scoring: OddCells, rows: int, sums: Counter[str], uri: str) -> Written:
    """Return what the command reports of the list."""
    odd, judged = (
        sum(sums[f"{part} {name}"] for name in scoring.names.values()) for part in ("odd", "judged")
    )
    if odd > scoring.limit and not scoring.scorer.top:
        log.warning(
            "The list is cut at the worst %s cells. --top gives more.", f"{scoring.limit:,}"
        )
    listed = min(scoring.limit, judged if scoring.scorer.top else odd)
    found = f"{odd:,} of {judged:,} cells in {rows:,} rows are more likely wrong than right."
    if listed > odd:
        found += " The other listed cells are only the next oddest."
    line = f"Wrote {listed:,} cells to {uri}, and a page to {page_of(uri)}"
    facts = {"page": page_of(uri), "rows": rows, "cells": int(listed), "odd_cells": int(odd)}
    return Written(line, [*scoring.notes, found], facts)
