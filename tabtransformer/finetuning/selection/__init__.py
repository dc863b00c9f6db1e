"""Choosing which rows to label. docs/labelling.md explains the method."""
