"""What a stage made, as the URIs, paths and scores that a script reads. These keys are public."""

import json
from typing import Any

from tabtransformer.evaluation.results import BudgetResult
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import ClassValue, Target
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.finetune_inputs import TARGET_TAG
from tabtransformer.pipeline.run import Outcome
from tabtransformer.pipeline.run_record import RESULTS
from tabtransformer.pipeline.select import Round
from tabtransformer.pipeline.vocabulary import FILE
from tabtransformer.registry.catalogue import FATE_TAG, SCORE_TAG
from tabtransformer.registry.store import Store, Version


def of_outcome(pipeline: Pipeline, outcome: Outcome, every_budget: bool) -> dict[str, Any]:
    """The report may also have budgets that other runs asked for. `every_budget` lists those."""
    budgets = pipeline.finetune.budgets
    results = [each for each in outcome.results if every_budget or each.budget in budgets]
    return {
        "tracking_uri": outcome.store.shown,
        "workdir": pipeline.workdir,
        "backbone": outcome.backbone,
        "pretraining": _of_backbone(outcome) if outcome.pretrains else None,
        "models": [_of_model(outcome, result) for result in results],
        "report": outcome.report,
        "results": outcome.report and pipeline.path(RESULTS),
    }


def _of_backbone(outcome: Outcome) -> dict[str, Any]:
    version = outcome.store.resolve(outcome.backbone)
    score = version.tags.get(SCORE_TAG)  # earlier releases gave none
    return {"score": float(score) if score else None, **_standing(outcome.store, version)}


def _standing(store: Store, version: Version) -> dict[str, Any]:
    champion = store.champion(version.name)
    return {"champion": champion and champion.uri, "contest": version.tags.get(FATE_TAG)}


def _of_model(outcome: Outcome, result: BudgetResult) -> dict[str, Any]:
    version = outcome.store.resolve(result.model)
    intervals = result.own_intervals.get("pretrained", {})
    return {
        "budget": result.budget,
        "labels": result.labels,
        "uri": result.model,
        **_standing(outcome.store, version),
        "positive": _positive(outcome, version),
        "scored_on": result.scored_on if result.scores else None,
        "scores": result.own_scores.get("pretrained", {}),
        "intervals": {key: [each.low, each.high] for key, each in intervals.items()},
        "methods": result.scores,
    }


def _positive(outcome: Outcome, version: Version) -> ClassValue | None:
    if tag := version.tags.get(TARGET_TAG):
        return Target(**json.loads(tag)).positive_class
    return outcome.positive.get(version.name)


def of_vocabulary(pipeline: Pipeline, vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "vocabulary": pipeline.path(FILE),
        "rows": vocabulary.rows,
        "roles": vocabulary.roles,
        "left_out": vocabulary.left_out,
    }


def of_round(chosen: Round) -> dict[str, Any]:
    return {
        "round": chosen.number,
        "output": chosen.output,
        "rows": chosen.rows,
        "random": chosen.random,
        "label": chosen.label,
    }
