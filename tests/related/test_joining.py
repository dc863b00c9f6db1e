"""Related tables give each row the same columns however they are held, and none from its future."""

import json
import os
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from polars.testing import assert_frame_equal, assert_series_equal

from tabtransformer.data import sources
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.reading import read_piece, read_sample
from tabtransformer.data.sql import Query
from tabtransformer.errors import UserError
from tabtransformer.related import (
    AS_OF,
    Link,
    Relations,
    fit_relations,
    joining,
    key_rows,
    latest_events,
    match_rate,
    partitions,
    propose_link,
    related_columns,
    sample,
    with_related,
)
from tabtransformer.related.summaries import Summariser
from tests.support import scan_files, write_shards

START = datetime(2026, 1, 1)
LINKS = {
    "orders": Link.parse("customer", "at"),
    "items": Link.parse("order", "none", "orders"),
    "products": Link.parse("product", of="items"),
    "stores": Link.parse({"home": "store"}),
    "weather": Link.parse("town", "day", "stores"),
}
ORDERS = {"orders": LINKS["orders"]}


def hours(numbers):
    return pl.Series(np.datetime64(START, "us") + np.asarray(numbers) * np.timedelta64(1, "h"))


def shop(seed=0, customers=60, orders=500):
    """Return rows with cut-offs of their own, and their tables. Customer 0 has many orders."""
    random = np.random.default_rng(seed)
    rows = pl.DataFrame(
        {
            "customer": [*random.integers(customers, size=customers * 2).tolist(), 0, 0, 999, None],
            "home": random.integers(32, size=customers * 2 + 4),
            "judged": hours(random.integers(100, 400, size=customers * 2 + 4)),
        }
    )
    who = random.integers(customers, size=orders) * (random.random(orders) > 0.3)
    tables = {
        "orders": {
            "order": range(orders),
            "customer": who,
            "at": hours(np.sort(random.integers(500, size=orders))),
            "amount": random.integers(1, 4000, size=orders) / 4,
        },
        "items": {
            "order": random.integers(orders, size=2 * orders),
            "product": random.integers(42, size=2 * orders),
            "quantity": random.integers(1, 30, size=2 * orders),
        },
        "products": {"product": range(40), "price": random.integers(1, 400, size=40) / 4},
        "stores": {"store": range(30), "town": random.choice(["Ulm", "Pau", "Ayr"], 30)},
        "weather": {
            "town": ["Ulm", "Pau", "Ayr"] * 20,
            "day": hours(np.arange(60) // 3 * 24).cast(pl.Date),
            "rain": random.integers(100, size=60) / 2,
        },
    }
    return rows, {name: pl.DataFrame(own) for name, own in tables.items()}


def fit(rows, links, tables, as_of="judged", **options):
    options.setdefault("label", None)
    return fit_relations(rows, links, {name: tables[name] for name in links}, as_of, **options)


@cache
def fitted(*names):
    rows, tables = shop()
    return fit(rows, {name: LINKS[name] for name in names or LINKS}, tables)


def columns_of(rows, relations, tables, as_of=None):
    return pl.DataFrame(related_columns(rows, relations, tables, as_of))


def whole(table, names, pieces=None):
    pieces = pieces or table.row_groups
    return pl.concat(pl.DataFrame({n: b[n] for n in names}) for b in read_sample(pieces, [*names]))


def sharded(folder, frame, rows=10**9):
    return scan_files([write_shards(folder, frame.iter_slices(rows), row_group_size=50)])


@pytest.fixture
def in_parts(monkeypatch):
    """Return a function after which even these tables are sorted in many runs, which are merged."""

    def shrink(cells):
        limits = "PART_CELLS", "LOCAL_CELLS", "BLOCKS", "MOST_RUNS"
        for name, value in zip(limits, (cells, 0, 6, 4), strict=True):
            monkeypatch.setattr(partitions, name, value)

    return shrink


def test_the_columns_are_those_that_plain_joins_give():
    rows, tables = shop()
    found, numbered = columns_of(rows, fitted(), tables), rows.with_row_index("row")
    items = tables["items"].join(tables["products"], on="product", how="left")
    orders = numbered.join(tables["orders"], on="customer").filter(pl.col("at") < pl.col("judged"))
    stores = numbered.join(tables["stores"], left_on="home", right_on="store")
    ended = pl.col("day").cast(pl.Datetime) + timedelta(days=1) <= pl.col("judged")
    for name, events, summary in (
        ("orders.count", orders, pl.len()),
        ("orders.amount.mean", orders, pl.col("amount").mean()),
        ("items.products.price.mean", orders.join(items, on="order"), pl.col("price").mean()),
        (
            "weather.rain.mean",
            stores.join(tables["weather"], on="town").filter(ended),
            pl.mean("rain"),
        ),
        ("stores.town", stores, pl.col("town").first()),
    ):
        own = numbered.join(events.group_by("row").agg(x=summary), on="row", how="left").sort("row")
        expected = own["x"].fill_null(0) if name.endswith("count") else own["x"]
        assert_series_equal(found[name], expected.alias(name), check_dtypes=False)


@pytest.mark.parametrize(("seed", "cells"), [(0, 100_000), (1, 400)])
def test_frames_and_partitions_agree_for_any_sharding_and_order(tmp_path, in_parts, seed, cells):
    rows, tables = shop(seed, 30, 150)
    relations = fit(rows, LINKS, tables)
    expected = columns_of(rows, relations, tables)
    in_parts(cells)
    mixed = {name: own.sample(fraction=1, shuffle=True, seed=seed) for name, own in tables.items()}
    scanned = {name: sharded(tmp_path / name, own, 70 + 30 * seed) for name, own in mixed.items()}
    main, folder = sharded(tmp_path / "rows", rows, 23), str(tmp_path / "work")
    assert fit(main, LINKS, scanned, folder=folder).digest == relations.digest
    table = with_related(main, relations, scanned, None, folder)
    assert_frame_equal(whole(table, relations.outputs), expected, check_exact=True)
    assert_frame_equal(columns_of(rows[-9:].to_pandas(), relations, scanned), expected[-9:])
    assert not os.listdir(tmp_path / "work/sorting")


def test_any_range_of_a_sorted_table_is_read_in_bounded_slices(tmp_path, in_parts):
    """One key has half the rows, and half of those have one time."""
    random, places = np.random.default_rng(0), np.arange(2000)
    keys = random.integers(50, size=2000) * (places % 2)
    times = random.random(2000) * (places % 4 > 0)
    frame = pl.DataFrame({"key": keys.astype(str), "time": times, "row": places})
    frame = frame.with_columns(note=pl.Series([random.bytes(50).hex() for _ in places]))
    in_parts(400)
    parts = partitions.Parts([part.clone for part in frame.iter_slices(100)], 2000, 4, 8000)
    table = partitions.Work(str(tmp_path)).by_key(parts, "key", "time")
    slices = list(table.slices())
    assert len(table.runs) <= 4
    assert max(run.offsets[0] for run in table.runs) < 2000  # bytes that every read starts with
    assert max(map(len, slices)) < 200
    assert sorted(pl.concat(slices)["row"]) == list(places)
    ends = [(own.min(), own.max()) for own in map(table.order, slices)]
    assert (np.sort(flat := np.ravel(ends)) == flat).all()


def test_the_sample_is_whole_keys_with_a_cap_and_depends_on_the_rows_alone(
    tmp_path, in_parts, monkeypatch
):
    rows, tables = shop(3, 40, 1500)
    orders, samples, real = tables["orders"], [], Summariser.fit
    monkeypatch.setattr(sample, "SAMPLE_EVENTS", 400)
    monkeypatch.setattr(sample, "MOST_KEYS", 20)
    monkeypatch.setattr(Summariser, "fit", lambda *a, **k: samples.append(a[1:]) or real(*a, **k))
    fit(rows, ORDERS, tables)
    in_parts(600)
    scanned = {"orders": sharded(tmp_path / "orders", orders.reverse(), 400)}
    fit(sharded(tmp_path / "rows", rows.reverse(), 30), ORDERS, scanned, folder=str(tmp_path))
    for first, second in zip(*samples, strict=True):
        assert_frame_equal(first, second)
    last = rows.group_by("customer").agg(pl.max("judged"))
    before = orders.join(last, on="customer").filter(pl.col("at") < pl.col("judged"))
    sizes = dict(samples[0][1]["_key"].cast(pl.Int64).value_counts().rows())
    assert 400 <= sum(sizes.values()) < 420
    assert sizes == {key: min((before["customer"] == key).sum(), 20) for key in sizes}


@pytest.mark.parametrize("seed", range(2))
def test_no_event_at_or_after_the_cut_off_changes_anything(seed):
    rows, tables = shop(seed + 1)
    cut_off = tables["orders"]["at"][200 + seed]
    past = tables | {
        "orders": tables["orders"].filter(pl.col("at") < cut_off),
        "weather": tables["weather"].filter(pl.col("day") < cut_off.date()),
    }
    past["items"] = tables["items"].join(past["orders"], on="order", how="semi")
    again = past["orders"].with_columns(at=pl.lit(cut_off))  # as when each order's state changes
    tables["orders"] = pl.concat([tables["orders"], again])
    for compute in (related_columns, latest_events):
        assert compute(rows, fitted(), tables, cut_off) == compute(rows, fitted(), past, cut_off)
    assert fit(rows, LINKS, tables, cut_off).digest == fit(rows, LINKS, past, cut_off).digest


def counts(times, as_of, fitting_as_of="2030-01-01", **columns):
    """Return how many of one key's events at these times count."""
    others = pl.Series([times[0]] * 3, dtype=times.dtype)
    events = pl.DataFrame({"id": [1] * len(times) + [2, 3, 3], "at": pl.concat([times, others])})
    rows, links = pl.DataFrame({"id": [1, 2, 3, 4]}), {"log": Link.parse("id", "at")}
    relations = fit(rows, links, {"log": events}, fitting_as_of)
    found = columns_of(pl.DataFrame({"id": [1], **columns}), relations, {"log": events}, as_of)
    return found["log.count"].item()


def test_an_event_at_the_cut_off_is_out_in_every_spelling_of_both():
    moments = [datetime(2026, 3, 1, 9, 30, 0, micro) for micro in range(1, 999_999, 23_456)]
    times, rows = pl.Series(moments), pl.DataFrame({"id": [1] * len(moments)})
    zoned = times.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Kathmandu")
    spellings = [times, times.cast(pl.Datetime("ns")), zoned]
    spellings += [times.cast(pl.String), zoned.dt.to_string("%FT%T%.f%:z")]
    log = {"log": rows.with_columns(at=times)}
    relations = fit(rows.with_columns(judged=times), {"log": Link.parse("id", "at")}, log)
    for events, cut_offs in zip(spellings, np.roll(range(5), 2), strict=True):
        log = {"log": rows.with_columns(at=events)}
        found = columns_of(rows.with_columns(judged=spellings[cut_offs]), relations, log)
        assert found["log.count"].to_list() == list(range(len(moments)))
    own = moments[7]
    for as_of in (own, str(own), own.replace(tzinfo=UTC), pd.Timestamp(own), np.datetime64(own)):
        assert columns_of(rows[:1], relations, log, as_of)["log.count"].item() == 7


def test_rounding_lets_no_event_slip_before_the_cut_off():
    nanoseconds = 1_772_357_400_123_456_789 + pl.Series([-(10**6), 0, 1, 200])
    assert counts(nanoseconds, nanoseconds[1], 2 * 10**18) == 1
    assert counts(nanoseconds, str(nanoseconds[1]), 2 * 10**18) == 1
    assert counts(nanoseconds.cast(pl.Datetime("ns")), "2026-03-01T09:30:00.123456789") == 1
    assert counts(pl.Series([0.1, 0.7], dtype=pl.Float32), 0.7, 9) == 1


@pytest.mark.parametrize(
    "kind", ["date", "text", "midnight", "Berlin", "text of Berlin", "UTC of Berlin"]
)
def test_an_event_with_only_a_date_counts_once_its_day_has_ended(kind):
    days, end = pl.Series([date(2026, 3, 1), date(2026, 3, 29)]), "2026-03-30T00:00Z"
    if kind != "date":
        days = days.cast(pl.String if kind == "text" else pl.Datetime)
    if kind.endswith("Berlin"):  # where that day has 23 hours
        days, end = days.dt.replace_time_zone("Europe/Berlin"), "2026-03-30T00:00+02:00"
    if " of " in kind:  # the zone is lost, so that day is taken to have 24
        is_text, end = kind.startswith("text"), "2026-03-30T01:00+02:00"
        days = days.dt.to_string("%F %T%:z") if is_text else days.dt.convert_time_zone("UTC")
    assert counts(days, end) == 2
    assert counts(days, datetime.fromisoformat(end) - timedelta(microseconds=1)) == 1


def test_a_monthly_total_counts_once_its_month_has_ended():
    months = pl.Series([date(2026, month, 1) for month in (1, 2, 3)])
    assert [counts(months, f"2026-{day}") for day in ("03-01", "03-31", "04-01")] == [2, 2, 3]
    assert counts(months.scatter(0, date(2026, 1, 5)), "2026-03-02") == 3


def test_one_time_of_day_among_dates_does_not_let_the_others_in_early():
    days = pl.Series(["2026-03-01", "2026-03-02T08:00", "2026-03-03"])
    assert counts(days, "2026-03-03T12:00") == 2


def test_a_rows_own_cut_off_beats_the_others_unless_it_is_null():
    times = pl.Series([1, 2, 3, 4])
    assert counts(times, 4, 9, **{AS_OF: ["2"]}) == 1
    assert counts(times, 4, 9, **{AS_OF: [None]}) == 3
    assert counts(times, "judged", 9, judged=[3], **{AS_OF: [None]}) == 2


def test_a_time_that_may_be_later_than_its_event_is_left_out_unless_it_is_called_numeric():
    rows, tables = shop()
    delay = pl.duration(minutes=pl.col("amount").cast(pl.Int64))
    touched = pl.when(pl.col("amount") > 900).then(pl.col("at") + delay).otherwise("at")
    orders = {"orders": tables["orders"].with_columns(touched=touched, placed=pl.col("at") - delay)}
    relations = fit(rows, ORDERS, orders)
    assert relations.tables["orders"].types.keys() & {"touched", "placed"} == {"placed"}
    assert "'touched' (later than its event" in relations.describe()
    listed = fit(rows, ORDERS, orders, roles={"orders.touched": "numeric"})
    assert "orders.touched.mean" in listed.outputs


def test_the_label_is_never_read_and_plain_names_are_ignored_only_in_the_rows_own_file():
    rows, tables = shop()
    orders = tables["orders"].with_columns(Late=pl.col("amount") % 7, delay=pl.col("amount") % 9)

    def read(main, as_of, ignore):
        relations = fit(main, ORDERS, {"orders": orders}, as_of, label="late", ignore=ignore)
        return {"Late", "delay", "amount"} & set(relations.tables["orders"].types)

    assert read(orders.head(400), "at", ["delay"]) == {"amount"}
    assert read(rows, "judged", ["delay", "orders.amount"]) == {"delay"}


def test_logs_are_read_as_they_come(tmp_path, caplog):
    """Decimal commas, days first, a mark for missing, keys of three types, gaps and no time."""
    rows, tables = shop()
    orders = tables["orders"].with_columns(
        pl.when(pl.col("order") % 9 > 0).then("amount").name.keep()
    )
    first, second, third = orders.iter_slices(170)
    first = first.with_columns(pl.col("customer").cast(pl.Float64))
    timeless = first.head(4).with_columns(at=pl.lit(None, pl.Datetime))
    write_shards(tmp_path / "log/month=01", [pl.concat([first, timeless]), second.drop("amount")])
    written = third.with_columns(pl.col("at").dt.to_string("%d.%m.%Y %H:%M")).fill_null(-999)
    written.write_csv(tmp_path / "log/month=01/last.csv", separator=";", decimal_comma=True)
    log = scan_files([str(tmp_path / "log")], Dialect(null_values=("-999",)), str(tmp_path))
    orders = pl.concat([orders[:170], second.drop("amount"), third], how="diagonal")
    relations = fit(rows, ORDERS, {"orders": log}, ignore=["orders.month"])
    relations = Relations.from_stored(json.loads(json.dumps(relations.stored(), sort_keys=True)))
    expected = columns_of(rows, relations, {"orders": orders})
    assert expected["orders.amount.mean"].count() > 50
    texts = rows.with_columns(pl.col("customer").cast(pl.String))
    assert_frame_equal(columns_of(texts, relations, {"orders": log}), expected)
    assert "Left out 4 row(s) of orders that have no time" in caplog.text
    assert "lack the column 'amount'" in caplog.text
    request = orders.with_columns(pl.col("amount").fill_null(-999)).cast(pl.String)
    assert_frame_equal(columns_of(rows, relations, {"orders": request}), expected)


def test_numbers_that_were_float32_give_the_same_columns_when_they_come_as_text():
    rows, tables = shop()
    orders = tables["orders"].with_columns((pl.col("amount") / 100 + 48.4).cast(pl.Float32))
    relations = fit(rows, ORDERS, {"orders": orders})
    both = (columns_of(rows, relations, {"orders": o}) for o in (orders, orders.cast(pl.String)))
    assert_frame_equal(*both, check_exact=True)


def test_a_lake_and_a_query_are_related_tables_like_any(tmp_path):
    (rows, tables), relations = shop(), fitted("orders", "stores")
    write_deltalake(
        lake := str(tmp_path / "lake"), tables["stores"].to_arrow(), partition_by="town"
    )
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        tables["orders"].to_pandas().to_sql("orders", database, index=False)
    query = Query(f"sqlite:///{tmp_path}/shop.db", "select * from orders")
    scanned = {"orders": scan_files([query], None, str(tmp_path)), "stores": scan_files([lake])}
    assert fit(rows, {name: LINKS[name] for name in scanned}, scanned).outputs == relations.outputs
    assert_frame_equal(columns_of(rows, relations, scanned), columns_of(rows, relations, tables))


def test_keys_of_several_columns_match_across_types(tmp_path):
    days = [date(2026, 1, 5), date(2026, 1, 6)]
    rows = pl.DataFrame({"month": [6.0, 6.0, None], "day": [*days, days[0]]})
    rates = pl.DataFrame({"on": ["2026-01-05T00:00:00"] * 2, "rate": [1.5, 1.5], "open": True})
    table = scan_files([str(Path(write_shards(tmp_path / "m=06", [rates])).parent)])
    relations = fit(
        rows, {"rates": Link.parse({"month": "m", "day": "on"})}, {"rates": table}, None
    )
    found = columns_of(rows, relations, {"rates": table})
    assert found.rows() == [(True, 1.5), (None, None), (None, None)]


def test_no_events_and_no_rows_are_scored(tmp_path):
    rows, tables = shop()
    expected = columns_of(rows, fitted(), tables, "2000-01-01")
    assert expected["orders.count"].sum() == 0
    tables["orders"].clear().write_parquet(file := tmp_path / "none.parquet")
    for empty in (pa.table({}), pd.DataFrame(), scan_files([str(file)])):
        none = tables | dict.fromkeys(["orders", "items", "weather"], empty)
        assert_frame_equal(columns_of(rows, fitted(), none), expected)
    assert_frame_equal(columns_of(rows.clear(), fitted(), tables), expected.clear())
    table = with_related(empty, fitted("orders"), {"orders": empty}, "2026-01-09", str(tmp_path))
    assert table.rows == 0
    assert "orders.count" in table.columns


def test_added_columns_follow_any_piece_and_are_kept_until_an_input_changes(
    tmp_path, in_parts, monkeypatch
):
    rows, tables = shop()
    relations, main = fitted("orders"), sharded(tmp_path / "rows", rows, 70)
    expected = pl.concat([rows, columns_of(rows, relations, tables)], how="horizontal")
    in_parts(300)
    monkeypatch.setattr(joining, "GROUP_ROWS", 7)

    def added(as_of=None, run=map):
        orders = {"orders": scan_files([str(tmp_path / "orders")])}
        return with_related(main, relations, orders, as_of, str(tmp_path / "work"), run)

    write_shards(tmp_path / "orders", [tables["orders"]])
    table, names = added(), ["orders.count", "home", "orders.amount.mean"]
    assert table.files == main.files
    assert table.fingerprint != main.fingerprint
    for chosen in (names, names[:1]):
        batches = (b for task in table.tasks(17) for p in task for b in read_piece(p, chosen, 5))
        assert_frame_equal(pl.concat(map(pl.DataFrame, batches)), expected[chosen])
    picked = whole(table, [*names, "judged"], table.sample(20))
    assert len(picked) == 20
    assert not len(picked.join(expected, on=picked.columns, how="anti", nulls_equal=True))

    assert added(run=None).fingerprint == table.fingerprint  # it has no work for `run`
    assert added("2026-01-09").fingerprint != table.fingerprint
    write_shards(tmp_path / "orders", [tables["orders"].head(100)])
    os.utime(f"{table.row_groups[0].added.folder}/{sources.NOTE}", (1, 1))
    assert whole(added(), names)["orders.count"].sum() < expected["orders.count"].sum()
    assert not os.path.exists(table.row_groups[0].added.folder)


@pytest.mark.parametrize("spelled", [pl.col("customer"), "c" + pl.col("customer").cast(pl.String)])
def test_with_no_rows_they_are_the_keys_with_an_earlier_event(tmp_path, in_parts, spelled):
    orders = shop()[1]["orders"].with_columns(customer=spelled)
    expected = orders.filter(pl.col("at") < datetime(2026, 1, 6))["customer"].unique().sort()
    table, link = sharded(tmp_path / "orders", orders, 200), Link.parse({"id": "customer"}, "at")
    in_parts(200)
    rows = key_rows(link, table, "2026-01-06", str(tmp_path))
    assert whole(rows, ["id"])["id"].to_list() == expected.to_list()
    assert len(rows.shards) > 1
    assert (
        key_rows(link, table, date(2026, 1, 6), str(tmp_path), None).fingerprint == rows.fingerprint
    )
    for as_of, message in (("2020-01-01", "no event"), ("at", "one cut-off"), (5, "number")):
        with pytest.raises(UserError, match=message):
            key_rows(link, table, as_of, str(tmp_path))


def test_the_latest_events_are_shown_newest_first(in_parts):
    rows, tables = shop()
    rows, relations = rows[-4:], fitted("orders")
    (found,) = latest_events(rows, relations, tables, "2026-01-09", count=2).values()
    last = tables["orders"].filter(pl.col("at") < datetime(2026, 1, 9), customer=0)["at"][-2:]
    assert [each[:16] for each in found[0].as_py().split(" | ")] == [
        str(t)[:16] for t in last[::-1]
    ]
    assert "amount=" in found[0].as_py()
    assert found.null_count == 2
    in_parts(100)
    assert latest_events(rows, relations, tables, "2026-01-09", 2) == {"orders.latest": found}


def test_links_are_proposed_with_their_match_rates(tmp_path):
    rows, tables = shop()
    tables["orders"] = tables["orders"].rename({"customer": "customer_id"}).with_columns(
        returned=pl.when(pl.col("amount") > 500).then(pl.col("at") + pl.duration(seconds="order"))
    )  # fmt: skip
    main = sharded(tmp_path / "rows", rows)
    orders, items, products = (sharded(tmp_path / name, tables[name]) for name in list(LINKS)[:3])
    link = propose_link(main, orders, ["customer"])
    assert link == Link({"customer": "customer_id"}, "at")
    known = rows["customer"].is_in(tables["orders"]["customer_id"].implode()).sum()
    assert match_rate(main, link, orders) == known / len(rows)
    assert propose_link(None, orders, []) == Link({"customer_id": "customer_id"}, "at")
    assert propose_link(items, products, []) == Link({"product": "product"})
    customers = sharded(tmp_path / "customers", rows.rename({"customer": "id"}))
    log = sharded(tmp_path / "log", tables["orders"].rename({"order": "id"}))
    assert propose_link(customers, log, ["id"]).by == {"id": "customer_id"}
    with pytest.raises(UserError, match="no column whose values"):
        propose_link(main, products, ["customer"])


def test_of_two_times_the_one_by_which_the_event_is_known_is_proposed(tmp_path):
    orders = shop()[1]["orders"].select("at", customer_id="customer")
    month = pl.duration(days=30, seconds=pl.int_range(pl.len()))
    orders = orders.with_columns(opened=pl.col("at") - month, due=pl.col("at") + month)
    assert propose_link(None, sharded(tmp_path, orders), []).time == "at"


def test_a_word_among_a_frames_numbers_is_named(caplog):
    rows, tables = shop()
    amounts = tables["orders"]["amount"].cast(pl.String).scatter(7, "refund")
    fit(rows, ORDERS, {"orders": tables["orders"].with_columns(amounts)})
    assert "'amount' holds 'refund', which is no plain number" in caplog.text


def test_only_the_tables_that_an_output_needs_are_kept():
    assert list(fitted().only(["items.count"]).tables) == ["orders", "items", "products"]
    assert list(fitted().only(["weather.count"]).tables) == ["stores", "weather"]
    assert fitted().only(["stores.town"]).needs == ["home"]
    assert fitted().needs == ["customer", "home", "judged"]


def changed(name, *columns, **named):
    return lambda tables: {name: tables[name].with_columns(*columns, **named)}


def twice(tables):
    return {
        "stores": pl.concat([tables["stores"], tables["stores"].with_columns(town=pl.lit("Rom"))])
    }


@pytest.mark.parametrize(
    ("message", "links", "change", "as_of"),
    [
        ("--as-of", {}, None, None),
        ("Did you mean 'judged'", {}, None, "judge"),
        ("cannot be compared", {}, None, 20260301),
        ("cannot be compared", {}, None, "home"),
        ("cannot be compared", {}, changed("orders", at=pl.col("order")), "judged"),
        ("No event of orders is before", {}, None, "2001-01-01"),
        ("`time: none`", {"orders": Link.parse("customer")}, None, "judged"),
        ("different rows for one 'store'", {"stores": LINKS["stores"]}, twice, "judged"),
        ("No row of orders matches", {}, changed("orders", pl.col("customer") + 5000), "judged"),
        (
            "No row of stores",
            {"stores": Link.parse({"home": "town", "customer": "store"})},
            None,
            "judged",
        ),
        (
            "leading zeros, such as '0",
            {},
            changed("orders", pl.col("customer").cast(pl.String).str.zfill(2)),
            "judged",
        ),
        ("too long for floats", {}, changed("orders", pl.col("customer") + 1e17), "judged"),
        ("empty in every row", {}, changed("orders", at=None), "judged"),
        ("neither a number nor an ISO", {}, changed("orders", at=pl.lit("soon")), "judged"),
        ("lacks the column 'when'", {"orders": Link.parse("customer", "when")}, None, "judged"),
        ("by the label", {"stores": Link.parse({"late": "store"})}, None, "judged"),
        ("no related table", {"items": Link.parse("order", "none", "order")}, None, "judged"),
        (
            "circle",
            {"orders": Link.parse("order", "at", "items"), "items": LINKS["items"]},
            None,
            1,
        ),
        (
            "belong to no one row",
            {"items": Link.parse({"amount": "quantity"}, "none", "orders")},
            changed("orders", pl.col("amount") // 100),
            "judged",
        ),
        (
            "Summaries of summaries",
            LINKS | {"weather": Link.parse({"product": "rain"}, "day", "products")},
            None,
            "judged",
        ),
    ],
)
def test_fitting_refuses(message, links, change, as_of):
    rows, tables = shop(0, 20, 60)
    with pytest.raises(UserError, match=message):
        fit(rows, ORDERS | links, tables | (change(tables) if change else {}), as_of, label="late")


def test_scoring_refuses(in_parts):
    rows, tables = shop()
    relations = fitted("orders", "stores")
    for message, own, given in (
        ("--related orders=PATH", rows, {"orders": None}),
        ("--as-of.*'judged'", rows.drop("judged"), {}),
        ("no cut-off", rows.with_columns(pl.col("judged").shift()), {}),
        ("lacks the column 'home'", rows.drop("home"), {}),
        ("lacks the column 'amount'", rows, {"orders": tables["orders"].drop("amount")}),
        ("cannot be compared", rows, changed("orders", at=pl.col("order"))(tables)),
        ("In orders.*'amount'", rows, changed("orders", amount=pl.lit("much"))(tables)),
        ("different rows", rows, twice(tables)),
    ):
        with pytest.raises(UserError, match=message):
            related_columns(own, relations, tables | given, None)
    in_parts(100)
    with pytest.raises(UserError, match="different rows"):
        related_columns(rows, relations, tables | twice(tables), None)
