"""The stamp on each result, which names the recipe that it was measured with."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, Literal

from tabtransformer.backbone import ids
from tabtransformer.heads.gp import prior
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.identity import shaping_settings
from tabtransformer.settings import Recipe
from tabtransformer.storage import formats

REVISION = 1  # raise it when code changes the scores, and no setting or constant does

# The modules whose constants shape a backbone, and those that shape what is fitted on it.
_COUNTING = "features.kinds.categorical", "features.kinds.numeric"
PRETRAINING = (*_COUNTING, "backbone.encoder", "backbone.objectives")
Family = Literal["default", "paper", "baseline", "selection"]
MODULES: dict[Family, tuple[str, ...]] = {
    "default": (
        *PRETRAINING,
        *("features.kinds.text", "features.terms"),
        *(f"heads.gp.{name}" for name in ("fit", "basis", "low_rank", "posterior", "prior")),
    ),
    "paper": (*PRETRAINING, "labels.splits", "heads.mlp", "evaluation.baselines"),
    "baseline": (*_COUNTING, "evaluation.baselines"),
}
MODULES["selection"] = (*MODULES["default"], "finetuning.select")
# Those that only a label of several classes meets, or only a regression.
_CLASSES, _VALUES = ("heads.gp.multiclass",), ("heads.base", "labels.target")
OF_TABLE = {"diabetes130": _CLASSES, "diamonds": _VALUES, "employee_salaries": _VALUES}


def _constants(modules: Iterable[str]) -> set[tuple[str, Any]]:
    """Return them without their modules, so that moving one changes nothing."""
    return {
        (name, value)
        for module in modules
        for name, value in vars(import_module(f"tabtransformer.{module}")).items()
        if name.isupper() and isinstance(value, int | float) and not hasattr(ids, name)
    }


def stamp(family: Family, table: str = "") -> str:
    """Return a digest of a family's default settings, its constants and its learned prior."""
    recipe: Recipe = "paper" if family == "paper" else "default"
    pipeline = Pipeline(name="stamp", workdir="", recipe=recipe)
    sections = () if family == "baseline" else ("model", "pretrain", "finetune")
    settings = shaping_settings(pipeline, "vocabulary", *sections)
    modules, weights = MODULES[family], ""
    if family in ("default", "selection"):
        modules, weights = (*modules, *OF_TABLE.get(table, ())), prior.weights_digest()
    return formats.digest(REVISION, settings, sorted(_constants(modules)), weights)


def backbone_stamp(pipeline: Pipeline) -> str:
    """Return a digest of what shapes this pipeline's backbone, and of nothing that follows it."""
    settings = shaping_settings(pipeline, "vocabulary", "model", "pretrain")
    return formats.digest(settings, pipeline.compute.precision, sorted(_constants(PRETRAINING)))
