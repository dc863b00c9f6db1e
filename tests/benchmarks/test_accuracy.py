import json

import pytest

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import recipe, studies, tables


def test_the_published_tables_are_those_of_the_result_files():
    page = tables.PAGE.read_text()
    assert tables.rewritten(page) == page


def test_an_interrupted_run_measures_only_the_rest_and_what_is_stale(tmp_path, monkeypatch):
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
    last = tmp_path / "s/t/50-2.json"
    stored = json.loads(last.read_text())
    assert stored == {"recipe": recipe.stamp("default"), "pretrained": {"auc": 0.2}}
    last.write_text(json.dumps(stored | {"recipe": "an earlier one"}))
    benchmark.main()
    assert measured[4:] == [2]


def test_no_published_result_is_stale():
    for study in studies.STUDIES.values():
        paths = list((studies.RESULTS / study.name).rglob("*.json"))
        assert paths
        assert all(map(study.read, paths)), f"the recipe changed: measure {study.name} again"


@pytest.mark.parametrize(
    ("target", "value", "stale"),
    [
        ("tabtransformer.finetuning.gp.prior.EMBEDDINGS", 9.0, ["default"]),
        ("tabtransformer.table.columns.numeric.Numeric.condition_spread", 9.0, ["default"]),
        ("tabtransformer.config.schema.PAPER", {"pretrain": {"steps": 1}}, ["paper"]),
        ("tabtransformer.model.pretraining.BLANK_RATE", 0.1, ["default", "paper"]),
    ],
)
def test_a_change_of_the_method_changes_the_stamps_that_it_bears_on(
    monkeypatch, target, value, stale
):
    before = {name: recipe.stamp(name) for name in recipe.MODULES}
    monkeypatch.setattr(target, value)
    assert [name for name in before if recipe.stamp(name) != before[name]] == stale
