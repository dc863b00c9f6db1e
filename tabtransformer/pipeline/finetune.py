"""The fine-tuning stage: a registered model per budget, and which version is its champion."""

import ast
import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial

import numpy as np

from tabtransformer.data.names import match
from tabtransformer.evaluation.comparison import Trials
from tabtransformer.evaluation.metrics import Predictions, Scored, metrics_of
from tabtransformer.finetuning.threshold import flagging_enough, with_threshold
from tabtransformer.heads.gp.prior import weights_digest
from tabtransformer.labels.held_out import fitted_rows, held_out, with_bunches
from tabtransformer.pipeline.config import Budget, Finetune
from tabtransformer.pipeline.finetune_inputs import (
    FinetuneContext,
    keeping_positive,
    positive_of,
    tag_of,
)
from tabtransformer.pipeline.identity import fingerprint, shaping_settings, snapshot_of
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.runs import INPUTS_TAG, Run
from tabtransformer.registry.store import Store, Version
from tabtransformer.scoring.model import Model
from tabtransformer.settings import Threshold
from tabtransformer.storage import formats, locking
from tabtransformer.storage.locking import HeldLock

AIM_TAG = "threshold_aim"


def aim_for(settings: Finetune, latest: Version | None, store: Store) -> Threshold | None:
    """`latest` is the last version, if it has the same positive class."""
    if settings.threshold is not None or latest is None:
        return None if settings.threshold == "auto" else settings.threshold
    if AIM_TAG in latest.tags:
        return json.loads(latest.tags[AIM_TAG])
    # Release 0.2 stored it only among the parameters.
    stored = (
        store.params_of(latest).get("finetune.threshold") if "threshold" in latest.tags else None
    )
    return ast.literal_eval(stored) if stored else None


log = logging.getLogger(__name__)

METHOD = 3  # raise it when the same labels and settings would give another model
LONGEST_TAG = 5000  # that every MLflow store takes


class BudgetPlan:
    """A budget's draw, and all that identifies the model of that draw."""

    def __init__(self, context: FinetuneContext, budget: Budget) -> None:
        self.context, self.budget = context, budget
        self.name = context.pipeline.model_name(budget)
        methods = context.methods
        backbone, validation = methods.backbone, methods.validation
        self.count = len(context.labeled.labels) if budget == "all" else budget
        self.random_labels = len(context.random.labels) if context.random else 0
        self.beyond_budget = (len(validation.labels) if validation else 0) + self.random_labels
        self.drawn_rows = context.drawn_rows(self.count)
        self.drawn = context.labeled.take(self.drawn_rows)
        settings = shaping_settings(context.pipeline, "finetune")
        settings["finetune.head"] = methods.settings.kind(backbone.recipe)
        if settings["finetune.head"] == "gp":  # a better prior gives a new version
            settings["prior"] = weights_digest()
        self.lineage = {
            "backbone": backbone.source,
            "backbone_inputs": backbone.lineage.get(INPUTS_TAG, ""),
            "budget": str(budget),
            "labels": str(self.count),
            "labels_beyond_budget": str(self.beyond_budget),
            "data_fingerprint": fingerprint(*self.drawn),
            "seed": str(methods.seed),
        }
        # A registered version never changes. A folder may.
        if not (backbone.source.startswith("models:/") and self.lineage["backbone_inputs"]):
            self.lineage["backbone_digest"] = backbone.digest
        if unused := backbone.vocabulary.unused:
            self.lineage["unused_columns"] = ", ".join(unused)
        if (rates := methods.base_rates) and rates.distort(self.drawn.labels):
            self.lineage["base_rates"] = fingerprint(rates.shares, rates.ids)
        data, store = context.pipeline.data, context.experiment.store
        self.target = keeping_positive(methods.target, self.name, store, data.positive is not None)
        self.aim = self._aim()
        if self.aim is not None:
            settings["finetune.threshold"] = self.aim
        if self.target.positive is not None:
            self.lineage[AIM_TAG] = json.dumps(self.aim)
        if isinstance(self.aim, dict):
            folds = (rows for fold in self._threshold_folds for rows in fold)
            self.lineage["threshold_rows"] = fingerprint(self._population, *folds)
        self.layout = context.layout.take(self.drawn_rows)
        splits_itself = settings["finetune.head"] == "mlp" and not validation
        if splits_itself and (
            fold := self.layout.for_early_stopping(self.drawn.labels, methods.seed)
        ):
            self.lineage["stopped_on"] = fingerprint(*fold)
        own = context.labels.labeled.take(self.drawn_rows)
        self.fitted_rows = fitted_rows(own, backbone.vocabulary, data.group, data.time)
        if found := context.found_groups:
            self.fitted_rows = with_bunches(self.fitted_rows, own, found.column)
        names, hashes = self.fitted_rows.stored()
        self.inputs = formats.digest(
            METHOD,
            self.lineage,
            settings,
            asdict(self.target),
            fingerprint(*validation or ()),
            names,
            backbone.vocabulary.null_values,
            fingerprint(hashes["keys"].numpy(), hashes["groups"].numpy()),
        )
        self.lineage |= {INPUTS_TAG: self.inputs, "data": own.source, "label": methods.target.name}
        self.lineage |= tag_of(self.target)
        if data.relabel:  # for `evaluate`
            self.lineage["relabel"] = json.dumps(data.relabel)
        for table in own.lines.tables:
            self.lineage |= snapshot_of(table)
        if unlabeled := context.pipeline.data.unlabeled:  # for `export --fast`
            csv = context.pipeline.data.csv.of("unlabeled").model_dump_json(exclude_defaults=True)
            shards = {"unlabeled": json.dumps(unlabeled), "unlabeled_csv": csv}
            self.lineage |= shards if max(map(len, shards.values())) <= LONGEST_TAG else {}
        self.params = self.lineage | settings

    @cached_property
    def trials(self) -> Trials:
        return self.context.trials(self.count)

    @cached_property
    def _threshold_folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        context = self.context
        if context.labels.are_chosen:
            return []
        return context.layout.take(self.drawn_rows).folds(self.drawn.labels, context.pipeline.seed)

    def _aim(self) -> Threshold | None:
        if self.target.positive is None:
            return None
        store = self.context.experiment.store
        latest = store.latest(self.name)
        is_alike = latest and positive_of(latest, self.target, store) == self.target.positive
        return aim_for(self.context.pipeline.finetune, latest if is_alike else None, store)

    @property
    def _population(self) -> np.ndarray:
        is_a_share = isinstance(self.aim, dict) and "share" in self.aim
        if is_a_share and self.context.pipeline.data.unlabeled:
            return self.context.shard_rows
        return self.context.population

    def _fit(self) -> Model:
        methods = self.context.methods
        model = methods.model(self.drawn, self.layout)
        lineage = model.lineage | self.lineage
        model = replace(model, target=self.target, lineage=lineage, fitted=self.fitted_rows)
        if self.aim is not None:
            rows = self._population, self.drawn, self._threshold_folds
            model, warning = with_threshold(
                model, self.aim, *rows, partial(methods.fit, "pretrained")
            )
            if warning:
                log.warning("%s: %s", self.name, warning)
        elif self.target.positive is not None:
            model = flagging_enough(model, self._population)
        if model.threshold is None:
            return model
        why = "to flag as many rows as it expects"
        if self.aim is not None:
            is_given = self.context.pipeline.finetune.threshold is not None
            why = f"for finetune.threshold {self.aim}" + ", as the last version had it" * (
                not is_given
            )
        positive = self.target.positive_class
        log.info("  it predicts %r from a probability of %.3g, %s", positive, model.threshold, why)
        return replace(model, lineage=lineage | {"threshold": f"{model.threshold:.6g}"})

    def run(self) -> AbstractContextManager[Run]:
        return self.context.experiment.run(f"finetune-{self.budget}", self.inputs, self.params)

    def find(self) -> "BudgetModel | None":
        """Return the latest registered version, if it is this plan's."""
        version = self.context.experiment.registered(self.name, self.inputs)
        return BudgetModel(self, version) if version else None

    def find_or_fit(self, lock: HeldLock) -> "BudgetModel":
        if found := self.find():
            log.info("Fine-tuning on %s labels: up to date, as %s.", self.budget, found.version.uri)
            return found
        log.info("Fine-tuning %s on %d labels.", self.lineage["backbone"], self.count)
        with self.run() as run:
            model = self._fit()
            version = run.register(self.name, model, lock=lock)
        log.info("Registered %s.", version.uri)
        return BudgetModel(self, version, model)


class BudgetModel:
    """A registered version. One that an earlier run fitted is downloaded only if it is needed."""

    def __init__(self, plan: BudgetPlan, version: Version, fitted: Model | None = None) -> None:
        self.plan, self.version, self._fitted = plan, version, fitted

    @cached_property
    def model(self) -> Model:
        return self._fitted or load_model(self.version.uri, self.plan.context.experiment.store.uri)

    @cached_property
    def first_trial_model(self) -> Model:
        """The registered model, unless cross-validation holds out a part of its draw."""
        trials = self.plan.trials
        if trials.cross_validated:
            return self.plan.context.methods.model(trials.each[0].train, trials.each[0].layout)
        return self.model

    @cached_property
    def scored(self) -> Scored:
        """The predictions of its method, in each of the plan's trials."""
        trials, methods = self.plan.trials, self.plan.context.methods
        if trials.cross_validated:
            return methods.scored("pretrained", trials)
        return methods.scored("pretrained", trials, first=self.model.predict_encoded)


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


@contextmanager
def registered_models(context: FinetuneContext) -> Iterator[list[BudgetModel]]:
    """Yield a model for each budget. No other run registers these budgets until the block ends."""
    budgets = context.pipeline.finetune.budgets
    with ExitStack() as held:
        locks = {  # in one order, so that two runs never wait for each other
            budget: held.enter_context(locking.hold(context.pipeline.lock(f"finetune-{budget}")))
            for budget in sorted(budgets, key=str)
        }
        models = []
        for budget in budgets:
            model = BudgetPlan(context, budget).find_or_fit(locks[budget])
            update_champion(model)
            models.append(model)
        yield models
