"""Which version of a budget's model has the alias `champion`."""

import logging

import numpy as np

from tabtransformer.evaluation.estimates import Predictions, Scored
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.labels.held_out import held_out
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.store import Version
from tabtransformer.stages.finetune.budget import BudgetModel
from tabtransformer.stages.identity import fingerprint
from tabtransformer.table.names import match

log = logging.getLogger(__name__)

# Names the rows on which a version challenged the champion. It does so once on them, so that a
# rerun never undoes a user's choice of champion.
CHALLENGED_TAG = "judged_on"


def _validation_rows(challenger: BudgetModel) -> str:
    validation = challenger.plan.context.validation
    return fingerprint(*validation) if validation else "nothing"


def has_challenged(challenger: BudgetModel) -> bool:
    return challenger.version.tags.get(CHALLENGED_TAG) == _validation_rows(challenger)


def update_champion(challenger: BudgetModel) -> None:
    """Give a version the alias if none has it, or if it is no worse on the validation rows."""
    if has_challenged(challenger):
        return
    store, version = challenger.plan.context.experiment.store, challenger.version
    champion = store.champion(version.name)
    if champion is None or champion.number != version.number:
        wins, why = _challenge(challenger, champion) if champion else (True, "it is the first")
        if wins:
            store.promote(version)
        outcome = "becomes" if wins else "does not become"
        log.info("  %s %s the champion: %s", version.uri, outcome, why)
    store.tag(version, CHALLENGED_TAG, _validation_rows(challenger))


def _challenge(challenger: BudgetModel, champion: Version) -> tuple[bool, str]:
    """Return whether the challenger wins, and why."""
    context = challenger.plan.context
    by_hand = f"`tabtransformer promote {challenger.version.uri}` moves the alias"
    if not (validation := context.labels.validation):
        return False, f"there is no data.validation; {by_hand}"
    new, old = challenger.model, load_model(champion.uri, context.experiment.store.uri)
    if (new.target.name, new.target.classes) != (old.target.name, old.target.classes):
        return False, f"{champion.uri} predicts another label or other classes; {by_hand}"
    if new.target.positive != old.target.positive:
        return False, f"{champion.uri} gives the probability of the other class; {by_hand}"
    if match(old.vocabulary.columns, validation.features).keys() < {*old.vocabulary.columns}:
        return False, f"data.validation lacks a feature of {champion.uri}; {by_hand}"
    if len(
        match(needed := [*old.fitted.group, *filter(None, [old.fitted.time])], validation.columns)
    ) < len(set(needed)):
        return False, f"data.validation lacks the group or the time of {champion.uri}; {by_hand}"
    validation, why_none = held_out(validation, old.fitted, old.vocabulary)
    if why_none or len(np.unique(validation.labels)) < 2:
        return False, f"too few rows of data.validation are new to {champion.uri}; {by_hand}"
    metric, units = metrics_of(new.target.task)[0], context.units_of(validation)
    predictions = (m.predict_encoded(validation.encode(m.vocabulary).ids) for m in (new, old))
    ours, theirs = (
        Scored([Predictions(validation.labels, each, units)]).estimate(metric.key)
        for each in predictions
    )
    return metric.sign * (ours.value - theirs.value) >= 0, (
        f"{metric.title} {ours} against {theirs} for {champion.uri}, "
        f"on {len(validation.labels):,} validation labels beyond the budget"
    )
