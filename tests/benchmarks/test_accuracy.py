import json

import pytest

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import studies, tables


def test_the_published_tables_are_those_of_the_result_files():
    page = tables.PAGE.read_text()
    assert tables.rewritten(page) == page


def test_an_interrupted_run_measures_only_the_rest(tmp_path, monkeypatch):
    measured = []

    def measure(draw):
        measured.append(draw.number)
        if measured == [0, 1]:
            raise KeyboardInterrupt
        return {"pretrained": {"auc": draw.number / 10}}

    (tmp_path / "split.py").touch()
    monkeypatch.setattr(studies, "RESULTS", tmp_path)
    monkeypatch.setattr(
        benchmark, "STUDIES", {"s": studies.Study("s", ("t",), ("50",), 3, measure)}
    )
    monkeypatch.setattr(benchmark, "rewrite_page", lambda: None)
    monkeypatch.setattr("sys.argv", ["accuracy", f"--data={tmp_path}"])
    with pytest.raises(KeyboardInterrupt):
        benchmark.main()
    benchmark.main()
    assert measured == [0, 1, 1, 2]
    assert json.loads((tmp_path / "s/t/50-2.json").read_text()) == {"pretrained": {"auc": 0.2}}
