"""The command `refresh`: it takes in what is new since its last call, and else does nothing.

Each stage resumes by itself. A note is written last, so only a refresh that has ended is skipped.
"""

import json
import logging
from dataclasses import replace

from tabtransformer import __version__
from tabtransformer.data.listing import NoFilesError
from tabtransformer.errors import UserError
from tabtransformer.pipeline import run
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.config_data import LABELED
from tabtransformer.pipeline.finetune_inputs import store_holding
from tabtransformer.pipeline.labels import Labels, label_files
from tabtransformer.pipeline.pretrain.continuation import News, what_is_new
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.pipeline.report import PAGE
from tabtransformer.pipeline.run_record import unsigned_results
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.store import Store
from tabtransformer.storage import formats, fs, locking

log = logging.getLogger(__name__)

NOTE = "refreshed.json"
State = dict[str, str]  # a digest of each thing that a refresh depends on, by its name for the user


def refresh(pipeline: Pipeline) -> run.Outcome:
    """Continue pretraining on new rows, refit each budget, hold the contest and report."""
    store, note = open_experiment(pipeline).store, pipeline.path(NOTE)
    with locking.hold(pipeline.lock("refresh")):
        news, state = _news(pipeline), _state(pipeline)
        changed = _changed(pipeline, state | _results(pipeline, store))
        if not news and not changed:
            backbone = pipeline.backbone_uri if news is None else str(news.backbone)
            remark = "Nothing is new, so nothing was done."
            earlier = run.as_reported(pipeline, store, backbone)
            return replace(earlier, remark=remark, pretrains=news is not None)
        if news is not None:
            log.info("%s", news or f"No rows are new to {news.backbone}, so it stays.")
        if fs.exists(note):
            if changed:
                log.info("Changed since the last refresh: %s.", ", ".join(changed))
            fs.delete(note)
        outcome = _take_in(pipeline, store, news, has_labels=bool(state["the labels"]))
        if outcome.report or not outcome.results:  # or no file could tell of its model later
            fs.write(note, json.dumps(state | _results(pipeline, store), indent=2).encode())
    return outcome


def will_pretrain(pipeline: Pipeline) -> bool:
    """Check the inputs of a refresh without running it, and say whether it has to pretrain."""
    if not _awaits_labels(pipeline, open_experiment(pipeline).store, bool(_labels(pipeline))):
        run.labels_or_target(pipeline, pipeline.finetune.budgets)
    return bool(_news(pipeline))


def _take_in(pipeline: Pipeline, store: Store, news: News | None, has_labels: bool) -> run.Outcome:
    if news is not None and _awaits_labels(pipeline, store, has_labels):
        remark = "There are no labels yet. `tabtransformer select` chooses rows to label."
        remark = run.NO_LABEL if pipeline.ends_at_backbone else remark
        return replace(run.pretrain(pipeline, None, news), remark=remark)
    labels, backbone = (
        run.labels_or_target(pipeline, pipeline.finetune.budgets),
        pipeline.backbone_uri,
    )
    if news is not None:
        own = labels if isinstance(labels, Labels) else None
        backbone = run.pretrain(pipeline, own, news).backbone
    return replace(run.finetune_on(pipeline, labels, backbone), pretrains=news is not None)


def _awaits_labels(pipeline: Pipeline, store: Store, has_labels: bool) -> bool:
    """Say whether labels are still to come. Once a model exists, their absence is a mistake."""
    budgets = pipeline.finetune.budgets
    if pipeline.ends_at_backbone:
        return True
    if has_labels or budgets == (0,):
        return False
    return not any(store.latest(pipeline.model_name(each)) for each in budgets if each != 0)


def _news(pipeline: Pipeline) -> News | None:
    """Return what the backbone has not learned yet; None if finetune.backbone names another."""
    return what_is_new(pipeline) if pipeline.pretrains else None


def _labels(pipeline: Pipeline) -> list[object]:
    """Return a fingerprint of each file of labels, without reading any label."""
    found: list[object] = []
    for source in (each for each in LABELED if getattr(pipeline.data, each)):
        try:
            files = label_files(pipeline, source)
        except UserError as error:
            if source == "labeled" and isinstance(error.__cause__, NoFilesError):
                return []
            raise
        tables = [*files.rounds, *(record.rows for record in files.records)]
        found += [source, *(t.fingerprint for t in tables), *(f.fingerprint for f in files.others)]
    return found if pipeline.data.labeled else []


def _state(pipeline: Pipeline) -> State:
    settings, labels = pipeline.model_dump(mode="json", exclude={"compute"}), _labels(pipeline)
    state = {
        "the labels": formats.digest(labels) if labels else "",
        "the settings": formats.digest(settings),
        "the release": __version__,
    }
    if not pipeline.pretrains:
        uri = pipeline.backbone_uri
        backbone = load_backbone(uri, store_holding(pipeline, uri))
        state["the backbone"] = formats.digest(backbone.source, backbone.digest)
        if pipeline.data.has_rows:
            related = RelatedStage(pipeline)
            tables = filter(None, (related.main, *related.tables.values()))
            state["the rows"] = formats.digest([table.fingerprint for table in tables])
    return state


def _results(pipeline: Pipeline, store: Store) -> State:
    """Return the state of what a refresh leaves, which another command may have changed since."""
    names = [pipeline.backbone_name, *map(pipeline.model_name, pipeline.finetune.budgets)]
    latest = [(each.uri, each.model_id) for each in map(store.latest, names) if each]
    report = formats.digest(fs.exists(pipeline.path(PAGE)), unsigned_results(pipeline))
    return {"the registered versions": formats.digest(latest), "the report": report}


def _changed(pipeline: Pipeline, state: State) -> list[str]:
    """Name what differs from the last refresh that ended: all of it, if none has."""
    try:
        noted = dict(json.loads(fs.read(note))) if fs.exists(note := pipeline.path(NOTE)) else {}
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError):  # a damaged note is as none
        noted = {}
    return [name for name, digest in state.items() if noted.get(name) != digest]
