"""A store's backbones, each with the models that were fine-tuned from it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from mlflow.exceptions import MlflowException

from tabtransformer.registry.runs import INPUTS_TAG
from tabtransformer.registry.store import Store, is_whole, paged


@dataclass(frozen=True)
class Entry:
    """One registered version, with the metrics of its run."""

    uri: str
    created_ms: int
    aliases: list[str]
    tags: dict[str, str]
    metrics: dict[str, float]


@dataclass
class Family:
    """A backbone and the models that were fine-tuned from it."""

    backbone: Entry | None  # None for a folder, a deleted version or one in another store
    models: list[Entry]


def _entries(store: Store, pipeline: str | None) -> Iterator[Entry]:
    client = store.client
    if pipeline and store.is_unity_catalog:  # it keeps names in lower case
        pipeline = pipeline.lower()
    for model in paged(client.search_registered_models):
        if pipeline not in (None, model.name, model.name.rpartition("-")[0]):
            continue
        try:
            aliases = client.get_registered_model(model.name).aliases
            versions = list(paged(client.search_model_versions, f"name = {model.name!r}"))
        except MlflowException as error:
            if pipeline or error.error_code != "PERMISSION_DENIED":
                raise
            continue  # Unity Catalog also lists other teams' models
        for version in filter(is_whole, versions):
            if store.is_unity_catalog:  # its search gives no tags
                version = client.get_model_version(model.name, version.version)
            tags, number, metrics = version.tags, str(version.version), {}
            if INPUTS_TAG in tags and "vocabulary" in tags:  # else it is another program's
                with suppress(MlflowException):  # its run may have been deleted
                    metrics = client.get_run(version.run_id).data.metrics
                own = sorted(alias for alias, its in aliases.items() if str(its) == number)
                uri = f"models:/{model.name}/{number}"
                yield Entry(uri, version.creation_timestamp, own, dict(tags), metrics)


def families(store: Store, pipeline: str | None = None) -> dict[str, Family]:
    """Return a store's families by backbone URI, oldest first: all, or one pipeline's."""
    found: dict[str, Family] = defaultdict(lambda: Family(None, []))
    with store.explaining():
        entries = sorted(_entries(store, pipeline), key=lambda entry: entry.created_ms)
    for entry in entries:
        if "backbone" in entry.tags:
            found[entry.tags["backbone"]].models.append(entry)
        else:
            found[entry.uri].backbone = entry
    for family in found.values():
        family.models.sort(key=lambda entry: int(entry.tags.get("labels", 0)))
    return dict(found)
