"""The commands that look after registered models."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tabtransformer.cli.arguments import (
    ModelArgument,
    Query,
    TrackingUri,
    inputs_of,
    with_csv_flags,
)
from tabtransformer.errors import UserError

ModelUri = Annotated[str, typer.Argument(help="As in models:/churn-500/latest, /3 or @ALIAS.")]
NewFolder = Annotated[str, typer.Argument(help="A new or empty folder.")]


def models(
    pipeline: Annotated[
        str | None, typer.Argument(metavar="[NAME | PIPELINE.yaml]", help="Default: all.")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """List the backbones, and the models from each with their score, threshold and contest."""
    from tabtransformer.cli import display
    from tabtransformer.pipeline.config_file import load_pipeline
    from tabtransformer.registry.catalogue import families
    from tabtransformer.registry.store import Store

    workdirs = sorted(Path("runs").glob("*/"))
    if pipeline and pipeline.endswith((".yaml", ".yml")):
        config = load_pipeline(pipeline)
        pipeline, workdirs = config.model_prefix + config.name, [Path(config.workdir)]
        tracking_uri = tracking_uri or config.tracking_uri
    stores = Store.all_for_reading(tracking_uri, workdirs)
    display.print_models({store.shown: families(store, pipeline) for store in stores})


def promote(
    model_uri: ModelUri,
    tracking_uri: TrackingUri = None,
    pin: Annotated[
        bool | None,
        typer.Option(help="Let no later version take the alias. Default: unless it is the latest."),
    ] = None,
) -> None:
    """Move the alias `champion` to a version."""
    from tabtransformer.registry.store import CHAMPION, Store

    store = Store.for_reading(tracking_uri, model_uri)
    version = store.resolve(model_uri)
    if pin is None:
        pin = bool(store.versions(version.name, after=version.number))
    store.promote(version, pin)
    print(f"models:/{version.name}@{CHAMPION} is now {version.uri}")
    if pin:
        print("It is pinned: it keeps the alias until you promote again. --no-pin lifts that.")
    else:
        print("A later version takes the alias if it wins the contest. --pin prevents that.")


def pull(model_uri: ModelUri, directory: NewFolder, tracking_uri: TrackingUri = None) -> None:
    """Download a registered backbone or model."""
    from tabtransformer.registry import loading

    print(f"Pulled {loading.pull(model_uri, directory, tracking_uri)} into {directory}")


@with_csv_flags
def export(
    model: ModelArgument,
    directory: NewFolder,
    tracking_uri: TrackingUri = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="Distil it into a model without the transformer.")
    ] = False,
    unlabeled: Annotated[
        list[str] | None,
        typer.Option(help="The rows for --fast; else the model's own shards. Repeatable."),
    ] = None,
    query: Query = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write a model or a backbone as ONNX, with its encoding tables and a script that uses both."""
    from tabtransformer.registry.loading import load_either, with_shards_here
    from tabtransformer.scoring import export
    from tabtransformer.scoring.model import Model
    from tabtransformer.storage.locking import new_folder

    if (unlabeled or query or csv) and not fast:
        raise UserError("--unlabeled, --query and the CSV flags go with --fast.")
    loaded, agreement = load_either(model, tracking_uri), None
    with new_folder(directory) as folder:
        if fast:
            from tabtransformer.pipeline.predict import distilled

            if isinstance(loaded, Model):
                loaded = with_shards_here(loaded, model, tracking_uri)
            loaded, agreement = distilled(
                loaded, inputs_of(unlabeled or (), query), csv, tracking_uri
            )
            loaded.save(folder)
        export.export(loaded, folder)
    print(f"Wrote {export.GRAPH}, {export.ENCODING} and {export.SCRIPT} to {directory}")
    if agreement:
        from tabtransformer.cli import display

        display.print_agreement(agreement)
