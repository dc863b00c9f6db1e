"""The contest between a new model version and the one that holds the `champion` alias."""

import logging
from collections.abc import Callable

import numpy as np

from tabtransformer.data.names import match
from tabtransformer.errors import UserError
from tabtransformer.evaluation.metrics import Predictions, metrics_of
from tabtransformer.labels.held_out import held_out
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.registry.store import Store, Version
from tabtransformer.related import AS_OF
from tabtransformer.scoring.model import Model

log = logging.getLogger(__name__)


def challenge_champion(
    store: Store,
    version: Version,
    load: Callable[[Version], Model],
    validation: LabeledTable | None,
    units_of: Callable[[LabeledTable], np.ndarray],
) -> None:
    """Give a version the alias if none has it, or if it is no worse on the validation rows."""
    champion = store.champion(version.name)
    if champion and champion.number == version.number:
        return
    by_hand = f"`tabtransformer promote {version.uri}` moves the alias"
    if champion is None:
        wins, why = True, "it is the first"
    elif not validation:
        wins, why = False, f"there is no data.validation; {by_hand}"
    else:
        new, old = load(version), load(champion)
        rows = _fair_rows(new, old, champion.uri, validation)
        if isinstance(rows, str):
            wins, why = False, f"{rows}; {by_hand}"
        else:
            metric, units = metrics_of(new.target.task)[0], units_of(rows)
            both = (m.predict_encoded(rows.encode(m.vocabulary).ids) for m in (new, old))
            ours, theirs = (Predictions(rows.labels, p, units).estimate(metric.key) for p in both)
            wins = metric.sign * (ours.value - theirs.value) >= 0
            why = (
                f"{metric.title} {ours} against {theirs} for {champion.uri}, "
                f"on {len(rows):,} validation labels beyond the budget"
            )
    if wins:
        store.promote(version)
    log.info("  %s %s the champion: %s", version.uri, "becomes" if wins else "does not become", why)


def _fair_rows(new: Model, old: Model, uri: str, validation: LabeledTable) -> LabeledTable | str:
    """Return the validation rows that can compare the two models, or else why none can."""
    if (new.target.name, new.target.classes) != (old.target.name, old.target.classes):
        return f"{uri} predicts another label or other classes"
    if new.target.positive != old.target.positive:
        return f"{uri} gives the probability of the other class"
    if old.vocabulary.relations:
        try:
            validation.encode(old.vocabulary)
        except UserError as error:
            return f"{uri} cannot score data.validation: {str(error).rstrip('.')}"
    elif match(old.vocabulary.columns, validation.features).keys() < {*old.vocabulary.columns}:
        return f"data.validation lacks a feature of {uri}"
    needed = [*old.fitted.group, *filter(None, [old.fitted.time])]
    if {*needed} - match(needed, validation.columns).keys() - {AS_OF}:
        return f"data.validation lacks the group or the time of {uri}"
    rows, _ = held_out(validation, old.fitted, old.vocabulary)
    if len(np.unique(rows.labels)) < 2:
        return f"too few rows of data.validation are new to {uri}"
    return rows
