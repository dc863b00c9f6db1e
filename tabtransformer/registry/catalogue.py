"""A store's backbones, each with the models that were fine-tuned from it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mlflow.exceptions import MlflowException

from tabtransformer.errors import UserError
from tabtransformer.registry.runs import INPUTS_TAG, differing_settings
from tabtransformer.registry.store import Store, is_whole, paged

log = logging.getLogger(__name__)

FATE_TAG = "contest"  # says in a line how a version fared
SCORE_TAG = "restores"  # a backbone's score
CELLS_TAG = "scored_cells"  # the same for backbones whose scores can be compared


@dataclass(frozen=True)
class Entry:
    """One registered version. `families` adds what its run has logged."""

    store: Store
    name: str
    number: int
    created_ms: int
    aliases: list[str]
    stage: str  # MLflow's forerunner of aliases; "" for none
    tags: dict[str, str]
    run_id: str
    model_id: str  # of the logged model that has its files; "" if that is not known
    source: str
    metrics: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # those in which its name's differ

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def is_ours(self) -> bool:
        """Whether this package registered it, and no other program."""
        return INPUTS_TAG in self.tags and "vocabulary" in self.tags

    def is_built_on(self, backbone: "Entry") -> bool:
        """Say whether it was fine-tuned from a backbone, which may be in another store."""
        inputs = backbone.tags.get(INPUTS_TAG)
        is_same = (self.tags.get("backbone_inputs") or inputs) == inputs
        return is_same and self.store.spelled(self.tags.get("backbone", "")) == backbone.uri


@dataclass
class Family:
    """A backbone and the models that were fine-tuned from it."""

    backbone: Entry | None  # None for a folder, a deleted version or one in another store
    models: list[Entry]


def entries(store: Store, may_skip: Callable[[str], bool] = lambda name: False) -> list[Entry]:
    """Return every version, oldest first. It `may_skip` a name that the user may not read."""
    with store.explaining():
        return sorted(_entries(store, may_skip), key=lambda entry: entry.created_ms)


def _entries(store: Store, may_skip: Callable[[str], bool]) -> Iterator[Entry]:
    client = store.client
    for model in paged(client.search_registered_models):
        try:
            aliases = client.get_registered_model(model.name).aliases
            versions = list(paged(client.search_model_versions, f"name = {model.name!r}"))
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED" or not may_skip(model.name):
                raise
            continue  # Unity Catalog also lists other teams' models
        for version in filter(is_whole, versions):
            if store.is_unity_catalog:  # its search gives no tags
                version = client.get_model_version(model.name, version.version)
            yield Entry(
                store,
                model.name,
                number := int(version.version),
                version.creation_timestamp,
                sorted(alias for alias, its in aliases.items() if int(its) == number),
                (version.current_stage or "").replace("None", ""),
                dict(version.tags),
                version.run_id or "",
                version.model_id or "",
                version.source or "",
            )


def _is_of(store: Store, name: str, pipeline: str | None) -> bool:
    return bool(pipeline) and store.spelled(pipeline or "") in (name, name.rpartition("-")[0])


def _with_runs(listed: Sequence[Entry]) -> Iterator[Entry]:
    by_name = defaultdict(list)
    for entry in listed:
        by_name[entry.store.uri, entry.name].append(entry)
    for versions in by_name.values():
        logged: list[tuple[dict[str, float], dict[str, str]]] = [({}, {})] * len(versions)
        for at, entry in enumerate(versions):
            with entry.store.explaining(), suppress(MlflowException):  # it may have been deleted
                data = entry.store.client.get_run(entry.run_id).data
                logged[at] = data.metrics, data.params
        settings = differing_settings([params for _, params in logged])
        for entry, (metrics, _), own in zip(versions, logged, settings, strict=True):
            yield replace(entry, metrics=metrics, settings=own)


def _of_neighbours(store: Store) -> Iterator[Entry]:
    for uri in store.neighbours():
        try:
            yield from entries(Store(uri))
        except UserError as error:
            log.warning("Any models in a nearby store are left out. %s", error)


def families(store: Store, pipeline: str | None = None) -> dict[str, Family]:
    """Return a store's families by backbone URI, oldest first: all, or one pipeline's.

    A backbone comes with every model that is built on it, here or in a nearby store.
    """
    listed = entries(store, may_skip=lambda name: not _is_of(store, name, pipeline))
    ours = [entry for entry in listed if entry.is_ours]
    own = [entry for entry in ours if not pipeline or _is_of(store, entry.name, pipeline)]
    backbones = [entry for entry in own if "backbone" not in entry.tags]
    rest = [entry for entry in ours if entry not in own]
    rest += _of_neighbours(store) if backbones else ()
    built = [entry for entry in rest if any(map(entry.is_built_on, backbones))]
    found: dict[str, Family] = defaultdict(lambda: Family(None, []))
    for entry in sorted(_with_runs(own + built), key=lambda entry: entry.created_ms):
        if "backbone" not in entry.tags:
            found[entry.uri].backbone = entry
        elif (uri := entry.tags["backbone"]).startswith("models:/"):
            found[store.spelled(uri)].models.append(entry)
        else:
            found[uri].models.append(entry)
    for family in found.values():
        family.models.sort(key=lambda e: (e.name.rpartition("-")[0], int(e.tags.get("labels", 0))))
    return dict(found)
