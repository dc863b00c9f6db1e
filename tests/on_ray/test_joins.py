"""Related tables, sorted and summarised by tasks on a real Ray."""

from polars.testing import assert_frame_equal

from tabtransformer.cluster.session import RaySession
from tabtransformer.related import partitions, with_related
from tests.related.test_joining import columns_of, fitted, sharded, shop, whole


def test_tasks_give_the_columns_that_frames_do(tmp_path, monkeypatch):
    (rows, tables), relations = shop(), fitted("orders")
    expected, calls = columns_of(rows, relations, tables), []
    monkeypatch.setattr(partitions, "PART_CELLS", 1000)
    monkeypatch.setattr(partitions, "LOCAL_CELLS", 1400)
    main, orders = sharded(tmp_path / "rows", rows), sharded(tmp_path / "orders", tables["orders"])
    with RaySession(str(tmp_path)) as ray:

        def run(work, items):
            calls.append(len(items))
            return ray.map(work, items)

        table = with_related(main, relations, {"orders": orders}, None, str(tmp_path), run)
    assert len(calls) >= 2  # the sort, and the summaries
    assert_frame_equal(whole(table, relations.outputs), expected)
