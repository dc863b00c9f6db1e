"""The types of results.json. Their fields are its keys."""

from dataclasses import dataclass, field
from typing import Literal

from tabtransformer.evaluation.metrics import (
    Calibration,
    Decisions,
    Difference,
    Estimate,
    Flags,
    Scores,
)
from tabtransformer.labels.target import ClassValue, Task
from tabtransformer.scoring.backbone import PretrainingRecord

Estimates = dict[str, Estimate]  # by metric
Curves = dict[str, list[float]]  # by method, a score for each point of an axis
Support = Literal["borne out", "contradicted", "too few labels to tell"]


@dataclass(frozen=True)
class Shape:
    """How much a column adds to the score on average, for each of a few ranges or categories."""

    values: list[str]
    effects: dict[str, list[float]]  # by the class whose log odds they add to, or by the label


@dataclass(frozen=True)
class Driver:
    """A column, and how much of the variation in the model's scores comes from it."""

    column: str
    share: float  # of the contributions' absolute sum
    shape: Shape | None


@dataclass(frozen=True)
class BudgetResult:
    """Every method's scores at one budget. The maps are by method, and empty with no test rows."""

    budget: int | str
    labels: int
    labels_beyond_budget: int
    task: Task
    backbone: str
    model: str  # the registered version's URI
    model_id: str | None
    scored_on: str
    cross_validated: bool
    scores: dict[str, Scores] = field(default_factory=dict)  # the mean of the trials
    own_scores: dict[str, Scores] = field(default_factory=dict)  # of the registered model
    trials: dict[str, list[Scores]] = field(default_factory=dict)  # per draw or fold
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of what the scores depend on
    random_labels: int = 0  # of those beyond the budget, the ones from `select --random`
    intervals: dict[str, Estimates] = field(default_factory=dict)  # of `scores`
    own_intervals: dict[str, Estimates] = field(default_factory=dict)
    leads: dict[str, Difference] = field(default_factory=dict)  # of the model, in the first metric
    rows: int = 0  # that the registered model is scored on
    positives: int | None = None  # among those; of over two classes, the rarest one's rows
    independent_rows: int = 0  # or groups; of classes, only those outside the commonest
    scored_rows: str = ""  # a digest, equal where two budgets can be compared
    unscored: str = ""  # why there is no score
    only_ranks: bool = False  # the model has no probabilities, and so no log loss
    single_column: str = ""  # that this baseline took in the first trial

    @property
    def heading(self) -> str:
        return f"{self.labels:,} labels" if self.labels else "Hints alone"

    @property
    def sample(self) -> str:
        """The rows that the scores were measured on, in words."""
        text = self.scored_on + (f", {self.rows:,} rows" if self.cross_validated else "")
        if self.positives is None:
            return text
        which = "positive" if self.task == "binary" else "of the rarest class"
        return f"{text}, {self.positives:,} {which}"


@dataclass(frozen=True)
class Doubling:
    """The gain in score from half of a budget's labels to all of them, on the same test rows."""

    fewer: int
    more: int
    gain: Difference


@dataclass(frozen=True)
class HintCheck:
    """What the labels say of one hint."""

    hint: str
    support: Support
    z: float  # how far the labels go the hint's way, in standard errors
    labels: int
    is_adjusted: bool  # the labels were chosen, so the other columns are held equal


@dataclass(frozen=True)
class Findings:
    """What the report says about the model of the largest budget, besides its scores."""

    budget: int | str
    threshold: float | None
    drivers: list[Driver]
    decisions: Decisions | None
    calibration: Calibration | None
    doubling: Doubling | None
    warnings: list[str]
    hints: list[HintCheck] = field(default_factory=list)


@dataclass(frozen=True)
class EmbeddingMap:
    """Test rows' embeddings in two dimensions, with the rows' labels."""

    labels: list[int | float]
    points: dict[str, list[list[float]]]  # by backbone, each row's x and y


@dataclass(frozen=True)
class Analyses:
    """The embedding map, the probe of each layer, and the scores on damaged test rows."""

    labels: int
    rows: int
    map: EmbeddingMap
    probe: Curves  # by the number of layers
    shares: list[float]  # of damaged cells
    noisy: Curves  # by those shares, as is `missing`
    missing: Curves


@dataclass(frozen=True)
class AimCheck:
    """How a version's threshold did on a month's labels, against its aim."""

    measure: str  # recall, precision or share
    wanted: float
    found: Estimate
    held: bool | None  # None with too few labels to tell
    is_short: bool  # the value is well off the aim, by chance or not
    threshold: float
    remedy: Flags | None  # if it is short: a threshold that would have met the aim


@dataclass(frozen=True)
class MonthScore:
    """A version's score on those of a month's labels that are later than its own."""

    model: str
    rows: int
    positives: int | None
    score: Estimate | None  # in the task's first metric; None if all labels are alike
    aim: AimCheck | None


@dataclass(frozen=True)
class ColumnDrift:
    """How a column differs in one month from all earlier ones."""

    column: str
    size: float  # the share of the rows that would have to change
    words: str


@dataclass(frozen=True)
class Month:
    title: str
    drift: list[ColumnDrift]  # the largest first
    scores: list[MonthScore]  # the newest version first


@dataclass(frozen=True)
class Months:
    """The last months of a table that has a time."""

    column: str
    each: list[Month]  # the oldest first
    has_drift: bool  # whether it was looked for, which takes the unlabeled rows
    champion: str | None
    labels_needed: int
    to_tell: str  # what so many random labels would tell of the newest version


@dataclass(frozen=True)
class Report:
    """All of results.json, but for its record of the run."""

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
    months: Months | None = None
