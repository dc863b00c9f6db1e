"""Metrics, baselines, and the comparison of a model with them."""
