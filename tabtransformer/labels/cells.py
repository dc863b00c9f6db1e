"""Comparing a round's cells, after an expert and a spreadsheet, with those that were handed out.

The cells never reach a model. They only show whether each label still lies beside its own row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal, InvalidOperation

import numpy as np
import polars as pl

from tabtransformer.table.files.join import read_rows
from tabtransformer.table.schema import Table
from tabtransformer.table.values import written_text

Cells = Mapping[str, Sequence[str]]  # by column, as `loose` spells them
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
        return f"{number:.6g}" if number != number.to_integral_value() else _whole(number)
    with suppress(ValueError):
        return datetime.fromisoformat(cell).replace(tzinfo=None).isoformat()
    return cell.casefold()


def _number(cell: str) -> Decimal | None:
    with suppress(InvalidOperation):
        number = Decimal(cell.replace(",", "."))
        return number if number.is_finite() and abs(number.adjusted()) < 400 else None
    return None


def _whole(number: Decimal) -> str:
    return str(int(number))


def could_be(typed: str, given: str) -> bool:
    """Say whether a spreadsheet could have made the one key of the other."""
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
    """Return a line with cells of another row, and such a column. Corrected cells do not count."""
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
