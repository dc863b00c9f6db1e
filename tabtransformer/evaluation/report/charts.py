"""The report's charts, each as the data URI of an SVG picture."""

import base64
import io
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tabtransformer.evaluation.methods import title
from tabtransformer.evaluation.metrics import Metric
from tabtransformer.evaluation.results import Analyses, BudgetResult, EmbeddingMap
from tabtransformer.scoring.backbone import PretrainingRecord
from tabtransformer.table.target import ClassValue, Task

COLOURS = {
    "pretrained": "#0b5fc2",
    "untrained": "#7fb3e6",
    "linear": "#e08a00",
    "boosted_trees": "#00916e",
    "catboost": "#004d3a",
    "mlp": "#c2569b",
    "sparse_mlp": "#e6a3c9",
    "tabnet": "#b8a000",
    "vib": "#d1352b",
    "entropy_regularisation": "#7a5230",
    "pseudo_labelling": "#777777",
    "denoising_autoencoder": "#6a3d9a",
}
MOST_CLASSES_NAMED = 10
_styled = matplotlib.rc_context(
    {
        "svg.fonttype": "none",
        "svg.hashsalt": "report",
        "text.parse_math": False,  # a class may be called $5 to $10
        "font.sans-serif": ["DejaVu Sans", "Arial"],
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.color": "#e9ecef",
        "legend.frameon": False,
    }
)


def _figure(panels: int, height: float) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure((10, height), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _uri(figure: Figure) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _axis_title(metric: Metric) -> str:
    return f"{metric.title} ({'higher' if metric.sign > 0 else 'lower'} is better)"


@_styled
def budgets(results: list[BudgetResult], metrics: Sequence[Metric], task: Task) -> str:
    figure, panels = _figure(len(metrics), 3.8)
    labels = np.array([result.labels for result in results])
    methods = list(results[0].scores)
    for axes, metric in zip(panels, metrics, strict=True):
        for index, method in enumerate(methods):
            trials = [[t[metric.key] for t in result.trials[method]] for result in results]
            x = labels * 1.02 ** (index - (len(methods) - 1) / 2)  # so that the bars stand apart
            colour, ours = COLOURS[method], method == "pretrained"
            axes.vlines(x, list(map(min, trials)), list(map(max, trials)), colour, alpha=0.55)
            axes.plot(
                x,
                list(map(np.mean, trials)),
                "o-",
                color=colour,
                linewidth=2.6 if ours else 1.3,
                markersize=4,
                zorder=3 + ours,
                label=title(method, task),
            )
        axes.set(xscale="log", xlabel="Labels", ylabel=_axis_title(metric))
        axes.set_xticks(labels, [f"{count:,}" for count in labels])
        axes.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return _uri(figure)


@_styled
def curves(pretraining: PretrainingRecord) -> str:
    objectives = list(pretraining["predictability"])
    figure, panels = _figure(len(objectives), 2.8)
    lines = {
        "loss": ("Training rows", COLOURS["untrained"], ".-"),
        "held_out_loss": ("Held-out rows", COLOURS["pretrained"], ".-"),
        "frequency_loss": ("Guessing by frequency", "#777777", "--"),
    }
    for axes, objective in zip(panels, objectives, strict=True):
        for key, (label, colour, style) in lines.items():
            steps, losses = zip(*pretraining["curves"][f"{objective}_{key}"], strict=True)
            axes.plot(steps, losses, style, color=colour, label=label)
        axes.set(xlabel="Step", ylabel=f"{objective.upper()} loss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return _uri(figure)


@_styled
def maps(mapped: EmbeddingMap, classes: list[ClassValue], task: Task) -> str:
    figure, panels = _figure(2, 3.9)
    labels = np.array(mapped.labels)
    for axes, (method, points) in zip(panels, mapped.points.items(), strict=True):
        x, y = np.array(points).T
        if classes:
            numbers, counts = np.unique(labels, return_counts=True)
            order = numbers[np.argsort(-counts, kind="stable")]  # rare classes are drawn on top
            dots = [axes.scatter(x[labels == n], y[labels == n], 9, linewidths=0) for n in order]
        else:
            dots = [axes.scatter(x, y, 9, np.searchsorted(np.sort(labels), labels), linewidths=0)]
        axes.set(title=title(method, task), xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
    if classes:
        names = [str(classes[number])[:30] for number in order[:MOST_CLASSES_NAMED]]
        figure.legend(dots[: len(names)], names, loc="outside right center", markerscale=2)
    else:
        ranks = np.linspace(0, len(labels) - 1, 5).astype(int)
        bar = figure.colorbar(dots[0], ax=panels)
        bar.set_ticks(ranks.tolist(), labels=[f"{value:g}" for value in np.sort(labels)[ranks]])
    return _uri(figure)


@_styled
def inside(analyses: Analyses, metric: Metric, task: Task) -> str:
    figure, (probe, noisy, missing) = _figure(3, 3.2)
    panels = (probe, analyses.probe), (noisy, analyses.noisy), (missing, analyses.missing)
    for axes, by_method in panels:
        for method, scores in by_method.items():
            x = range(len(scores)) if axes is probe else analyses.shares
            if method == "mean_filled":
                axes.plot(x, scores, "x--", color=COLOURS["pretrained"], label="Mean embedding")
                continue
            learned = axes is missing and method == "pretrained"
            label = "Learned missing embedding" if learned else title(method, task)
            axes.plot(x, scores, ".-", color=COLOURS[method], label=label)
        axes.legend(fontsize=8)
    probe.set(title="Linear probe", xlabel="Layers", ylabel=_axis_title(metric))
    probe.xaxis.set_major_locator(MaxNLocator(integer=True))
    noisy.set(title="Noisy test values", xlabel="Cells taken from other rows")
    missing.set(title="Missing test values", xlabel="Cells left empty")
    for axes in (noisy, missing):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _uri(figure)
