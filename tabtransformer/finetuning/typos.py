"""Classes that are probably misspellings of another. One would turn two classes into three."""

import logging
from difflib import get_close_matches

import polars as pl

from tabtransformer.table.schema import Table

log = logging.getLogger(__name__)

RARER_BY = 4  # a typo has at most a quarter of the rows of the class that was meant
MOST_NAMED = 3


def likely_typos(counts: dict[str, int]) -> dict[str, str]:
    """Map each to the one commoner class that it resembles. `type_c` resembles a whole family."""
    if len(counts) < 3:  # as in "fraud" beside "no fraud"
        return {}
    typos = {}
    for name, count in counts.items():
        commoner = [other for other in counts if counts[other] >= RARER_BY * count]
        if not any(map(str.isdigit, name)) and len(near := get_close_matches(name, commoner)) == 1:
            typos[name] = near[0]
    return typos


def warn_of_typos(table: Table, labels: pl.Series) -> None:
    """`labels` has each row's class as text, or null."""
    counts = dict(labels.drop_nulls().rename("class").value_counts().sort("class").iter_rows())
    for typo, meant in list(likely_typos(counts).items())[:MOST_NAMED]:
        log.warning(
            "%r counts as a class of its own, in %d row(s), the first in %s. Did you mean %r? "
            "Then mend it there, or set data.relabel.",
            typo,
            counts[typo],
            table.file_of((labels == typo).arg_true()[0]).uri,
            meant,
        )
