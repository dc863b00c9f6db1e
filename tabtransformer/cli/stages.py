"""The commands that write a pipeline file and run its stages here."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tabtransformer.cli.arguments import Overrides, PipelineFile
from tabtransformer.cli.csv_flags import with_csv_flags


@with_csv_flags
def init(
    data: Annotated[
        str,
        typer.Argument(help="The labeled rows: a file, a folder or a glob."),
    ],
    label: Annotated[str, typer.Option(help="The column to predict.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[dotted.key=value ...]", help="More keys, as in data.ignore=[zip]."
        ),
    ] = None,
    unlabeled: Annotated[str | None, typer.Option(help="Rows to pretrain on; else DATA.")] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(help="DATA holds only labels, joined to the unlabeled rows by this column."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("pipeline.yaml"),
    name: Annotated[str | None, typer.Option(help="The models' name; else DATA's.")] = None,
    preset: Annotated[str, typer.Option(help="Or single-v100, or multi-gpu.")] = "laptop",
    *,
    csv: dict[str, Any],
) -> None:
    """Write a pipeline file for a table, and show each column's role."""
    from tabtransformer.cli import display, init_pipeline

    given = {"unlabeled": unlabeled, "labeled": data, "label": label, "key": key, "csv": csv}
    section = {
        name: value for name, value in given.items() if value or name in ("labeled", "label")
    }
    overview = init_pipeline.write_pipeline(section, overrides or (), output, name, preset)
    display.print_overview(overview)
    print(f"\nWrote {output}, which registers {', '.join(overview.models)}.")
    print(f"Next: tabtransformer run {shlex.quote(str(output))}")


def run(file: PipelineFile, overrides: Overrides = None) -> None:
    """Run every stage. Finished stages are skipped, and pretraining resumes."""
    from tabtransformer.config.pipeline_file import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer.cli import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.run(config))


def vocab(file: PipelineFile, overrides: Overrides = None) -> None:
    """Build the vocabulary, and show each column's role."""
    from tabtransformer.config.pipeline_file import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer.cli import display
    from tabtransformer.stages import pipeline
    from tabtransformer.stages.vocabulary.stage import FILE

    display.print_roles(pipeline.vocab(config))
    print(f"\nVocabulary: {config.path(FILE)}")


def pretrain(file: PipelineFile, overrides: Overrides = None) -> None:
    """Pretrain and register NAME-backbone, building the vocabulary if need be."""
    from tabtransformer.config.pipeline_file import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer.cli import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.pretrain(config))


def finetune(file: PipelineFile, overrides: Overrides = None) -> None:
    """Fine-tune a registered backbone, register NAME-BUDGET for each budget, and report."""
    from tabtransformer.config.pipeline_file import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer.cli import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.finetune(config))


def report(file: PipelineFile, overrides: Overrides = None) -> None:
    """Compare the registered models with the baselines, into results.json and report.html."""
    from tabtransformer.config.pipeline_file import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer.cli import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.report(config))
