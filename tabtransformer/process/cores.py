"""How many cores this process may use."""

import os

import joblib


def local_cores() -> int:
    """Go by its affinity and by its container's quota."""
    return int(joblib.cpu_count())


def keep_to_quota() -> None:
    """Call before torch loads. It would start a thread for each of the host's cores."""
    if hasattr(os, "sched_getaffinity") and local_cores() < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(local_cores()))
