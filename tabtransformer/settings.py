"""The settings that shape a result. Defaults are `recipe: default`; `PAPER` holds the differences.

These are plain dataclasses so that training needs no pydantic. `Pipeline` enforces the bounds.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Recipe = Literal["default", "paper"]
Head = Literal["auto", "gp", "linear", "mlp"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
GpuOption = Literal["cuda_graphs", "fused_attention", "overlap"]
MOST_FULL = 48  # tokens that all attend to each other
Threshold = float | dict[str, float]  # a probability, or an aim
Hints = dict[str, Any]  # by column, `up` or `down` or a map of those by value; or all that by class
HINTS = "[What you know beforehand](../guides/give-hints.md), as in `{tenure: down}`"


def as_threshold(given: Any) -> Threshold | None:
    """Validate a probability or an aim such as {recall: 0.8}, and return it with floats.

    None stays None. Anything else raises a ValueError.
    """
    if given is None:
        return None
    with suppress(ValueError, TypeError):
        if not isinstance(given, Mapping):
            if 0 <= float(given) <= 1:
                return float(given)
        elif given.keys() == {"false_positive", "false_negative"}:
            if all(0 < float(cost) < math.inf for cost in given.values()):
                return {error: float(cost) for error, cost in given.items()}
        else:
            ((aim, value),) = given.items()
            if aim in ("recall", "precision", "share") and 0 < float(value) <= 1:
                return {aim: float(value)}
    raise ValueError(
        "give a probability such as 0.3, or one aim: {recall: 0.8}, {precision: 0.7}, "
        f"{{share: 0.05}} or {{false_positive: 1, false_negative: 10}}, not {given!r}"
    )


def as_hints(given: Any, above: tuple[str, ...] = ()) -> Hints | None:
    """Validate hints, and return them with text for keys and with `up` and `down` in lower case.

    No hints give None. The key None, which stands for an empty cell, becomes "". Anything but
    maps that end in a direction raises a ValueError.
    """
    if not above and (given is None or (isinstance(given, Mapping) and not given)):
        return None
    if not (isinstance(given, Mapping) and given):
        what = f"{': '.join(above)} is `up` or `down`" if above else "give a map"
        raise ValueError(
            f"{what}, as in {{tenure: down, plan: {{monthly: up}}}}, not "
            f"{'empty' if given is None else repr(given)}"
        )
    hints: Hints = {}
    for key, said in given.items():
        name = "" if key is None else str(key)
        if name in hints:
            raise ValueError(f"{': '.join((*above, name))} appears twice")
        way = said.strip().lower() if isinstance(said, str) else None
        hints[name] = way if way in ("up", "down") else as_hints(said, (*above, name))
    return hints


def described(default: Any, description: str, **metadata: Any) -> Any:
    """Return a field, with its line in docs/reference/configuration.md.

    `metadata` has pydantic's bounds, such as `ge=1`, and `shapes_result=False` for a setting that
    changes no result.
    """
    return field(default=default, metadata={"description": description, **metadata})


@dataclass(frozen=True)
class VocabularySettings:
    min_count: int = described(5, "Rarer categories share one id", ge=1)
    max_categories: int = described(
        10_000, "Kept per column; at most 1,000,000", ge=1, le=1_000_000
    )
    max_distinct: int = described(
        250_000,
        "A column with more is an id or free text; at most 10,000,000",
        ge=1,
        le=10_000_000,
    )
    text_model: str | None = described(
        None,
        "A [sentence model]("
        "../guides/prepare-data.md#use-text): its name on the hub, or its folder",
    )


@dataclass(frozen=True)
class ModelSettings:
    width: int = described(32, "Of a token", ge=1)
    layers: int = described(3, "Transformer layers", ge=1)
    heads: int = described(8, "Attention heads; they divide the width", ge=1)
    norm: Literal["pre", "post"] = described("pre", "Layer norm before or after a block")
    column_id_width: int = described(0, "The part of a token that identifies its column", ge=0)
    column_id_added: bool = described(False, "Add a whole-width identifier instead")
    numeric_tokens: bool = described(True, "If false, numbers go straight to the head")
    numeric_bins: int = described(16, "Quantile bins of a number's token", ge=1)
    output_bins: int = described(
        48,
        "In which MLM predicts a number: even steps of its normal score. 0 takes the token's",
        ge=0,
        le=1000,
    )
    mask_with: Literal["mask", "missing"] = described("mask", "What MLM shows for a hidden cell")
    attention: Literal["auto", "full", "grouped"] = described(
        "auto",
        f"`auto` is [grouped](method.md#wide-tables) above {MOST_FULL} tokens",
    )

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.column_id_width >= self.width:
            raise ValueError(f"column_id_width must be below width ({self.width})")

    def for_tokens(self, tokens: int) -> Self:
        """Return the settings with `attention: auto` resolved: grouped above MOST_FULL tokens."""
        if self.attention != "auto":
            return self
        return replace(self, attention="grouped" if tokens > MOST_FULL else "full")


@dataclass(frozen=True)
class PretrainSettings:
    objective: Literal["rtd", "mlm", "both"] = described(
        "both", "`both` trains one encoder for each"
    )
    steps: int = described(3000, "Whatever the table's size", ge=1)
    batch_size: int = described(192, "Rows per step, over all workers", ge=1)
    learning_rate: float = described(5e-3, "AdamW's peak rate", gt=0)
    optimizer: Literal["muon", "adamw"] = described(
        "muon", "`muon` orthogonalises AdamW's steps in the layers' matrices"
    )
    schedule: Literal["one_cycle", "constant"] = described(
        "one_cycle", "`one_cycle` rises over 10% of the steps, then falls as a cosine"
    )
    weight_decay: float = described(0.01, "AdamW's", ge=0)
    corruption_rate: float = described(
        0.2, "The share of cells masked or replaced; at most 0.5", gt=0, le=0.5
    )
    corruption: Literal["dynamic", "static"] = described(
        "dynamic", "`static` corrupts a row, and any identical one, alike every time"
    )
    replacement: Literal["frequency", "uniform"] = described(
        "frequency", "How RTD draws from a column's values"
    )
    rtd_head: Literal["per_column", "shared"] = described(
        "per_column", "One classifier per column, or one for all"
    )
    shuffle_rows: int = described(
        262_144, "Rows that the workers hold at once, and shuffle again in each pass", ge=1
    )
    log_every: int = described(125, "In steps", ge=1, shapes_result=False)
    checkpoint_every: int = described(250, "In steps", ge=1, shapes_result=False)

    @property
    def objectives(self) -> tuple[str, ...]:
        return ("mlm", "rtd") if self.objective == "both" else (self.objective,)


MOST_PASSES, LEAST_STEPS = 50, 600  # more passes learn a table by heart
FINE_ROWS = 5000  # fewer cannot fill a number's fine bins


def steps_within(most: float, rows: int, batch_size: int) -> int:
    """Return the steps that a table has use for, up to about `most`."""
    return max(math.ceil(min(most, MOST_PASSES * rows / batch_size) / 100) * 100, LEAST_STEPS)


def output_bins_for(rows: int) -> int:
    return ModelSettings.output_bins if rows >= FINE_ROWS else 0


@dataclass(frozen=True)
class HeadSettings:
    head: Head = described("auto", "`auto` is `gp`, and `mlp` in the paper's recipe")
    C: float = described(0.15, "The `linear` head's inverse penalty, for classes", gt=0)
    learning_rate: float = described(1e-4, "Of the `mlp` head", gt=0)
    patience: int = described(15, "Epochs without gain that stop the `mlp` head", ge=1)
    max_epochs: int = described(200, "Of the `mlp` head", ge=1)
    hints: dict[Any, Any] | None = described(None, HINTS)

    def kind(self, recipe: Recipe) -> str:
        """Return the head to use on a backbone of this recipe."""
        if self.head != "auto":
            return self.head
        return "mlp" if recipe == "paper" else "gp"

    def unused_hints(self, recipe: Recipe) -> str | None:
        """Return a message if there are hints, and the head would take no notice of them."""
        if not self.hints or (head := self.kind(recipe)) == "gp":
            return None
        return f"Only the gp head takes hints, but the head is {head}. Set it to gp, or give none."


@dataclass(frozen=True)
class ComputeSettings:
    workers: int = described(1, "Data-parallel pretraining workers", ge=1)
    gpu: bool = described(False, "One [GPU](../guides/gpu.md) per worker")
    cpus_per_worker: int | None = described(
        None, "Else by the machine's cores; 1 on a cluster", ge=1
    )
    precision: Precision = described("auto", "See [Precision](../guides/gpu.md#precision)")
    max_restarts: int = described(
        3, "In a row, after [faults](../guides/cluster.md#recover-from-faults)", ge=0
    )
    cpus_per_finetune: int = described(1, "Of a submitted fine-tune job", ge=1)
    gpu_options: tuple[GpuOption, ...] = ()

    def __post_init__(self) -> None:
        if self.gpu_options and not self.gpu:
            raise ValueError("gpu_options need gpu: true")
        if {"cuda_graphs", "overlap"} <= set(self.gpu_options):
            raise ValueError(
                "a CUDA graph's backward pass is one launch, so nothing can overlap it"
            )


PAPER: dict[str, dict[str, Any]] = {
    "model": {
        "layers": 6,
        "norm": "post",
        "column_id_width": 4,
        "numeric_tokens": False,
        "output_bins": 0,
        "mask_with": "missing",
        "attention": "full",
    },
    "pretrain": {
        "objective": "rtd",
        "steps": 1500,
        "corruption_rate": 0.3,
        "learning_rate": 1e-3,
        "optimizer": "adamw",
        "schedule": "constant",
        "replacement": "uniform",
    },
}
