"""A refresh of the backbone: what is new since the last one, and continuing from it."""

import logging
import zlib
from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace

from tabtransformer.cluster.session import RaySession
from tabtransformer.data.arrays import covered, parents_of
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.errors import UserError, listing
from tabtransformer.features.kinds.text import Sentence, Text
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.mix import Mix
from tabtransformer.pipeline.pretrain.new_rows import (
    find_new_rows,
    has_same_rows,
    seen_by,
    state_of,
)
from tabtransformer.pipeline.pretrain.own import with_own_settings
from tabtransformer.pipeline.pretrain.stage import (
    Pretraining,
    PretrainingInputs,
    differing_settings,
)
from tabtransformer.pipeline.related import RelatedStage, Rows, refuse_other_relations
from tabtransformer.pipeline.vocabulary import Growth, new_columns
from tabtransformer.registry.catalogue import FATE_TAG, SCORE_TAG
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import INPUTS_TAG, Experiment
from tabtransformer.registry.store import CHAMPION, Version
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.seen import Seen
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

STEPS_DIVISOR = 3  # a refresh takes a third of pretrain.steps
FOLDER = "unchanged"  # an empty file for each state of the data whose rows proved to be the same


@dataclass(frozen=True)
class News:
    """What has changed since a pipeline's backbone. It is false if nothing has."""

    latest: Backbone | None  # the one to keep, or to continue from
    changes: tuple[str, ...] = ()  # of the data, each as a phrase
    afresh: str | None = None  # why the latest cannot be continued
    related: RelatedStage | None = field(default=None, repr=False)  # the tables, as they were found

    @property
    def backbone(self) -> str | None:
        """That backbone's URI, with its version."""
        return self.latest.source if self.latest else None

    def __bool__(self) -> bool:
        return bool(not self.latest or self.changes or self.afresh)

    def __str__(self) -> str:
        if not self.latest:
            return "There is no backbone yet, so one is pretrained."
        if self.afresh:
            return f"{self.backbone} cannot be continued: {self.afresh}. One is pretrained afresh."
        if not self.changes:
            return f"Nothing is new since {self.backbone}."
        return f"New since {self.backbone}: {'; '.join(self.changes)}."

    def inputs(self, pipeline: Pipeline, labels: Labels | None) -> PretrainingInputs:
        """Return the inputs of the pretraining that takes this news in."""
        if self.latest and self.related and not self.afresh:
            return RefreshInputs(pipeline, self.latest, self.related)
        if self.afresh:
            settings = replace(pipeline.pretrain, continue_from=None)
            pipeline = pipeline.model_copy(update={"pretrain": settings})
        return PretrainingInputs(pipeline, labels)


def what_is_new(pipeline: Pipeline) -> News:
    """Compare a pipeline's data and settings with its backbone. It never starts Ray.

    The pipeline keeps its own backbone while nothing is new to that. Otherwise it goes on from the
    champion, and from another version only if the champion cannot be continued.
    """
    experiment, related = open_experiment(pipeline), RelatedStage(pipeline)
    store, name = experiment.store, pipeline.backbone_name
    if not store.latest(name):
        return News(None)
    own, champion = with_own_settings(pipeline, store), store.resolve(f"models:/{name}@{CHAMPION}")
    # One that was cut off before its contest is planned again, and found to be registered.
    is_settled = own and (FATE_TAG in own.tags or SCORE_TAG not in own.tags)
    if not (own and is_settled) or own.number == champion.number:
        return _since(champion, pipeline, experiment, related)
    if not (since_own := _since(own, pipeline, experiment, copy(related))):
        return since_own
    news = _since(champion, pipeline, experiment, related)
    return since_own if news.afresh and not since_own.afresh else news


def _since(
    version: Version, pipeline: Pipeline, experiment: Experiment, related: RelatedStage
) -> News:
    """Rows are read only where files have changed, but not how many rows they hold."""
    latest, main = load_backbone(version.uri, experiment.store.uri), related.main
    seen, now = seen_by(latest, main), state_of(pipeline, main, related.tables)
    reason = None if now.settings == seen.settings else _other_settings(pipeline, latest)
    changes = apparent = _changes(pipeline, latest, seen, now, main)
    if apparent and not reason:
        reason = _other_columns(related, latest.vocabulary)
    if reason:
        return News(latest, afresh=reason)
    related.take_relations_of(latest)
    if fs.exists(note := _note(pipeline, latest, now)):
        return News(latest)
    if apparent and _may_be_the_same(seen, now):
        latest.vocabulary.check(table := related.build_here().table)
        changes = [] if has_same_rows(latest, seen, table) else apparent
    may_have_more = apparent or now.settings != seen.settings
    if main and may_have_more and (columns := new_columns(pipeline, main, latest.vocabulary)):
        changes = [*changes, f"the new column{'s' * (len(columns) > 1)} {listing(columns)}"]
    if not changes:
        experiment.finish(latest.lineage.get(INPUTS_TAG, ""))
        if apparent:
            fs.write(note, b"")
    return News(latest, tuple(changes), related=related)


def _note(pipeline: Pipeline, latest: Backbone, now: Seen) -> str:
    state = now.shards, now.events, now.as_of, now.settings
    return pipeline.path(FOLDER, formats.digest(latest.digest, state))


def _other_settings(pipeline: Pipeline, latest: Backbone) -> str | None:
    """Return what a backbone has that the pipeline file no longer asks for, if anything."""
    data, vocabulary = pipeline.data, latest.vocabulary
    if differing := differing_settings(pipeline, latest):
        return f"it has {' '.join(differing)}"
    try:
        refuse_other_relations(data, latest)
    except UserError:
        return "it has other related tables, or other roles for their columns"
    tables = vocabulary.relations.tables if vocabulary.relations else {}
    read = [f"{name}.{column}" for name, own in tables.items() for column in own.types]
    if ignored := covered(data.left_out, [*vocabulary.columns, *read]):
        return f"it has {listing(ignored)}, which the pipeline leaves out"
    try:
        refuse_leak(latest, data.label or "")
    except UserError:
        return f"the label {data.label!r} is among its features"
    held = vocabulary.roles
    for role, names in data.roles.items():
        if unlike := [name for name, own in match(names, held).items() if held[own] != role]:
            return f"it has {listing(unlike)} in another role than {role}"
    models = {own.text_model for own in vocabulary.features if isinstance(own, Sentence)}
    has_text = any(type(own) is Text for own in vocabulary.features)
    if has_text and models != {pipeline.vocabulary.text_model} - {None}:
        return "it has another vocabulary.text_model"
    return None


def _other_columns(related: RelatedStage, vocabulary: Vocabulary) -> str | None:
    """Return how the tables' columns have changed beyond what a vocabulary can grow by."""
    if main := related.main:
        needed = vocabulary.own_columns
        if gone := [name for name in needed if not match([name, *parents_of(name)], main.columns)]:
            return f"the table no longer has {listing(gone)}"
    for name, own in (vocabulary.relations.tables if vocabulary.relations else {}).items():
        columns = related.tables[name].flat_columns
        if gone := sorted(own.types.keys() - match(own.types, columns).keys()):
            return f"{name} no longer has {listing(gone)}"
        if added := sorted({*columns} - match(columns, own.held).keys()):
            return f"its summaries of {name} lack {listing(added)}"
    return None


def _count(number: int, what: str) -> str:
    return f"{number:,} {what}{'s' * (number != 1)}"


def _growth(before: int, now: int, what: str) -> str:
    return _count(abs(now - before), f"{'more' if now > before else 'fewer'} {what}")


def _changes(
    pipeline: Pipeline, latest: Backbone, seen: Seen, now: Seen, main: Table | None
) -> list[str]:
    """Return a phrase for each change that shows without reading a row."""
    changes = []
    before, after = (Counter(map(tuple, each.shards)) for each in (seen, now))
    if main and before != after:
        gone = Counter(name for name, _ in (before - after).elements())
        come = Counter(name for name, _ in (after - before).elements())
        kinds = {"new": come - gone, "rewritten": come & gone, "removed": gone - come}
        what = ", ".join(_count(own.total(), f"{how} shard") for how, own in kinds.items() if own)
        source = pipeline.data.source("unlabeled")
        if main.snapshots not in ("", latest.lineage.get("data_snapshot")):
            what = f"the snapshot {main.snapshots}"
        elif pipeline.data.where or not seen.shards or len(source.paths) < len(source.named):
            what = "changed rows"  # its files are our own copies, or the old ones are unknown
        rows = "as many rows" if now.rows == seen.rows else _growth(seen.rows, now.rows, "row")
        changes.append(f"{what} ({rows})")
    for name, (fingerprint, events) in now.events.items():
        earlier, count = seen.events.get(name, ("", 0))
        if fingerprint != earlier:
            what = "changed rows" if events == count else _growth(count, events, "row")
            changes.append(f"{what} in {name}")
    if now.as_of != seen.as_of:
        changes.append(f"data.as_of is now {now.as_of}")
    return changes


def _may_be_the_same(seen: Seen, now: Seen) -> bool:
    """Say whether only reading the rows can tell if they have changed."""
    before, after = ({name: own[1] for name, own in each.events.items()} for each in (seen, now))
    return now.rows in (0, seen.rows) and (before, seen.as_of) == (after, now.as_of)


class RefreshInputs(PretrainingInputs):
    """The inputs of a pretraining that continues from a backbone, on all the data."""

    parent: Backbone

    def __init__(self, pipeline: Pipeline, latest: Backbone, related: RelatedStage) -> None:
        steps = max(pipeline.pretrain.steps // STEPS_DIVISOR, 1)
        shorter = pipeline.model_copy(update={"pretrain": replace(pipeline.pretrain, steps=steps)})
        self.asked = pipeline
        self._open(shorter, related, latest)

    def _stage_for(self, rows: Rows) -> Growth:
        self.parent.vocabulary.check(rows.table)
        return Growth(self.pipeline, rows.table, self.parent.vocabulary, is_whole=True)

    def has_steps_left(self) -> bool:
        return True

    def pretraining(self, table: Table, vocabulary: Vocabulary, ray: RaySession) -> Pretraining:
        pipeline, parent, related = self.pipeline, self.parent, self.related
        now = state_of(pipeline, table, related.tables)
        found = find_new_rows(parent, now, table, vocabulary, ray.map)
        seed = zlib.crc32(f"{pipeline.seed} {parent.digest}".encode())  # other old rows each time
        mix = Mix.of(table, found, pipeline.pretrain, seed)
        pretraining = Pretraining(pipeline, table, vocabulary, parent, now, mix, self.asked)
        # More events or a later cut-off need not change any row's summaries.
        is_alike = related.tables and vocabulary.names == parent.vocabulary.names
        if is_alike and has_same_rows(parent, seen_by(parent, table), table):
            log.info("The rows and their summaries of events are as they were.")
            fs.write(_note(pipeline, parent, state_of(pipeline, related.main, related.tables)), b"")
            pretraining.is_needless = True
        else:
            log.info("Refresh: %s of %s rows count as new.", f"{mix.new_rows:,}", f"{table.rows:,}")
        return pretraining
