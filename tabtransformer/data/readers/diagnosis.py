"""All the settings that a text file needs, found by trying them on its beginning.

This only words a message, after a failure: no setting is ever guessed.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from tabtransformer.data import cells as notation
from tabtransformer.data.cells import Pattern, fit, trimmed
from tabtransformer.data.dialect import NO_QUOTE, Dialect, setting
from tabtransformer.data.names import match
from tabtransformer.data.readers.csv_rows import Parser
from tabtransformer.errors import UserError

HEAD_CHARACTERS, HEAD_COLUMNS = 4_000_000, 2000
_ENCODINGS = "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252", "latin-1"
_SEPARATORS = ",;\t|"
_FIRST_LINES, _MOST_ROWS_OF_UNITS = 50, 3

Examples = Mapping[str, Sequence[str]]  # by column, odd cells from anywhere in the file


@dataclass(frozen=True)
class Text:
    source: str
    lines: Callable[[str], Iterator[str]]  # in an encoding
    is_sheet: bool = False  # then the separator and the quotes are not the user's


def explain(text: Text, dialect: Dialect, examples: Examples, failed_at: int = 0) -> str:
    """Return a sentence after a space, or nothing. `failed_at` is where a bad row begins."""
    try:
        encoding, lines = _decoded(text, dialect, failed_at)
    except (OSError, UserError):
        return ""
    better = _layout(text, lines, dialect.but(encoding=encoding))
    better, columns = _parsed(text, lines, better)
    first = pl.Series([cells[0] for cells in columns.values()], dtype=pl.String)
    advice, has_names = [], bool(examples) or dialect.header is not None or dialect.columns
    if not has_names and notation.fit_any(first).any():
        advice.append(f"either {setting('columns', 'NAME,NAME,...')} or {setting('header', False)}")
    elif dialect.has_header:
        columns = {name: cells[1 + dialect.skip_after_header :] for name, cells in columns.items()}
        if units := _rows_of_units(columns):
            better = better.but(skip_after_header=dialect.skip_after_header + units)
            columns, examples = {name: cells[units:] for name, cells in columns.items()}, {}
    names = dialect.columns or (first if dialect.has_header else ())
    places = {name: f"column_{place}" for place, name in enumerate(names, 1) if name}
    examples = {places[held]: examples[name] for name, held in match(examples, places).items()}
    changed = [(key, value) for key, value in better if value != getattr(dialect, key)]
    advice = [setting(*each) for each in changed] + advice
    return _sentence(advice + _notation(columns, dialect, examples))


def explain_cells(columns: Mapping[str, pl.Series], dialect: Dialect, examples: Examples) -> str:
    """`explain`, for a format that has its own layout."""
    columns = {name: trimmed(cells, dialect) for name, cells in columns.items()}
    return _sentence(_notation(columns, dialect, examples))


def has_another_layout(text: Text, dialect: Dialect) -> bool:
    lines = _head(text, dialect.encoding, 0)
    return any("\0" in line for line in lines[:2]) or _layout(text, lines, dialect) != dialect


def _sentence(advice: list[str]) -> str:
    if len(advice) > 1:
        advice = [", ".join(advice[:-1]), advice[-1]]
    return f" It seems to need {' and '.join(advice)}." if advice else ""


def _notation(columns: Mapping[str, pl.Series], dialect: Dialect, examples: Examples) -> list[str]:
    distinct = {name: cells.drop_nulls().unique() for name, cells in columns.items()}
    for name, held in match(examples, distinct).items():
        distinct[held] = pl.concat([distinct[held], pl.Series(examples[name], dtype=pl.String)])
    marks, formats = notation.marks(distinct, dialect), notation.date_formats(distinct, dialect)
    return [*notation.null_values(distinct), *marks, *formats]


def _head(text: Text, encoding: str, least_lines: int) -> list[str]:
    """Return the first lines. The rest of the `least_lines` are only decoded, but for the last."""
    lines, characters, source = [], 0, text.lines(encoding)
    for number, line in enumerate(source, 1):
        if characters < HEAD_CHARACTERS:
            lines.append(line)
            characters += len(line)
        elif number == least_lines:
            lines.append(line)
        elif number > least_lines:
            break
    return lines


def _decoded(text: Text, dialect: Dialect, failed_at: int) -> tuple[str, list[str]]:
    """UTF-8 comes before the given encoding, because other text is hardly ever valid UTF-8."""
    for encoding in dict.fromkeys(["utf-8", dialect.encoding, *_ENCODINGS]):
        with suppress(UnicodeError):
            lines = _head(text, encoding, failed_at)
            if not any("\0" in line for line in lines) and (len(lines) > 1 or encoding == "utf-8"):
                with suppress(UnicodeError):
                    if encoding == dialect.encoding or lines == _head(
                        text, dialect.encoding, failed_at
                    ):
                        return dialect.encoding, lines
                return encoding, lines
    raise UserError("It is no text.")


def _layout(text: Text, lines: list[str], dialect: Dialect) -> Dialect:
    """Find the separator, and the lines above the table."""
    lines = [line.strip("\r\n\ufeff") for line in lines[dialect.skip_rows :][:_FIRST_LINES]]
    own, body = dialect.separator_of(text.source), list(filter(None, lines[1:]))
    with_commas = [line for line in body if "," in line]
    is_one_column = own == "," and with_commas and "," not in lines[0]
    if is_one_column and all(re.fullmatch(r"-?[0-9.]+(,[0-9]+)?", line) for line in body):
        return dialect.but(separator=";")  # of numbers with decimal commas

    def split(separator: str) -> list[list[str]]:
        return [next(csv.reader([line[: 1 << 16]], delimiter=separator)) for line in lines]

    def usual(rows: list[list[str]]) -> tuple[int, int]:
        """Return how many rows have the commonest width above one, and that width."""
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    others = "" if text.is_sheet else _SEPARATORS
    separator = max(own + others, key=lambda each: (usual(split(each))[0], each != ","))
    rows = split(separator)
    count, width = usual(rows)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if 2 * count < sum(map(bool, filled)) or not count:
        return dialect
    width_used = max(filled)  # a sheet may have empty columns
    starts = (
        at for at, row in enumerate(rows) if len(row) == width and 2 * filled[at] > width_used
    )
    if any(filled[: (start := next(starts, 0))]):
        dialect = dialect.but(skip_rows=dialect.skip_rows + start)
    return dialect if separator == own else dialect.but(separator=separator)


def _parsed(text: Text, lines: list[str], dialect: Dialect) -> tuple[Dialect, dict[str, pl.Series]]:
    """Return the first quoting under which the lines parse, and columns that include the header."""
    whole, trials = "".join(lines), [dialect]
    separator = re.escape(dialect.separator_of(text.source))
    if not text.is_sheet:
        if re.search(rf'\\["{separator}]', whole):
            trials.insert(0, dialect.but(escape="\\"))
        if re.search(rf"(?m)(^|{separator}) ?'[^']*'\r?($|{separator})", whole):
            is_all_quoted = whole.count("'") >= 2 * len(lines) and '"' not in whole
            trials.insert(0 if is_all_quoted else len(trials), dialect.but(quote="'"))
        trials += [dialect.but(quote='"'), dialect.but(quote=NO_QUOTE)]
    # The head may end within a quoted cell.
    cut = [lines[:-count] for count in (1, 2, 3)] if len(whole) >= HEAD_CHARACTERS else []
    for part in (lines, *cut):
        for trial in trials:
            with suppress(UserError):
                parser = Parser(iter(part), text.source, trial.but(header=False, columns=()))
                batches = list(parser.batches())
                if not parser.swallower:
                    names = parser.names[:HEAD_COLUMNS]
                    columns = (pl.concat(batch[name] for batch in batches) for name in names)
                    return trial, {
                        n: trimmed(c, trial) for n, c in zip(names, columns, strict=True)
                    }
    return dialect, {}


def _rows_of_units(columns: Mapping[str, pl.Series]) -> int:
    """Count the first rows that hold no number, and words where the other rows hold numbers."""
    for count in range(_MOST_ROWS_OF_UNITS + 1):
        row = {name: c[count] for name, c in columns.items() if len(c) > count and c[count]}
        cells = pl.Series(list(row.values()), dtype=pl.String)
        if notation.fit_any(cells).any():
            return count
        is_marker = fit(cells, Pattern.MARKER)
        stand_out = []
        for (name, cell), marks in zip(row.items(), is_marker, strict=True):
            below = notation.without_markers(columns[name][count + 1 :].drop_nulls())
            if notation.fit_any(below).sum() >= max(len(below) - _MOST_ROWS_OF_UNITS, 1):
                stand_out.append(not marks or (len(row) == len(columns) > 1 and is_marker.all()))
            elif not marks and (below == cell).any():
                return count
        if not any(stand_out):
            return count
    return 0
