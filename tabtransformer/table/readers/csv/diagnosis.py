"""Why a read of a text file failed. This only words an error: no setting is ever guessed."""

import csv
from collections import Counter
from contextlib import suppress
from itertools import islice

from tabtransformer.storage import fs
from tabtransformer.table.readers.csv.dialect import Dialect, setting

_SEPARATORS = ",;\t|"
_FIRST_LINES = 30


def explain(uri: str, dialect: Dialect) -> str:
    """After a failure, name the settings that a file's first lines ask for, if any."""
    lines: list[str] = []
    with suppress(UnicodeError, OSError), fs.open_text(uri, dialect.encoding) as text:
        for _ in islice(iter(lambda: text.readline(1 << 16), ""), dialect.skip_rows):
            pass
        lines = [text.readline(1 << 16) for _ in range(_FIRST_LINES)]
    if "\0" in "".join(lines):
        return f" It holds NUL bytes. If it is text at all, try {setting('encoding', 'utf-16-le')}."

    def split(separator: str) -> list[list[str]]:
        return [next(csv.reader([line.strip("\r\n\ufeff")], delimiter=separator)) for line in lines]

    def usual(rows: list[list[str]]) -> tuple[int, int]:
        """Return how many rows have the commonest width above one, and that width."""
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    own = dialect.separator_of(uri)
    separator = max(own + _SEPARATORS, key=lambda each: usual(split(each)))
    rows = split(separator)
    count, width = usual(rows)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if 2 * count < sum(map(bool, filled)) or not count:
        return ""
    starts = (at for at, row in enumerate(rows) if len(row) == width and 2 * filled[at] > width)
    start = next(starts, 0)
    advice = []
    if separator != own:
        advice.append(setting("separator", separator))
    if any(filled[:start]):
        advice.append(setting("skip_rows", dialect.skip_rows + start))
    numbers = sum(cell.strip().lstrip("-").replace(".", "", 1).isdigit() for cell in rows[start])
    if numbers and dialect.header is None and not dialect.columns:
        advice.append(f"{setting('columns', 'NAME,NAME,...')} or {setting('header', False)}")
    return f" Its first lines suggest {', and '.join(advice)}." if advice else ""
