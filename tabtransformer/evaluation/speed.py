"""The `benchmark` command's measurements of speed and memory, and their report."""

import io
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.backbone.learner import HELD_OUT_BATCH_ROWS, Learner
from tabtransformer.backbone.loop import pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.timing import Call, Timer
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import LEVELS, Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.estimators import TabTransformerClassifier
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import ModelSettings, Precision, PretrainSettings
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

SWEEPS = {
    "features": (8, 16, 32, 64),
    "batch": (16, 64, 256, 1024, 4096),
    "width": (16, 32, 64, 128),
    "depth": (1, 3, 6, 12),
    "cardinality": (10, 1_000, 100_000),
}
EPOCH_STEPS, FIT_LABELS = 64, 200
LONG_REPEATS = 5  # of an epoch and of a fit, after one warm-up
HEADER = ("Measurement", "dtype", "Repeats", "Rows", "ms", "Rows/s", "Peak MB", "Parameters")
PLOT = "sweeps.png"
_PLOTTED = {"latency_ms": "Latency, ms", "rows_per_second": "Rows a second", "peak_mb": "Peak MB"}


@dataclass(frozen=True)
class Workload:
    """A generated table and a network to time. Half its features are numbers, half categories."""

    features: int = 16
    batch: int = 256
    width: int = ModelSettings.width
    depth: int = ModelSettings.layers
    cardinality: int = 10

    @cached_property
    def vocabulary(self) -> Vocabulary:
        values = [str(value) for value in range(self.cardinality)]
        cuts = (np.arange(1, LEVELS) / LEVELS).tolist()
        features: list[Feature] = [
            Numeric(f"x{index:03}", "", 0, cuts, [len(values)] * LEVELS)
            if index % 2
            else Categorical(f"x{index:03}", "", len(values), 0, 0, values, [LEVELS] * len(values))
            for index in range(self.features)
        ]
        return Vocabulary(LEVELS * len(values), features, {})

    def frame(self, rows: int) -> pl.DataFrame:
        random = np.random.RandomState(0)
        return pl.DataFrame(
            {
                name: random.rand(rows) if at % 2 else random.randint(self.cardinality, size=rows)
                for at, name in enumerate(self.vocabulary.names)
            }
        )

    def ids(self, rows: int) -> np.ndarray:
        sizes = [len(feature.id_counts) - FIRST_VALUE for feature in self.vocabulary.features]
        return FIRST_VALUE + np.random.RandomState(0).randint(sizes, size=(rows, len(sizes)))

    def learner(self, device: torch.device, precision: Precision) -> Learner:
        settings = PretrainSettings(batch_size=self.batch)
        network = ModelSettings(width=self.width, layers=self.depth)
        model = PretrainingModel(self.vocabulary.specs(network), network, settings, seed=0)
        return Learner(model, settings, 0, device, precision)


@dataclass(frozen=True)
class Measurement:
    """The speed and memory of one operation on one workload."""

    kind: str
    workload: dict[str, int]
    dtype: str
    warm_ups: int
    repeats: int
    rows: int
    latency_ms: float
    rows_per_second: float
    peak_mb: float
    parameters: int

    def cells(self) -> list[str]:
        """Return its row in a table under `HEADER`."""
        counts = self.kind, self.dtype, str(self.repeats), f"{self.rows:,}"
        speed = f"{self.latency_ms:,.2f}", f"{self.rows_per_second:,.0f}"
        return [*counts, *speed, f"{self.peak_mb:,.1f}", f"{self.parameters:,}"]


def measure_basics(timer: Timer, precision: Precision) -> list[Measurement]:
    """Measure the four basic operations on the default workload."""
    log.info("Measuring a forward pass, a training step, an epoch and a full fit.")
    base, long = Workload(), Timer(timer.device, 1, min(timer.repeats, LONG_REPEATS))
    quick = _forward_and_step(base, timer, precision)
    return [*quick, _epoch(base, long, precision), _full_fit(base, long.repeats)]


def measure_sweep(name: str, timer: Timer, precision: Precision) -> list[Measurement]:
    """Measure a forward pass and a training step at each value of one of the workload's fields."""
    log.info("Sweeping %s.", name)
    workloads = [Workload(**{name: value}) for value in SWEEPS[name]]
    return [each for own in workloads for each in _forward_and_step(own, timer, precision)]


def _measure(
    kind: str,
    workload: Workload,
    timer: Timer,
    dtype: torch.dtype,
    rows: int,
    size: int,
    call: Call,
) -> Measurement:
    seconds, peak = timer.median(call), timer.peak_bytes(call)
    how = asdict(workload), str(dtype).removeprefix("torch."), timer.warm_ups, timer.repeats
    return Measurement(kind, *how, rows, 1e3 * seconds, rows / seconds, peak / 1e6, size)


def _forward_and_step(workload: Workload, timer: Timer, precision: Precision) -> list[Measurement]:
    learner = workload.learner(timer.device, precision)
    encoders, ids = learner.model.encoders, torch.tensor(workload.ids(workload.batch))
    ids, how = ids.to(timer.device), (workload, timer, learner.dtype, workload.batch)

    @torch.inference_mode()
    def forward() -> None:
        with learner.autocast():
            encoders(ids)

    first = _measure("forward", *how, _parameters(encoders.eval()), forward)
    encoders.train()
    size = _parameters(learner.model)
    return [first, _measure("training step", *how, size, lambda: learner.step(ids))]


def _parameters(network: torch.nn.Module) -> int:
    return sum(each.numel() for each in network.parameters())


def _epoch(workload: Workload, timer: Timer, precision: Precision) -> Measurement:
    """Measure encoding raw rows, and running the workers' loop over them once."""
    learner = workload.learner(timer.device, precision)
    learner.settings = replace(learner.settings, steps=EPOCH_STEPS)
    rows, size = workload.frame(EPOCH_STEPS * workload.batch), _parameters(learner.model)

    def run() -> None:
        ids, learner.steps_done = frame_ids(rows, workload.vocabulary), 0
        batches = ids.reshape(EPOCH_STEPS, workload.batch, -1)
        pretrain(learner, [batches], ids[:HELD_OUT_BATCH_ROWS], lambda *_: None, lambda _: None)

    return _measure("epoch", workload, timer, learner.dtype, len(rows), size, run)


def _full_fit(workload: Workload, repeats: int) -> Measurement:
    """Measure fine-tuning, which runs on the CPU in fp32 whatever the device."""
    timer = Timer(torch.device("cpu"), 1, repeats)
    encoders = workload.learner(timer.device, "fp32").model.encoders
    estimator = TabTransformerClassifier(Backbone(workload.vocabulary, encoders, "default"))
    rows, size = workload.frame(FIT_LABELS), sum(p.numel() for p in encoders.parameters())
    fit = partial(estimator.fit, rows, (rows.to_series(1) > 0.5).alias("label"))
    return _measure("full fit", workload, timer, torch.float32, len(rows), size, fit)


@dataclass(frozen=True)
class SpeedReport:
    """All the measurements of one `benchmark`, to write as JSON, Markdown and a plot."""

    hardware: str
    software: str
    basics: list[Measurement]
    sweeps: dict[str, list[Measurement]]

    def markdown(self) -> str:
        base, first = Workload(), self.basics[0]
        facts = {
            "Hardware": self.hardware,
            "Software": self.software,
            "Workload": f"{base.features} generated features: half numbers, and half categories "
            f"of {base.cardinality} values. Batches of {base.batch} rows",
            "Config": f"The default recipe: two encoders of width {base.width} and depth "
            f"{base.depth}. A training step is one of pretraining",
            "Timing": f"Medians, after {first.warm_ups} warm-ups (1 for an epoch or a fit)",
            "Memory": "The peak of the tensors that one call allocates",
        }
        parts = ["# Benchmark", table(("", ""), facts.items())]
        parts += [table(HEADER, map(Measurement.cells, self.basics))]
        parts += ["Timings on generated rows say nothing of accuracy.", f"![The sweeps]({PLOT})"]
        for name, sweep in self.sweeps.items():
            rows = [[f"{each.workload[name]:,}", *each.cells()] for each in sweep]
            parts += [f"## By {name}", table((name.title(), *HEADER), rows)]
        return "\n\n".join(parts) + "\n"

    def plot(self) -> bytes:
        figure = Figure(figsize=(1 + 2.6 * len(self.sweeps), 7), layout="constrained")
        grid = figure.subplots(len(_PLOTTED), len(self.sweeps), squeeze=False, sharey="row")
        for row, (key, title) in zip(grid, _PLOTTED.items(), strict=True):
            row[0].set_ylabel(title)
            for axes, (name, sweep) in zip(row, self.sweeps.items(), strict=True):
                for kind in dict.fromkeys(each.kind for each in sweep):
                    points = {m.workload[name]: getattr(m, key) for m in sweep if m.kind == kind}
                    axes.loglog(list(points), list(points.values()), marker="o", label=kind)
                axes.set_xticks(list(points), [f"{value:,}" for value in points])
                axes.set_xticks([], minor=True)
                axes.set_xlabel(name)
                axes.grid(alpha=0.3)
        grid[0, 0].legend()
        figure.savefig(content := io.BytesIO(), format="png", dpi=100)
        return content.getvalue()

    def write(self, folder: str) -> None:
        document = formats.stamp("benchmark") | asdict(self)
        fs.write(f"{folder}/benchmark.json", json.dumps(document, indent=1).encode())
        fs.write(f"{folder}/benchmark.md", self.markdown().encode())
        fs.write(f"{folder}/{PLOT}", self.plot())


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
