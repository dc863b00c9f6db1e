"""A label's task and classes, and its values as the numbers that a head learns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, final

import numpy as np
import polars as pl
from scipy.special import bdtr

from tabtransformer.data.values import as_numbers, as_series, as_text
from tabtransformer.errors import UserError, listing, nearest
from tabtransformer.features.kinds.numeric import CODES

WILD_GAP = 10  # a label so many times as far from the median as the next one is wild
LEAST_LABELS = 10
MOST_CLASSES = 100
MOST_NUMBERED_CLASSES = 20  # more distinct whole numbers than this are taken for a quantity
LARGEST_VALUE = 1e100
LEAST_WEIGHT = 1e-12  # as a share of the largest; float32 must hold its inverse

YES, NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
# A class is clearly the rarer if its share is below this, beyond a chance of so much.
RARER_SHARE, RARER_CHANCE = 0.45, 0.01
_TIME_ZEROS = r"^(\d{4}-\d\d-\d\d)(?: 00:00:00|( \d\d:\d\d:\d\d))(?:\.0+)?$"

ClassValue = str | int | float | bool
Task = Literal["binary", "multiclass", "regression"]


@final
@dataclass(frozen=True, eq=False)
class Examples:
    """Encoded rows with their labels. They unpack as `ids, labels`."""

    ids: np.ndarray  # (rows, features)
    labels: np.ndarray  # (rows,): class numbers as integers, or a regression's values as floats
    weights: np.ndarray | None = None  # (rows,), above 0. Without them, each row counts once

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.labels))

    @property
    def is_regression(self) -> bool:
        return self.labels.dtype.kind == "f"

    def take(self, rows: np.ndarray | slice) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.ids[rows], self.labels[rows], weights)

    def weighted(self, factors: np.ndarray | None) -> "Examples":
        """Return the rows with their weights multiplied by these."""
        if factors is None:
            return self
        weights = factors if self.weights is None else factors * self.weights
        weights = weights.clip(min=LEAST_WEIGHT * weights.max(initial=0))
        return replace(self, weights=None if (weights == 1).all() else weights)

    @property
    def relative_weights(self) -> np.ndarray:
        """The weights, scaled to a mean of 1."""
        weights = self.weights
        return (
            np.ones(len(self.labels))
            if self.is_even or weights is None
            else weights / weights.mean()
        )

    @property
    def is_even(self) -> bool:
        """Whether all rows weigh the same."""
        return self.weights is None or not np.ptp(self.weights)

    def mean(self, values: np.ndarray) -> Any:
        """Return the weighted mean of a value per row."""
        return np.average(values, weights=None if self.is_even else self.weights)

    def deviation(self, values: np.ndarray) -> Any:
        """Return the weighted standard deviation of a value per row."""
        return np.sqrt(self.mean(np.square(values - self.mean(values))))


@dataclass(frozen=True)
class Target:
    """The column to predict: its name, its classes, and which of two is the positive one."""

    name: str
    classes: list[ClassValue]  # sorted, in the label's own type; none for a regression
    positive: int | None  # the class that `probability` is of; None unless there are two

    @property
    def task(self) -> Task:
        if not self.classes:
            return "regression"
        return "binary" if len(self.classes) == 2 else "multiclass"

    @classmethod
    def infer(
        cls,
        labels: pl.Series,
        name: str,
        positive: ClassValue | None = None,
        task: Task | None = None,
    ) -> Self:
        """Infer the task from the labels, unless it is given, and find the classes."""
        if task == "regression" or (task is None and is_quantity(labels, name)):
            if positive is not None:
                raise UserError(f"The label {name!r} is a quantity, so it has no positive class.")
            return cls.of_values(labels, name)
        target = cls.of_classes(labels, name, positive)
        if task not in (None, target.task):
            raise UserError(f"data.task is {task}, but {name!r} has {len(target.classes)} classes.")
        return target

    @classmethod
    def of_values(cls, labels: pl.Series, name: str) -> Self:
        target = cls(name, [], None)
        if len(np.unique(target.encode(labels, "the labeled rows")[1])) < 2:
            raise UserError(f"The label {name!r} needs at least two different values.")
        return target

    @classmethod
    def of_classes(
        cls,
        labels: pl.Series,
        name: str,
        positive: ClassValue | None = None,
        as_given: bool = False,
    ) -> Self:
        """Find the classes. Of two, the positive one defaults to `evident_positive`, or the last.

        `as_given` keeps the spaces around text, for code that compares predictions with labels.
        """
        text = as_text(labels, name)
        if not (labels.dtype.is_integer() or labels.dtype.is_float() or labels.dtype == pl.Boolean):
            labels = text if labels.dtype == pl.Duration else labels.cast(pl.String)
            labels = labels if as_given else labels.str.strip_chars()
        found = (
            pl.DataFrame({"text": text, "value": labels})
            .drop_nulls("text")
            .group_by("text")
            .agg(pl.col("value").min(), pl.len())
            .sort("value")
        )
        classes = found["value"].to_list()
        if len(classes) < 2:
            held = f"only the class {classes[0]!r}" if classes else "no values"
            raise UserError(f"The label {name!r} has {held}. At least two classes are needed.")
        if len(classes) > MOST_CLASSES or any(isinstance(c, float) and c % 1 for c in classes):
            raise UserError(
                f"The label {name!r} has {len(classes):,} distinct values, such as "
                f"{classes[1]!r}. Classes are text, booleans or whole numbers, {MOST_CLASSES} at "
                "most. For a continuous one, set `data.task: regression` or use "
                "TabTransformerRegressor."
            )
        spellings = found["text"].str.to_lowercase()
        if len(found) > 2 and len(alike := found["text"].filter(spellings.is_duplicated())):
            raise UserError(
                f"The label {name!r} has the classes {listing(alike)}, which differ only in letter "
                f"case. Spell them alike, or set data.relabel, as in {{{alike[0]!r}: ...}}."
            )
        if positive is None:
            if len(classes) > 2:
                return cls(name, classes, None)
            evident = evident_positive(classes, found["len"].to_numpy())
            return cls(name, classes, 1 if evident is None else evident)
        index = cls(name, classes, None).place_of(positive)
        if index is None or len(classes) > 2:
            raise UserError(
                f"The positive class {positive!r} must be one of exactly two, but the label "
                f"{name!r} has the classes {listing(classes)}."
            )
        return cls(name, classes, index)

    @property
    def positive_class(self) -> ClassValue | None:
        return None if self.positive is None else self.classes[self.positive]

    def require_two_classes(self, what: str) -> None:
        if self.positive is None:
            held = f"has {len(self.classes)} classes" if self.classes else "is a quantity"
            raise UserError(f"{what} needs a label of two classes, but {self.name!r} {held}.")

    def positives_among(self, labels: np.ndarray) -> int | None:
        """Count the positive labels or, with over two classes, those of the rarest class."""
        if not self.classes:
            return None
        counts = np.bincount(labels, minlength=len(self.classes))
        return int(counts.min() if self.positive is None else counts[self.positive])

    def remark_on(self, labels: np.ndarray, source: str) -> str | None:
        """Return a warning if some of a regression's labels lie far beyond all the others."""
        if self.classes or not (is_wild := are_wild(labels)).any():
            return None
        others, wild = labels[~is_wild], labels[is_wild]
        effect = "They are fitted on, and may distort the model. If they are typos, mend them."
        if are_mistakes(labels).any():
            effect = "A lone one or a code is not fitted on. If it is a typo, mend it."
        elif not np.ptp(wild):
            effect = (
                "Unless they are merged as copies of one row, they are fitted on, and may distort "
                "the model. If they are typos, mend them."
            )
        values = ", ".join(f"{value:.12g}" for value in np.unique(wild)[:5])
        return (
            f"In {source}, the label {self.name!r} is {values} in {len(wild):,} of {len(labels):,} "
            f"rows, but from {others.min():.6g} to {others.max():.6g} in all others. {effect}"
        )

    def place_of(self, value: ClassValue) -> int | None:
        """Return a class's number. 1 and "1" are one class, and so are 1 and true."""
        known = as_text(as_series(self.classes), self.name).replace({"false": "0", "true": "1"})
        text = as_text(as_series([value]), self.name).replace({"false": "0", "true": "1"})
        if (place := known.index_of(text.item())) is None:  # a time's text depends on its type
            known, text = (each.str.replace(_TIME_ZEROS, "${1}${2}") for each in (known, text))
            return known.index_of(text.item())
        return place

    def encode(self, labels: pl.Series, source: str) -> tuple[np.ndarray, np.ndarray]:
        """Return which rows have a label, and those rows' class numbers or float values."""
        if not self.classes:
            values = as_numbers(labels, self.name)
            if (np.abs(values) > LARGEST_VALUE).any():
                raise UserError(f"In {source}, {self.name!r} holds an infinite or huge value.")
            return ~np.isnan(values), values[~np.isnan(values)]
        known = as_text(as_series(self.classes), self.name)
        text = as_text(labels, self.name)
        if unknown := sorted(set(text.drop_nulls().unique()) - set(known)):
            raise UserError(
                f"In {source}, {self.name!r} holds {listing(unknown)}, but the labeled rows have "
                f"only {listing(self.classes)}. To read one as another, set data.relabel to a map "
                f"such as {{{unknown[0]!r}: {nearest(unknown[0], known)!r}}}."
            )
        numbers = text.drop_nulls().replace_strict(known, range(len(known)), return_dtype=pl.Int64)
        return text.is_not_null().to_numpy(), numbers.cast(pl.Int64).to_numpy()


def evident_positive(classes: list[ClassValue], counts: np.ndarray) -> int | None:
    """Of two classes, return the one that says yes, or else the clearly rarer one, if any.

    `counts` are the classes' sizes in a random sample of the table.
    """
    says_yes = as_text(as_series(classes), "").str.to_lowercase().is_in(list(YES))
    if says_yes.sum() == 1:
        return int(says_yes[1])
    fewer, rows = int(counts.min()), int(counts.sum())
    is_clear = fewer < RARER_SHARE * rows and 2 * bdtr(fewer, rows, 0.5) < RARER_CHANCE
    return int(counts.argmin()) if is_clear else None


def names_leave_doubt(classes: list[ClassValue]) -> bool:
    """Say whether a user could take either of two classes for the positive one, by their names.

    Beside 2, the class 1 is a code and no yes.
    """
    names = set(as_text(as_series(classes), "").str.to_lowercase())
    is_code = "1" in names and not names & {*NO, "-1"}
    return is_code or len(names & YES) != 1


def is_quantity(labels: pl.Series, name: str) -> bool:
    """Say whether labels are amounts and not classes, also if they are stored as text."""
    numbers = as_text(labels.unique(), name).drop_nulls().unique().cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        return False
    return len(numbers) > MOST_NUMBERED_CLASSES or bool((numbers % 1 != 0).any())


def are_wild(labels: np.ndarray) -> np.ndarray:
    """Return a mask of a regression's extreme outliers: at most a tenth of the labels, or two."""
    if len(labels) < LEAST_LABELS:
        return np.zeros(len(labels), bool)
    distances = np.abs(labels - np.median(labels))
    far = np.sort(distances)[-max(len(labels) // 10, 2) - 1 :]
    gaps = np.flatnonzero((far[1:] > WILD_GAP * far[:-1]) & (far[:-1] > 0))
    return distances > (far[gaps[0]] if len(gaps) else np.inf)


def are_mistakes(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the outliers to leave out of a fit: codes such as 99999, and a lone one.

    Several outliers are a real tail, as of rare claims, and belong in the mean.
    """
    is_wild = are_wild(labels)
    is_code = is_wild & np.isin(labels, CODES)
    return is_wild if (is_wild & ~is_code).sum() == 1 else is_code
