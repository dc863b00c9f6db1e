"""The command `prune`: which of a pipeline's versions and checkpoints are still needed, and why.

docs/guides/update-models.md#delete-old-versions states the rules.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tabtransformer.errors import OutageError, TemporaryError, UserError
from tabtransformer.evaluation.champion import waiting
from tabtransformer.evaluation.results import Report
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.pipeline.pretrain.own import with_own_settings
from tabtransformer.pipeline.report import read_result
from tabtransformer.pipeline.run_record import RESULTS
from tabtransformer.registry.catalogue import FATE_TAG, SCORE_TAG, Entry, entries
from tabtransformer.registry.deleting import Deletion, open_runs, runs_with, shares_files
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import INPUTS_TAG
from tabtransformer.registry.store import Store, name_in
from tabtransformer.storage import locking

log = logging.getLogger(__name__)

HELD = "a running job may need it"
Reasons = Iterator[tuple[str, str]]  # a version's URI, and why it stays


@dataclass(frozen=True)
class Pruning:
    """What `prune` deletes, each with its size in bytes, and what it keeps, each with why."""

    store: Store
    versions: dict[str, int] = field(default_factory=dict)  # by URI
    checkpoints: dict[str, int] = field(default_factory=dict)  # by folder
    kept: dict[str, str] = field(default_factory=dict)  # by URI or folder

    @property
    def size(self) -> int:
        return sum(self.versions.values()) + sum(self.checkpoints.values())


def prune(pipeline: Pipeline, keep: int, delete: bool) -> Pruning:
    """List all but the `keep` newest of each name and what is still needed, and `delete` them."""
    (store,) = Store.all_for_reading(pipeline.tracking_uri, [Path(pipeline.workdir)])
    if store.is_unity_catalog:
        raise UserError(
            "Unity Catalog may hide other teams' models, so prune cannot tell which backbones "
            "they need. Delete old versions in the catalog itself."
        )
    with ExitStack() as held:
        held.enter_context(locking.hold(pipeline.lock("prune")))
        versions = _Versions(pipeline, store, held)
        kept = versions.kept(keep)
        deletions = [each for name in versions.own for each in Deletion.begun(store, name)]
        # A kill must leave no model without its backbone, nor change which backbone is the first.
        going = [each for own in versions.own.values() for each in own if each.uri not in kept]
        going.sort(key=lambda each: (each.name == pipeline.backbone_name, each.name, -each.number))
        deletions += map(Deletion.of, going)
        stale, kept_folders = _checkpoints(versions, going, keep)
        pruning = Pruning(
            store,
            {each.uri: each.size() for each in deletions},
            {each.uri: each.size() for each in stale},
            kept | kept_folders,
        )
        if delete:
            for checkpoints in stale:  # first: without their version, they would seem unfinished
                checkpoints.delete()
            for deletion in deletions:
                deletion.carry_out()
                log.info("Deleted %s.", deletion.uri)
    return pruning


class _Versions:
    """A store's versions, as they are once the pipeline's free stages are locked."""

    def __init__(self, pipeline: Pipeline, store: Store, held: ExitStack) -> None:
        self.pipeline, self.store = pipeline, store
        prefix = pipeline.model_name("")
        names = sorted(n for n in store.names() if f"{n.rpartition('-')[0]}-" == prefix)
        stages = [f"finetune-{n.removeprefix(prefix)}" for n in names if n != prefix + "backbone"]
        self.busy: set[str] = set()
        for stage in ("refresh", "pretrain", *stages, "report", "select"):
            try:
                held.enter_context(locking.hold(pipeline.lock(stage), wait=False))
            except OutageError:
                raise
            except TemporaryError:
                self.busy.add(stage)
        self.neighbours = [Store(uri) for uri in store.neighbours()]
        # Runs come first: one that ends in between has its model listed.
        self.runs = [run for each in (store, *self.neighbours) for run in open_runs(each)]
        self.all = entries(store)
        self.checkpoints = CheckpointManager.all_in(pipeline.path("checkpoints"))
        self.own: dict[str, list[Entry]] = defaultdict(list)  # by name, oldest first
        for entry in sorted(self.all, key=lambda entry: (entry.name, entry.number)):
            if entry.name in names:
                self.own[entry.name].append(entry)

    def kept(self, keep: int) -> dict[str, str]:
        """Return the first reason for each of the pipeline's versions that has one."""
        own = [entry for versions in self.own.values() for entry in versions]
        kept: dict[str, str] = {}
        for reasons in (
            *(self._of_one_name(name, keep) for name in self.own),
            self._named_by_the_pipeline(),
            self._in_the_report(),
            self._held(own),
            self._needed_to_resume(keep),
            self._needed_by_others(own, kept),
            self._first_backbone(kept),
        ):
            for uri, reason in reasons:
                kept.setdefault(uri, reason)
        return {entry.uri: kept[entry.uri] for entry in own if entry.uri in kept}

    def _of_one_name(self, name: str, keep: int) -> Reasons:
        store, versions = self.store, self.own[name]
        for each in versions:
            if each.aliases:
                yield each.uri, f"it has the alias {', '.join(each.aliases)}"
            if each.stage not in ("", "Archived"):
                yield each.uri, f"it is in the stage {each.stage}"
            if not each.is_ours:
                yield each.uri, "another program registered it"
        if latest := store.latest(name):
            yield latest.uri, "it is the latest"
        for each in [own for own in versions if own.is_ours][-keep:]:
            yield each.uri, f"it is among the newest {keep}"
        if name == self.pipeline.backbone_name:
            unjudged = [e.uri for e in versions if SCORE_TAG in e.tags and FATE_TAG not in e.tags]
        else:
            unjudged = [each.uri for each in waiting(store, name)]
        yield from ((uri, "it waits for its contest") for uri in unjudged)

    def _named_by_the_pipeline(self) -> Reasons:
        pipeline = self.pipeline
        if own := pipeline.backbone_name in self.own and with_own_settings(pipeline, self.store):
            yield own.uri, "it has the pipeline's settings"
        for uri in filter(None, (pipeline.finetune.backbone, pipeline.pretrain.continue_from)):
            yield uri, "the pipeline file names it"

    def _in_the_report(self) -> Reasons:
        if not (report := read_result(self.pipeline.path(RESULTS), Report)):
            return
        for uri in (report.backbone, *(each.model for each in report.budgets)):
            yield uri, "the report is about it"
        if report.months:
            for score in (score for month in report.months.each for score in month.scores):
                yield score.model, "the report follows it over the months"
            last = report.budgets[-1].model
            uris = [each.uri for each in self.own.get(name_in(last), ())]
            for uri in uris[uris.index(last) :] if last in uris else uris:
                yield uri, "the next report may follow it over the months"

    def _held(self, own: Sequence[Entry]) -> Reasons:
        for entry in own:
            is_backbone = entry.name == self.pipeline.backbone_name
            stages = {"refresh", "report", "select", f"finetune-{entry.name.rpartition('-')[2]}"}
            if self.busy if is_backbone else self.busy & stages:
                yield entry.uri, HELD
            for run in self.runs:
                if run.id == entry.run_id or run.backbone == entry.uri:
                    yield entry.uri, f"the MLflow run {run.name!r} is still open"

    def resumable(self, keep: int) -> list[CheckpointManager]:
        """Return the checkpoints of the newest pretrainings that never finished."""
        finished = {each.tags.get(INPUTS_TAG) for each in self.all}
        return [each for each in self.checkpoints if each.inputs not in finished][-keep:]

    def _needed_to_resume(self, keep: int) -> Reasons:
        for checkpoints in self.resumable(keep):
            for run in runs_with(self.store, checkpoints.inputs):
                yield run.backbone, "an unfinished pretraining continues from it"

    def _needed_by_others(self, own: Sequence[Entry], kept: dict[str, str]) -> Reasons:
        """Yield those that a staying version needs, whichever team it belongs to."""
        staying = [each for each in self.all if each.name not in self.own or each.uri in kept]
        for entry in own:
            for copy in (each for each in self.all if shares_files(each, entry)):
                yield entry.uri, f"{copy.uri} has the same files"
                staying.append(entry)
        if backbones := self.own.get(self.pipeline.backbone_name):
            staying += [e for each in self.neighbours for e in entries(each)]
            for backbone in backbones:
                for model in (each for each in staying if each.is_built_on(backbone)):
                    yield backbone.uri, f"{model.uri} is built on it"

    def _first_backbone(self, kept: dict[str, str]) -> Reasons:
        """Yield the first backbone, unless the one that would take its place has its columns."""

        def columns(backbone: Entry) -> set[str]:
            vocabulary = load_backbone(backbone.uri, self.store.uri).vocabulary
            return {*vocabulary.roles, *vocabulary.left_out}

        if backbones := self.own.get(self.pipeline.backbone_name):
            first, heir = backbones[0], next(each for each in backbones if each.uri in kept)
            if first is not heir and (not heir.is_ours or columns(first) != columns(heir)):
                yield first.uri, "it tells which columns are new"


def _checkpoints(
    versions: _Versions, going: Sequence[Entry], keep: int
) -> tuple[list[CheckpointManager], dict[str, str]]:
    """Return the folders of checkpoints to delete, and why each of the others stays."""
    uris = {each.uri for each in going}
    of_staying = {e.tags.get(INPUTS_TAG): e.uri for e in versions.all if e.uri not in uris}
    found = versions.checkpoints
    kept = {own.uri: "its pretraining can be resumed" for own in versions.resumable(keep)}
    for each in found:
        if each.inputs in of_staying:
            kept[each.uri] = f"it belongs to {of_staying[each.inputs]}"
        elif versions.busy & {"refresh", "pretrain"}:
            kept[each.uri] = HELD
    return [each for each in found if each.uri not in kept], kept
