"""The command that measures speed."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tabtransformer.cli.answer import answer
from tabtransformer.cli.arguments import Overrides
from tabtransformer.cli.display import print_table
from tabtransformer.errors import REPORTED, UserError, listing, suggestion
from tabtransformer.settings import Precision

if TYPE_CHECKING:
    from tabtransformer.pipeline.config import Pipeline


def benchmark(
    file: Annotated[
        Path | None, typer.Argument(metavar="[PIPELINE.yaml]", show_default=False)
    ] = None,
    overrides: Overrides = None,
    output: Annotated[
        str | None, typer.Option(help="A folder. Default: runs/benchmark; none for an estimate.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(help="Only this: features, batch, width, depth or cardinality."),
    ] = None,
    device: Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="Default: cpu.")] = None,
    precision: Annotated[Precision | None, typer.Option(help="Default: auto.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: 1.")] = None,
    warm_ups: Annotated[int, typer.Option(min=0)] = 10,
    repeats: Annotated[int, typer.Option(min=1)] = 50,
) -> None:
    """Measure speed and memory on this machine, or estimate a pipeline's pretraining time."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler would announce each use
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # and warn of memory from before it
    if file is not None:
        if sweep or device or precision or threads:
            raise UserError(
                "An estimate takes its device, precision and threads from the pipeline, and has no "
                "sweeps. Override compute.gpu, compute.precision or compute.cpus_per_worker "
                "instead."
            )
        from tabtransformer.pipeline.config_file import load_pipeline

        return _estimate(load_pipeline(file, overrides or ()), output, warm_ups, repeats)
    import torch

    from tabtransformer.backbone import timing
    from tabtransformer.evaluation import speed
    from tabtransformer.storage import fs

    output, precision = output or "runs/benchmark", precision or "auto"
    for name in set(sweep or ()) - speed.SWEEPS.keys():
        raise UserError(f"There is no sweep {name!r}.{suggestion(name, speed.SWEEPS)}")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} sees no GPU.")
    _refuse_others_files(output, "benchmark.json", "benchmark.md", speed.PLOT)
    fs.write(probe := f"{output}/.writable", b"")
    fs.delete(probe)
    torch.set_num_threads(threads or 1)
    timer = timing.Timer(torch.device(device or "cpu"), warm_ups, repeats)
    basics = speed.measure_basics(timer, precision)
    swept = {name: speed.measure_sweep(name, timer, precision) for name in sweep or speed.SWEEPS}
    hardware = timing.hardware(timer.device)
    speed.SpeedReport(hardware, timing.software(), basics, swept).write(output)
    answer(hardware=hardware, measurements=basics)
    answer(report=f"{output}/benchmark.md", results=f"{output}/benchmark.json")
    print(f"{hardware}\n")
    print_table(speed.HEADER, [each.cells() for each in basics], range(2, len(speed.HEADER)))
    print(f"\nThe report, with the sweeps: {output}/benchmark.md")


def _estimate(pipeline: "Pipeline", output: str | None, warm_ups: int, repeats: int) -> None:
    if output:
        _refuse_others_files(output, "estimate.json")
    from tabtransformer.pipeline.sizing import estimate_time
    from tabtransformer.storage import formats, fs

    found = estimate_time(pipeline, warm_ups, repeats)
    answer(estimate=found, results=output and f"{output}/estimate.json")
    for title, text in found.lines():
        print(f"{title + ':':18}{text}")
    if output:
        document = json.dumps(formats.stamp("benchmark") | asdict(found), indent=1)
        fs.write(f"{output}/estimate.json", document.encode())


def _refuse_others_files(folder: str, stamped: str, *others: str) -> None:
    """Refuse to replace these files, unless the first shows that a benchmark wrote them."""
    from tabtransformer.storage import formats, fs

    with suppress(*REPORTED):
        formats.parse(fs.read(f"{folder}/{stamped}"), "benchmark", stamped)
        return
    if held := [name for name in (stamped, *others) if fs.info(f"{folder}/{name}").size]:
        raise UserError(
            f"{folder} holds no earlier benchmark, and would lose {listing(held)}. Name another."
        )
