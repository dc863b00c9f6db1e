"""Which of two classes `probability` is of. A registered name keeps the one that it has."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, replace

from tabtransformer.errors import OutageError, UserError
from tabtransformer.finetuning.labels import Labels
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store, Version
from tabtransformer.table.target import Target

log = logging.getLogger(__name__)

TARGET_TAG = "target"


def tag_of(target: Target) -> dict[str, str]:
    return {} if target.positive is None else {TARGET_TAG: json.dumps(asdict(target))}


def positive_of(version: Version, target: Target, store: Store) -> int | None:
    """Return a version's positive class, as its number among the target's; None if it has none."""
    if TARGET_TAG in version.tags:
        old = Target(**json.loads(version.tags[TARGET_TAG]))
    else:
        old = load_model(version.uri, store.uri).target
    return None if old.positive_class is None else target.place_of(old.positive_class)


def _registered_positive(name: str, target: Target, store: Store) -> int | None:
    latest = store.latest(name)
    return positive_of(store.champion(name) or latest, target, store) if latest else None


def with_positive(labels: Labels) -> Labels:
    """Return them with the positive class of a new name, or refuse if that is unclear."""
    pipeline, target = labels.pipeline, labels.target
    if target.positive is None:
        return labels
    positive = labels.evident_positive()
    if pipeline.data.positive is None and (positive is None or pipeline.finetune.base_rate):
        with suppress(OutageError):  # pretraining goes on without MLflow
            store, names = (
                Experiment.of(pipeline).store,
                map(pipeline.model_name, pipeline.finetune.budgets),
            )
            registered = (_registered_positive(name, target, store) for name in names)
            positive = next((each for each in registered if each is not None), positive)
    if positive is None:
        first, second = target.classes
        raise UserError(
            f"Is `probability` to be that of {first!r} or of {second!r}? Their names do not say, "
            "and the labels do not show which the table has fewer of. Set data.positive."
        )
    return replace(labels, target=replace(target, positive=positive))


def keeping_positive(target: Target, name: str, store: Store, is_chosen: bool) -> Target:
    """Return the target with the champion's positive class, unless the user has chosen another."""
    kept = None if target.positive is None else _registered_positive(name, target, store)
    if kept in (None, target.positive):
        return target
    if not is_chosen:
        return replace(target, positive=kept)
    log.warning(
        "data.positive is %r, but the probability of %s has been that of the other class. Whoever "
        "uses its latest version now gets this one's.",
        target.positive_class,
        name,
    )
    return target
