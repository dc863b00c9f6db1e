"""Backbones and models that take raw rows, and their stored form. Needs no MLflow, no Ray."""
