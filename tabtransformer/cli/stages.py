"""The commands that run a pipeline's stages here."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tabtransformer.cli import display
from tabtransformer.cli.arguments import (
    Count,
    Newest,
    Overrides,
    PipelineFile,
    PoolRows,
    Random,
)

if TYPE_CHECKING:
    from tabtransformer.pipeline.config import Pipeline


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
