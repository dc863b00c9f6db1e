"""Flags that are given twice, and every command that reads rows with every flag for its files."""

from datetime import date, timedelta
from pathlib import Path

import polars as pl
import pytest
import typer
import yaml

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.cli import app
from tabtransformer.cli import arguments as csv_flags
from tabtransformer.heads import student
from tabtransformer.pipeline import init
from tabtransformer.scoring import export
from tests.support import customers, write_workbook

COMMANDS = {
    name: own for name, own in typer.main.get_command(app).commands.items() if not own.hidden
}
DAYS = [date(2025, 1, 1) + timedelta(day) for day in range(240)]
ROWS = customers(240).with_columns(
    pl.col("plan").replace("pro", 'pro, "max"'),
    spend=(pl.col("spend") * 500).round(2),
    joined=pl.Series(DAYS),
)
CLEAN = ROWS.write_csv()
HEADER, _, BODY = CLEAN.partition("\n")
GROUPED = ROWS.with_columns(spend=pl.Series([f"{value:,}" for value in ROWS["spend"]]))
QUOTED = '"pro, ""max"""'
SPELLINGS = {  # the file's content, and the flags that read it
    "separator": (ROWS.write_csv(separator="|"), "--separator=|"),
    "header": ("a,b,c,d,e,f,g\n" + BODY, "--header", f"--columns={HEADER}"),
    "columns": (BODY, "--no-header", f"--columns={HEADER}"),
    "skip_rows": ("Customers\nMarch, 2025\n" + CLEAN, "--skip-rows=2"),
    "skip_after_header": (f"{HEADER}\n,,,EUR,months,,\n{BODY}", "--skip-after-header=1"),
    "null_values": (ROWS.write_csv(null_value="-9"), "--null-values=-9", "--null-values=n/a"),
    "decimal": (ROWS.write_csv(decimal_comma=True), "--decimal=,"),
    "thousands": (GROUPED.write_csv(), "--thousands=,"),
    "date_format": (ROWS.write_csv(date_format="%d.%m.%Y"), "--date-format=%d.%m.%Y"),
    "encoding": (CLEAN.encode("utf-16-le"), "--encoding=utf-16-le"),
    "quote": (ROWS.write_csv(quote_char="'"), "--quote='"),
    "escape": (CLEAN.replace(QUOTED, r'"pro, \"max\""'), "--escape=\\"),
    "sheet": (None, "--sheet=rows"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    fitted = TabTransformerClassifier(head="linear").fit(ROWS[:30], ROWS["churned"][:30]).model_
    fitted.save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    """The steps that take seconds come after all rows are read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(init, "rows_per_second", lambda *_: 10_000)
    monkeypatch.setattr(student, "TAUGHT_ROWS", 300)
    monkeypatch.setattr(student, "STEPS", 2)
    monkeypatch.setattr(export, "_write_graph", lambda *_: None)


def result_of(cli, command, model, rows, *flags):
    """Run a command in the folder of `rows`, and return what it gave."""
    output = Path(rows).with_name("out.parquet")
    arguments = {
        "init": [rows, "--label=churned", "--name=t", f"--output={output}"],
        "init --unlabeled": [rows, "--label=churned", "--name=t", f"--output={output}"],
        "evaluate": [model, rows, "--by=plan"],
        "export": [model, output, "--fast", f"--unlabeled={rows}"],
    }.get(command, [model, rows, output])
    status, printed, errors = cli(*command.split(), *arguments, *flags)
    assert status == 0, errors
    if command.startswith("init"):
        written = yaml.safe_load(output.read_text())
        written["data"].pop("csv", None)
        return written, printed.partition("Wrote")[0]
    if command == "export":
        return load_model(output).predict_proba(ROWS).tolist()
    return printed if command == "evaluate" else pl.read_parquet(output).to_dict(as_series=False)


@pytest.mark.parametrize(
    "command", ["init", "init --unlabeled", "predict", "evaluate", "embed", "export"]
)
def test_each_flag_for_a_file_gives_the_clean_files_result(cli, model, command):
    assert SPELLINGS.keys() == csv_flags._FLAGS.keys()
    results = {}
    for name, (content, *flags) in ({"clean": (CLEAN,)} | SPELLINGS).items():
        Path(name).mkdir()
        if content is None:
            write_workbook(f"{name}/rows", notes=[["a"], [1]], rows=[ROWS.columns, *ROWS.rows()])
        else:
            Path(name, "rows").write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        results[name] = result_of(cli, command, model, f"{name}/rows", *flags)
        assert results[name] == results["clean"], name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_flag_of_one_value_is_refused_twice(cli, name):
    for flag in COMMANDS[name].params:
        if flag.param_type_name == "option" and not flag.multiple:
            both = flag.opts[0], (flag.secondary_opts or flag.opts)[0]
            status, _, errors = cli(name, *(each + "=1" * (not flag.is_flag) for each in both))
            assert (status, errors.endswith("is given 2 times. Give it once.\n")) == (1, True)
            assert errors.startswith(f"Error: {flag.opts[0]} ")


def test_unlabeled_twice_takes_both_tables(cli, model):
    ROWS[:100].write_csv("a.csv")
    ROWS[100:].write_csv("b.csv")
    both = "--unlabeled=a.csv", "--unlabeled=b.csv"
    assert "240 rows" in cli("init", "--label=churned", *both)[1]
    assert yaml.safe_load(Path("pipeline.yaml").read_text())["data"]["unlabeled"] == [
        "a.csv",
        "b.csv",
    ]
    status, _, errors = cli("export", model, "fast", "--fast", *both)  # neither has rows enough
    assert (status, "rows of a.csv, b.csv" in errors) == (0, True)
