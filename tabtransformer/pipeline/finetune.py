"""The fine-tuning stage: it registers a model for each budget, unless that is up to date."""

import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from tabtransformer.evaluation.champion import STOPPED_TAG, Contest
from tabtransformer.evaluation.comparison import Trials
from tabtransformer.evaluation.metrics import TrialPredictions
from tabtransformer.features.counting import tag_of, tagged_in
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.heads.gp.prior import weights_digest
from tabtransformer.labels.held_out import fitted_rows, with_hidden_group
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.target import Target
from tabtransformer.pipeline.config import Budget
from tabtransformer.pipeline.config_data import Data, as_given
from tabtransformer.pipeline.finetune_inputs import (
    AIM_TAG,
    TARGET_TAG,
    FinetuneInputs,
    keeping_positive,
    threshold_aim,
)
from tabtransformer.pipeline.hints_alone import HintsAlone
from tabtransformer.pipeline.identity import fingerprint, shaping_settings, snapshot_of
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.runs import INPUTS_TAG, Run
from tabtransformer.registry.store import Version
from tabtransformer.scoring.model import Model
from tabtransformer.storage import formats, locking
from tabtransformer.storage.locking import HeldLock

log = logging.getLogger(__name__)

METHOD = 3  # raise it when the same labels and settings would give another model
LONGEST_TAG = 5000  # that every MLflow store takes
CHALLENGED_TAG = "judged_on"  # names the rows on which a version challenged the champion, once


@contextmanager
def registered_models(context: FinetuneInputs) -> Iterator[list["BudgetModel"]]:
    """Yield a model for each budget. No other run registers these budgets until the block ends."""
    budgets, store = context.pipeline.finetune.budgets, context.experiment.store
    with ExitStack() as held:
        locks = {  # in one order, so that two runs never wait for each other
            budget: held.enter_context(locking.hold(context.pipeline.lock(f"finetune-{budget}")))
            for budget in sorted(budgets, key=str)
        }
        models = []
        for budget in budgets:
            models.append(new := plan_of(context, budget).find_or_fit(locks[budget]))
            if not has_challenged(new):
                store.come_back_to(new.version)
                rows, are_validation = context.labels.for_the_contest, bool(context.validation)
                Contest(store, rows, are_validation, context.units_of).hold(new.version)
                store.tag(new.version, CHALLENGED_TAG, _contest_digest(context))
        yield models


def has_challenged(model: "BudgetModel") -> bool:
    """Say whether a version, as the latest, has already met the champion on today's rows."""
    version, context = model.version, model.plan.context
    latest = context.experiment.store.latest(version.name)
    is_latest = bool(latest and latest.number == version.number)
    return is_latest and version.tags.get(CHALLENGED_TAG) == _contest_digest(context)


def _contest_digest(context: FinetuneInputs) -> str:
    rows = context.labels.for_the_contest
    return fingerprint(*rows.encode(context.backbone.vocabulary)) if rows else "nothing"


class BudgetPlan:
    """One budget's drawn labels, and the digest and lineage of the model to be fitted on them."""

    only_ranks = False

    def __init__(self, context: FinetuneInputs, budget: Budget) -> None:
        pipeline, vocabulary, labels = context.pipeline, context.backbone.vocabulary, context.labels
        data, store, stopping = pipeline.data, context.experiment.store, context.stopping_rows
        self.context, self.budget, self.name = context, budget, pipeline.model_name(budget)
        self.count = len(labels.labeled) if budget == "all" else budget
        self.random_labels = len(labels.random or ())
        self.beyond_budget = (len(stopping.labels) if stopping else 0) + self.random_labels
        rows = context.drawn_rows(self.count)
        table, self.drawn = labels.labeled.take(rows), context.labeled.take(rows)
        self.split_by = context.split_by.take(rows)
        self.fitted_rows = fitted_rows(table, vocabulary, data.group, data.time, context.time)
        if found := context.hidden_group:
            self.fitted_rows = with_hidden_group(self.fitted_rows, table, found.column)
        self.target = keeping_positive(labels.target, self.name, store, pipeline)
        self.aim = threshold_aim(pipeline.finetune.threshold, self.name, self.target, store)
        is_checked = isinstance(self.aim, dict) and not labels.are_chosen
        self.folds = self.split_by.folds(self.drawn.labels, pipeline.seed) if is_checked else []

        settings = shaping_settings(pipeline, "finetune")
        settings["finetune.head"] = head = pipeline.finetune.kind(context.backbone.recipe)
        if head == "gp":  # a better prior gives a new version
            settings["prior"] = weights_digest()
        if self.aim is not None:
            settings["finetune.threshold"] = self.aim
        lineage, (names, hashes) = self._shaping_lineage(head), self.fitted_rows.stored()
        self.inputs = formats.digest(
            METHOD,
            lineage,
            settings,
            asdict(self.target),
            fingerprint(*stopping or ()),
            names,
            vocabulary.null_values,
            fingerprint(hashes["keys"].numpy(), hashes["groups"].numpy()),
        )
        self.lineage = lineage | {INPUTS_TAG: self.inputs} | _sources(data, table, self.target)
        if stopping:
            self.lineage[STOPPED_TAG] = fingerprint(stopping.labels)
        self.params = self.lineage | settings

    def _shaping_lineage(self, head: str) -> dict[str, str]:
        """Return the lineage entries that, if they change, give another model."""
        context, labels = self.context, self.drawn.labels
        backbone, seed = context.backbone, context.pipeline.seed
        lineage = {
            "backbone": backbone.source,
            "backbone_inputs": backbone.lineage.get(INPUTS_TAG, ""),
            "budget": str(self.budget),
            "labels": str(self.count),
            "labels_beyond_budget": str(self.beyond_budget),
            "data_fingerprint": fingerprint(*self.drawn),
            "seed": str(seed),
        }
        # A registered version never changes. A folder may.
        if not (backbone.source.startswith("models:/") and lineage["backbone_inputs"]):
            lineage["backbone_digest"] = backbone.digest
        lineage |= tag_of(tagged_in(backbone.lineage))
        if unused := backbone.vocabulary.unused:
            lineage["unused_columns"] = ", ".join(unused)
        if (rates := context.base_rates) and rates.apply_to(labels):
            lineage["base_rates"] = fingerprint(rates.shares, rates.ids)
        if self.target.positive is not None:
            lineage[AIM_TAG] = json.dumps(self.aim)
        if isinstance(self.aim, dict):
            lineage["threshold_rows"] = fingerprint(self._population, *chain(*self.folds))
        splits_itself = head == "mlp" and not context.stopping_rows
        if splits_itself and (fold := self.split_by.stopping_fold(labels, seed)):
            lineage["stopped_on"] = fingerprint(*fold)
        return lineage

    @cached_property
    def trials(self) -> Trials:
        return self.context.trials(self.count)

    @property
    def _population(self) -> np.ndarray:
        is_a_share = isinstance(self.aim, dict) and "share" in self.aim
        if is_a_share and self.context.pipeline.data.has_rows:
            return self.context.shard_rows
        return self.context.population

    def _fit(self) -> Model:
        context, settings = self.context, self.context.pipeline.finetune
        is_binary = self.target.positive is not None
        model = fine_tune(
            context.backbone,
            self.target,
            self.drawn,
            settings,
            context.pipeline.seed,
            validation=context.stopping_rows,
            split_by=self.split_by,
            base_rates=context.base_rates,
            threshold="auto" if is_binary and self.aim is None else self.aim,
            population=self._population if is_binary else None,
            folds=self.folds,
            warn=partial(log.warning, "%s: %s", self.name),
        )
        lineage = model.lineage | self.lineage
        if (threshold := model.threshold) is not None:
            lineage["threshold"], positive = f"{threshold:.6g}", self.target.positive_class
            why = "to flag as many rows as it expects"
            if self.aim is not None:
                why = f"for finetune.threshold {self.aim}"
                why += ", as the last version had it" if settings.threshold is None else ""
            log.info("  it predicts %r from a probability of %.3g, %s", positive, threshold, why)
        return replace(model, lineage=lineage, fitted=self.fitted_rows)

    def run(self) -> AbstractContextManager[Run]:
        return self.context.experiment.run(f"finetune-{self.budget}", self.inputs, self.params)

    def find(self) -> "BudgetModel | None":
        """Return the registered version that was fitted from this plan's inputs, if any."""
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


class HintsPlan(BudgetPlan):
    """The budget 0, in a pipeline that has labels to score it on."""

    def __init__(self, context: FinetuneInputs) -> None:
        self.own = own = HintsAlone(context.pipeline, context.backbone, context.labels.target)
        self.context, self.budget, self.count, self.name = context, 0, 0, own.name
        self.target, self.inputs, self.lineage = own.target, own.inputs, own.lineage
        self.params, self.only_ranks = dict(own.lineage), own.head.only_ranks
        self.random_labels = self.beyond_budget = len(context.labels.random or ())

    @cached_property
    def trials(self) -> Trials:
        return self.context.trials_without_training()

    def _fit(self) -> Model:
        return self.own.model()


def plan_of(context: FinetuneInputs, budget: Budget) -> BudgetPlan:
    return HintsPlan(context) if budget == 0 else BudgetPlan(context, budget)


class BudgetModel:
    """A budget's registered version. If an earlier run fitted it, it is downloaded when needed."""

    def __init__(self, plan: BudgetPlan, version: Version, fitted: Model | None = None) -> None:
        self.plan, self.version = plan, version
        self._fitted = fitted

    @cached_property
    def model(self) -> Model:
        return self._fitted or load_model(self.version.uri, self.plan.context.experiment.store.uri)

    @cached_property
    def predictions(self) -> TrialPredictions:
        """The pretrained method's predictions in each of the plan's trials."""
        trials = self.plan.trials
        first = None if trials.cross_validated else self.model.predict_encoded
        return self.plan.context.methods.scored("pretrained", trials, first)


def _sources(data: Data, drawn: LabeledTable, target: Target) -> dict[str, str]:
    """Return the lineage entries that say where the rows came from, and what is predicted."""
    lineage = {"data": drawn.source, "label": target.name}
    if target.positive is not None:
        lineage[TARGET_TAG] = json.dumps(asdict(target))
    if data.relabel:  # for `evaluate`
        lineage["relabel"] = json.dumps(data.relabel)
    for table in drawn.lines.tables:
        lineage |= snapshot_of(table)
    if data.unlabeled and not data.related:  # for `export --fast`
        source = data.source("unlabeled")
        shards = {"unlabeled": json.dumps(source.paths), "unlabeled_csv": json.dumps(source.flags)}
        if origins := [each for each in as_given(source.named) if not isinstance(each, str)]:
            shards["unlabeled_origins"] = json.dumps(origins)
        if data.where:
            shards["unlabeled_where"] = data.where
        lineage |= shards if max(map(len, shards.values())) <= LONGEST_TAG else {}
    return lineage
