"""The scikit-learn imputer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.cleaning.imputation import Imputation
from tabtransformer.data.arrays import column_names, covered, frame_columns, keys_of
from tabtransformer.data.names import lacking
from tabtransformer.data.values import ValueType, value_type_of
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning import in_memory
from tabtransformer.registry.loading import load_backbone
from tabtransformer.related import AsOf
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import array_names, as_matrix, named
from tabtransformer.scoring.related import Related
from tabtransformer.settings import ModelSettings, PretrainSettings, output_bins_for, steps_within


@dataclass(repr=False, eq=False)
class TabTransformerImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fills gaps as `backbone.impute` does. It returns a frame or an array, as it was given.

    Gaps stay in free text, in ids, and in a column that was always empty.

    Args:
        backbone: A registry URI, a pulled folder or a loaded backbone. Without one, `fit` pretrains
            its own on `X`, in this process.
        pretrain_steps: How long it does so. By default 3,000, and fewer for a small table.
        categorical: The columns of categories, for that pretraining. Others' roles are inferred.
        numeric: The columns of numbers or times. An array's numbers are so by default.
        ignore: The columns that are neither read nor filled, such as a label.
        random_state: The seed.
        tracking_uri: The MLflow store that holds `backbone`, if that is a registry URI.

    Attributes:
        backbone_: The backbone that it fills with.

    Example:
        >>> rows = {"plan": ["basic", "pro"] * 50, "seats": [1, 5] * 50}
        >>> imputer = TabTransformerImputer(pretrain_steps=60).fit(rows)
        >>> imputer.transform({"plan": ["pro", None], "seats": [None, 1]})
        {'plan': ['pro', 'basic'], 'seats': [5, 1]}
    """

    _parameter_constraints: ClassVar = {
        "backbone": [str, Path, Backbone, None],
        "pretrain_steps": [Interval(Integral, 1, None, closed="left"), None],
        "categorical": ["array-like"],
        "numeric": ["array-like"],
        "ignore": ["array-like"],
        "random_state": ["random_state"],
    }

    backbone: str | Path | Backbone | None = None
    _: KW_ONLY
    pretrain_steps: int | None = None
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    ignore: Sequence[str] = ()
    random_state: int | np.random.RandomState | None = 0
    tracking_uri: str | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "backbone_")

    @default_settings()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Pretrain on the rows, gaps and all, unless there is a backbone.

        Args:
            X: A pandas, polars or Arrow frame. With no backbone, an array will do.
            y: Unused.

        Example:
            imputer = TabTransformerImputer().fit(X)
        """
        self._validate_params()
        if (keys := keys_of(X)) is None or issparse(X):
            self._names = array_names(as_matrix(X, least_rows=2).shape[1])
            self.__dict__.pop("feature_names_in_", None)
        else:
            self._names = [str(key) for key in keys]
            self.feature_names_in_ = np.array(self._names, dtype=object)
        self.n_features_in_ = len(self._names)
        rows = named(X, self._names, type(self).__name__)
        held, ignore = column_names(rows), self._listed(self.ignore)
        if absent := [name for name in ignore if not covered([name], held)]:
            raise UserError(lacking("X", absent, held, "listed in ignore"))
        ignored = covered(ignore, held)
        if (given := self.backbone) is None:
            backbone = self._pretrained(rows, [name for name in held if name not in ignored])
        else:
            backbone = (
                given if isinstance(given, Backbone) else load_backbone(given, self.tracking_uri)
            )
            backbone = backbone.masking([n for n in ignored if n in backbone.vocabulary.columns])
            if keys is None and not set(backbone.vocabulary.columns) <= set(self._names):
                raise UserError("With a backbone, give X as a frame: columns are matched by name.")
            Imputation(backbone)  # refuses one that cannot restore cells
        self.backbone_ = backbone
        return self

    def _listed(self, names: Sequence[str | int]) -> list[str]:
        is_array = not hasattr(self, "feature_names_in_")
        return ["x" * (is_array and isinstance(name, Integral)) + str(name) for name in names]

    def _pretrained(self, rows: Any, names: list[str]) -> Backbone:
        columns = frame_columns(rows, names, "X")
        categorical, numeric = self._listed(self.categorical), self._listed(self.numeric)
        for name in [name for name in names if name not in (*categorical, *numeric)]:
            held = value_type_of(columns[name].type)
            # A constant would be left out, and its gaps in later rows with it.
            is_plain = held not in (ValueType.LIST, ValueType.NESTED)
            is_constant = is_plain and len(columns[name].drop_null().unique()) == 1
            is_quantity = held in (ValueType.NUMBER, ValueType.TIME, ValueType.DURATION)
            if is_quantity and (is_constant or not hasattr(self, "feature_names_in_")):
                numeric.append(name)
            elif is_constant:
                categorical.append(name)
        vocabulary = in_memory.vocabulary_of(columns, "X", categorical=categorical, numeric=numeric)
        state = self.random_state
        seed = state if isinstance(state, Integral) else check_random_state(state).randint(2**31)
        usual, ids = PretrainSettings(), frame_ids(columns, vocabulary)
        steps = self.pretrain_steps or steps_within(usual.steps, len(ids), usual.batch_size)
        settings = PretrainSettings(steps=steps)
        return in_memory.pretrained(
            vocabulary,
            ids,
            "default",
            ModelSettings(output_bins=output_bins_for(len(ids))),
            settings,
            int(seed),
        )

    def transform(self, X: Any, *, related: Related = None, as_of: AsOf = None) -> Any:
        """Return a copy of the rows with their gaps filled.

        Args:
            X: Rows with the columns that `fit` saw.
            related, as_of: As in `backbone.embed`.

        Example:
            filled = imputer.fit(X).transform(new)
        """
        check_is_fitted(self)
        if (rows := named(X, self._names, type(self).__name__)) is X:
            return self.backbone_.impute(X, related=related, as_of=as_of)
        filled = self.backbone_.impute(rows, related=related, as_of=as_of)
        is_array = keys_of(X) is None
        copy = as_matrix(X).copy() if is_array else X.copy()
        copy = copy.astype(object) if is_array and copy.dtype.kind == "U" else copy
        for at, (name, cells) in enumerate(filled.items()):
            if cells is not rows[name] and is_array:
                copy[:, at] = cells
            elif cells is not rows[name]:
                copy[at] = cells
        return copy
