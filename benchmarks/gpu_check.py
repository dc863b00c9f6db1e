"""Run the workers' own loop on a GPU, compare it with the CPU, and print rows a second.

Needs only torch, numpy and safetensors. Where Ray and MLflow are installed, a whole `run` follows.
`--device cpu` rehearses the same checks with no GPU.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product

import numpy as np
import torch
import torch.distributed as dist

from tabtransformer.backbone.checkpoint import Checkpoint
from tabtransformer.backbone.ids import FIRST_VALUE, ColumnSpec
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.loop import Metrics, pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.errors import UserError
from tabtransformer.settings import GpuOption, ModelSettings, Precision, PretrainSettings

CPU = torch.device("cpu")
TITLES: dict[Precision, str] = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16, as on a V100"}
# The largest relative distance from the CPU's fp32: of one gradient, and of the held-out loss.
GRADIENT_TOLERANCE = {"fp32": 0.005, "bf16": 0.1, "fp16": 0.05}
LOSS_TOLERANCE = 0.05
OPTIONS: list[tuple[GpuOption, ...]] = [
    (),
    ("fused_attention",),
    ("overlap",),
    ("cuda_graphs",),
    ("cuda_graphs", "fused_attention"),
]
TIMED_PASSES = 15
CHECK_BATCH_ROWS, HELD_OUT_ROWS, TABLE_ROWS = 128, 512, 50_000


@dataclass(frozen=True)
class Workload:
    """A table whose columns all follow one hidden group, half of them numeric."""

    columns: list[ColumnSpec]
    ids: np.ndarray
    model: ModelSettings
    options: tuple[GpuOption, ...] = ()

    @classmethod
    def generate(cls, width: int, layers: int) -> "Workload":
        random = np.random.RandomState(0)
        hidden = random.randint(8, size=TABLE_ROWS)
        ids, columns = [], []
        for index in range(width):
            values = 1000 if index == 0 else 8 * (1 + index % 5)
            drawn = hidden * (values // 8) + random.randint(values // 8, size=TABLE_ROWS)
            ids.append(FIRST_VALUE + drawn)
            counts = np.bincount(ids[-1])
            own = np.arange(len(counts))
            if index % 2:  # a number: neighbouring ids share a token, and differ by their score
                scores = np.linspace(-2, 2, len(counts), dtype=np.float32)
                columns.append(ColumnSpec(counts, own // 2, scores))
            else:
                columns.append(ColumnSpec(counts, own))
        return cls(columns, np.stack(ids, axis=1).astype(np.int32), ModelSettings(layers=layers))

    def learner(
        self, settings: PretrainSettings, device: torch.device, precision: Precision
    ) -> Learner:
        model = PretrainingModel(self.columns, self.model, settings, seed=0)
        return Learner(model, settings, 0, device, precision, self.options)

    def batches(self, steps: range, rows: int) -> np.ndarray:
        at = np.arange(steps.start * rows, steps.stop * rows) % (TABLE_ROWS - HELD_OUT_ROWS)
        return self.ids[at].reshape(len(steps), rows, -1)

    def train(self, learner: Learner) -> list[Checkpoint]:
        """Run the loop to its end. Returns its checkpoints, by way of their stored form."""
        settings, saved = learner.settings, []
        steps = range(learner.steps_done, settings.steps)
        chunks = (
            self.batches(steps[i : i + 16], settings.batch_size) for i in range(0, len(steps), 16)
        )

        def keep(metrics: Metrics) -> None:
            content = Checkpoint.of(learner, "check", {learner.steps_done: metrics}).to_bytes()
            saved.append(Checkpoint.from_bytes(content, "memory"))

        pretrain(learner, chunks, self.ids[-HELD_OUT_ROWS:], lambda *_: None, keep)
        return saved

    def gradient(self, learner: Learner, checkpoint: Checkpoint) -> torch.Tensor:
        checkpoint.restore(learner)
        learner.backward(torch.tensor(self.ids[:CHECK_BATCH_ROWS], device=learner.device))
        assert learner.parameters.flat.grad is not None
        return learner.parameters.flat.grad.cpu() / learner.scaler.get_scale()


@contextmanager
def host_syncs_forbidden(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@dataclass(frozen=True)
class Reference:
    """An objective's run on the CPU in fp32."""

    settings: PretrainSettings
    halfway: Checkpoint
    gradient: torch.Tensor
    loss: float

    @classmethod
    def run(cls, workload: Workload, settings: PretrainSettings) -> "Reference":
        learner = workload.learner(settings, CPU, "fp32")
        halfway, *_, last = workload.train(learner)
        loss = last.metrics[f"{settings.objective}_held_out_loss"]
        return cls(settings, halfway, workload.gradient(learner, halfway), loss)


def check(
    workload: Workload, reference: Reference, device: torch.device, precision: Precision, rows: int
) -> tuple[str, list[str]]:
    """Return a line of figures, and what failed."""
    settings, failures = reference.settings, []
    key = f"{settings.objective}_held_out_loss"

    gradient = workload.gradient(workload.learner(settings, device, precision), reference.halfway)
    distance = float((gradient - reference.gradient).norm() / reference.gradient.norm())
    if not distance < GRADIENT_TOLERANCE[precision]:
        failures.append("the gradient differs from the CPU's")

    halfway, *_, last = workload.train(workload.learner(settings, device, precision))
    loss = last.metrics[key]
    if not abs(loss / reference.loss - 1) < LOSS_TOLERANCE:
        failures.append("the held-out loss differs from the CPU's")
    if not loss < last.metrics[f"{settings.objective}_frequency_loss"]:
        failures.append("no better than guessing by frequency")

    resumed = workload.learner(settings, device, precision)
    halfway.restore(resumed)
    if not abs(workload.train(resumed)[-1].metrics[key] / loss - 1) < LOSS_TOLERANCE:
        failures.append("a resumed run ends elsewhere")

    timed = workload.learner(replace(settings, batch_size=rows), device, precision)
    rate = workload.train(timed)[-1].metrics["rows_per_second"]  # the first half is the warm-up

    batch = torch.tensor(workload.batches(range(1), rows)[0], device=device)
    try:
        with host_syncs_forbidden(device):
            timed.step(batch)
    except RuntimeError as error:
        failures.append(f"a step waits for the device: {error}")
    return f"{distance:14.1e} {loss:9.4f} {reference.loss:9.4f} {rate:11,.0f}", failures


def layer_rates(workload: Workload, device: torch.device, rows: int) -> dict[str, float]:
    """Time the layers alone, forward and back, beside torch's own of the same shape."""
    settings, learner = workload.model, workload.learner(PretrainSettings(), device, "auto")
    width, ours = settings.width, learner.model.encoders.each()[0]
    layer = torch.nn.TransformerEncoderLayer(
        width, settings.heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True
    )
    theirs = torch.nn.TransformerEncoder(layer, settings.layers, enable_nested_tensor=False).to(
        device
    )
    x = torch.randn(rows, len(workload.columns), width, device=device, requires_grad=True)

    def rate(layers: Callable[[torch.Tensor], torch.Tensor]) -> float:
        seconds = []
        for _ in range(TIMED_PASSES):
            began = time.perf_counter()
            with learner.autocast():
                output = layers(x)
            output.float().square().mean().backward()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds.append(time.perf_counter() - began)
        return rows / float(np.median(seconds))

    return {"ours": rate(ours.contextualise), "torch.nn.TransformerEncoder": rate(theirs)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--columns", type=int, default=16)
    parser.add_argument("--layers", type=int, default=ModelSettings.layers)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=2048, help="of the timed runs")
    parser.add_argument("--run-steps", type=int, default=2000, help="of the whole runs; 0 for none")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. `--device cpu` rehearses without one.")
    device = torch.device("cuda", 0) if on_gpu else CPU

    workload = Workload.generate(options.columns, options.layers)
    base = PretrainSettings(
        steps=options.steps,
        batch_size=CHECK_BATCH_ROWS,
        log_every=options.steps,
        checkpoint_every=options.steps // 2,
    )
    # Before the group exists: NCCL cannot sum the CPU's tensors.
    references = [
        Reference.run(workload, replace(base, objective="mlm")),
        Reference.run(workload, replace(base, objective="rtd")),
    ]
    if on_gpu:
        torch.cuda.set_device(device)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    name = torch.cuda.get_device_name(device) if on_gpu else "CPU (a rehearsal)"
    print(f"{name}, torch {torch.__version__}, a one-rank {backend} group")
    print(f"{options.columns} columns, {options.layers} layers, timed at {options.batch_size} rows")
    print(f"{'':56} {'gradient error':>14} {'held out':>9} {'on CPU':>9} {'rows/s':>11}")
    failed = False
    for reference, precision, chosen in product(references, TITLES, OPTIONS):
        title = " + ".join([f"{reference.settings.objective} {TITLES[precision]}", *chosen])
        if "cuda_graphs" in chosen and not on_gpu:
            continue
        try:
            workload.learner(base, device, precision)
        except UserError:
            print(f"{title:56} skipped: this GPU has no {precision}")
            continue
        its_own = replace(workload, options=chosen)
        figures, failures = check(its_own, reference, device, precision, options.batch_size)
        print(f"{title:56} {figures}  {'FAILED: ' + '; '.join(failures) if failures else 'ok'}")
        failed |= bool(failures)
    dist.destroy_process_group()
    for name, rate in layer_rates(workload, device, options.batch_size).items():
        print(f"The layers alone, {name}: {rate:,.0f} rows/s")
    if options.run_steps and all(map(find_spec, ("ray", "mlflow", "polars"))):
        from benchmarks.gpu_run_check import check_a_run

        failed |= not check_a_run(on_gpu, options.run_steps)
    elif options.run_steps:
        print("No whole run was tried: that needs Ray, MLflow and polars.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
