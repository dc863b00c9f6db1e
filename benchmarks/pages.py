"""Measured tables in the manual. Each stands below a line `<!-- NAME -->`."""

import re
from collections.abc import Iterable, Mapping, Sequence


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    """Replace the tables of these names."""

    def replaced(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{tables[found[1]]}\n" if found[1] in tables else found[0]

    return re.sub(r"<!-- ([\w-]+) -->\n(?:\|.*\n)*", replaced, page)
