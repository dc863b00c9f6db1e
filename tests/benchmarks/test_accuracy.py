from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import measuring, recipe, tables
from benchmarks.accuracy.results import Results
from benchmarks.accuracy.rules import rule_table
from benchmarks.accuracy.studies import RULE_TABLES, SET_ASIDE, STUDIES, Method, Study
from benchmarks.pages import tables_of
from benchmarks.prior.__main__ import TABLES


def test_the_tables_of_the_readme_and_the_accuracy_page_are_those_of_the_results():
    measured = tables.tables()
    readme, page = (tables_of(page.read_text()) for page in tables.PAGES)
    assert readme["headline"] == measured.pop("headline"), "run `make accuracy`"
    assert measured.items() <= page.items(), "run `make accuracy`"


def test_an_interrupted_trial_measures_only_the_rest_and_what_is_stale(
    tmp_path, monkeypatch, capsys
):
    measured = []

    def measure(draw):
        measured.append(draw.number)
        if measured == [0, 1]:
            raise KeyboardInterrupt
        assert draw.scored == "validation"
        return {"auc": len(measured) / 100}

    def trial(*arguments):
        folders = [f"--data={tmp_path}", f"--work={tmp_path}"]
        monkeypatch.setattr("sys.argv", ["accuracy", "--jobs=1", *folders, *arguments])
        benchmark.main()

    (tmp_path / "split.py").touch()
    study = Study("s", ("t",), ("50",), 3, {"pretrained": Method("default", measure)})
    for module in (benchmark, measuring):
        monkeypatch.setattr(module, "STUDIES", {"s": study})
    with pytest.raises(KeyboardInterrupt):
        trial("--trial=first")
    trial("--trial=first")
    assert measured == [0, 1, 1, 2]
    stored, stamp = tmp_path / "trials/first/s.csv", recipe.stamp("default")
    assert stored.read_text().splitlines() == [
        "table,method,budget,draw,recipe,auc",
        f"t,pretrained,50,0,{stamp},0.01",
        f"t,pretrained,50,1,{stamp},0.03",
        f"t,pretrained,50,2,{stamp},0.04",
    ]
    stored.write_text(stored.read_text().replace(f"2,{stamp}", "2,an earlier one"))
    trial("--trial=first")
    assert measured[4:] == [2]
    trial("--trial=second", "--against=first")  # 6, 7 and 8 against 1, 3 and 5
    assert "50 labels: +4.0 on 1 tables" in capsys.readouterr().out


def test_results_that_are_written_at_once_are_all_kept_and_sorted(tmp_path):
    budgets = "50", "200", "all"
    results = Results(Study("s", ("a", "b"), budgets, 1, STUDIES["core"].methods), tmp_path)
    scores = {"b": {"rmse": 2.0}, "a": {"auc": 0.1234567}}

    def write(table):
        for budget in reversed(budgets):
            results.write(table, budget, 0, "linear", scores[table])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, scores))
    stamp = recipe.stamp("baseline")
    assert results.path.read_text().splitlines() == [
        "table,method,budget,draw,recipe,auc,rmse",
        *(f"a,linear,{budget},0,{stamp},0.12346," for budget in budgets),
        *(f"b,linear,{budget},0,{stamp},,2.0" for budget in budgets),
    ]
    assert list(tmp_path.iterdir()) == [results.path]


@pytest.mark.parametrize("study", STUDIES)
def test_no_published_result_is_missing_or_stale(study):
    results = Results(STUDIES[study])
    assert not [table for table in results.study.tables if any(results.missing(table))]


def test_the_prior_was_trained_on_no_table_that_is_set_aside():
    assert not TABLES.keys() & {*SET_ASIDE, *RULE_TABLES}


def test_the_rule_tables_have_ten_to_twenty_percent_positives():
    for seed in range(len(RULE_TABLES)):
        assert 0.1 <= rule_table(seed)["label"].mean() <= 0.2


@pytest.mark.parametrize(
    ("target", "value", "stale"),
    [
        ("tabtransformer.heads.gp.basis.EMBEDDINGS", 9.0, ["default", "selection"]),
        ("tabtransformer.heads.gp.prior.WEIGHTS", tables.PAGES[0], ["default", "selection"]),
        ("tabtransformer.pipeline.config.PAPER", {"pretrain": {"steps": 1}}, ["paper"]),
        ("tabtransformer.backbone.objectives.BLANK_RATE", 0.1, ["default", "paper", "selection"]),
        ("tabtransformer.evaluation.baselines.MANY_LABELS", 1, ["baseline"]),
    ],
)
def test_a_change_of_the_method_changes_the_stamps_that_it_bears_on(
    monkeypatch, target, value, stale
):
    before = {name: recipe.stamp(name) for name in recipe.CONSTANTS}
    monkeypatch.setattr(target, value)
    assert [name for name in before if recipe.stamp(name) != before[name]] == stale
