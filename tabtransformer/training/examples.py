"""Encoded rows with their labels."""

from typing import NamedTuple

import numpy as np


class Examples(NamedTuple):
    ids: np.ndarray  # (rows, features)
    labels: np.ndarray  # (rows,): class numbers as integers, or a regression's values as floats

    @property
    def is_regression(self) -> bool:
        return self.labels.dtype.kind == "f"

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.ids[rows], self.labels[rows])
