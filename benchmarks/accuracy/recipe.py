"""The stamp on each result, which names the recipe that it was measured with."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, Literal

from tabtransformer.heads.gp import prior
from tabtransformer.migrations import LATER_SETTINGS
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.identity import shaping_settings
from tabtransformer.settings import Recipe
from tabtransformer.storage import formats

REVISION = 1  # raise it when code changes the scores, and no setting or listed constant does

# The constants that shape a result: each line has a module, and then some of its names.
_COUNTING = (
    "features.kinds.categorical LEAST_REPEATED_SHARE",
    "features.kinds.numeric EXACT_INTEGERS GRID_CELLS LEVELS FEW_WHOLE_NUMBERS LEAST_ID_ROWS",
    "features.kinds.numeric RANK_CLIP ID_RANGE NAMED_ID_RANGE",
    "heads.gp.basis MOST_CONDITIONS MOST_DEVIATIONS THRESHOLDS",
)
_PRETRAINING = (
    *_COUNTING,
    "backbone.encoder INITIAL_SCALE",
    "backbone.objectives BITS RANGE MOST_CLASSES BLANK_RATE",
)
_MUON = "backbone.muon STEP_SIZE ITERATIONS COEFFICIENTS"
_SPARSE = "backbone.sparse LEAST_TABLE_ROWS SWEEP_STEPS"
_DEFAULT = (
    *_PRETRAINING,
    _MUON,
    _SPARSE,
    "features.kinds.text TOKENS LEVELS REACH LEAST_CATEGORY_SHARE SENTENCE_TEXTS TEXTS_AT_ONCE",
    "features.terms MOST_TEXTS MOST_CHARACTERS LEAST_TEXTS LEAST_PHRASES LEAST_WORDS LEAST_WORDED",
    "features.terms JUDGED_TEXTS DIRECTIONS SPARE_DIRECTIONS ITERATIONS MOST_TERMS MOST_GRAMS",
    "features.terms LEAST_ROWS SPELLING_WEIGHT",
    "heads.gp.fit MOST_ROWS MOST_CELLS",
    "heads.gp.head IDLE_SHARE",
    "heads.gp.rules LEAST_LABELED MOST_LABELED RULES LITERALS CHANCES CHANCE_SHARES NO_LITERAL",
    "heads.gp.rules CHAINS FIRST_SWEEPS TRIAL_SWEEPS SWEEPS CHANCE_STEPS MADE_UP_ROWS LEAK DOUBT",
    "heads.gp.rules TRIAL_SHARE LEAST_SHARE MOST_SHARE",
    "heads.gp.basis DETAILS EMBEDDINGS TRENDS STEPS EXTRAS TEXT TEXT_POWER WHITENING SHRINKAGE",
    "heads.gp.basis LEAST_CHANCE MANY_VALUES",
    "heads.gp.low_rank EMBEDDING_RANK MOST_SINGLE_FEATURES NEWTON_STEPS PLAIN_STEPS CHUNK_ROWS",
    "heads.gp.posterior ROUNDS DAMPING ROUNDING",
    "heads.gp.prior ROUNDS STATE HIDDEN TERM_STATISTICS TASK_STATISTICS BIAS_VARIANCE",
    "heads.gp.prior INTERACTIONS NOISE LEAST_NOISE MOST_VARIANCE",
    "heads.gp.prior HINT_MEAN HINT_VARIANCE MANY_HINTS",
    "labels.hints LEAST_VARIANCE",
)
Family = Literal["default", "paper", "baseline", "selection"]
CONSTANTS: dict[Family, tuple[str, ...]] = {
    "default": _DEFAULT,
    "paper": (
        *_PRETRAINING,
        "labels.splits LEAST_PER_CLASS VALUE_STRATA VALIDATION_SHARE",
        "heads.mlp BATCH_ROWS",
        "evaluation.baselines WIDTH MOST_CATEGORIES ENTROPY_WEIGHT PSEUDO_LABEL_WEIGHT RAMP_START",
        "evaluation.baselines RAMP_END PRUNINGS PRUNED_SHARE BOTTLENECK BOTTLENECK_WEIGHT",
        "evaluation.baselines SWAP_RATE AUTOENCODER_STEPS",
    ),
    "baseline": (*_COUNTING, "evaluation.baselines MANY_LABELS TREE_CATEGORIES"),
    "selection": (
        *_DEFAULT,
        "finetuning.shortlist SHORTLISTED",
        "finetuning.selector MOST_CELLS BLIND_NOISE PART_COUNT UNSEEN_PROBIT SCARCE_SHARE",
        "finetuning.selector FIRST_SEARCH BLIND_SEARCH SCARCE_SEARCH",
    ),
}
# Those that only a label of several classes meets, or only a regression.
_CLASSES = (
    "heads.gp.multiclass STEPS UPDATES RATE_STEP FIRST_NOISE LOWEST_NOISE FOLDS ENOUGH_HELD",
    "heads.gp.multiclass MOST_HELD SHARPNESS OPTIMISM LOGITS_PER_PROBIT",
)
_VALUES = (
    "heads.gp.values LEAST_SKEW MOST_NEGATIVE TOLERANCE PER_NAT TILT_STEPS NOISE_ROWS",
    "heads.gp.noise FREEDOM HEAVY_FREEDOM MOST_TERMS SHORTLIST SCORING_STEPS NOISY_CATEGORIES CUTS",
    "heads.gp.noise ODDS TERM_SPREAD CAUTION TREND_REACH LEAST_ERROR",
    "heads.base EXCEPTIONS NOISE_SCALES",
    "labels.target WILD_GAP LEAST_LABELS",
)
OF_TABLE = {"diabetes130": _CLASSES, "diamonds": _VALUES, "employee_salaries": _VALUES}


def _values(constants: Iterable[str]) -> list[tuple[str, Any]]:
    """Return each name with its value, but not its module, so that moving it changes no stamp."""
    found = {
        (name, getattr(import_module(f"tabtransformer.{module}"), name))
        for module, *names in map(str.split, constants)
        for name in names
    }
    return sorted(found)


def stamp(family: Family, table: str = "") -> str:
    """Return a digest of a family's default settings, its constants and its learned prior."""
    recipe: Recipe = "paper" if family == "paper" else "default"
    pipeline = Pipeline(name="stamp", workdir="", recipe=recipe)
    sections = () if family == "baseline" else ("model", "pretrain", "finetune")
    settings = shaping_settings(pipeline, "vocabulary", *sections)
    settings = {key: own for key, own in settings.items() if LATER_SETTINGS.get(key) != own}
    constants, weights = CONSTANTS[family], ""
    if family in ("default", "selection"):
        constants, weights = (*constants, *OF_TABLE.get(table, ())), prior.weights_digest()
    return formats.digest(REVISION, settings, _values(constants), weights)


def backbone_stamp(pipeline: Pipeline) -> str:
    """Return a digest of what shapes this pipeline's backbone, and of nothing that follows it."""
    settings = shaping_settings(pipeline, "vocabulary", "model", "pretrain")
    return formats.digest(
        settings, pipeline.compute.precision, _values([*_PRETRAINING, _MUON, _SPARSE])
    )
