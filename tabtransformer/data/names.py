"""Finding columns by name. In files, letter case counts only where it tells two columns apart."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

from tabtransformer.errors import listing, suggestion


def _folded(name: str) -> str:
    # A model may have learned a name as Iceberg's files spell it, with _x20 for a space.
    name = re.sub("_x([2-7][0-9A-F])", lambda code: chr(int(code[1], 16)), name)
    return unicodedata.normalize("NFKC", name).casefold()


def match(names: Collection[str], held: Iterable[str]) -> dict[str, str]:
    """Return, for each name that is found, the column that has it."""
    held = set(held)
    if held.issuperset(names):
        return {name: name for name in names}
    others = defaultdict(list)
    for column in held.difference(names):
        others[_folded(column)].append(column)
    found = {name: [name] if name in held else others[_folded(name)] for name in names}
    return {name: columns[0] for name, columns in found.items() if len(columns) == 1}


def lacking(source: str, absent: list[str], others: Iterable[str], wanted_as: str) -> str:
    noun, hint = "column" if len(absent) == 1 else "columns", suggestion(absent[0], others)
    return f"{source} lacks the {noun} {listing(absent)} ({wanted_as}).{hint}"
