"""What a report holds. The fields are the keys of results.json."""

from dataclasses import dataclass

from tabtransformer.evaluation.metrics import Scores
from tabtransformer.scoring.backbone import PretrainingRecord
from tabtransformer.table.target import ClassValue, Task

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
