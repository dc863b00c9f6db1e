"""The settings under which a table's cells would be numbers and dates. Only errors use them."""

from collections.abc import Mapping

import polars as pl

from tabtransformer.table.readers.csv import dates
from tabtransformer.table.readers.csv.cells import Pattern, fit
from tabtransformer.table.readers.csv.dialect import Dialect, setting

Cells = Mapping[str, pl.Series]  # each column's distinct cells, without the missing

_MARKS = [(d, t) for t in (None, ",", ".", "'", " ") for d in ".," if d != t]
_NUMBERS = Pattern.NUMBER, Pattern.OTHER_NUMBER
_QUANTITIES = *_NUMBERS, Pattern.TIME, Pattern.UTC_TIME, Pattern.DURATION, Pattern.OTHER_DATE
MOST_MARKERS = 5


def fit_any(cells: pl.Series, patterns: tuple[Pattern, ...] = _QUANTITIES) -> pl.Series:
    """Say of each cell whether it is a number or a time, in whichever notation."""
    fits = [fit(cells, pattern).alias(pattern) for pattern in patterns]
    return pl.select(pl.any_horizontal(fits)).to_series()


def without_markers(cells: pl.Series) -> pl.Series:
    return cells.filter(~fit(cells, Pattern.MARKER))


def null_values(columns: Cells) -> list[str]:
    markers: set[str] = set()
    for cells in columns.values():
        if len(others := without_markers(cells)) and fit_any(others).all():
            markers |= set(cells.filter(fit(cells, Pattern.MARKER)))
    return [setting("null_values", marker) for marker in sorted(markers)[:MOST_MARKERS]]


def marks(columns: Cells, dialect: Dialect) -> list[str]:
    """Name the marks that read the most columns. 1,234 alone has two readings."""
    numbers = [without_markers(cells) for cells in columns.values()]
    numbers = [cells for cells in numbers if fit_any(cells, _NUMBERS).all()]
    given, read = (dialect.decimal, dialect.thousands), {}
    for decimal, thousands in _MARKS:
        trial = dialect.but(decimal=decimal, thousands=thousands)
        fits = (fit(cells, Pattern.NUMBER, trial).all() for cells in numbers)
        read[decimal, thousands] = {place for place, is_read in enumerate(fits) if is_read}
    own, most = read.get(given, set()), max(map(len, read.values()))
    if most == len(own) and given != _MARKS[0]:  # or the advice would go in a circle
        return []
    best = [pair for pair in _MARKS if len(read[pair]) == most and read[pair] - own]
    best = [(d, t) for d, t in best if t is None or (d, None) not in best]
    readings = [
        [setting("decimal", d)] * (d != given[0]) + [setting("thousands", t)] * (t != given[1])
        for d, t in best
    ]
    if len(readings) > 1:
        return ["either " + " or ".join(" with ".join(reading) for reading in readings)]
    return readings[0] if readings else []


def date_formats(columns: Cells, dialect: Dialect) -> list[str]:
    """Columns that tell the day from the month decide for those that don't."""
    given, choices = dialect.date_formats, {}
    for name, cells in columns.items():
        cells = without_markers(cells)
        cells = cells.filter(~fit_any(cells, (Pattern.TIME, Pattern.UTC_TIME)))
        if len(cells) and (found := {o: dates.formats_of(cells, o) for o in (True, False)}):
            choices[name] = {order: formats for order, formats in found.items() if formats}
            own = dates.choose([{name: cells}], given).get(name, ()) if given else ()
            read = [dates.as_iso(cells, each) for each in own]
            if not choices[name] or (read and not pl.select(pl.coalesce(read))[:, 0].has_nulls()):
                del choices[name]
    orders = {order for own in choices.values() if len(own) == 1 for order in own}

    def needed(preferred: bool) -> list[str]:
        chosen = (own.get(preferred) or own[not preferred] for own in choices.values())
        formats = sorted({each for formats in chosen for each in formats} - {*given})
        return [setting("date_format", each) for each in formats]

    if choices and not (needed(True) and needed(False)) and len(orders) != 1:
        return ["ISO dates, where its dates fit more than one of the given formats"]
    if len(orders) == 1 or needed(True) == needed(False):
        return needed(True in orders)
    day_first, month_first = (" with ".join(needed(order)) for order in (True, False))
    return [f"either {day_first} if the day comes first, or {month_first} if the month does"]
