"""The stamp on each result file, which names the recipe that it was measured with."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from tabtransformer import ids
from tabtransformer.config.schema import Pipeline
from tabtransformer.settings import Recipe
from tabtransformer.stages.identity import shaping_settings
from tabtransformer.storage import formats
from tabtransformer.table.columns import KINDS

REVISION = 1  # raise it when code changes the scores, and no setting or constant does

# The modules whose constants shape a backbone, and those that shape what is fitted on it.
PRETRAINING = (
    *("table.columns.categorical", "table.columns.histogram", "table.columns.numeric"),
    *("model.embedding", "model.mlm", "model.pretraining"),
)
_OF_BOTH = (*PRETRAINING, "evaluation.baselines")
MODULES: dict[Recipe, tuple[str, ...]] = {
    "default": (
        *_OF_BOTH,
        "finetuning.gp",
        *(f"finetuning.gp.{name}" for name in ("basis", "low_rank", "prior", "sampling")),
    ),
    "paper": (*_OF_BOTH, "finetuning.draws", "training.supervised", "evaluation.mlp_baselines"),
}


def _constants(modules: Iterable[str]) -> set[tuple[str, Any]]:
    """Return them without their modules, so that moving one changes nothing."""
    return {
        (name, value)
        for module in modules
        for name, value in vars(import_module(f"tabtransformer.{module}")).items()
        if name.isupper() and isinstance(value, int | float) and not hasattr(ids, name)
    }


def stamp(recipe: Recipe) -> str:
    """Return a digest of a recipe's default settings and of its method's constants."""
    pipeline = Pipeline(name="stamp", workdir="", recipe=recipe)
    settings = shaping_settings(pipeline, "vocabulary", "model", "pretrain", "finetune")
    constants = _constants(MODULES[recipe])
    if recipe == "default":
        constants |= {(kind.feature.role, kind.feature.condition_spread) for kind in KINDS}
    return formats.digest(REVISION, settings, sorted(constants))


def backbone_stamp(pipeline: Pipeline) -> str:
    """Return a digest of what shapes this pipeline's backbone, and of nothing that follows it."""
    settings = shaping_settings(pipeline, "vocabulary", "model", "pretrain")
    return formats.digest(settings, pipeline.compute.precision, sorted(_constants(PRETRAINING)))
