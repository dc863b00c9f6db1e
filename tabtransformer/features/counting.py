"""Columns that only count up, as a log's week or date does: telling them, and their order.

Being sorted is not enough, since a table may be sorted by income. A column must also look like a
time. docs/reference/method.md#columns-that-count-up states the rule.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.features.encoding import batch_ids
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary

TAG = "counts_up"  # in a backbone's or a model's lineage: such columns, as a list in JSON
SAMPLED_ROWS, LEAST_ROWS = 20_000, 20
LEAST_CORRELATION = 0.8  # with the rows' order. Two months, each shuffled, give 0.87
LEAST_RISES = 0.9  # of the changes from row to row, where each shop's weeks follow each other
LEAST_AGREED, PAIRED_ROWS = 0.9, 500  # of the pairs of rows, which two times put in one order
LEAST_LATE = 0.05  # of the rows, in the last tenth of the range. An amount has a thinner tail
FIRST_YEARS = -6e10  # a time of day is counted as one in the year 1
REACH, YEAR = 4, 365 * 86_400

_UNITS = "day|week|wk|month|quarter|year|period|date|time|timestamp|ts"
_WHOLE_NAME = re.compile(
    rf"(?:iso|calendar|fiscal|year)? ?({_UNITS}) ?(?:no|nr|num|number|index|id|of year)?"
)
_IN_NAME = re.compile(rf"(?<!per )(?<!last )\b({_UNITS}|at)\b")
_OF_A_SPAN = re.compile(r"\b(tenure|age|since|until|duration)\b")
_LAST_OF_CYCLE = {"day": (31, 365, 366), "week": (52, 53), "month": (12,), "quarter": (4,)}


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def unit_in(name: str) -> str | None:
    """Return the unit of time that a column's name mentions, as `order_week` does."""
    found = _IN_NAME.search(_words(name))
    return found[1].replace("wk", "week") if found else None


def is_instant(feature: Feature) -> bool:
    """Say whether a feature is a point in time, and no calendar part or time of day."""
    if not (isinstance(feature, Datetime) and feature.calendar[1] == "time"):
        return False
    return max(feature.cuts, default=0) > FIRST_YEARS


def value_of(text: str, like: str) -> float:
    """Return a category such as 9 or 2026-W09 as a number; NaN unless it is written `like` that."""
    parts = re.findall(r"[0-9]{1,15}", text)
    if not parts or re.sub(r"[0-9]+", "0", text) != re.sub(r"[0-9]+", "0", like):
        return np.nan
    return float("".join(part.zfill(2) for part in parts))


def values_of(feature: Feature) -> np.ndarray | None:
    """Return a number per id, in the column's own order; None if it has none. NaN is no value."""
    if type(feature) is Categorical and feature.values:
        values = np.array([value_of(text, feature.values[0]) for text in feature.values])
    elif isinstance(feature, Numeric) and (type(feature) is Numeric or is_instant(feature)):
        values = feature.typical_values
    else:
        return None
    if not len(values) or not np.isfinite(values).all():
        return None
    return np.r_[[np.nan] * FIRST_VALUE, values]


def goes_round(feature: Feature) -> bool:
    """Say whether a column has run through its whole cycle, as the months 1 to 12 have."""
    ends = _LAST_OF_CYCLE.get(unit_in(feature.name) or "")
    return bool(ends and (values := values_of(feature)) is not None and np.nanmax(values) in ends)


def is_time(feature: Feature) -> bool:
    """Say whether its type or its whole name shows a column to be a time, in any order of rows."""
    is_named = _WHOLE_NAME.fullmatch(_words(feature.name))
    return bool(is_instant(feature) or is_named) and values_of(feature) is not None


def _may_count(feature: Feature) -> bool:
    if (values := values_of(feature)) is None or goes_round(feature):
        return False
    if is_time(feature):
        return True
    values, counts = values[FIRST_VALUE:], feature.id_counts[FIRST_VALUE:]
    if counts[values >= values.max() - np.ptp(values) / 10].sum() < LEAST_LATE * counts.sum():
        return False
    words = _words(feature.name)
    return words == "t" or bool(unit_in(feature.name) and not _OF_A_SPAN.search(words))


def _rises(values: np.ndarray, parts: np.ndarray | None) -> bool:
    """Say whether values follow the rows' order, either way. The `parts` may come in any order."""
    is_known = ~np.isnan(values)
    if len(values := values[is_known]) < LEAST_ROWS or not np.ptp(values):
        return False
    changes = np.sign(np.diff(values))
    changes = changes[changes != 0]
    if len(changes) >= LEAST_ROWS and abs(changes.mean()) >= 2 * LEAST_RISES - 1:
        return True
    orders = [np.arange(len(values))]
    if parts is not None:
        own = np.unique(parts[is_known], return_inverse=True)[1]
        if len(values) >= LEAST_ROWS * (own.max() + 1):  # or sorting the parts sorts the rows
            means = np.bincount(own, values) / np.bincount(own)
            orders.append(means[own].argsort(kind="stable"))
    return any(
        abs(scipy.stats.spearmanr(values[each], orders[0])[0]) >= LEAST_CORRELATION
        for each in orders
    )


def counting_among(
    vocabulary: Vocabulary, ids: np.ndarray, parts: np.ndarray | None = None
) -> list[str]:
    """Return the columns that count up in these rows. `parts` numbers each row's file.

    Of two that disagree, as a week and a date of birth do, only a plain name tells the time.
    """
    rows, used = slice(None, None, 1 + len(ids) // (10 * SAMPLED_ROWS)), set(vocabulary.columns)
    rising = {
        feature.column: values[cells]
        for feature, cells in zip(vocabulary.features, ids[rows].T, strict=True)
        if feature.column in used
        and _may_count(feature)
        and (values := values_of(feature)) is not None
        and _rises(values[cells], None if parts is None else parts[rows])
    }
    plain = [name for name in rising if _WHOLE_NAME.fullmatch(_words(name))]
    return [
        name
        for name, own in rising.items()
        if all(_agree(own, rising[other]) for other in (plain if name in plain else rising))
    ]


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Say whether two columns put rows in one order, where neither has a tie."""
    rows = np.random.RandomState(0).permutation(len(first))[:PAIRED_ROWS]
    ways = np.subtract.outer(first[rows], first[rows]) * np.subtract.outer(
        second[rows], second[rows]
    )
    return bool((ways > 0).sum() >= LEAST_AGREED * (np.abs(ways) > 0).sum())


def counting_in(vocabulary: Vocabulary, table: Table) -> list[str]:
    """Return the columns that count up in a table, going by a sample."""
    own = set(vocabulary.own_columns)
    features = [each for each in vocabulary.features if each.column in own and _may_count(each)]
    if not features:
        return []
    few, pieces = replace(vocabulary, features=features), table.sample(SAMPLED_ROWS)
    ids = np.concatenate([batch_ids(batch, few) for batch in read_sample(pieces, few.columns)])
    files = np.unique([piece.shard.file.uri for piece in pieces], return_inverse=True)[1]
    return counting_among(few, ids, files.repeat([piece.rows for piece in pieces]))


def time_of(vocabulary: Vocabulary, counting: Sequence[str]) -> str | None:
    """Return the counting column that tells a row's time best: a date, or else the finest."""
    features = [
        each
        for each in vocabulary.features
        if each.name in counting and each.name in vocabulary.own_columns
        if values_of(each) is not None and not goes_round(each)
        if not isinstance(each, Categorical) or (each.values[0].isdecimal() and not each.rare)
    ]
    best = max(features, key=lambda f: (is_instant(f), len(f.id_counts)), default=None)
    return best.name if best else None


def furthest(feature: Feature) -> float:
    """Return the highest value that a time may go on to. Beyond it, its unit has changed."""
    values = values_of(feature)
    assert values is not None
    first, last = np.nanmin(values), np.nanmax(values)
    if goes_round(feature):  # it may have reached 52 just now, and count on
        return float(1.5 * last)
    return float(last + REACH * max(last - first, 3 * YEAR if is_instant(feature) else abs(last)))


def tagged_in(lineage: Mapping[str, str]) -> Sequence[str]:
    return json.loads(lineage.get(TAG, "[]"))


def tag_of(columns: Iterable[str]) -> dict[str, str]:
    """Return the lineage entry that lists these columns, or none."""
    names = sorted(set(columns))
    return {TAG: json.dumps(names, ensure_ascii=False)} if names else {}
