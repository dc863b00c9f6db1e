"""The command line. Each command imports what it needs, so that `--help` is quick."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tabtransformer import __version__, console
from tabtransformer.errors import UserError

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone
    from tabtransformer.scoring.model import Model

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

PipelineFile = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[dotted.key=value ...]", help="Overrides, such as pretrain.steps=500."),
]
Source = Annotated[
    str, typer.Argument(metavar="MODEL", help="As in models:/churn-500/latest, or a pulled folder.")
]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A parquet file, folder or glob.")]
Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="The parquet file to write.")]
TrackingUri = Annotated[
    str | None,
    typer.Option(help="The MLflow store. Default: MLFLOW_TRACKING_URI, else runs/NAME/mlflow.db."),
]


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Pretrain a TabTransformer on unlabeled rows, then fine-tune it on a few labels."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command()
def init(
    data: Annotated[str, typer.Argument(help="The labeled rows: a parquet file, folder or glob.")],
    label: Annotated[str, typer.Option(help="The column to predict.")],
    unlabeled: Annotated[str | None, typer.Option(help="Rows to pretrain on; else DATA.")] = None,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("pipeline.yaml"),
    name: Annotated[str | None, typer.Option(help="The models' name; else DATA's.")] = None,
) -> None:
    """Write a pipeline file for a table, and show each column's role."""
    from tabtransformer import display, starter

    display.print_roles(starter.write_pipeline(data, label, unlabeled, output, name))
    print(f"\nWrote {output}. Next: tabtransformer run {shlex.quote(str(output))}")


@app.command()
def run(file: PipelineFile, overrides: Overrides = None) -> None:
    """Run every stage. Finished stages are skipped, and pretraining resumes."""
    from tabtransformer.config import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.run(config))


@app.command()
def vocab(file: PipelineFile, overrides: Overrides = None) -> None:
    """Build the vocabulary, and show each column's role."""
    from tabtransformer.config import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer import display
    from tabtransformer.stages import pipeline, vocabulary

    display.print_roles(pipeline.vocab(config))
    print(f"\nVocabulary: {config.path(vocabulary.FILE)}")


@app.command()
def pretrain(file: PipelineFile, overrides: Overrides = None) -> None:
    """Pretrain and register NAME-backbone, building the vocabulary if need be."""
    from tabtransformer.config import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.pretrain(config))


@app.command()
def finetune(file: PipelineFile, overrides: Overrides = None) -> None:
    """Fine-tune a registered backbone, register NAME-BUDGET for each budget, and report."""
    from tabtransformer.config import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.finetune(config))


@app.command()
def report(file: PipelineFile, overrides: Overrides = None) -> None:
    """Compare the registered models with the baselines, into results.json and report.html."""
    from tabtransformer.config import load_pipeline

    config = load_pipeline(file, overrides or ())
    from tabtransformer import display
    from tabtransformer.stages import pipeline

    display.print_outcome(pipeline.report(config))


@app.command()
def pull(
    model_uri: Annotated[str, typer.Argument(help="As in models:/churn-500/latest, /3 or @ALIAS.")],
    directory: Annotated[str, typer.Argument(help="A new or empty folder.")],
    tracking_uri: TrackingUri = None,
) -> None:
    """Download a registered backbone or model."""
    from tabtransformer.registry import loading

    print(f"Pulled {loading.pull(model_uri, directory, tracking_uri)} into {directory}")


@app.command()
def predict(model: Source, rows: Input, output: Output, tracking_uri: TrackingUri = None) -> None:
    """Write a prediction for each row, in order, with its probability for a class."""
    from tabtransformer.registry.loading import load_model

    _score(load_model(model, tracking_uri), rows, output)


@app.command()
def embed(model: Source, rows: Input, output: Output, tracking_uri: TrackingUri = None) -> None:
    """Write a backbone's embedding of each row, in order."""
    from tabtransformer.registry.loading import load_backbone

    _score(load_backbone(model, tracking_uri), rows, output)


def _score(scorer: "Backbone | Model", rows: str, output: str) -> None:
    from tabtransformer.scoring.batch import score_table
    from tabtransformer.table.schema import scan

    table = scan([rows])
    with console.progress("Scoring rows", table.rows) as show:
        unseen = score_table(scorer, table, output, show)
    if unseen:
        counts = ", ".join(f"{name} {count:,}" for name, count in unseen.most_common())
        console.stderr.print(f"Cells with a rare or unseen category: {counts}", soft_wrap=True)
    print(f"Wrote {table.rows:,} rows to {output}")


def main(arguments: Sequence[str] | None = None) -> None:
    console.show_logs()
    try:
        app(arguments, prog_name="tabtransformer")
    except (UserError, OSError) as error:
        console.stderr.print(f"Error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
