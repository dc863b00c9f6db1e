import numpy as np
import polars as pl
import pytest

from benchmarks.events import __main__ as benchmark
from benchmarks.events import results, studies
from benchmarks.events.results import NOT_RUN, Results, keys_of
from benchmarks.events.sets import SPECS, EventSet
from benchmarks.events.studies import METHODS
from benchmarks.pages import ROOT, tables_of


@pytest.fixture
def data(tmp_path):
    """A small set in credit's form. A default follows a high bill, and shows in later ones."""
    random, clients = np.random.RandomState(0), np.arange(300)
    defaulted, owners = random.randint(0, 2, 300), clients.repeat(4)
    months = pl.Series(["2005-08-01", "2005-09-01", "2005-10-01", "2005-11-01"] * 300).str.to_date()
    bills = random.randn(1200) + defaulted[owners] * np.tile([1, 1, 99, 99], 300)
    tables = {
        "clients": {"client_id": clients, "age": random.rand(300), "defaulted": defaulted},
        "statements": {"client_id": owners, "month": months, "bill": bills},
        "test": {"client_id": clients[::4]},
    }
    (folder := tmp_path / "events/credit").mkdir(parents=True)
    for name, columns in tables.items():
        pl.DataFrame(columns).write_parquet(folder / f"{name}.parquet")
    return tmp_path


def test_the_accuracy_page_has_the_tables_of_the_results():
    measured, page = Results().tables(), (ROOT / "docs/reference/accuracy.md").read_text()
    assert NOT_RUN not in "".join(measured.values()), "run `python -m benchmarks.events`"
    assert measured.items() <= tables_of(page).items(), "run `python -m benchmarks.events`"


def test_no_published_result_is_missing_or_stale():
    wanted = {key for table in SPECS for method in METHODS for key in keys_of(table, method)}
    assert wanted == Results().current()


def test_test_rows_are_neither_drawn_nor_pretrained_on_nor_validated_on(data):
    events = EventSet("credit", data)
    others = (
        events.unlabeled(),
        events.draw("defaulted", 200, 0),
        events.scored("defaulted", "validation"),
    )
    assert len(test := events.scored("defaulted")) == 75
    assert not np.isin(np.concatenate(others), test).any()
    assert "defaulted" not in events.rows.columns


def test_a_trial_scores_the_product_and_measures_no_draw_twice(data, monkeypatch, capsys):
    monkeypatch.setattr(results, "BUDGETS", (50,))
    monkeypatch.setattr(benchmark.torch, "set_num_threads", lambda count: None)
    options = [f"--data={data}", f"--work={data}", "--sets=credit", "--methods=untrained"]
    monkeypatch.setattr("sys.argv", ["events", *options, "--trial=new"])
    for draws in (1, 2):
        monkeypatch.setattr(results, "DRAWS", draws)
        benchmark.main()
        assert capsys.readouterr().err.count("50 labels") == 1
    stored = pl.read_csv(data / "new.csv", schema_overrides={"recipe": pl.String})
    assert stored["recipe"].to_list() == [studies.stamp()] * 2
    assert stored["auc"].is_between(0.7, 0.95).all()  # later bills would give 1
