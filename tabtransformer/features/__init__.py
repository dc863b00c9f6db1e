"""The kinds of column, and the vocabulary that turns their cells into ids. Needs no torch."""
