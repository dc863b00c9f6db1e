"""The bounded sample of rows and events that a `Summariser` is fitted on.

It depends on the rows alone: keys are taken whole, by their rising hash, until it is full.
"""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import polars as pl

from tabtransformer.errors import UserError
from tabtransformer.related.joiner import SINCE, Joiner
from tabtransformer.related.partitions import (
    HASH,
    Cut,
    Sorted,
    key_spans,
    key_start,
    scrambled,
    stable_hashes,
)
from tabtransformer.related.summaries import CUT_OFF, KEY, TIME

SAMPLE_EVENTS, SAMPLE_CELLS, SAMPLE_ROWS = 1_500_000, 15_000_000, 200_000
SAMPLE_TEXT_BYTES = 150_000_000
FEWEST_KEYS, MOST_KEYS = 10, 200  # one key fills at most a tenth; a 200th, if there are so many
_ALL_HASHES = 1 << 32


def sample(joiner: Joiner, name: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return rows, and their keys' events before the last cut-off. Refuse if there are none."""
    most = min(SAMPLE_EVENTS, SAMPLE_CELLS // (len(joiner.relations.cells(name)) + 2))
    judged = joiner.judged(name).then(lambda rows: rows.select(KEY, CUT_OFF).drop_nulls().unique())
    rows = joiner.work.by_key(judged, KEY, CUT_OFF)
    share = max(_count_keys(rows), FEWEST_KEYS)
    kept_rows: list[pl.DataFrame] = []
    kept_events: list[pl.DataFrame] = []
    is_matched = False
    # For events, their text, the rows that have some, and the other rows.
    room = np.array([most, SAMPLE_TEXT_BYTES, SAMPLE_ROWS, SAMPLE_ROWS])
    for events, low, high in _key_ranges(joiner, name, rows, most):
        own = reduce(partial(_some_rows, SAMPLE_ROWS // share), rows.slices(low, high), rows.empty)
        last, held = own.group_by(KEY).agg(pl.col(CUT_OFF).max()), events.empty
        for each in events.slices(low, high):
            each = each.join(last, on=KEY)
            is_matched |= bool(len(each))
            each = each.filter(pl.col(TIME) < pl.col(CUT_OFF)) if TIME in each else each
            held = _last_events(most // share, pl.concat([held, each.drop(CUT_OFF)]))
        if TIME in held:  # rows from before a long history's kept events would seem to have none
            since = pl.when(pl.len() >= most // share).then(pl.col(TIME).min()).alias(SINCE)
            own = own.join(held.group_by(KEY).agg(since), on=KEY, how="left")
            own = own.filter(pl.col(SINCE).lt(pl.col(CUT_OFF)).fill_null(True)).drop(SINCE)
        chosen, room = _fitting_keys(own, held, room)
        for kept, found in ((kept_rows, own), (kept_events, held)):
            found = found.filter(found[KEY].is_in(chosen.implode()))
            kept.append(found.sort(HASH, pl.exclude(HASH)).drop(HASH))
        if min(room[:3]) <= 0:
            break
    if not is_matched:
        raise joiner.no_match(name)
    if not sum(map(len, kept_events)):
        raise UserError(
            f"No event of {name} is before its row's cut-off, so there is nothing to learn from. "
            "Check as_of, and the table's `time`."
        )
    return pl.concat(kept_rows, rechunk=True), pl.concat(kept_events, rechunk=True)


def _count_keys(rows: Sorted) -> int:
    """Count the distinct keys, up to MOST_KEYS."""
    seen: set[str] = set()
    for each in rows.slices():
        seen.update(each[KEY].unique().head(MOST_KEYS))
        if len(seen) >= MOST_KEYS:
            return MOST_KEYS
    return len(seen)


def _fitting_keys(
    rows: pl.DataFrame, events: pl.DataFrame, room: np.ndarray
) -> tuple[pl.Series, np.ndarray]:
    """Return the first keys, for which there is room, and the room that is left.

    Keys with no event have a room of their own, or they would crowd out rare events.
    """
    text = pl.sum_horizontal(pl.col(pl.String).str.len_bytes().cast(pl.Int64))
    sizes = events.select(KEY, text=text).group_by(KEY).agg(pl.sum("text"), events=pl.len())
    keys = rows.group_by(HASH, KEY).len("rows").join(sizes, on=KEY, how="left").sort(HASH, KEY)
    counts, texts, lengths = keys.select("events", "text", "rows").fill_null(0).to_numpy().T
    costs = np.c_[counts, texts, lengths * (counts > 0), lengths * (counts == 0)].astype(int)
    fits = costs.cumsum(axis=0) - costs < room
    chosen = keys[KEY].filter(fits[:, :3].all(axis=1) & (fits[:, 3] | (counts > 0)))
    return chosen, room - costs.sum(axis=0)


def _key_ranges(
    joiner: Joiner, name: str, rows: Sorted, most: int
) -> Iterator[tuple[Sorted, Cut | None, Cut | None]]:
    """Yield ranges of whole keys, by rising hash. Only as many are sorted as are likely used."""
    start, stop = 0, int(_ALL_HASHES * min(1.5 * most / joiner.inputs[name].rows, 1)) + 1
    keys = joiner.work.few_keys(rows, KEY)
    while start < _ALL_HASHES:
        wanted: pl.Series | range = range(start, stop)
        if keys is not None:
            hashes = pl.Series(stable_hashes(keys))
            wanted = keys.filter(hashes.cast(pl.Int64).is_between(start, stop, "left"))
        events = joiner.events(name, wanted)
        inner = {low.place.real for low, _ in key_spans(rows, events) if low}
        edges = [start, *sorted(each for each in inner if start < each < stop), stop]
        yield from ((events, *ends) for ends in pairwise(map(key_start, edges)))
        start, stop = stop, 4 * stop


def _some_rows(most: int, held: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    """Keep of each key's distinct cut-offs the last, and others from all over."""
    rows = pl.concat([held, more]).unique()
    chance = pl.lit(pl.Series(scrambled(rows[CUT_OFF].to_numpy().view(np.uint64))))
    is_last = pl.col(CUT_OFF) == pl.col(CUT_OFF).max().over(KEY)
    ranked = rows.sort(~is_last, chance, CUT_OFF)
    return ranked.filter(pl.int_range(pl.len()).over(KEY) < most)


def _last_events(most: int, events: pl.DataFrame) -> pl.DataFrame:
    """Keep each key's latest events. Among those at one time, their values decide."""
    if TIME in events and len(events) > most:
        events = events.filter(pl.col(TIME).rank("min", descending=True).over(KEY) <= most)
    is_long = events.select(pl.len().over(KEY) > most).to_series()
    if not is_long.any():
        return events
    long = events.filter(is_long)
    texts = long.select(pl.concat_str(pl.all().cast(pl.String).fill_null(""))).to_series()
    order = [*([long[TIME]] if TIME in long else []), pl.Series(stable_hashes(texts)), texts]
    long = long.sort([pl.lit(each) for each in order], descending=True)
    return pl.concat(
        [events.filter(~is_long), long.filter(pl.int_range(pl.len()).over(KEY) < most)]
    )
