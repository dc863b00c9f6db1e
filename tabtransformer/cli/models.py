"""The commands that look after registered models."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tabtransformer.cli.answer import answer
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
    """List the backbones and the models built on each, with scores, settings and contests."""
    from tabtransformer.cli.families import as_data, print_families
    from tabtransformer.registry.catalogue import families
    from tabtransformer.registry.store import Store

    workdirs = sorted(Path("runs").glob("*/"))
    if pipeline and pipeline.endswith((".yaml", ".yml")):
        from tabtransformer.pipeline.config_file import load_pipeline

        config = load_pipeline(pipeline)
        pipeline, workdirs = config.model_prefix + config.name, [Path(config.workdir)]
        tracking_uri = tracking_uri or config.tracking_uri
    stores = Store.all_for_reading(tracking_uri, workdirs)
    found = {store.shown: families(store, pipeline) for store in stores}
    answer(backbones=as_data(found))
    print_families(found)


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
        pin = version.uri != store.resolve(f"models:/{version.name}/latest").uri
    store.promote(version, pin)
    answer(champion=version.uri, pinned=pin, tracking_uri=store.shown)
    print(f"models:/{version.name}@{CHAMPION} is now {version.uri}")
    if pin:
        print("It is pinned: it keeps the alias until you promote again. --no-pin lifts that.")
    else:
        print("A later version takes the alias if it wins the contest. --pin prevents that.")


def pull(model_uri: ModelUri, directory: NewFolder, tracking_uri: TrackingUri = None) -> None:
    """Download a registered backbone or model."""
    from tabtransformer.registry import loading

    uri = loading.pull(model_uri, directory, tracking_uri)
    answer(uri=uri, output=Path(directory).absolute())
    print(f"Pulled {uri} into {directory}")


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
    files = [Path(directory, n).absolute() for n in (export.GRAPH, export.ENCODING, export.SCRIPT)]
    answer(output=Path(directory).absolute(), files=files)
    print(f"Wrote {export.GRAPH}, {export.ENCODING} and {export.SCRIPT} to {directory}")
    if agreement:
        from tabtransformer.cli import display

        answer(agreement=asdict(agreement))
        display.print_agreement(agreement)
