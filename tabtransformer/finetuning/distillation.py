"""The earlier home of `distil`."""

from tabtransformer.heads.student import STEPS, TAUGHT_ROWS
from tabtransformer.scoring.export import Agreement, distil

__all__ = ["STEPS", "TAUGHT_ROWS", "Agreement", "distil"]
