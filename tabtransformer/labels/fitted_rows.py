"""`FittedRows` is defined in held_out.py."""

from tabtransformer.labels.held_out import FittedRows as FittedRows
