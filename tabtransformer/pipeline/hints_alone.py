"""The budget 0: a model from the hints alone, which needs no labeled file."""

import json
import logging
from dataclasses import asdict, replace
from functools import partial
from typing import Self

import numpy as np

from tabtransformer.errors import UserError
from tabtransformer.evaluation.champion import Contest
from tabtransformer.evaluation.results import BudgetResult
from tabtransformer.finetuning.base_rate import POPULATION_ROWS, class_shares
from tabtransformer.finetuning.threshold import with_threshold
from tabtransformer.heads.base import Link
from tabtransformer.heads.hint_sum import SLOPE, HintSum
from tabtransformer.labels.hints import hints_of
from tabtransformer.labels.target import Target, evident_positive
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.finetune_inputs import (
    AIM_TAG,
    TARGET_TAG,
    keeping_positive,
    open_backbone,
    settled_positive,
    threshold_aim,
    unlabeled_ids,
)
from tabtransformer.pipeline.hints import named_target
from tabtransformer.pipeline.identity import fingerprint
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.registry.catalogue import FATE_TAG
from tabtransformer.registry.runs import INPUTS_TAG
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.storage import formats, locking

log = logging.getLogger(__name__)

UNSCORED = "It has no score yet. With labels of both classes, `evaluate` or `finetune` gives one."


def target_without_labels(pipeline: Pipeline) -> Target:
    """Return the target that data.classes names, with its positive class."""
    if not (target := named_target(pipeline.data)):
        raise UserError(
            "With no labels, the budget 0 needs data.label and its two data.classes, as in "
            "[yes, no]."
        )
    target.require_two_classes("The budget 0")
    evident, rate = target.positive, pipeline.finetune.base_rate
    if pipeline.data.positive is None:
        shares = class_shares(target, rate, "finetune.base_rate") if isinstance(rate, dict) else 0
        evident = evident_positive(target.classes, 1e6 * np.ones(2) * shares)
    return replace(target, positive=settled_positive(pipeline, target, evident))


class HintsAlone:
    """The model of the budget 0, with its digest and lineage. Labels have no part in any."""

    def __init__(self, pipeline: Pipeline, backbone: Backbone, target: Target) -> None:
        self.pipeline, self.experiment = pipeline, open_experiment(pipeline)
        settings, store, data = pipeline.finetune, self.experiment.store, pipeline.data
        self.name, self.vocabulary, self.aim = pipeline.model_name(0), backbone.vocabulary, None
        self.target = target = keeping_positive(target, self.name, store, pipeline)
        assert target.positive is not None
        hints = hints_of(settings.hints, self.vocabulary, target)
        self.head = HintSum.of(self.vocabulary, hints, target.positive)
        self.lineage = {
            "backbone": backbone.source,
            "vocabulary": self.vocabulary.digest,
            "budget": "0",
            "labels": "0",
            "label": target.name,
            TARGET_TAG: json.dumps(asdict(target)),
            "hints": json.dumps(settings.hints, ensure_ascii=False, sort_keys=True),
        }
        if data.relabel:  # for `evaluate`
            self.lineage["relabel"] = json.dumps(data.relabel)
        if settings.base_rate is not None:
            if not data.has_rows:
                raise UserError(
                    "The budget 0 meets finetune.base_rate on data.unlabeled. Set that."
                )
            rate = class_shares(target, settings.base_rate, "finetune.base_rate")[target.positive]
            self.population = unlabeled_ids(pipeline, backbone, POPULATION_ROWS)
            self.head.meet_base_rate(rate, self.population)
            self.aim = threshold_aim(settings.threshold, self.name, target, store)
            self.lineage |= {"base_rate": f"{rate:.6g}", AIM_TAG: json.dumps(self.aim)}
            self.lineage["base_rates"] = fingerprint(self.population)
        marks = self.vocabulary.null_values
        self.inputs = formats.digest("hints alone", SLOPE, self.lineage, marks)
        self.lineage[INPUTS_TAG] = self.inputs

    @classmethod
    def without_labels(cls, pipeline: Pipeline, target: Target, backbone_uri: str) -> Self:
        rows = RelatedStage(pipeline).schema
        backbone = open_backbone(pipeline, backbone_uri, target.name, rows, target)
        marks = tuple(sorted(set(pipeline.data.csv.of("unlabeled").null_values)))
        vocabulary = replace(backbone.vocabulary, null_values=marks, takes_marks=True)
        return cls(pipeline, replace(backbone, vocabulary=vocabulary), target)

    def model(self) -> Model:
        model = Model(self.vocabulary, self.head, self.target, Link(2), self.lineage)
        warn = partial(log.warning, "%s: %s", self.name)
        if model.only_ranks:
            if self.pipeline.finetune.threshold not in (None, "auto"):
                warn("it has no probabilities, so finetune.threshold needs finetune.base_rate.")
            return model
        model = with_threshold(
            model, "auto" if self.aim is None else self.aim, self.population, (), warn
        )
        own = {} if model.threshold is None else {"threshold": f"{model.threshold:.6g}"}
        return replace(model, lineage=model.lineage | own)

    def register(self) -> BudgetResult:
        """Register the model unless it is up to date, and return a result with no scores."""
        store = self.experiment.store
        with locking.hold(self.pipeline.lock("finetune-0")) as lock:
            if version := self.experiment.registered(self.name, self.inputs):
                log.info("The model from hints alone: up to date, as %s.", version.uri)
            else:
                with self.experiment.run("finetune-0", self.inputs, self.lineage) as run:
                    version = run.register(self.name, self.model(), lock=lock)
                log.info("Registered %s, from hints alone.", version.uri)
            if store.come_back_to(version) or FATE_TAG not in version.tags:
                Contest(store).hold(version)
        return BudgetResult(
            budget=0,
            labels=0,
            labels_beyond_budget=0,
            task=self.target.task,
            backbone=self.lineage["backbone"],
            model=version.uri,
            model_id=version.model_id,
            scored_on="nothing",
            cross_validated=False,
            unscored=UNSCORED,
            only_ranks=self.head.only_ranks,
        )
