"""A vocabulary with its pretrained encoders."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import safetensors.torch
from sklearn.base import BaseEstimator, TransformerMixin
from threadpoolctl import threadpool_limits
from torch import nn
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.ids import MISSING
from tabtransformer.backbone.runtime import default_settings, in_batches, reproducible_sums
from tabtransformer.cleaning.audit import Audit
from tabtransformer.cleaning.calibration import Restored, calibrated, restoration
from tabtransformer.cleaning.imputation import Imputation, every_value, fillable, in_rows
from tabtransformer.data.arrays import column_names, frame_columns
from tabtransformer.data.filling import filled_frame, frame_of_kind
from tabtransformer.errors import UserError
from tabtransformer.features.counting import tag_of, tagged_in
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import (
    OBJECTIVES,
    Pretrained,
    Weights,
    new_encoders,
    pop_prefixed,
    prefixed,
)
from tabtransformer.related import AsOf
from tabtransformer.scoring.bundle import Bundle, naming_damage
from tabtransformer.scoring.masking import without_ignored
from tabtransformer.scoring.projection import MOST_ROWS, MOST_WIDTH, Projected, fit_projection
from tabtransformer.scoring.related import Related, with_related_columns
from tabtransformer.scoring.seen import Seen
from tabtransformer.storage import formats

CELLS_AT_ONCE = 1 << 20
PROJECTION = "projection."  # the prefix of its stored weights
SEEN = "seen."


class PretrainingRecord(TypedDict, total=False):
    """What the report shows of pretraining. Only a pipeline records curves and predictability."""

    curves: dict[str, list[tuple[int, float]]]  # by loss, its value at each logged step
    predictability: dict[str, dict[str, float]]  # by objective, then by column
    restored: dict[str, Restored]  # by column


@dataclass(repr=False, eq=False)
class Backbone(Pretrained, TransformerMixin, BaseEstimator):
    """A vocabulary with its pretrained encoders, as `load_backbone` returns it.

    It is also a scikit-learn transformer that is fitted already: `transform` is `embed`.

    Example:
        backbone = load_backbone("models:/churn-backbone@champion")
        make_pipeline(backbone, LogisticRegression()).fit(X, y)
    """

    lineage: dict[str, str] = field(default_factory=dict)
    source: str = "memory"  # the registry version or the folder that it was loaded from
    pretraining: PretrainingRecord = field(default_factory=PretrainingRecord)
    projection: Weights = field(default_factory=dict)  # for compact embeddings
    seen: Seen | None = None  # of its table, if a pipeline pretrained it

    def __post_init__(self) -> None:
        self.encoders.eval()

    def __repr__(self) -> str:
        return f"Backbone({self.source}, {self.vocabulary.size} features)"

    @property
    def network(self) -> Encoders:
        return self.encoders

    @property
    def width(self) -> int:
        """The length of a row's embedding."""
        return self.encoders.width

    @property
    def digest(self) -> str:
        """A hash of the vocabulary, the encoders' weights and the objectives' weights."""
        bare = replace(self, projection={}, seen=None)
        content = safetensors.torch.save(bare._to_bundle().weights)
        return formats.digest(hashlib.sha256(content).hexdigest(), self.vocabulary.digest)

    @default_settings()
    def embed(
        self,
        frame: Any,
        *,
        width: int | None = None,
        ignore: Sequence[str] = (),
        related: Related = None,
        as_of: AsOf = None,
    ) -> np.ndarray:
        """Return each row's embedding: every encoder's output for every column, end to end.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            width: Give only so many numbers, at most 256: the scores on the principal directions
                of the unlabeled rows' embeddings.
            ignore: Columns to mask in every row, such as a label. The frame may lack them.
            related: Its related tables, if it has any, by name: each a frame or a path.
            as_of: Only events before this time or number count. Text may name a column.

        Returns:
            A float32 array of (rows, width).

        Example:
            embeddings = backbone.embed(polars.read_parquet("new.parquet"))
        """
        vocabulary = (masked := self.masking(ignore)).vocabulary
        cells = with_related_columns(frame, vocabulary, related, as_of)
        return in_batches(masked.embedder(width), frame_ids(cells, vocabulary))

    def masking(self, ignore: Sequence[str], setting: str = "ignore") -> Self:
        """Return the backbone with these columns masked in every row."""
        if not (names := [ignore] if isinstance(ignore, str) else list(map(str, ignore))):
            return self
        vocabulary = without_ignored(self.vocabulary, self.source, names, setting)
        return replace(self, vocabulary=vocabulary)

    def embedder(self, width: int | None) -> nn.Module:
        """Return the network that gives embeddings of this width, or whole ones."""
        if width is None:
            return self.encoders
        if not (isinstance(width, Integral) and 0 < width <= min(MOST_WIDTH, self.width)):
            raise UserError(f"Give a width from 1 to {min(MOST_WIDTH, self.width)}, not {width!r}.")
        return Projected(self.encoders, self.projection or self._drawn_projection, width)

    @cached_property
    def _drawn_projection(self) -> Weights:
        """For a backbone that stores none, the projection of rows that it draws itself."""
        imputation, features = Imputation(self), self.vocabulary.features
        ids = np.full((MOST_ROWS, len(features)), MISSING)
        ids[:, imputation.model.places] = imputation.drawn_ids(
            ids, imputation.columns, np.arange(MOST_ROWS, dtype=np.uint64)
        )
        return fit_projection(self.encoders, ids)

    def finished(self, ids: np.ndarray, held_out: int) -> Self:
        """Return a newly pretrained backbone with what it learns of a fair sample of its rows.

        The first `held_out` of them took no part in training.
        """
        done = replace(self, projection=fit_projection(self.encoders, ids))
        if "mlm" in self.encoders.members:
            with reproducible_sums(), threadpool_limits(1):
                done.objectives = calibrated(self, ids[:held_out])
                restored = restoration(done, ids[:held_out])
            done.pretraining = self.pretraining | {"restored": restored}
        return done

    @default_settings()
    def impute(
        self,
        frame: Any,
        columns: Sequence[str] = (),
        *,
        related: Related = None,
        as_of: AsOf = None,
    ) -> Any:
        """Return a copy of a frame with its gaps filled, each in its column's own type.

        Gaps stay in free text, and in columns that the backbone lacks.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            columns: The columns to fill. By default, all that the backbone can.
            related, as_of: As in `embed`.

        Returns:
            A frame of the same kind. One of pandas keeps its index.

        Example:
            filled = backbone.impute(polars.read_parquet("new.parquet"))
        """
        if isinstance(frame, pl.LazyFrame):
            return self.impute(frame.collect(), columns, related=related, as_of=as_of).lazy()
        imputation, vocabulary = Imputation(self), self.vocabulary
        ids = frame_ids(with_related_columns(frame, vocabulary, related, as_of), vocabulary)
        names, values, meant = fillable(imputation, columns), defaultdict(list), {}
        for part in np.array_split(ids, ids.size // CELLS_AT_ONCE + 1):
            for name, own in imputation.fill(part, names).items():
                values[name].append(in_rows(own.values, own.rows, len(part)))
        found = {name: whole for name in names if (whole := pl.concat(values[name])).count()}
        possible = {}
        for place, feature in enumerate(vocabulary.features):
            if feature.name in found:
                meant[feature.name] = feature.decode(ids[:, place])
                possible[feature.name] = every_value(feature)
        return filled_frame(frame, found, meant, possible)

    @default_settings()
    def audit(self, frame: Any, *, related: Related = None, as_of: AsOf = None) -> Any:
        """Return for each cell the chance that it is wrong. No row's result depends on another.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            related, as_of: As in `embed`.

        Returns:
            A frame of the same kind, with a column for each of the backbone's. A gap scores 0, and
            so does a column that is not judged, such as free text.

        Example:
            worst = backbone.audit(polars.read_parquet("new.parquet")).max_horizontal()
        """
        audit, vocabulary = Audit(self), self.vocabulary
        joined = with_related_columns(frame, vocabulary, related, as_of)
        ids = frame_ids(cells := frame_columns(joined, vocabulary.columns), vocabulary)
        size = max(CELLS_AT_ONCE // ids.shape[1], 1)
        chances = np.zeros((len(ids), len(audit.columns)), np.float32)
        for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
            chances[rows] = audit.findings(
                ids[rows], {n: own[rows] for n, own in cells.items()}
            ).chances
        scores = dict(zip(audit.columns, chances.T, strict=True))
        order = {name: at for at, name in enumerate(column_names(frame))}
        names = sorted(vocabulary.columns, key=lambda name: order.get(name, len(order)))
        unjudged = np.zeros(len(ids), np.float32)
        return frame_of_kind(frame, pl.DataFrame({n: scores.get(n, unjudged) for n in names}))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Do nothing: a backbone is fitted already."""
        return self

    def transform(self, X: Any, *, related: Related = None, as_of: AsOf = None) -> np.ndarray:
        """Return `embed(X)`."""
        return self.embed(X, related=related, as_of=as_of)

    def fit_transform(self, X: Any, y: Any = None, **related_and_as_of: Any) -> np.ndarray:
        """Return `transform(X)`, since there is nothing to fit."""
        return self.transform(X, **related_and_as_of)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return np.array([f"embedding_{place}" for place in range(self.width)], dtype=object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {}

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        """Return a copy that shares the weights, since nothing changes them."""
        clone = replace(self)
        clone.__dict__.update({k: dict(v) for k, v in vars(self).items() if isinstance(v, dict)})
        return clone

    def untrained(self, seed: int) -> Self:
        """Return the same network with the weights that pretraining starts from."""
        encoders = new_encoders(self.described(), self.vocabulary, seed)
        lineage = tag_of(tagged_in(self.lineage))
        return type(self)(self.vocabulary, encoders, self.recipe, lineage, source="untrained")

    def with_vocabulary(self, vocabulary: Vocabulary) -> Self:
        """Return the same encoders for a vocabulary that has the same tokens."""
        encoders = new_encoders(self.described(), vocabulary)
        encoders.load_state_dict(self.encoders.state_dict())
        return replace(self, vocabulary=vocabulary, encoders=encoders)

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load_backbone` and the commands open.

        Args:
            folder: A local path. It is created if need be.

        Example:
            backbone.save("my-backbone")
        """
        self._to_bundle().write(Path(folder))

    @classmethod
    def load(cls, folder: str | Path, source: str | None = None) -> Self:
        source = source or str(folder)
        with naming_damage(source):
            loaded = cls._from_bundle(Bundle.read(Path(folder), "backbone", source))
        return replace(loaded, source=source)

    def _to_bundle(self) -> Bundle:
        manifest = formats.stamp("backbone") | self.described()
        manifest |= {"lineage": self.lineage, "pretraining": self.pretraining}
        weights = self.encoders.state_dict() | prefixed(OBJECTIVES, self.objectives)
        if self.seen:
            manifest["seen"], arrays = self.seen.stored()
            weights |= prefixed(SEEN, arrays)
        return Bundle(manifest, self.vocabulary, weights | prefixed(PROJECTION, self.projection))

    @classmethod
    @default_settings()
    def _from_bundle(cls, bundle: Bundle) -> Self:
        manifest, vocabulary, weights = bundle.manifest, bundle.vocabulary, dict(bundle.weights)
        encoders, objectives = new_encoders(manifest, vocabulary), pop_prefixed(OBJECTIVES, weights)
        projection = pop_prefixed(PROJECTION, weights)
        arrays = pop_prefixed(SEEN, weights)
        encoders.load_state_dict(weights)
        recorded = {key: manifest[key] for key in ("recipe", "lineage", "pretraining")}
        recorded["seen"] = Seen.from_stored(manifest["seen"], arrays) if arrays else None
        return cls(vocabulary, encoders, objectives=objectives, projection=projection, **recorded)

    def __getstate__(self) -> dict[str, Any]:
        stored = {each.name for each in fields(self)} - {"source"}
        others = {
            name: value
            for name, value in vars(self).items()
            if name not in {*stored, "_drawn_projection"}
        }
        return others | self._to_bundle().pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        loaded = self._from_bundle(Bundle.unpickled(state, "backbone"))
        self.__dict__.update(vars(loaded) | state)
