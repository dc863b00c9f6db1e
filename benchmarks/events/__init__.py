"""Accuracy on six sets of events. See README.md in this folder."""
