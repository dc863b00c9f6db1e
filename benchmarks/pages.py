"""Measured tables in the README and the manual. Each stands below a line `<!-- NAME -->`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
_NAMED_TABLE = re.compile(r"<!-- ([\w-]+) -->\n((?:\|.*\n)*)")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def tables_of(page: str) -> dict[str, str]:
    return {name: table.rstrip("\n") for name, table in _NAMED_TABLE.findall(page)}


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    """Replace the tables of these names."""

    def replaced(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{tables[found[1]]}\n" if found[1] in tables else found[0]

    return _NAMED_TABLE.sub(replaced, page)
