"""Pretraining on a real cluster, broken at seeded moments. See docs/reference/trust.md."""
