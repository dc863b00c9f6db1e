"""A label's classes, and the mapping between its values and class numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from tabtransformer.errors import UserError, listing
from tabtransformer.table.reading import as_series
from tabtransformer.table.values import as_text

NO_LABEL = -1
MOST_CLASSES = 100

ClassValue = str | int | float | bool


@dataclass(frozen=True)
class Target:
    name: str
    classes: list[ClassValue]  # sorted, in the label's own type
    positive: int | None  # the class that `probability` is of; None if there are more than two

    @classmethod
    def infer(cls, labels: pl.Series, name: str, positive: ClassValue | None = None) -> Self:
        """Find the classes. Of two, the positive one is by default the rarer."""
        text = as_text(labels, name)
        if not (labels.dtype.is_integer() or labels.dtype.is_float() or labels.dtype == pl.Boolean):
            labels = labels.cast(pl.String).str.strip_chars()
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
                f"{classes[1]!r}. Only classification is supported, into at most {MOST_CLASSES} "
                "classes that are text, booleans or whole numbers."
            )
        if positive is None:
            rarer = int(found["len"][1] <= found["len"][0])
            return cls(name, classes, rarer if len(classes) == 2 else None)
        index = found["text"].index_of(as_text(as_series([positive]), name).item())
        if index is None or len(classes) > 2:
            raise UserError(
                f"The positive class {positive!r} must be one of exactly two, but the label "
                f"{name!r} has the classes {listing(classes)}."
            )
        return cls(name, classes, index)

    def encode(self, labels: pl.Series, source: str) -> np.ndarray:
        """Return each row's class number, or NO_LABEL where it is null or blank."""
        known = as_text(as_series(self.classes), self.name)
        text = as_text(labels, self.name)
        if unknown := sorted(set(text.drop_nulls().unique()) - set(known)):
            raise UserError(
                f"In {source}, {self.name!r} holds {listing(unknown)}, but the labeled rows have "
                f"only {listing(self.classes)}."
            )
        numbers = text.replace_strict(known, range(len(known)), return_dtype=pl.Int64)
        return numbers.fill_null(NO_LABEL).to_numpy()
