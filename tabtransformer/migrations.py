"""All that this release knows of earlier ones, so that what they stored still opens.

Other modules see today's formats alone. tests/stored has a sample of each earlier one.
"""

import ast
import hashlib
import json
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from tabtransformer.errors import UserError
from tabtransformer.settings import ModelSettings, PretrainSettings
from tabtransformer.storage import formats

if TYPE_CHECKING:
    from tabtransformer.data.schema import Column, Table

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=PretrainSettings)

# What was added after release 0.1, each with the value that behaves as before it came.
LATER_SETTINGS = {"model.attention": "full", "model.output_bins": 0, "pretrain.optimizer": "adamw"}
LATER_ESTIMATOR_PARAMETERS = {
    "text": (),
    "text_model": None,
    "base_rate": None,
    "class_weight": None,
    "related": None,
    "as_of": None,
    "hints": None,
}
_LATER_KEYS: dict[formats.Format, dict[str, Any]] = {
    "vocabulary": {"unused": [], "null_values": [], "known_as": {}, "takes_marks": False},
    "model": {"threshold": None, "fitted": None},
}


# Stored documents


def load(text: str | bytes, kind: formats.Format, source: str) -> dict[str, Any]:
    """Parse a vocabulary or a manifest of any release, and return it in today's format."""
    document = _LATER_KEYS.get(kind, {}) | formats.parse(text, kind, source)
    if "model" in document:
        section = {k.removeprefix("model."): v for k, v in LATER_SETTINGS.items() if "model." in k}
        document["model"] = section | document["model"]
    if kind in ("backbone", "model"):
        document.setdefault("checksums", {"vocabulary.json": document["lineage"].get("vocabulary")})
    if kind == "model":
        document.setdefault("probits", document["link"]["classes"] > 1)
    if kind == "model" and "model" in document:
        document.setdefault("recipe", "default" if document["model"]["numeric_tokens"] else "paper")
    return document


def old_threshold_aim(tags: Mapping[str, str], read_params: Callable[[], Mapping[str, str]]) -> Any:
    """Return the threshold or aim of a model version, which release 0.2 logged as a parameter."""
    logged = read_params().get("finetune.threshold") if "threshold" in tags else None
    return ast.literal_eval(logged) if logged else None


# Work directories: the digests under which releases 0.1 and 0.2 kept a run's files


def old_vocabulary_digest(
    table: "Table", settings: Mapping[str, Any], builder_for: Callable[["Table"], Any]
) -> str:
    """Return the name of the vocabulary that an earlier release counted from the same inputs."""
    of_0_2 = without_nested_features(table).columns
    of_0_1 = {name: _with_old_type(column) for name, column in of_0_2.items()}
    for columns in (of_0_1, of_0_2):
        with suppress(UserError):  # that release would have refused this table
            builder = builder_for(replace(table, columns=columns))
            break
    else:
        builder = builder_for(table)
    plan = {
        name: "categories" if how == "text" and name not in builder.listed else how
        for name, how in builder.plan.items()
    }
    roles = plan, sorted(builder.listed), {n: why.reason for n, why in builder.left_out.items()}
    stamp = {"format": "vocabulary", "format_version": 1}
    return formats.digest(stamp, table.fingerprint, roles, settings)


def without_nested_features(table: "Table") -> "Table":
    """Releases 0.1 and 0.2 took a struct as one column, and left it out, as they did a list."""
    from tabtransformer.data.values import ValueType

    columns = table.structs | {
        name: replace(own, value_types={ValueType.NESTED: ""})
        if ValueType.LIST in own.value_types
        else own
        for name, own in table.columns.items()
        if not (own.is_field or name in table.structs)
    }
    return replace(table, columns=columns)


def _with_old_type(column: "Column") -> "Column":
    """Release 0.1 took all but plain numbers and ISO times as text, and no extension type."""
    import pyarrow as pa

    from tabtransformer.data.values import ValueType

    types = column.value_types
    if column.inferred.is_respelled:
        types = {ValueType.TEXT: ""}
    elif any(isinstance(each, pa.BaseExtensionType) for each in column.arrow_types):
        types = {ValueType.NESTED: ""}
    return type(column)(types, column.shard_count, inferred=type(column.inferred)(ValueType.TEXT))


def old_pretraining_digest(
    table: "Table", vocabulary: str, settings: Mapping[str, Any], parent: str | None
) -> str:
    """Return the name of the checkpoints that an earlier release wrote from the same inputs."""
    counted = {key: value for key, value in settings.items() if LATER_SETTINGS.get(key) != value}
    parents = [parent] if parent else []
    return formats.digest("pretrain", table.fingerprint, vocabulary, counted, *parents)


def earlier_defaults(
    model: ModelSettings, pretrain: Settings
) -> list[tuple[ModelSettings, Settings]]:
    """Return what a pipeline with these settings may have meant to releases 0.1 and 0.2."""
    if (model.output_bins, pretrain.optimizer) != (ModelSettings.output_bins, "muon"):
        return []  # it names settings that they lacked, or has the paper's recipe
    model, same = replace(model, output_bins=0), replace(pretrain, optimizer="adamw")
    is_default = pretrain.corruption_rate == PretrainSettings.corruption_rate
    return [(model, own) for own in (same, *[replace(same, corruption_rate=0.5)] * is_default)]


def old_backbone_digest(encoders: Any, vocabulary: str) -> str:
    """Return the `parent` of `old_pretraining_digest`, which left out the objectives' weights."""
    import safetensors.torch

    weights = safetensors.torch.save(encoders.state_dict())
    return formats.digest(hashlib.sha256(weights).hexdigest(), vocabulary)


def old_checkpoint(checkpoint: Any, steps: int, inputs: str) -> Any:
    """Return an old run's checkpoint under today's digest; None if that run is to be redone."""
    if checkpoint.step == steps:
        log.info(
            "An earlier release finished this pretraining on runs of neighbouring rows. It is "
            "redone on rows from the whole table, and the earlier backbone stays usable."
        )
        return None
    log.info(
        "An earlier release took the first %d steps on runs of neighbouring rows. The rest take "
        "rows from the whole table. Another seed starts over.",
        checkpoint.step,
    )
    return replace(checkpoint, inputs=inputs)


# Pickles


def pickled_files(state: dict[str, Any], kind: formats.Format) -> dict[str, bytes]:
    """Take the files of a backbone or a model out of its pickled state, and leave the rest.

    Release 0.1 pickled the network's own objects. They arrive as stand-ins that only hold data.
    """
    import safetensors.torch

    if "stored_files" in state:
        return dict(state.pop("stored_files"))
    if kind == "backbone":
        state.pop("_sklearn_version", None)
        encoders = state.pop("encoders")
        heads = {f"objectives.{name}": value for name, value in state.pop("objectives").items()}
        weights = encoders.state_dict() | heads
        manifest = {key: state.pop(key) for key in ("recipe", "pretraining")}
    else:
        network = state.pop("network")
        encoders, weights = network.encoders, network.state_dict()
        manifest = {key: vars(state.pop(key)) for key in ("target", "link")}
        manifest["head"] = network.head_kind
    manifest |= {"model": vars(encoders.settings), "encoders": list(encoders.members)}
    manifest |= {"format": kind, "format_version": 1, "lineage": state.pop("lineage")}
    vocabulary = vars(state.pop("vocabulary")) | {"format": "vocabulary", "format_version": 1}
    vocabulary["features"] = [
        {key: value for key, value in vars(each).items() if key != "ids" and value is not None}
        | {"role": type(each).__name__.lower()}
        for each in vocabulary["features"]
    ]
    return {
        "manifest.json": json.dumps(manifest).encode(),
        "vocabulary.json": json.dumps(vocabulary).encode(),
        "weights.safetensors": safetensors.torch.save(weights),
    }


# The modules that pickles and registered models name, and that are gone: each with its successor,
# or with the base class of the stand-ins for its classes. The other four that pickles name,
# finetuning.estimators, scoring.backbone, scoring.model and settings, must stay where they are.
_LAYERS, _DATA = "torch.nn:Module", "builtins:object"
_ALIASES = {
    "registry.pyfunc": "tabtransformer.registry.serving",
    **dict.fromkeys(("model", "model.columns", "model.embedding", "model.encoder"), _LAYERS),
    **dict.fromkeys(("model.gp_head", "model.heads"), _LAYERS),
    **dict.fromkeys(("ids", "scoring.link", "table", "table.target", "table.vocabulary"), _DATA),
}


class _AliasImporter:
    """Serves `_ALIASES` to `import`. A successor is imported when one of its names is asked for."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, inner = name.partition(".")
        if package != __package__ or inner not in _ALIASES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home, _, base = _ALIASES[module.__name__.partition(".")[2]].partition(":")

        def find(name: str) -> Any:
            if name.startswith("__") or (base and not name[0].isupper()):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            found = getattr(import_module(home), base or name)
            return type(name, (found,), {}) if base else found

        vars(module)["__getattr__"] = find


def serve_old_modules() -> None:
    """Let `import` find the modules that stored things name."""
    sys.meta_path.append(_AliasImporter())
