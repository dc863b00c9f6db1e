"""The fine-tuning stage: a backbone and labels in, one registered model per budget out."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tabtransformer import formats, storage
from tabtransformer.config import Budget, Pipeline
from tabtransformer.errors import UserError
from tabtransformer.evaluation.comparison import Comparison, spare_rows, take
from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.labels import Labels
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import INPUTS_TAG, Experiment
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.training.supervised import Examples

log = logging.getLogger(__name__)

RESULT_FILE = "result.json"

Result = dict[str, Any]


def open_backbone(pipeline: Pipeline, source: str, experiment: Experiment) -> Backbone:
    backbone = load_backbone(source, experiment.store.uri)
    if "recipe" in pipeline.model_fields_set and pipeline.recipe != backbone.recipe:
        raise UserError(
            f"The pipeline says `recipe: {pipeline.recipe}`, but {backbone.source} was pretrained "
            f"with `recipe: {backbone.recipe}`. Change the recipe, or pretrain again."
        )
    return backbone


def finetune_budgets(
    pipeline: Pipeline, labels: Labels, backbone: Backbone, experiment: Experiment
) -> list[Result]:
    """Fit, score and register each budget, and write results.json."""
    refuse_leak(backbone, labels.target.name)
    vocabulary = backbone.vocabulary
    labeled = labels.labeled.encode(vocabulary)
    test = labels.test.encode(vocabulary) if labels.test else None
    validation = None
    if labels.validation and pipeline.finetune.kind(backbone.recipe) == "mlp":
        validation = labels.validation.encode(vocabulary)
    comparison = Comparison(backbone, labels.target, validation, pipeline.finetune, pipeline.seed)
    stage = _Stage(pipeline, experiment, comparison, labeled, labels.labeled.table.source, test)
    results = [stage.result_of(budget) for budget in pipeline.finetune.budgets]
    _write(pipeline.path("results.json"), formats.stamp("result") | {"budgets": results})
    return results


@dataclass(frozen=True)
class _Stage:
    pipeline: Pipeline
    experiment: Experiment
    comparison: Comparison
    labeled: Examples
    source: str
    test: Examples | None

    def result_of(self, budget: Budget) -> Result:
        comparison, seed = self.comparison, self.pipeline.seed
        backbone, validation = comparison.backbone, comparison.validation
        order = draw_order(self.labeled[1], seed)
        count = len(order) if budget == "all" else budget
        drawn = take(self.labeled, np.sort(order[:count]))
        scored_on = self.test or spare_rows(self.labeled, order, count)

        settings = asdict(self.pipeline.finetune) | {
            "head": comparison.settings.kind(backbone.recipe)
        }
        del settings["budgets"], settings["backbone"]
        lineage = {
            "backbone": backbone.source,
            "backbone_inputs": backbone.lineage.get(INPUTS_TAG, ""),
            "budget": str(budget),
            "labels": str(count),
            "labels_beyond_budget": str(len(validation[1]) if validation else 0),
            "data_fingerprint": _digest(drawn),
            "seed": str(seed),
        }
        inputs = formats.digest(
            lineage, settings, asdict(comparison.target), _digest(validation), _digest(scored_on)
        )
        name = f"{self.pipeline.name}-{budget}"
        path = self.pipeline.path("results", f"{budget}.json")
        latest = self.experiment.store.latest(name)
        is_current = latest is not None and latest.tags.get(INPUTS_TAG) == inputs
        if latest and is_current and (text := self.experiment.read_text(inputs, RESULT_FILE)):
            log.info("Fine-tuning on %s labels: up to date, as %s.", budget, latest.uri)
            result = formats.parse(text, "result", f"The result of {latest.uri}")
            return _write(path, result | {"model": latest.uri})

        log.info("Fine-tuning %s on %d labels.", backbone.source, count)
        lineage |= {INPUTS_TAG: inputs, "data": self.source, "label": comparison.target.name}
        params = lineage | {f"finetune.{key}": value for key, value in settings.items()}
        with self.experiment.run(f"finetune-{budget}", inputs, params) as run:
            model = comparison.fit(drawn)
            if scored_on:
                scores = comparison.on_rows(model, drawn, scored_on)
                method = f"{len(scored_on[1]):,} {'test' if self.test else 'undrawn'} rows"
            else:
                scores, folds = comparison.cross_validated(drawn)
                method = f"{folds}-fold cross-validation"
            result = formats.stamp("result") | {
                "budget": budget,
                "labels": count,
                "labels_beyond_budget": int(lineage["labels_beyond_budget"]),
                "backbone": backbone.source,
                "scored_on": method,
                "scores": scores,
            }
            run.log_text(json.dumps(result, indent=2), RESULT_FILE)
            metrics = {
                key if method == "pretrained" else f"{method}_{key}": value
                for method, values in scores.items()
                for key, value in values.items()
            }
            version = run.register(name, replace(model, lineage=model.lineage | lineage), metrics)
        log.info("Registered %s.", version.uri)
        return _write(path, result | {"model": version.uri})


def _digest(examples: Examples | None) -> str:
    content = b"".join(array.tobytes() for array in examples or ())
    return hashlib.sha256(content).hexdigest()[:16]


def _write(path: str, result: Result) -> Result:
    storage.write(path, (json.dumps(result, indent=2) + "\n").encode())
    return result
