"""Backbones and models from the registry or from a pulled folder. A folder needs no MLflow."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tabtransformer.errors import UserError
from tabtransformer.scoring import bundle
from tabtransformer.scoring.model import Model

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone


def load_backbone(source: str | Path, tracking_uri: str | None = None) -> "Backbone":
    """Load a pretrained backbone.

    Args:
        source: `models:/NAME/latest`, `models:/NAME/VERSION`, `models:/NAME@ALIAS`, or a folder
            from `tabtransformer pull` or `save`.
        tracking_uri: The MLflow store. By default MLFLOW_TRACKING_URI, else the `mlflow.db` of
            that pipeline below `runs/`. A folder needs none.

    Example:
        backbone = load_backbone("models:/churn-backbone@champion")
        backbone.embed(polars.read_parquet("new.parquet"))
    """
    from tabtransformer.scoring.backbone import Backbone

    with _folder(source, tracking_uri) as (folder, pinned):
        return Backbone.load(folder, pinned)


def load_model(source: str | Path, tracking_uri: str | None = None) -> Model:
    """Load a fine-tuned model.

    Args:
        source: A registry URI or a folder, as for `load_backbone`.
        tracking_uri: The MLflow store, as for `load_backbone`.

    Example:
        model = load_model("models:/churn-500@champion")
        model.predict(polars.read_parquet("new.parquet"))
    """
    with _folder(source, tracking_uri) as (folder, pinned):
        return Model.load(folder, pinned)


def load_either(source: str | Path, tracking_uri: str | None = None) -> "Backbone | Model":
    """Load a backbone or a model, whichever the source holds."""
    from tabtransformer.scoring.backbone import Backbone

    with _folder(source, tracking_uri) as (folder, pinned):
        kind = Backbone if bundle.is_backbone(folder) else Model
        return kind.load(folder, pinned)


def with_shards_here(model: Model, source: str, tracking_uri: str | None) -> Model:
    """Return the model with the paths of its shards corrected, if its project folder has moved."""
    from tabtransformer.registry.store import Store, moved_along

    if os.path.isdir(source) or "unlabeled" not in model.lineage:
        return model
    if not (database := (store := Store.for_reading(tracking_uri, source)).database):
        return model
    first = store.resolve(source).source
    paths = [moved_along(path, first, database) for path in json.loads(model.lineage["unlabeled"])]
    return replace(model, lineage=model.lineage | {"unlabeled": json.dumps(paths)})


def pull(model_uri: str, directory: str | Path, tracking_uri: str | None = None) -> str:
    """Download a version into a new or empty folder, whole or not at all. Returns its fixed URI."""
    from tabtransformer.storage.locking import new_folder

    if os.path.isdir(model_uri):
        raise UserError(f"{model_uri} is a folder already. Pull takes models:/NAME/VERSION.")
    with new_folder(directory) as folder:
        return _download(model_uri, tracking_uri, folder)


def _download(model_uri: str, tracking_uri: str | None, folder: Path, only: str = "") -> str:
    from tabtransformer.registry.store import Store

    store = Store.for_reading(tracking_uri, model_uri)
    store.download(version := store.resolve(model_uri), folder, only)
    return version.uri


@contextmanager
def _folder(source: str | Path, tracking_uri: str | None) -> Iterator[tuple[Path, str]]:
    """Yield a local folder with the source's files, and a URI or path pinned to this version."""
    if os.path.isdir(source):
        yield Path(source), os.path.abspath(source)
        return
    with tempfile.TemporaryDirectory(prefix="tabtransformer-") as scratch:
        # The rest is the package's code, which a server would send file by file.
        pinned = _download(str(source), tracking_uri, Path(scratch), only=bundle.IN_MLFLOW_MODEL)
        yield Path(scratch), pinned
