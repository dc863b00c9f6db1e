"""Reading a round: which of the rows that were handed out each of its lines is about.

A round is the file that `select` writes and an expert fills in. Its feature cells never reach a
model. They only show whether each label still lies beside its own row.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import NoReturn

import numpy as np
import polars as pl

from tabtransformer.data.keys import find_named, read_rows
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import Table
from tabtransformer.data.values import written_text
from tabtransformer.errors import UserError
from tabtransformer.labels.records import (
    AT_RANDOM,
    BY_MODEL,
    CHOSEN_BY,
    FOLDER,
    LABEL_ID,
    ORDER,
    OWN_COLUMNS,
    ROUND,
    ROW,
    Record,
)

Cells = Mapping[str, Sequence[str]]  # by column, as `cells_of` spells them
COMPARED_COLUMNS = 50
# A spreadsheet may take these for a date, or garble their letters.
_AT_RISK = re.compile(
    r"\d{1,4}[-/.: ]\d|\d*[- ]?(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[- ]?\d*$"
    r"|.*[^\x00-\x7f]"
)


def cells_of(table: Table, names: Sequence[str], rows: np.ndarray) -> dict[str, list[str]]:
    """Return these rows' cells, in a spelling that most of a spreadsheet's changes leave alone."""
    order = rows.argsort()
    batches = list(read_rows(table, names, rows[order])) if names else []
    texts = {name: pl.concat(written_text(batch, name) for batch in batches) for name in names}
    return {name: list(map(_loose, own.gather(order.argsort()))) for name, own in texts.items()}


def _loose(cell: str | None) -> str:
    cell = (cell or "").removeprefix("'")
    if (number := _number(cell)) is not None:
        return f"{number:.6g}" if number != number.to_integral_value() else str(int(number))
    with suppress(ValueError):
        return datetime.fromisoformat(cell).replace(tzinfo=None).isoformat()
    return cell.casefold()


def _number(cell: str) -> Decimal | None:
    with suppress(InvalidOperation):
        number = Decimal(cell.replace(",", "."))
        return number if number.is_finite() and abs(number.adjusted()) < 400 else None
    return None


def could_be(typed: str, given: str) -> bool:
    """Say whether a spreadsheet could have turned the `given` key into the `typed` one."""
    if typed in ("", given) or _AT_RISK.match(given):
        return True
    ours, theirs = _number(typed), _number(given)
    if ours is None or theirs is None or abs(theirs) < 10**11:  # from there on, it shows 1.2E+11
        return False
    return abs(ours - theirs) < 10 ** Decimal(ours.normalize().as_tuple().exponent or 0) and (
        len(ours.normalize().as_tuple().digits) <= 6 or abs(theirs) >= 10**15
    )


def wrong_key(typed: Cells, given: Cells, rows: Sequence[int], key: Sequence[str]) -> int | None:
    """Return the first line whose key is not its row's. `rows` has each line's row of `given`."""
    for name in key:
        for line, (cell, row) in enumerate(zip(typed[name], rows, strict=True)):
            if not could_be(cell, given[name][row]):
                return line
    return None


def moved_line(typed: Cells, given: Cells, rows: Sequence[int]) -> tuple[int, str] | None:
    """Return a line that shows another row's cells, and one such column. Corrections pass."""
    differing = defaultdict(list)
    for name, cells in typed.items():
        own = given[name]
        changed = [line for line, row in enumerate(rows) if cells[line] != own[row]]
        in_place = {row for line, row in enumerate(rows) if cells[line] == own[row]}
        displaced = Counter(cell for row, cell in enumerate(own) if row not in in_place)
        moved = (Counter(cells[line] for line in changed) & displaced).total()
        if moved >= max(2, len(changed) / 2):
            return next(line for line in changed if cells[line] in displaced), name
        if len(changed) <= len(rows) / 2:  # or the spreadsheet has respelled the whole column
            for line in changed:
                differing[line].append(name)
    names = [name for name in typed if not set(typed[name]).isdisjoint(given[name])]
    whole_rows = set(zip(*(given[name] for name in names), strict=True))
    for line, changed_names in differing.items():
        if len(changed_names) > 1 and tuple(typed[name][line] for name in names) in whole_rows:
            return line, changed_names[0]
    return None


def matching_rows(typed: Cells, given: Cells) -> tuple[list[int | None], bool]:
    """Return each line's row, going by its cells alone, and whether those tell the rows apart."""
    names = [name for name in typed if _mostly_among(typed[name], set(given[name]))]
    lines = len(next(iter(typed.values()), ()))
    if len(names) < max(len(typed) / 2, 1):
        return [None] * lines, False
    rows_with = defaultdict(list)
    for row, cells in enumerate(zip(*(given[name] for name in names), strict=True)):
        rows_with[cells].append(row)
    are_distinct = len(rows_with) >= 0.9 * len(given[names[0]])
    lines_cells = zip(*(typed[name] for name in names), strict=True)
    return [own.pop(0) if (own := rows_with[c]) else None for c in lines_cells], are_distinct


def _mostly_among(cells: Sequence[str], known: set[str]) -> bool:
    return sum(cell in known for cell in cells) >= 0.9 * len(cells)


@dataclass(frozen=True)
class Line:
    """One row of a round's file."""

    label_id: str | None = None  # None for a row that someone added
    round: int = 0
    order: int = 0
    is_random: bool = False
    row_name: str | None = None
    table: Table | None = None  # that has its features, unless only the line itself has
    row: int = -1
    was_drawn: bool = False
    newest_by: str | None = None


def line_of(record: Record, row: int, is_trained_on: bool = False) -> Line:
    is_random = row >= record.chosen and not is_trained_on
    own = record.label_ids[row], record.number, row + 1, is_random, record.row_names[row]
    return Line(*own, record.rows, row, row >= record.chosen, record.newest_by)


def _text(table: Table, name: str) -> list[str | None]:
    parts = [written_text(batch, name).str.to_lowercase() for batch in read_table(table, [name])]
    return pl.concat(parts).to_list() if parts else []


def read_round(
    table: Table,
    label: str,
    records: Sequence[Record],
    key: Sequence[str],
    shards: Callable[[], Table | None],
) -> list[Line]:
    """Return a line for each of the file's rows, or refuse if any may be about another row."""
    if not table.rows:
        return []
    if LABEL_ID in table.columns:
        lines = _by_label_id(table, label, records)
    elif ROW in table.columns or not (lines := recognised(table, label, records, key)):
        lines = _without_record(table, shards())
    _refuse_moved_cells(table, label, lines, key)
    return lines


def _by_label_id(table: Table, label: str, records: Sequence[Record]) -> list[Line]:
    known = {each: (own, row) for own in records for row, each in enumerate(own.label_ids)}
    label_ids, labels = _text(table, LABEL_ID), _text(table, label)
    if not any(label_ids) and any(labels):
        _refuse_unknown(table, 0, None)
    lines, typed = [], zip(*(_text(table, n) for n in (ROUND, ORDER, CHOSEN_BY)), strict=True)
    for at, (label_id, (number, order, chosen_by)) in enumerate(zip(label_ids, typed, strict=True)):
        if label_id not in known:
            if label_id or labels[at]:
                _refuse_unknown(table, at, label_id)
            lines.append(Line())
            continue
        record, row = known[label_id]
        # These three lie at the far end, where a sort may have left them behind.
        is_own = (number, order) == (str(record.number), str(row + 1))
        if is_own and chosen_by == AT_RANDOM and row < record.chosen:
            raise UserError(
                f"In {table.describe_row(at)}, {CHOSEN_BY} is {AT_RANDOM!r}, but the model "
                f"chose that row, so it cannot score a model. Change it back to {BY_MODEL!r}."
            )
        lines.append(line_of(record, row, is_trained_on=is_own and chosen_by == BY_MODEL))
    return lines


def _refuse_unknown(table: Table, at: int, label_id: str | None) -> NoReturn:
    if label_id is None:
        raise UserError(
            f"In {table.describe_row(at)}, there is a label but no {LABEL_ID}, which names its "
            "row. Restore that cell. Labels of other rows belong in a file of their own."
        )
    raise UserError(
        f"In {table.describe_row(at)}, {LABEL_ID} is {label_id!r}, which no round has. If the "
        f"cell was changed, restore it. If the file was moved, bring the folder {FOLDER} along. If "
        f"that is lost, delete the column {LABEL_ID}: the rows are then taken by their key or "
        "their cells."
    )


def _compared(table: Table, other: Table, label: str, key: Sequence[str]) -> list[str]:
    """Return the columns by which two tables are compared: the key, then others that both have."""
    hidden = {*OWN_COLUMNS, *match([label], other.columns).values()}
    names = [
        *match(key, other.columns),
        *(name for name in other.flat_columns if name not in hidden),
    ]
    return list(match(list(dict.fromkeys(names)), table.columns))[:COMPARED_COLUMNS]


def same_cells(
    table: Table, lines: np.ndarray, other: Table, rows: np.ndarray, label: str, key: Sequence[str]
) -> np.ndarray:
    """Return a mask of the lines that show the cells of their row in `other`, the key aside."""
    keys = match(key, other.columns)
    names = [name for name in _compared(table, other, label, key) if name not in keys]
    (own_lines, ours), (own_rows, theirs) = (
        np.unique(a, return_inverse=True) for a in (lines, rows)
    )
    typed, given = cells_of(table, names, own_lines), cells_of(other, names, own_rows)
    is_same = np.ones(len(lines), dtype=bool)
    for name in names:
        is_same &= np.array(typed[name])[ours] == np.array(given[name])[theirs]
    return is_same


def recognised(
    table: Table, label: str, records: Sequence[Record], key: Sequence[str]
) -> list[Line]:
    """Return the lines of a round that has lost its ids, by their cells; none if it is no round."""
    stem = posixpath.basename(table.files[0].uri).partition(".")[0]
    rivals = []
    for record in (each for each in records if table.rows <= len(each.label_ids)):
        names = _compared(table, record.rows, label, key)
        typed = cells_of(table, names, np.arange(table.rows))
        given = cells_of(record.rows, names, np.arange(record.rows.rows))
        alike = sum(_mostly_among(typed[name], set(given[name])) for name in names)
        rivals.append((alike, record, typed, given))
    # Columns of few values may fit another round too, so the one that most columns fit goes first.
    for _, record, typed, given in sorted(rivals, key=lambda each: -each[0]):
        rows, are_distinct = matching_rows(typed, given)
        found = [row for row in rows if row is not None]
        is_named = stem == record.file.partition(".")[0] or CHOSEN_BY in table.columns
        if len(found) > table.rows / 2 and (are_distinct or is_named):
            if len(found) < table.rows:
                raise UserError(
                    f"{table.source} has lost the column {LABEL_ID} of round {record.number}, and "
                    f"{table.describe_row(rows.index(None))} is like none of its rows. Restore it."
                )
            return [line_of(record, row) for row in found]
    return []


def _without_record(table: Table, shards: Table | None) -> list[Line]:
    """Return the lines of a round that has no record, from the columns that `select` wrote."""
    numbers, orders, choosers, names = (_text(table, n) for n in (ROUND, ORDER, CHOSEN_BY, ROW))
    rows = np.full(table.rows, -1)
    if shards:
        rows = find_named(shards, pl.Series(names, dtype=pl.String))
    lines = []
    each = zip(numbers, orders, choosers, names, rows.tolist(), strict=True)
    for at, (number, order, chosen_by, name, row) in enumerate(each):
        if not (number or chosen_by or name):
            lines.append(Line())
            continue
        if not (
            number and number.isdecimal() and int(number) and chosen_by in (BY_MODEL, AT_RANDOM)
        ):
            raise UserError(
                f"In {table.describe_row(at)}, {ROUND} or {CHOSEN_BY} is missing or changed. "
                f"They say whether a row may be trained on. Restore the round, and {BY_MODEL!r} or "
                f"{AT_RANDOM!r}."
            )
        place = int(order) if order and order.isdecimal() else 0
        label_id = name or (f"r{number}-{place}" if place else None)
        found = (shards, row) if row >= 0 else (None, -1)
        lines.append(Line(label_id, int(number), place, chosen_by == AT_RANDOM, name, *found))
    return lines


def _refuse_moved_cells(table: Table, label: str, lines: list[Line], key: Sequence[str]) -> None:
    """Refuse a round in which an id lies beside another row's cells, which the expert judged."""
    by_table = defaultdict(list)
    for at, line in enumerate(lines):
        if line.table:
            by_table[id(line.table)].append(at)
    for places in by_table.values():
        first = lines[places[0]]
        assert first.table
        rows = np.array([lines[at].row for at in places])
        # All of a record's rows, since a line may have the cells of one that was deleted.
        known = np.arange(first.table.rows) if ROW not in table.columns else np.unique(rows)
        names = _compared(table, first.table, label, key)
        typed = cells_of(table, names, np.array(places))
        given, own = cells_of(first.table, names, known), known.searchsorted(rows).tolist()
        column = ROW if ROW in table.columns else LABEL_ID
        wrong = wrong_key(typed, given, own, [name for name in key if name in names])
        if wrong is not None:
            cause = f"In {table.describe_row(places[wrong])}, the key is not that of its {column}."
        elif moved := moved_line(typed, given, own):
            place = table.describe_row(places[moved[0]])
            cause = f"In {place}, {moved[1]!r} is that of another {column}."
        else:
            continue
        also = f", and set {CHOSEN_BY} to {BY_MODEL!r}" if column == ROW else ""
        raise UserError(
            f"{cause} Were only some columns sorted or moved? Undo that. Or, if each label is "
            f"right for the cells beside it, delete the column {column}{also}."
        )
