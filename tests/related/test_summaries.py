"""Summaries against a plain computation, one row at a time, and what is inferred from events."""

import json
import math
from collections import Counter
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabtransformer.related import mixes, planning, summaries
from tabtransformer.related.accumulators import PRIOR_EVENTS
from tabtransformer.related.summaries import CUT_OFF, KEY, TIME, Summariser

SEEDS = range(3)


def log(seed, keys=25, count=700):
    """Return rows and events with ties in time, bad cells, null keys and several cut-offs a key."""
    random = np.random.RandomState(seed)
    amounts = random.lognormal(size=count).round(1) * random.choice([1, 1, -1], count)
    amounts[random.choice(count, 60)] = random.choice([np.nan, np.inf, -np.inf], 60)
    words = random.choice(["red", "blue", "cup", "hat", "big", "tea"], (count, 2))
    events = pl.DataFrame(
        {
            KEY: random.randint(0, keys, count).astype(str),
            TIME: random.randint(0, 60, count) * 1.0,
            "amount": pl.Series(amounts).scatter(range(0, count, 17), None),
            "kind": pl.Series(random.choice(["buy", "view", "return"], count)).scatter([3], None),
            "note": [" ".join(pair) for pair in words],
            "store_id": random.randint(0, 40, count) * 1.0,
        }
    )
    owners = pl.Series(random.randint(0, keys + 2, 90).astype(str)).scatter([0, 9], None)
    return pl.DataFrame({KEY: owners, CUT_OFF: random.randint(0, 70, 90) * 1.0}), events


def fitted(rows, events, is_dated=False, **roles):
    return Summariser.fit("log", rows, events, is_dated=is_dated, roles=roles)


@pytest.fixture(scope="module")
def summariser():
    return fitted(*log(0))


def at_end(events):
    return events.select(pl.col(KEY).unique().sort(), _cut_off=1000.0)


def plainly(summariser, events, cut_off):
    """Return one row's summaries by their definitions, from its key's earlier events."""
    scales, times = summariser.scales, sorted(set(events[TIME]))
    found = {"times": len(times), "rate": 0}

    def weights(own, scale):
        return 0.5 ** ((cut_off - np.array(own, dtype=float)) / scale)

    def counted(prefix, own):
        found[f"{prefix}count"] = len(own)
        found[f"{prefix}recency"] = cut_off - own.max() if len(own) else None
        found.update(
            {f"{prefix}recent_count_{n}": weights(own, s).sum() for n, s in scales.items()}
        )

    counted("", events[TIME])
    found |= {f"recent_times_{name}": weights(times, own).sum() for name, own in scales.items()}
    if times:
        gaps = np.diff(times)
        found |= {"since_first": cut_off - times[0], "rate": len(times) / (cut_off - times[0])}
        found["gap"] = gaps.mean() if len(gaps) else None
        found["irregularity"] = gaps.std() / gaps.mean() if len(gaps) > 1 else None

    held = events.filter(pl.col("amount").is_finite()).sort(TIME, "amount")
    counted("amount.", held[TIME])
    found["amount.sum"] = (values := held["amount"].to_numpy()).sum()
    if len(values):
        found |= {f"amount.{how}": getattr(values, how)() for how in ("mean", "min", "max")}
        found["amount.last"] = values[-1]
        found["amount.spread"] = values.std() if len(values) > 1 else None
        for name, scale in scales.items():
            own = [*weights(held[TIME], scale), PRIOR_EVENTS]
            level = np.average([*values, values.mean()], weights=own)
            found |= {f"amount.recent_{name}": level, f"amount.trend_{name}": level - values.mean()}

    for value in ("buy", "view", "return"):
        counted(f"kind.{value}.", own := events[TIME].filter(events["kind"] == value))
        found[f"kind.{value}.share"] = len(own) / len(events) if len(events) else None

    for subject in summariser.subjects:
        if subject.kind == "category" and len(own := events.drop_nulls(subject.column)):
            latest = own[subject.column].filter(own[TIME] == own[TIME].max())
            known = sorted(value for value in latest if value in subject.values)
            found[f"{subject.name}.last"] = known[-1] if known else planning.OTHER
        if subject.directions:
            found |= plain_mix(subject.name, subject.directions, events[subject.column])
    return {f"log.{name}": value for name, value in found.items()}


def plain_mix(name, directions, cells):
    values = [cell if isinstance(cell, str) else str(int(cell)) for cell in cells]
    words = [f" {word}" for value in values if directions.has_words for word in {*value.split()}]
    counts = Counter(mixes._hashes(pl.Series([*values, *words], dtype=pl.String)).tolist())
    vector = np.log1p([counts[term] for term in directions.known])
    vector *= mixes._unpacked(directions.weights, "<f2")
    if not vector.any():
        return {f"{name}.variety": 0}
    vectors = mixes._unpacked(directions.vectors, "<f2").reshape(len(vector), -1)
    scores = vector / np.linalg.norm(vector) @ vectors
    own = {"mix": list(scores), "variety": (vector > 0).sum(), "typicality": math.hypot(*scores)}
    return {f"{name}.{statistic}": value for statistic, value in own.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_each_summary_is_what_its_definition_gives(summariser, seed):
    rows, events = log(seed)
    assert {"log.note.mix", "log.store_id.mix", "log.kind.last"} < summariser.outputs.keys()
    found = summariser.summarise(rows, [events])
    assert found.columns == list(summariser.outputs)
    for (key, cut_off), own in zip(rows.iter_rows(), found.iter_rows(named=True), strict=True):
        earlier = events.filter(pl.col(KEY).eq_missing(key), pl.col(TIME) < cut_off)
        expected = plainly(summariser, earlier, cut_off)
        for name, value in own.items():
            plain = expected.get(name)
            is_exact = isinstance(plain, str | None)
            assert value == (plain if is_exact else pytest.approx(plain, rel=1e-5, abs=1e-5)), name


@pytest.mark.parametrize("seed", SEEDS)
def test_no_event_at_or_after_the_cut_off_changes_a_summary(summariser, seed):
    rows, events = log(seed)
    before, others = summariser.summarise(rows, [events]), log(seed + 10)[1]
    for cut_off in rows[CUT_OFF].unique().sort().gather_every(12):
        wild = others.with_columns(pl.col("amount") * 1e20, _time=pl.col(TIME) // 9 + cut_off)
        changed = pl.concat([events.filter(pl.col(TIME) < cut_off), wild])
        after, is_safe = summariser.summarise(rows, [changed]), rows[CUT_OFF] <= cut_off
        assert_frame_equal(after.filter(is_safe), before.filter(is_safe), check_exact=True)
        assert is_safe.all() or not after.equals(before)


@pytest.mark.parametrize("seed", SEEDS)
def test_slices_order_and_other_rows_change_nothing(summariser, seed):
    rows, events = log(seed)
    whole, random = summariser.summarise(rows, [events]), np.random.RandomState(seed)
    by_time = events.sample(fraction=1, shuffle=True, seed=seed).sort(TIME, maintain_order=True)
    edges = [0, 0, 2, *np.sort(random.randint(2, len(events), 9)), len(events)]
    slices = [by_time[a:b].reverse() for a, b in pairwise(edges)]
    assert_frame_equal(summariser.summarise(rows, slices), whole, check_exact=True)
    for count in (0, 1, 30):
        some = random.randint(0, len(rows), count)
        assert_frame_equal(
            summariser.summarise(rows[some], [events]), whole[some], check_exact=True
        )


def test_fitting_depends_neither_on_order_nor_on_later_events(summariser):
    rows, events = log(0)
    later = log(1)[1].with_columns(pl.col(TIME) + 70)
    assert fitted(rows.reverse(), pl.concat([later, events.reverse()])) == summariser


def test_the_stored_form_gives_the_same_summaries_and_holds_no_word(summariser):
    (rows, events), text = log(1), json.dumps(summariser.stored(), sort_keys=True)
    again = Summariser.from_stored(json.loads(text))
    assert_frame_equal(again.summarise(rows, [events]), summariser.summarise(rows, [events]))
    assert "blue" not in text


def test_with_no_event_counts_are_zero_and_levels_are_missing(summariser):
    rows, events = log(0)
    found = summariser.summarise(rows, [])
    assert found.schema == summariser.summarise(rows, [events]).schema
    assert found["log.count"].to_list() == [0] * len(rows)
    assert found["log.amount.mean"].count() == found["log.note.mix"].count() == 0


def test_a_constant_number_has_exactly_no_spread_and_no_trend(summariser):
    rows, events = log(0)
    found = summariser.summarise(rows, [events.with_columns(amount=0.1)])
    assert {*found.select(pl.col("^.*(spread|trend).*$")).unpivot()["value"]} == {0, None}


def readings(seed, count=4000):
    random = np.random.RandomState(seed)
    keys, times = random.randint(0, 150, count).astype(str), random.permutation(count) / 5
    levels = {"pulse": 80, "salt": 140, "sugar": 5}
    values = {
        name: np.where(random.rand(count) < share, level + random.randn(count), np.nan)
        for (name, level), share in zip(levels.items(), (1, 0.3, 0.1), strict=True)
    }
    return pl.DataFrame({KEY: keys, TIME: times, **values}, nan_to_null=True)


@pytest.mark.parametrize("names", [("parameter", "value"), ("what", "x")])
@pytest.mark.parametrize("most_outputs", [8, 100])
def test_long_form_gives_what_wide_form_does(names, most_outputs, monkeypatch):
    monkeypatch.setattr(summaries, "MOST_OUTPUTS", most_outputs)
    rows = at_end(wide := readings(most_outputs))
    long = wide.unpivot(index=[KEY, TIME], variable_name=names[0], value_name=names[1]).drop_nulls()
    of_wide, of_long = (
        fitted(rows, events).summarise(rows, [events]).select(pl.col(r"^log\.\w+\..*$"))
        for events in (wide, long)
    )
    assert "log.sugar.last" in of_wide.columns
    assert_frame_equal(of_long, of_wide, check_exact=True)
    assert "long form" in fitted(rows, long).describe()


def test_amounts_of_several_kinds_keep_their_total():
    long = readings(0).unpivot(index=[KEY, TIME], value_name="amount").drop_nulls()
    assert {"log.amount.mean", "log.amount.salt.mean"} < fitted(at_end(long), long).outputs.keys()


def test_a_category_beside_a_number_is_no_long_form(summariser):
    assert "long form" not in summariser.describe()


@pytest.mark.parametrize(
    ("name", "role", "is_code"),
    [
        *((name, None, True) for name in ("store_id", "StoreID", "id_store", "products.brand")),
        *((name, None, False) for name in ("paid", "price_per_item", "pay_status", "VALID")),
        ("store_id", "numeric", False),
        ("paid", "categorical", True),
    ],
)
def test_codes_are_categories(name, role, is_code):
    events = log(0)[1].select(KEY, TIME, pl.col("store_id").alias(name))
    outputs = fitted(at_end(events), events, **{name: role} if role else {}).outputs
    assert (f"log.{name}.mix" in outputs, f"log.{name}.mean" in outputs) == (is_code, not is_code)


def test_ids_constants_and_empty_columns_are_not_read():
    events = log(0)[1].select(KEY, TIME, same=pl.lit("a"), empty=pl.lit(None, pl.Float64))
    events = events.with_columns(receipt=pl.int_range(pl.len()).cast(pl.String))
    summariser = fitted(at_end(events), events)
    assert (summariser.columns, set(summariser.left_out)) == ([], {"receipt", "same", "empty"})


def test_a_keys_own_category_is_one_summary_but_a_rare_event_is_counted():
    events = log(0, keys=1000, count=2500)[1].select(
        KEY,
        TIME,
        country=pl.col(KEY).str.tail(1),
        status=pl.when(pl.int_range(pl.len()) < 15).then(pl.lit("error")).otherwise(pl.lit("ok")),
    )
    outputs = fitted(at_end(events), events).outputs
    assert [name for name in outputs if "country" in name] == ["log.country.last"]
    assert "log.status.error.share" in outputs


def test_events_with_no_time_have_no_summary_of_time():
    events = log(0)[1].drop(TIME)
    rows = at_end(events).with_columns(_cut_off=np.inf)
    found = fitted(rows, events).summarise(rows, [events])
    assert found["log.count"].sum() == len(events)
    assert not [name for name in found.columns if "recen" in name or "last" in name]


def test_time_scales_follow_the_data_and_lengths_are_in_days():
    events = readings(0).with_columns(pl.col(TIME) * 3600)
    rows = at_end(events).with_columns(_cut_off=800 * 3600.0)
    summariser = fitted(rows, events, is_dated=True)
    assert summariser.scales == {"5d": 5 * 86_400}
    assert 0.5 < summariser.summarise(rows, [events])["log.recency"].mean() < 2


def test_dated_events_have_shares_of_the_weekend_and_of_the_hours():
    rows, events = log(0)
    events = events.with_columns(pl.col(TIME) * 3600 * 7 - 86_400)  # from before 1970, too
    rows = at_end(events).with_columns(_cut_off=1e7)
    summariser = fitted(rows, events, is_dated=True)
    when = pl.from_epoch(pl.col(TIME).cast(pl.Int64))
    shares = {"weekend": when.dt.weekday() > 5, "hours_6_12": when.dt.hour().is_between(6, 11)}
    expected = events.group_by(KEY).agg(**{name: own.mean() for name, own in shares.items()})
    found = summariser.summarise(rows, [events])
    for name in shares:
        np.testing.assert_allclose(found[f"log.{name}.share"], expected.sort(KEY)[name], rtol=1e-6)
    assert TIME not in summariser.columns


def test_a_long_stream_keeps_no_summary_that_only_tells_the_date():
    events = readings(0).with_columns(pl.col(KEY).str.tail(1).cast(pl.Int8).mod(2).cast(pl.String))
    outputs = fitted(events.select(KEY, _cut_off=TIME), events).outputs
    assert {"log.recency", "log.pulse.last"} < outputs.keys()
    assert not {"log.count", "log.since_first", "log.pulse.sum"} & outputs.keys()


def test_outputs_and_tokens_are_bounded():
    random = np.random.RandomState(0)
    events = log(0)[1].select(KEY, TIME, **{f"x{at}": random.randn(700) for at in range(60)})
    outputs = fitted(at_end(events), events).outputs
    assert sum("." in each.group for each in outputs.values()) == summaries.MOST_OUTPUTS
    assert sum(each.is_token for each in outputs.values()) == summaries.MOST_TOKENS
    assert all(f"log.x{at}.last" in outputs for at in range(60))


def test_names_that_clash_or_look_like_patterns():
    rows, events = log(0)
    events = events.with_columns(events["amount"].alias("kind.buy")).rename({"amount": "^a.*$"})
    found = fitted(rows, events).summarise(rows, [events])
    assert {"log.^a.*$.mean", "log.kind.buy.mean", "log.kind.buy.share"} < {*found.columns}
