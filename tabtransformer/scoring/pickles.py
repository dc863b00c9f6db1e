"""Backbones and models inside users' pickles, as from `joblib.dump`.

A pickle holds the files of the stored format, so it names no class inside the network.

Release 0.1 pickled the objects themselves. The classes that it named must stay importable where
they were, and tests/stored has such pickles. They only carry data: it is read into a bundle here,
and the network is built anew.
"""

from typing import Any

from tabtransformer.scoring.bundle import Bundle
from tabtransformer.storage import formats

_FILES = "stored_files"


def state_of(bundle: Bundle) -> dict[str, Any]:
    return {_FILES: bundle.to_files()}


def pop_bundle(state: dict[str, Any], kind: formats.Format) -> Bundle:
    """Take the bundle out of a pickle's state, and leave the object's other attributes."""
    if _FILES in state:
        return Bundle.from_files(state.pop(_FILES).__getitem__, kind, "The pickle")
    if kind == "backbone":
        state.pop("_sklearn_version", None)
        encoders = state.pop("encoders")
        heads = {f"objectives.{name}": value for name, value in state.pop("objectives").items()}
        weights = encoders.state_dict() | heads
        manifest = {"recipe": state.pop("recipe"), "pretraining": state.pop("pretraining")}
    else:
        network = state.pop("network")
        encoders, weights = network.encoders, network.state_dict()
        manifest = {key: vars(state.pop(key)) for key in ("target", "link")}
        manifest["head"] = network.head_kind
    manifest |= {
        "format": kind,
        "format_version": 1,
        "model": vars(encoders.settings),
        "encoders": list(encoders.members),
        "lineage": state.pop("lineage"),
    }
    return Bundle(manifest, state.pop("vocabulary"), weights)
