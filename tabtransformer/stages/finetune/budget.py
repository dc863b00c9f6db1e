"""One budget: its draw of the labels, and the model that is registered for it."""

import logging
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import cached_property

from tabtransformer.config.schema import Budget
from tabtransformer.evaluation.trials import Trials
from tabtransformer.finetuning.gp.prior import weights_digest
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.runs import INPUTS_TAG, Run
from tabtransformer.registry.store import Version
from tabtransformer.scoring.model import Model
from tabtransformer.stages.finetune.context import FinetuneContext
from tabtransformer.stages.finetune.positive_class import keeping_positive, tag_of
from tabtransformer.stages.identity import fingerprint, shaping_settings, snapshot_of
from tabtransformer.storage import formats
from tabtransformer.storage.locking import HeldLock

log = logging.getLogger(__name__)


class BudgetPlan:
    """A budget's draw, and all that identifies the model of that draw."""

    def __init__(self, context: FinetuneContext, budget: Budget) -> None:
        self.context, self.budget = context, budget
        self.name = f"{context.pipeline.name}-{budget}"
        methods = context.methods
        backbone, validation = methods.backbone, methods.validation
        self.count = len(context.labeled.labels) if budget == "all" else budget
        self.random_labels = len(context.random.labels) if context.random else 0
        self.beyond_budget = (len(validation.labels) if validation else 0) + self.random_labels
        self.drawn = context.draw(self.count)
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
        is_chosen = context.pipeline.data.positive is not None
        store = context.experiment.store
        self.target = keeping_positive(methods.target, self.name, store, is_chosen)
        self.inputs = formats.digest(
            self.lineage, settings, asdict(self.target), fingerprint(*validation or ())
        )
        source = context.labels.labeled.source
        self.lineage |= {INPUTS_TAG: self.inputs, "data": source, "label": methods.target.name}
        self.lineage |= snapshot_of(context.labels.labeled.origin) | tag_of(self.target)
        self.params = self.lineage | settings

    @cached_property
    def trials(self) -> Trials:
        return self.context.trials(self.count)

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
            model = self.context.methods.model(self.drawn)
            model = replace(model, target=self.target, lineage=model.lineage | self.lineage)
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
            return self.plan.context.methods.model(trials.each[0].train)
        return self.model
