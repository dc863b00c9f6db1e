"""The commands that write a pipeline file and run its stages here."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tabtransformer.cli import display
from tabtransformer.cli.arguments import (
    AsOf,
    Count,
    Newest,
    Overrides,
    PipelineFile,
    PoolRows,
    Query,
    Random,
    Related,
    inputs_and_related,
    with_csv_flags,
)
from tabtransformer.errors import UserError

if TYPE_CHECKING:
    from tabtransformer.pipeline.config import Pipeline


@with_csv_flags
def init(
    label: Annotated[str, typer.Option(help="The column to predict.")],
    data: Annotated[
        str | None,
        typer.Argument(help="The labeled rows, if any: a path, a database's URI or iceberg:NAME."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[dotted.key=value ...]", help="More keys, as in data.ignore=[zip]."
        ),
    ] = None,
    unlabeled: Annotated[
        list[str] | None, typer.Option(help="Rows to pretrain on; else DATA. Repeatable.")
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(help="The column that names a row. With it, DATA needs only the labels."),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B", help="The label's classes. Others are refused.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("pipeline.yaml"),
    name: Annotated[str | None, typer.Option(help="The models' name; else DATA's.")] = None,
    preset: Annotated[str, typer.Option(help="Or single-v100, or multi-gpu.")] = "laptop",
    related: Related = None,
    as_of: AsOf = None,
    query: Query = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write a pipeline file for a table, and show each column's role."""
    from tabtransformer.pipeline import init as init_pipeline

    overrides = overrides or []
    if data and (unlabeled or related) and re.match(r"[\w.-]+=", data) and not Path(data).exists():
        overrides.insert(0, data)
        data = None
    if data is None and not (unlabeled or related):
        raise UserError("Give the labeled rows or, if there are none yet, --unlabeled.")
    if as_of and not related:
        raise UserError("--as-of cuts off the events of related tables, so give those: --related.")
    texts = [*([] if data is None else [data]), *(unlabeled or ())]
    shards, paths = inputs_and_related(texts, related, query)
    tables = {table: {"path": own[0] if len(own) == 1 else own} for table, own in paths.items()}
    if data is None and csv:  # the rounds that `select` writes need no settings
        tables = {table: own | {"csv": dict(csv)} for table, own in tables.items()}
        csv = {"unlabeled": csv} if unlabeled else {}
    labeled = None if data is None else shards.pop(0)
    shards = shards[0] if len(shards) == 1 else shards
    given = {"unlabeled": shards, "labeled": labeled, "label": label, "key": key, "csv": csv}
    given["classes"] = classes and [name.strip() for name in classes.split(",")]
    given |= {"as_of": as_of, "related": tables}
    section = {name: value for name, value in given.items() if value or name == "label"}
    if data is not None:
        section["labeled"] = labeled
    overview = init_pipeline.write_pipeline(section, overrides, output, name, preset)
    display.print_overview(overview)
    print(f"\nWrote {output}, which registers {', '.join(overview.models)}.")
    file = shlex.quote(str(output))
    if data is None:
        first = shlex.quote(str(output.parent / init_pipeline.ROUNDS / "round-1.xlsx"))
        print(f"Next: tabtransformer pretrain {file}")
        print(f"Then: tabtransformer select {file} --count 25 --output {first}")
    else:
        print(f"Next: tabtransformer run {file}")


def run(file: PipelineFile, overrides: Overrides = None) -> None:
    """Run every stage. Finished stages are skipped, and pretraining resumes."""
    display.print_outcome(run_stage("run", load(file, overrides)))


def refresh(file: PipelineFile, overrides: Overrides = None) -> None:
    """Take in new rows and labels: pretrain on, refit, choose the champion and report."""
    display.print_outcome(run_stage("refresh", load(file, overrides)))


def vocab(file: PipelineFile, overrides: Overrides = None) -> None:
    """Build the vocabulary, and show each column's role."""
    pipeline = load(file, overrides)
    from tabtransformer.pipeline.vocabulary import FILE

    display.print_roles(run_stage("vocab", pipeline))
    print(f"\nVocabulary: {pipeline.path(FILE)}")


def pretrain(file: PipelineFile, overrides: Overrides = None) -> None:
    """Pretrain and register NAME-backbone, building the vocabulary if need be."""
    display.print_outcome(run_stage("pretrain", load(file, overrides)))


def select(
    file: PipelineFile,
    output: Annotated[str, typer.Option(help="A new *.xlsx, *.csv or *.parquet in data.labeled.")],
    overrides: Overrides = None,
    count: Count = 0,
    random: Random = 0,
    pool: PoolRows = None,
    newest: Newest = False,
) -> None:
    """Choose the rows whose labels would teach the most, and write them for an expert."""
    pipeline = load(file, overrides)
    from tabtransformer.pipeline import select as stage

    display.print_round(stage.select(pipeline, count, random, output, pool, newest))


def finetune(file: PipelineFile, overrides: Overrides = None) -> None:
    """Fine-tune a registered backbone, register NAME-BUDGET for each budget, and report."""
    display.print_outcome(run_stage("finetune", load(file, overrides)))


def report(file: PipelineFile, overrides: Overrides = None) -> None:
    """Compare the registered models with the baselines, into results.json and report.html."""
    display.print_outcome(run_stage("report", load(file, overrides)))


def load(file: Path, overrides: list[str] | None = None) -> "Pipeline":
    """Read a pipeline file. Call it before torch or Ray loads, so a mistake shows at once."""
    from tabtransformer.pipeline.config_file import load_pipeline

    return load_pipeline(file, overrides or ())


def run_stage(name: str, pipeline: "Pipeline") -> Any:
    """Call the function of this name in pipeline/run.py, or `refresh`."""
    from tabtransformer.pipeline import refresh, run

    return getattr(refresh if name == "refresh" else run, name)(pipeline)
