"""`init`: finding the columns of whole numbers that name things, as `store_id` does."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from tabtransformer.data.arrays import covered
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.data.values import ValueType, as_numbers, as_series, written_text
from tabtransformer.features.kinds.numeric import FEW_WHOLE_NUMBERS
from tabtransformer.pipeline.config import Pipeline

LEAST_COVERED = 0.5  # of a code's rows must have a value that is frequent enough to be a category

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ENDINGS = (
    "id|key|code|cd|recode|type|category|sku|ean|upc|gtin|barcode|zip|plz|cep|mcc|naics|sic|fips"
)
_THINGS = (
    "store|shop|branch|outlet|warehouse|merchant|vendor|supplier|manufacturer|company|agent|brand|"
    "product|item|article|department|dept|channel|country|state|region|district|county|city|"
    "account|customer|client|user|member|patient|employee|device|terminal|route|station"
)
# These are matched against a name's words, in lower case and with a space between them.
_CODE = re.compile(
    rf"(.* )?({_ENDINGS}|({_THINGS}|zip|post|postal|pin|area)(id|code))"
    rf"|(.* )?({_THINGS}) (no|nr|nbr|number)|(id|code) .*|{_THINGS}"
)
_AMOUNT = re.compile(  # or a place in some order, which categories would lose
    r"\b(n|num|count|cnt|of|per|by|in|since|total|sum|mean|avg|min|max|distinct|unique|len|length|"
    r"amount|price|score|rank|level|grade|(age|year|quarter|month|week|day|hour|date|time|period)s?)\b"
)


class Codes(NamedTuple):
    """The columns that would be taken for quantities, but are codes."""

    categories: list[str]
    too_many: list[str]  # whose values are too many to be categories


def is_named_as_a_code(name: str) -> bool:
    words = " ".join(_WORD.findall(name.rpartition(".")[2]) or _WORD.findall(name)).lower()
    return bool(_CODE.fullmatch(words)) and not _AMOUNT.search(words)


def find_codes(pipeline: Pipeline, table: Table, among: Collection[str]) -> Codes:
    """Find the codes among those of a table's columns that the user has given no role."""
    data, settings, found = pipeline.data, pipeline.vocabulary, Codes([], [])
    listed = (name for names in data.roles.values() for name in names)
    taken = covered(
        [*listed, *data.left_out, *filter(None, (data.label, data.time, data.as_of))], table.columns
    )
    cells: dict[str, list[pl.Series]] = {
        name: []
        for name, column in table.columns.items()
        if name in among and name not in taken and is_named_as_a_code(name)
        if column.value_types.keys() == {ValueType.NUMBER}
        and not (column.is_category or column.inferred.is_amount)
    }
    pieces, fractional = table.sample(), set()
    for batch in read_sample(pieces, list(cells)) if cells else ():
        for name, parts in cells.items():
            parts.append(written_text(batch, name))
            if (as_numbers(as_series(batch[name]), name) % 1 > 0).any():
                fractional.add(name)
    unsampled = table.rows / sum(piece.rows for piece in pieces) - 1
    for name in sorted(cells.keys() - fractional):
        counts = pl.concat(cells[name]).drop_nulls().unique_counts().to_numpy()
        if len(counts) <= FEW_WHOLE_NUMBERS:  # those are categories anyway
            continue
        # Other rows bring new values at most as often as the sample has one only once.
        most = len(counts) + unsampled * (counts == 1).sum()
        kept = np.sort(counts[counts >= settings.min_count])[-settings.max_categories :].sum()
        fits = most <= settings.max_distinct and kept >= LEAST_COVERED * counts.sum()
        (found.categories if fits else found.too_many).append(name)
    return found
