"""A fine-tuned model: all that it takes to score raw rows."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.sparse import issparse

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.data.arrays import column_names, frame_columns, frame_like, keys_of
from tabtransformer.data.values import Columns
from tabtransformer.errors import UserError, listing
from tabtransformer.features.drift import far_cells
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads import head_named
from tabtransformer.heads.base import Bounds, Head, Link, pop_prefixed, prefixed
from tabtransformer.heads.hint_sum import HintSum
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.target import ClassValue, Target
from tabtransformer.related import AsOf
from tabtransformer.scoring.bundle import Bundle, naming_damage
from tabtransformer.scoring.explanations import Explainer
from tabtransformer.scoring.later_rows import StandIn
from tabtransformer.scoring.related import Related, with_related_columns
from tabtransformer.storage import formats

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone

HINT_SCORE = "hint_score"  # the output of a model that has no probabilities
_FITTED = "fitted."  # the prefix of the stored tensors of `FittedRows`
_LABELED_IDS = "uncertainty.labeled"  # the only trace of its rows in a model without `fitted`


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A fine-tuned model, as `load_model` returns it and as an estimator's `model_`.

    One that an estimator fitted on an array takes such an array wherever it takes a frame.
    In place of a related table, a frame may hold each row's events as a list of objects under the
    table's name.

    Example:
        model = load_model("models:/churn-500/latest")
        model.predict_proba(polars.read_parquet("new.parquet"))
    """

    vocabulary: Vocabulary
    network: Head
    target: Target
    link: Link
    lineage: dict[str, str]
    threshold: float | None = None  # from this probability on, the positive class is predicted
    fitted: FittedRows = field(default_factory=FittedRows)
    # If it was fitted on columns that have only numbers, as an array's do: their names, in order.
    array_columns: Sequence[str] = ()
    stand_in: StandIn | None = None  # for rows that are later than the fitted ones

    def __post_init__(self) -> None:
        self.network.eval()

    def __repr__(self) -> str:
        label = f"{self.target.task} of {self.target.name!r}"
        return f"Model({label}, backbone={self.lineage.get('backbone')})"

    @property
    def backbone(self) -> "Backbone":
        """The backbone that it was fitted on, with the encoders as the `mlp` head tuned them."""
        from tabtransformer.scoring.backbone import Backbone

        own = self.network.pretrained()
        return Backbone(self.vocabulary, own.encoders, own.recipe, objectives=dict(own.objectives))

    @property
    def digest(self) -> str:
        """A hash of all that is stored of the model."""
        return self._to_bundle().digest

    @property
    def classes_(self) -> np.ndarray:
        """The label's classes, sorted, in its own type. Empty for a regression."""
        classes = self.target.classes
        is_huge = any(isinstance(each, int) and each >= 2**63 for each in classes)
        return np.array(classes, np.uint64 if is_huge else None)  # or they would become floats

    @property
    def only_ranks(self) -> bool:
        """Whether it comes from hints alone with no base rate, and so has no probabilities."""
        return isinstance(self.network, HintSum) and self.network.only_ranks

    def _refuse_if_only_ranks(self) -> None:
        if self.only_ranks:
            raise UserError(
                "This model comes from hints alone. It ranks rows, but has no probabilities and "
                f"predicts no class. Sort by `{HINT_SCORE}`, which is `decision_function` in "
                "Python, or fine-tune again with finetune.base_rate."
            )

    @default_settings()
    def decision_function(
        self, frame: Any, *, related: Related = None, as_of: AsOf = None
    ) -> np.ndarray:
        """Return a score that ranks rows by the positive one of two classes.

        It is that class's log odds or, for a model with no probabilities, the sum of its hints.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            related: Its related tables, if it has any, by name: each a frame or a path.
            as_of: Only events before this time or number count. Text may name a column.

        Returns:
            An array of (rows,).

        Example:
            likeliest_first = new[(-model.decision_function(new)).argsort()]
        """
        self.target.require_two_classes("decision_function")
        frame = with_related_columns(self._named(frame), self.vocabulary, related, as_of)
        return self._scores(frame_ids(frame, self.vocabulary))

    def _scores(self, ids: np.ndarray) -> np.ndarray:
        return self.link.scores(self.network, self._as_scored(ids), self.target.positive or 0)

    @default_settings()
    def predict_proba(
        self, frame: Any, *, related: Related = None, as_of: AsOf = None
    ) -> np.ndarray:
        """Return each row's probability of each class.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            related: Its related tables, if it has any, by name: each a frame or a path.
            as_of: Only events before this time or number count. Text may name a column.

        Returns:
            An array of (rows, classes), in the order of `classes_`.

        Example:
            chances = dict(zip(model.classes_, model.predict_proba(new).T))
        """
        if not self.target.classes:
            raise UserError("A regression has no probabilities. Call predict.")
        self._refuse_if_only_ranks()
        frame = with_related_columns(self._named(frame), self.vocabulary, related, as_of)
        return self.predict_encoded(frame_ids(frame, self.vocabulary))

    @default_settings()
    def predict(self, frame: Any, *, related: Related = None, as_of: AsOf = None) -> np.ndarray:
        """Return each row's class or, for a regression, its expected value.

        The class is the most probable one, unless the model has a `threshold`.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            related: Its related tables, if it has any, by name: each a frame or a path.
            as_of: Only events before this time or number count. Text may name a column.

        Returns:
            An array of (rows,), in the label's own values.

        Example:
            leaving = new.filter(model.predict(new) == "yes")
        """
        self._refuse_if_only_ranks()
        frame = with_related_columns(self._named(frame), self.vocabulary, related, as_of)
        predicted = self.predict_encoded(frame_ids(frame, self.vocabulary))
        return self.classes_[self.decide(predicted)] if self.target.classes else predicted

    def _named(self, frame: Any) -> Any:
        return named(frame, self.array_columns, "the model") if self.array_columns else frame

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the number of each row's predicted class, given its probabilities."""
        if self.threshold is None or (positive := self.target.positive) is None:
            return probabilities.argmax(axis=1)
        return np.where(probabilities[:, positive] >= self.threshold, positive, 1 - positive)

    def with_threshold(self, threshold: float) -> Self:
        """Return the model, predicting the positive class from this probability on."""
        self.target.require_two_classes("A threshold")
        self._refuse_if_only_ranks()
        if not 0 <= threshold <= 1:
            raise UserError(f"A threshold is a probability, from 0 to 1, not {threshold:g}.")
        return replace(self, threshold=threshold)

    @default_settings()
    def predict_interval(
        self, frame: Any, level: float = 0.9, *, related: Related = None, as_of: AsOf = None
    ) -> np.ndarray:
        """Bound each row's value, or its probability. Only the `gp` head can.

        The probability is the positive class's or, with over two classes, the predicted one's.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            level: How likely the truth is to lie within the bounds.
            related: Its related tables, if it has any, by name: each a frame or a path.
            as_of: Only events before this time or number count. Text may name a column.

        Returns:
            An array of (rows, 2): the lower and the upper bound.

        Example:
            low, high = model.predict_interval(new).T
        """
        frame = with_related_columns(self._named(frame), self.vocabulary, related, as_of)
        ids, vocabulary = frame_ids(frame, self.vocabulary), self.vocabulary
        numbers = [name for name, role in vocabulary.roles.items() if role == "numeric"]
        cells = frame_columns(frame, [name for name in numbers if name in vocabulary.columns])
        return self.interval_encoded(ids, level, cells)

    def interval_encoded(self, ids: np.ndarray, level: float, cells: Columns) -> np.ndarray:
        """Return `predict_interval` for ids. Their raw `cells` show which values lie far out."""
        if not 0 < level < 1:
            raise UserError(f"An interval's level lies between 0 and 1, as 0.9 does, not {level}.")
        intervals, bounds, ids = self._intervals, np.zeros((len(ids), 2)), self._as_scored(ids)
        far = list(far_cells(self.vocabulary, cells)) if cells and len(ids) else []
        for number, rows in self._by_class(ids).items():
            bounds[rows] = intervals(ids[rows], number, level, [each.among(rows) for each in far])
        return bounds

    @cached_property
    def _intervals(self) -> Bounds:
        return self.network.intervals(self.link)

    def _by_class(self, ids: np.ndarray) -> dict[int, np.ndarray]:
        """Group the rows by the class to bound or explain: the positive, or the predicted one."""
        if self.target.task != "multiclass":
            return {self.target.positive or 0: np.arange(len(ids))}
        numbers = self.decide(self.predict_encoded(ids))
        return {n: np.flatnonzero(numbers == n) for n in np.unique(numbers).tolist()}

    @default_settings()
    def explain(
        self,
        frame: Any,
        of_class: ClassValue | None = None,
        *,
        related: Related = None,
        as_of: AsOf = None,
    ) -> Any:
        """Return how much each cell adds to its row's score.

        With `base_value`, a row's contributions add up to the log odds of the positive class or,
        for a regression, to the predicted value.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            of_class: The class whose log odds to explain. Over two classes need one.
            related: Its related tables, if it has any, by name: each a frame or a path.
            as_of: Only events before this time or number count. Text may name a column.

        Returns:
            A frame with the same rows and columns: pandas for pandas, and else polars. A column
            that the model does not use contributes 0. Those that related tables add come last.

        Example:
            log_odds = model.base_value + model.explain(new).sum_horizontal()
        """
        explainer = self.explainer(self._number_of(of_class))
        frame, given = self._named(frame), frame
        cells = with_related_columns(frame, self.vocabulary, related, as_of)
        parts = explainer.contributions(self._as_scored(frame_ids(cells, self.vocabulary)))
        columns = {name: np.zeros(len(parts)) for name in column_names(frame)}
        columns |= dict(zip(self.vocabulary.columns, parts.T, strict=True))
        if frame is not given and (keys := keys_of(given)):  # numbered columns keep their numbers
            columns = dict(zip(map(str, keys), columns.values(), strict=True))
        return frame_like(given, pl.DataFrame(columns))

    @property
    @default_settings()
    def base_value(self) -> Any:
        """The score that `explain` starts from. Over two classes, a dict has one for each."""
        if self.target.task == "multiclass":
            return {c: self.explainer(n).base_value for n, c in enumerate(self.target.classes)}
        return self.explainer(self._number_of(None)).base_value

    def _number_of(self, of_class: ClassValue | None) -> int:
        target = self.target
        if of_class is None and target.task != "multiclass":
            return target.positive or 0
        if not target.classes:
            raise UserError("A regression has no class to explain. Leave out of_class.")
        if of_class is None or (number := target.place_of(of_class)) is None:
            raise UserError(
                f"Name the class to explain: of_class is one of {listing(target.classes)}."
            )
        return number

    @cached_property
    def explainer(self) -> Callable[[int], Explainer]:
        """The explainer of each class, by its number. A regression's is number 0."""
        return cache(partial(Explainer, self.vocabulary, self.network, self.link))

    @default_settings()
    def explain_encoded(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, columns) contributions; over two classes, to each row's predicted one."""
        parts = np.zeros((len(ids), len(self.vocabulary.columns)))
        for number, rows in self._by_class(ids).items():
            parts[rows] = self.explainer(number).contributions(self._as_scored(ids[rows]))
        return parts

    def predict_encoded(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, classes) probabilities, or (rows,) values.

        Those of a model that `only_ranks` have the right order, and mean nothing else.
        """
        return self.link.predict(self.network, self._as_scored(ids))

    def _as_scored(self, ids: np.ndarray) -> np.ndarray:
        return self.stand_in(ids) if self.stand_in else ids

    @default_settings()
    def output_table(self, ids: np.ndarray) -> pa.Table:
        """Return what `predict` and MLflow give for encoded rows."""
        if self.only_ranks:
            return pa.table({HINT_SCORE: self._scores(ids)})
        predicted, classes = self.predict_encoded(ids), self.target.classes
        if not classes:
            return pa.table({"prediction": predicted})
        columns = {"prediction": pa.array(classes).take(self.decide(predicted))}
        if self.target.positive is not None:
            columns["probability"] = predicted[:, self.target.positive]
        else:
            columns |= {f"probability_{c}": predicted[:, i] for i, c in enumerate(classes)}
        return pa.table(columns)

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load_model`, `predict` and `export` open.

        Args:
            folder: A local path. It is created if need be.

        Example:
            classifier.model_.save("my-model")
        """
        self._to_bundle().write(Path(folder))

    @classmethod
    def load(cls, folder: str | Path, source: str | None = None) -> Self:
        source = source or str(folder)
        with naming_damage(source):
            return cls._from_bundle(Bundle.read(Path(folder), "model", source))

    def _to_bundle(self) -> Bundle:
        (of_head, weights), (fitted, hashes) = self.network.stored(), self.fitted.stored()
        manifest = formats.stamp("model") | of_head
        manifest |= {
            "head": self.network.name,
            "target": asdict(self.target),
            "link": asdict(self.link),
            "threshold": self.threshold,
            "lineage": self.lineage,
            "fitted": fitted,
        }
        if self.array_columns:
            manifest["array_columns"] = list(self.array_columns)
        if self.stand_in:
            manifest["stand_in"] = asdict(self.stand_in)
        return Bundle(manifest, self.vocabulary, weights | prefixed(_FITTED, hashes))

    @classmethod
    @default_settings()
    def _from_bundle(cls, bundle: Bundle) -> Self:
        manifest, vocabulary, weights = bundle.manifest, bundle.vocabulary, dict(bundle.weights)
        fitted = FittedRows.from_stored(manifest["fitted"] or {}, pop_prefixed(_FITTED, weights))
        if manifest["fitted"] is None and _LABELED_IDS in weights:
            fitted = FittedRows.of(vocabulary, weights[_LABELED_IDS].numpy())
        head = head_named(manifest["head"]).load(manifest, vocabulary, weights)
        target, link = Target(**manifest["target"]), Link(**manifest["link"])
        lineage, threshold = manifest["lineage"], manifest["threshold"]
        array_columns = manifest.get("array_columns", ())
        stand_in = StandIn(**manifest["stand_in"]) if "stand_in" in manifest else None
        own = lineage, threshold, fitted, array_columns, stand_in
        return cls(vocabulary, head, target, link, *own)

    def __getstate__(self) -> dict[str, Any]:
        return self._to_bundle().pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(self._from_bundle(Bundle.unpickled(state, "model"))))


def array_names(width: int) -> list[str]:
    return [f"x{place}" for place in range(width)]


def as_matrix(rows: Any, least_rows: int = 0) -> np.ndarray:
    """Return rows with no column names as an array of two dimensions."""
    from sklearn.utils.validation import check_array

    if isinstance(rows, list) and any(isinstance(cell, str) for cell in np.ravel(rows[:1])):
        rows = np.array(rows, dtype=object)  # or None would become the text "None"
    return check_array(rows, dtype=None, ensure_all_finite=False, ensure_min_samples=least_rows)


def named(rows: Any, names: Sequence[str], taker: str) -> Any:
    """Return an array's columns under these names, and a frame as it is.

    `pandas.DataFrame(array)` stands for its array, if the names are those of an array's columns.
    """
    if (keys := keys_of(rows)) is None or issparse(rows):  # a sparse matrix may be a dict
        columns = list(as_matrix(rows).T)
    elif list(names) == array_names(len(names)) and [f"x{k}" for k in keys] == array_names(
        len(keys)
    ):
        columns = [rows[key] for key in keys]
    else:
        return rows
    if len(columns) != len(names):
        raise UserError(
            f"X has {len(columns)} features, but {taker} is expecting {len(names)} features "
            "as input."
        )
    return dict(zip(names, columns, strict=True))
