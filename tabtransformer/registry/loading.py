"""Backbones and models from the registry or from a pulled folder. A folder needs no MLflow."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tabtransformer import storage
from tabtransformer.errors import UserError
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model


def load_backbone(source: str | Path, tracking_uri: str | None = None) -> Backbone:
    """Load a backbone from `models:/NAME/latest`, `/VERSION` or `@ALIAS`, or from a folder."""
    with _folder(source, tracking_uri) as (folder, pinned):
        return Backbone.load(folder, pinned)


def load_model(source: str | Path, tracking_uri: str | None = None) -> Model:
    """Load a fine-tuned model from a registry URI or from a folder."""
    with _folder(source, tracking_uri) as (folder, pinned):
        return Model.load(folder, pinned)


def pull(model_uri: str, directory: str | Path, tracking_uri: str | None = None) -> str:
    """Download a version into a new or empty folder, whole or not at all. Returns its fixed URI."""
    if storage.is_remote(str(directory)):
        raise UserError(f"Pull into a local folder, not {directory}.")
    directory = Path(directory).absolute()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty folder. Name another one.")
    if os.path.isdir(model_uri):
        raise UserError(f"{model_uri} is a folder already. Pull takes models:/NAME/VERSION.")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with _folder(model_uri, tracking_uri, within=directory.parent) as (folder, pinned):
        folder.replace(directory)
    return pinned


@contextmanager
def _folder(
    source: str | Path, tracking_uri: str | None, within: Path | None = None
) -> Iterator[tuple[Path, str]]:
    """Yield a local folder with the source's files, and a name that will always mean those."""
    if os.path.isdir(source):
        yield Path(source), os.path.abspath(source)
        return
    from tabtransformer.registry.store import Store

    store = Store.for_reading(tracking_uri, str(source))
    version = store.resolve(str(source))
    with tempfile.TemporaryDirectory(prefix=".tabtransformer-", dir=within) as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        store.download(version, folder)
        yield folder, version.uri
