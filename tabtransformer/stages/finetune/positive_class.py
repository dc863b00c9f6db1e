"""Under one registered name, `probability` stays that of one class, whichever is the rarer now."""

import json
import logging
from dataclasses import asdict, replace

from tabtransformer.registry.loading import load_model
from tabtransformer.registry.store import Store, Version
from tabtransformer.table.target import Target

log = logging.getLogger(__name__)

TARGET_TAG = "target"


def tag_of(target: Target) -> dict[str, str]:
    return {} if target.positive is None else {TARGET_TAG: json.dumps(asdict(target))}


def _target_of(version: Version, store: Store) -> Target:
    if TARGET_TAG in version.tags:
        return Target(**json.loads(version.tags[TARGET_TAG]))
    return load_model(version.uri, store.uri).target


def keeping_positive(target: Target, name: str, store: Store, is_chosen: bool) -> Target:
    """Return the target with the champion's positive class, unless the user has chosen another."""
    if target.positive is None or not (latest := store.latest(name)):
        return target
    version = store.champion(name) or latest
    old = _target_of(version, store)
    if old.positive is None or (kept := target.place_of(old.classes[old.positive])) is None:
        return target
    if is_chosen and kept != target.positive:
        log.warning(
            "data.positive is %r, but the probability of %s is that of %r. Whoever uses %s's "
            "latest version now gets the other class's.",
            target.classes[target.positive],
            version.uri,
            target.classes[kept],
            name,
        )
    return target if is_chosen else replace(target, positive=kept)
