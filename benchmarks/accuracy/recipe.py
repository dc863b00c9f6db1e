"""The stamp on each result, which names the recipe that it was measured with."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, Literal

from tabtransformer import ids
from tabtransformer.config.schema import Pipeline
from tabtransformer.finetuning.gp import prior
from tabtransformer.settings import Recipe
from tabtransformer.stages.identity import shaping_settings
from tabtransformer.storage import formats

REVISION = 1  # raise it when code changes the scores, and no setting or constant does

# The modules whose constants shape a backbone, and those that shape what is fitted on it.
PRETRAINING = (
    *("table.columns.categorical", "table.columns.histogram", "table.columns.numeric"),
    *("model.embedding", "model.mlm", "model.pretraining"),
)
Family = Literal["default", "paper", "baseline", "selection"]
MODULES: dict[Family, tuple[str, ...]] = {
    "default": (
        *PRETRAINING,
        *("table.columns.text", "table.text.directions", "table.text.sample", "table.text.terms"),
        "finetuning.gp",
        *(f"finetuning.gp.{name}" for name in ("basis", "low_rank", "posterior", "prior")),
    ),
    "paper": (*PRETRAINING, "finetuning.draws", "training.supervised", "evaluation.mlp_baselines"),
    "baseline": (*PRETRAINING[:3], "evaluation.baselines"),
}
MODULES["selection"] = (
    *MODULES["default"],
    *("finetuning.selection.selector", "finetuning.selection.shortlist"),
)
# Those that only a label of several classes meets, or only a regression.
_CLASSES = tuple(f"finetuning.gp.{name}" for name in ("blend", "shared_prior", "softmax"))
_VALUES = "finetuning.skew", "scoring.link", "table.wild_labels"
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
