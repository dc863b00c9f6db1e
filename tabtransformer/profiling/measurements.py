"""The four measurements, kept apart, and the sweeps."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import torch

from tabtransformer.finetuning.estimators import TabTransformerClassifier
from tabtransformer.profiling.timing import Call, Timer
from tabtransformer.profiling.workload import Workload
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import Precision
from tabtransformer.training.learner import HELD_OUT_BATCH_ROWS
from tabtransformer.training.loop import pretrain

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


@dataclass(frozen=True)
class Measurement:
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


@dataclass(frozen=True)
class Protocol:
    timer: Timer
    precision: Precision

    def _measure(
        self, kind: str, workload: Workload, dtype: torch.dtype, rows: int, size: int, call: Call
    ) -> Measurement:
        timer = self.timer
        seconds, peak = timer.median(call), timer.peak_bytes(call)
        how = asdict(workload), str(dtype).removeprefix("torch."), timer.warm_ups, timer.repeats
        return Measurement(kind, *how, rows, 1e3 * seconds, rows / seconds, peak / 1e6, size)

    def _for_long_calls(self, device: torch.device) -> "Protocol":
        return replace(self, timer=Timer(device, 1, min(self.timer.repeats, LONG_REPEATS)))

    def forward_and_step(self, workload: Workload) -> Iterator[Measurement]:
        device = self.timer.device
        learner = workload.learner(device, self.precision)
        encoders, ids = (
            learner.model.encoders,
            torch.tensor(workload.ids(workload.batch)).to(device),
        )

        @torch.inference_mode()
        def forward() -> None:
            with learner.autocast():
                encoders(ids)

        how = workload, learner.dtype, workload.batch
        size = sum(parameter.numel() for parameter in encoders.eval().parameters())
        yield self._measure("forward", *how, size, forward)
        encoders.train()
        yield self._measure(
            "training step", *how, len(learner.parameters.flat), lambda: learner.step(ids)
        )

    def epoch(self, workload: Workload) -> Measurement:
        """Encode raw rows, and run the workers' loop over them once."""
        learner = workload.learner(self.timer.device, self.precision)
        learner.settings = replace(learner.settings, steps=EPOCH_STEPS)
        rows = workload.frame(EPOCH_STEPS * workload.batch)

        def run() -> None:
            ids, learner.steps_done = workload.vocabulary.encode_frame(rows), 0
            batches = ids.reshape(EPOCH_STEPS, workload.batch, -1)
            pretrain(learner, [batches], ids[:HELD_OUT_BATCH_ROWS], lambda *_: None, lambda _: None)

        size = len(learner.parameters.flat)
        protocol = self._for_long_calls(self.timer.device)
        return protocol._measure("epoch", workload, learner.dtype, len(rows), size, run)

    def full_fit(self, workload: Workload) -> Measurement:
        """Fine-tuning runs on the CPU in fp32, whatever the device."""
        cpu = torch.device("cpu")
        encoders = workload.learner(cpu, "fp32").model.encoders
        estimator = TabTransformerClassifier(Backbone(workload.vocabulary, encoders, "default"))
        rows, size = workload.frame(FIT_LABELS), sum(p.numel() for p in encoders.parameters())
        labels = (rows.to_series(1) > 0.5).alias("label")
        return self._for_long_calls(cpu)._measure(
            "full fit",
            workload,
            torch.float32,
            len(rows),
            size,
            lambda: estimator.fit(rows, labels),
        )

    def basics(self) -> list[Measurement]:
        log.info("Measuring a forward pass, a training step, an epoch and a full fit.")
        base = Workload()
        return [*self.forward_and_step(base), self.epoch(base), self.full_fit(base)]

    def sweep(self, name: str) -> list[Measurement]:
        log.info("Sweeping %s.", name)
        workloads = [Workload(**{name: value}) for value in SWEEPS[name]]
        return [each for workload in workloads for each in self.forward_and_step(workload)]
