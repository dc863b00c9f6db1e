"""The contest between a new model version and the one that holds the `champion` alias.

docs/guides/refresh.md#the-contest states the rules.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from tabtransformer.errors import OutageError, UserError
from tabtransformer.evaluation.metrics import (
    Difference,
    Predictions,
    TrialPredictions,
    independent_rows,
    metrics_of,
)
from tabtransformer.labels.held_out import held_out
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.registry.catalogue import FATE_TAG
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.store import Store, Version
from tabtransformer.scoring.callers import breaks, other_target
from tabtransformer.scoring.model import Model

log = logging.getLogger(__name__)

STOPPED_TAG = "stopped_on_validation"  # names the validation rows on which a head stopped early
LONGEST_FATE = 1000  # that every registry takes in a tag
LEAST_ROWS = 5  # independent ones, outside the commonest class
# One-sided levels of confidence: for any difference, and for one beyond the margin.
SURE, LIKELY = 0.95, 0.8
AUC_MARGIN, RMSE_MARGIN = 0.01, 0.02  # the second is a share of the champion's
MOST_CHALLENGERS = 3
FIRST, UNJUDGED, LOST = "was the first", "was not judged", "lost to"
_NO_ROWS = f"{UNJUDGED}, for want of labels to judge on"


def is_probably_worse(lead: Difference, margin: float) -> bool:
    """Say whether a lead, of which more is better, is too likely below zero to pass for a tie."""
    return lead.at(2 * (LIKELY if lead.value < -margin else SURE) - 1).high < 0


def has_lost(version: Version) -> bool:
    return version.tags.get(FATE_TAG, "").startswith(LOST)


def waiting(store: Store, name: str) -> list[Version]:
    """Return the versions that wait for later rows, and that `Contest.hold` will come back to."""
    champion = store.champion(name)
    later = store.versions(name, after=champion.number)[-MOST_CHALLENGERS:] if champion else []
    had_rows = (each for each in later[::-1] if each.tags.get(FATE_TAG) != _NO_ROWS)
    return [*takewhile(_has_waited, had_rows)]


def _has_waited(version: Version) -> bool:
    return version.tags.get(FATE_TAG, "").startswith(UNJUDGED)


def standing(store: Store, model_uri: str) -> str:
    """Say which version of a model is the champion, and how this one fared; "" for the first."""
    version = store.resolve(model_uri)
    champion, fate = store.champion(version.name), version.tags.get(FATE_TAG, FIRST)
    if not champion or (champion.number, fate) == (version.number, FIRST):
        return ""
    return f"{champion.uri}. Version {version.number} {fate}." if fate != FIRST else champion.uri


@dataclass(frozen=True)
class Fate:
    """How a version fared against the champion."""

    wins: bool
    text: str  # worded to follow "It"
    remedy: str = ""  # besides moving the alias by hand


def settle(store: Store, version: Version, champion: Version | None, fate: Fate) -> None:
    """Move the alias to a version that has won, unless a user objects, and note its fate."""
    if fate.wins and (now := store.champion(version.name)):
        has_moved = not champion or now.uri != champion.uri  # while this one was judged
        if has_moved or store.is_pinned(now):
            fate = Fate(False, f"{fate.text}, but a user has pinned version {now.number}")
    if fate.wins:
        store.promote(version)
        log.info("  %s becomes the champion. It %s.", version.uri, fate.text)
    else:
        by_hand = f"`tabtransformer promote {version.uri}` moves the alias."
        why = " ".join(filter(None, (f"{fate.text}.", fate.remedy, by_hand)))
        log.info("  %s does not become the champion. It %s", version.uri, why)
    store.tag(version, FATE_TAG, fate.text[:LONGEST_FATE])


@dataclass(frozen=True)
class Contest:
    """The rows on which versions meet the champion. Each pair takes those that are new to both."""

    store: Store
    rows: LabeledTable | None = None
    are_validation: bool = False  # or else they are random rows from `select`
    units_of: Callable[[LabeledTable], np.ndarray] = lambda rows: np.arange(len(rows))

    def hold(self, version: Version) -> None:
        """Let the latest version challenge the champion, and note how it fared.

        If the rows cannot judge it, they may judge an earlier one that has waited for later rows.
        """
        if not (champion := self.store.champion(version.name)):
            settle(self.store, version, None, Fate(True, FIRST))
            return
        if version.number < champion.number:  # a run has come back to it
            settle(self.store, version, champion, self._judge(version, champion))
            return
        later = self.store.versions(version.name, after=champion.number)
        for each in [own for own in later if own.number <= version.number][::-1][:MOST_CHALLENGERS]:
            if each.number < version.number and not _has_waited(each):
                return
            fate = self._judge(each, champion)
            is_judged = not fate.text.startswith(UNJUDGED)
            if is_judged or each.number == version.number:
                settle(self.store, each, champion, fate)
            if is_judged or not self.rows:
                return

    def _judge(self, version: Version, champion: Version) -> Fate:
        if not self.rows:
            remedy = "`select --random` draws rows for the contest, or set data.validation."
            return Fate(False, _NO_ROWS, remedy)
        new, old = (load_model(each.uri, self.store.uri) for each in (version, champion))
        rival = f"version {champion.number}"
        if other := other_target(new, old):
            return Fate(False, f"cannot replace {rival}: {other}")
        fate = self._compare(new, old, rival)
        if not (faults := ", and ".join(breaks(new, old))):
            return fate
        remedy = (
            "That would break the champion's callers. Change them first, or keep the model as it "
            "was, as by listing a new column in data.ignore."
        )
        return Fate(False, f"{fate.text}, but {faults}", f"{remedy} {fate.remedy}".strip())

    def _compare(self, new: Model, old: Model, rival: str) -> Fate:
        stopped_on = new.lineage.get(STOPPED_TAG)
        if self.are_validation and stopped_on not in (None, old.lineage.get(STOPPED_TAG)):
            return Fate(False, f"{UNJUDGED}: unlike {rival}, it stopped early on data.validation")
        assert self.rows
        rows, kind = self.rows, "validation labels" if self.are_validation else "random labels"
        for model, name in ((new, "it"), (old, rival)):
            try:
                rows.encode(model.vocabulary)
                rows = held_out(rows, model.fitted, model.vocabulary, quietly=True)[0]
            except OutageError:
                raise
            except UserError as error:
                return Fate(False, f"{UNJUDGED}: {name} cannot score the {kind}", str(error))
            if not rows:
                break
        if not rows or independent_rows(rows.labels, units := self.units_of(rows)) < LEAST_ROWS:
            count = f"only {len(rows):,}" if rows else "no"
            scarce = " outside the commonest class" * bool(new.target.classes)
            return Fate(
                False,
                f"{UNJUDGED}: {count} {kind} are new both to it and to {rival}",
                f"The contest needs {LEAST_ROWS} independent ones{scarce}.",
            )
        metric = metrics_of(new.target.task)[0]
        predicted = (m.predict_encoded(rows.encode(m.vocabulary).ids) for m in (new, old))
        ours, theirs = (TrialPredictions([Predictions(rows.labels, p, units)]) for p in predicted)
        difference = ours.minus(theirs, metric.key)
        lead = replace(difference, value=metric.sign * difference.value)
        margin = AUC_MARGIN if new.target.classes else RMSE_MARGIN * theirs.estimate("rmse").value
        loses = is_probably_worse(lead, margin)
        outcome = LOST if loses else "beat" if lead.at(2 * SURE - 1).low > 0 else "tied with"
        shown = f"{metric.title} {'+' * (difference.value > 0)}{difference.at()}"
        return Fate(not loses, f"{outcome} {rival}: {shown} on {len(rows):,} {kind}")
