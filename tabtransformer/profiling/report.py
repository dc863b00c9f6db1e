"""The protocol's report, as JSON, as Markdown and as a plot."""

import io
import json
from dataclasses import asdict, dataclass

from matplotlib.figure import Figure

from tabtransformer.profiling.markdown import table
from tabtransformer.profiling.measurements import Measurement
from tabtransformer.profiling.workload import Workload
from tabtransformer.storage import formats, fs

HEADER = ("Measurement", "dtype", "Repeats", "Rows", "ms", "Rows/s", "Peak MB", "Parameters")
PLOT = "sweeps.png"
_PLOTTED = {"latency_ms": "Latency, ms", "rows_per_second": "Rows a second", "peak_mb": "Peak MB"}


def cells(each: Measurement) -> list[str]:
    return [
        *(each.kind, each.dtype, str(each.repeats), f"{each.rows:,}", f"{each.latency_ms:,.2f}"),
        *(f"{each.rows_per_second:,.0f}", f"{each.peak_mb:,.1f}", f"{each.parameters:,}"),
    ]


@dataclass(frozen=True)
class Report:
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
        parts += [table(HEADER, map(cells, self.basics))]
        parts += ["Timings on generated rows say nothing of accuracy.", f"![The sweeps]({PLOT})"]
        for name, sweep in self.sweeps.items():
            rows = [[f"{each.workload[name]:,}", *cells(each)] for each in sweep]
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
