"""The commands that run a pipeline's stages here."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tabtransformer import stages
from tabtransformer.cli import display
from tabtransformer.cli.answer import answer
from tabtransformer.cli.arguments import (
    Count,
    Newest,
    Overrides,
    PipelineFile,
    PoolRows,
    Random,
    RunId,
)


def run(file: PipelineFile, overrides: Overrides = None, run_id: RunId = None) -> None:
    """Run every stage. Finished stages are skipped, and pretraining resumes."""
    _reporting(stages.run, file, overrides, run_id)


def refresh(file: PipelineFile, overrides: Overrides = None, run_id: RunId = None) -> None:
    """Take in new rows and labels: pretrain on, refit, choose the champion and report."""
    _reporting(stages.refresh, file, overrides, run_id)


def vocab(file: PipelineFile, overrides: Overrides = None) -> None:
    """Build the vocabulary, and show each column's role."""
    answer(**(result := stages.vocab(file, overrides, show=display.print_roles)))
    print(f"\nVocabulary: {result['vocabulary']}")


def pretrain(file: PipelineFile, overrides: Overrides = None) -> None:
    """Pretrain and register NAME-backbone, building the vocabulary if need be."""
    answer(**stages.pretrain(file, overrides, show=display.print_outcome))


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
    rows: dict[str, Any] = {"count": count, "random": random, "pool": pool, "newest": newest}
    answer(**stages.select(file, overrides, output=output, **rows, show=display.print_round))


def finetune(file: PipelineFile, overrides: Overrides = None, run_id: RunId = None) -> None:
    """Fine-tune a registered backbone, register NAME-BUDGET for each budget, and report."""
    _reporting(stages.finetune, file, overrides, run_id)


def report(file: PipelineFile, overrides: Overrides = None, run_id: RunId = None) -> None:
    """Compare the registered models with the baselines, into results.json and report.html."""
    _reporting(stages.report, file, overrides, run_id)


def _reporting(
    stage: Callable[..., stages.Result], file: Path, overrides: list[str] | None, run_id: str | None
) -> None:
    answer(**stage(file, overrides, run_id=named_run(run_id), show=display.print_outcome))


def named_run(run_id: str | None) -> str:
    """Settle the run's id before it starts, so that the answer has it after a failure too."""
    from tabtransformer.pipeline.run_record import new_run_id

    answer(run_id=(run_id := run_id or new_run_id()))
    return run_id
