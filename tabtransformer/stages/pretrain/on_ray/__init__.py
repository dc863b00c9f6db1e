"""Pretraining's processes on Ray: the driver, the workers and an actor."""
