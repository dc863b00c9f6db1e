"""What a report holds. The fields are the keys of results.json."""

from dataclasses import dataclass, field

import numpy as np

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.evaluation.decisions import Calibration, Decisions
from tabtransformer.evaluation.metrics import Difference, Estimate, Scores
from tabtransformer.features.kinds.base import Feature
from tabtransformer.labels.target import ClassValue, Task
from tabtransformer.scoring.backbone import PretrainingRecord
from tabtransformer.scoring.model import Model

EXPLAINED_ROWS, MOST_CLASSES = 400, 4
SHAPES, STRETCHES = 6, 8
LEAST_SHARE = 0.02  # of all that moves the score, for a column to have a shape


@dataclass(frozen=True)
class Shape:
    """A column's mean contribution, along its values."""

    values: list[str]
    effects: dict[str, list[float]]  # by the class whose log odds they add to, or by the label


@dataclass(frozen=True)
class Driver:
    column: str
    share: float  # of the contributions' absolute sum
    shape: Shape | None


@default_settings()
def drivers(model: Model, ids: np.ndarray, labels: np.ndarray) -> list[Driver]:
    """Return every column, the strongest first. Of many classes, the commonest are explained."""
    target, ids = model.target, ids[:EXPLAINED_ROWS]
    numbers = [target.positive or 0]
    if target.task == "multiclass":
        numbers = sorted(np.argsort(-np.bincount(labels), kind="stable")[:MOST_CLASSES].tolist())
    parts = {
        str(target.classes[n]) if target.classes else target.name: model.explainer(n).contributions(
            ids
        )
        for n in numbers
    }
    sizes = sum(np.abs(each - each.mean(axis=0)).mean(axis=0) for each in parts.values())
    shares, found = np.asarray(sizes) / (np.sum(sizes) or 1), []
    vocabulary = model.vocabulary
    for rank, at in enumerate(np.argsort(-shares, kind="stable")):
        column, shape = vocabulary.columns[at], None
        if rank < SHAPES and shares[at] >= LEAST_SHARE and column in vocabulary.names:
            place = vocabulary.names.index(column)
            own = {name: each[:, at] for name, each in parts.items()}
            shape = _shape(vocabulary.features[place], ids[:, place], own)
        found.append(Driver(column, float(shares[at]), shape))
    return found


def _shape(feature: Feature, ids: np.ndarray, parts: dict[str, np.ndarray]) -> Shape:
    numbers, names = feature.stretches(STRETCHES)
    held = np.unique(numbers[ids]).tolist()
    effects = {
        name: [float(own[numbers[ids] == number].mean()) for number in held]
        for name, own in parts.items()
    }
    return Shape([names[number] for number in held], effects)


Estimates = dict[str, Estimate]  # by metric
Curves = dict[str, list[float]]  # by method, a score for each point of an axis


@dataclass(frozen=True)
class BudgetResult:
    """Every method's scores on one budget. Each map is by method, and empty if nothing scores."""

    budget: int | str
    labels: int
    labels_beyond_budget: int
    task: Task
    backbone: str
    model: str  # the registered version's URI
    model_id: str | None
    scored_on: str
    cross_validated: bool
    scores: dict[str, Scores]  # the mean of the trials
    own_scores: dict[str, Scores]  # on the registered model's draw
    trials: dict[str, list[Scores]]  # per draw or fold
    inputs: dict[str, str]  # a digest of all that the scores depend on
    random_labels: int = 0  # of those beyond the budget, the ones from `select --random`
    # Release 0.1 wrote none of the rest.
    intervals: dict[str, Estimates] = field(default_factory=dict)  # of `scores`
    own_intervals: dict[str, Estimates] = field(default_factory=dict)
    leads: dict[str, Difference] = field(default_factory=dict)  # of the model, in the first metric
    rows: int = 0  # that the registered model is scored on
    positives: int | None = None  # among those; of over two classes, the rarest one's rows
    independent_rows: int = 0  # or groups; of classes, only those outside the commonest
    scored_rows: str = ""  # a digest, equal where two budgets can be compared
    unscored: str = ""  # why there is no score

    @property
    def sample(self) -> str:
        """What the scores rest on, in words."""
        text = self.scored_on + (f", {self.rows:,} rows" if self.cross_validated else "")
        if self.positives is None:
            return text
        which = "positive" if self.task == "binary" else "of the rarest class"
        return f"{text}, {self.positives:,} {which}"


@dataclass(frozen=True)
class Doubling:
    """The same rows, scored by models of half the labels and of all."""

    fewer: int
    more: int
    gain: Difference


@dataclass(frozen=True)
class Findings:
    """On the model of the largest budget."""

    budget: int | str
    threshold: float | None
    drivers: list[Driver]
    decisions: Decisions | None
    calibration: Calibration | None
    doubling: Doubling | None
    warnings: list[str]


@dataclass(frozen=True)
class EmbeddingMap:
    labels: list[int | float]
    points: dict[str, list[list[float]]]  # by backbone, each row's x and y


@dataclass(frozen=True)
class Analyses:
    labels: int
    rows: int
    map: EmbeddingMap
    probe: Curves  # by the number of layers
    shares: list[float]  # of damaged cells
    noisy: Curves  # by those shares, as is `missing`
    missing: Curves


@dataclass(frozen=True)
class Report:
    name: str
    label: str
    task: Task
    classes: list[ClassValue]
    features: int
    backbone: str
    budgets: list[BudgetResult]  # fewest labels first
    pretraining: PretrainingRecord
    analyses: Analyses | None
    findings: Findings | None = None
    positive: ClassValue | None = None
