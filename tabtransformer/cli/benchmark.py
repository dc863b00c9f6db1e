"""The command that measures speed."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from tabtransformer.cli.arguments import Overrides
from tabtransformer.errors import REPORTED, UserError, listing, suggestion
from tabtransformer.settings import Precision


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
    if file is None:
        how = device or "cpu", precision or "auto", threads or 1, warm_ups, repeats
        _follow_protocol(output or "runs/benchmark", sweep or [], *how)
    elif sweep or device or precision or threads:
        raise UserError(
            "An estimate takes its device, precision and threads from the pipeline, and has no "
            "sweeps. Override compute.gpu, compute.precision or compute.cpus_per_worker instead."
        )
    else:
        _estimate(file, overrides or [], output, warm_ups, repeats)


def _refuse_others_files(folder: str, stamped: str, *others: str) -> None:
    """These files are replaced only if the first shows that a benchmark wrote them."""
    from tabtransformer.storage import formats, fs

    with suppress(*REPORTED):
        formats.parse(fs.read(f"{folder}/{stamped}"), "benchmark", stamped)
        return
    if held := [name for name in (stamped, *others) if fs.info(f"{folder}/{name}").size]:
        raise UserError(
            f"{folder} holds no earlier benchmark, and would lose {listing(held)}. Name another."
        )


def _estimate(
    file: Path, overrides: list[str], output: str | None, warm_ups: int, repeats: int
) -> None:
    from tabtransformer.pipeline.config_file import load_pipeline

    pipeline = load_pipeline(file, overrides)
    if output:
        _refuse_others_files(output, "estimate.json")
    from tabtransformer.pipeline.sizing import estimate
    from tabtransformer.storage import formats, fs

    found = estimate(pipeline, warm_ups, repeats)
    for title, text in found.lines():
        print(f"{title + ':':18}{text}")
    if output:
        document = json.dumps(formats.stamp("benchmark") | asdict(found), indent=1)
        fs.write(f"{output}/estimate.json", document.encode())


def _follow_protocol(
    output: str,
    sweeps: list[str],
    device: str,
    precision: Precision,
    threads: int,
    warm_ups: int,
    repeats: int,
) -> None:
    import torch

    from tabtransformer.backbone import timing
    from tabtransformer.backbone.timing import Timer
    from tabtransformer.cli import display
    from tabtransformer.evaluation import speed
    from tabtransformer.evaluation.speed import SWEEPS, Protocol
    from tabtransformer.storage import fs

    for name in set(sweeps) - SWEEPS.keys():
        raise UserError(f"There is no sweep {name!r}.{suggestion(name, SWEEPS)}")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} sees no GPU.")
    _refuse_others_files(output, "benchmark.json", "benchmark.md", speed.PLOT)
    fs.write(probe := f"{output}/.writable", b"")
    fs.delete(probe)
    torch.set_num_threads(threads)
    protocol = Protocol(Timer(torch.device(device), warm_ups, repeats), precision)
    basics, swept = protocol.basics(), {name: protocol.sweep(name) for name in sweeps or SWEEPS}
    hardware = timing.hardware(torch.device(device))
    speed.Report(hardware, timing.software(), basics, swept).write(output)
    print(f"{hardware}\n")
    display.print_table(speed.HEADER, map(speed.cells, basics), range(2, len(speed.HEADER)))
    print(f"\nThe report, with the sweeps: {output}/benchmark.md")
