"""The report's charts. Each is one small panel, so that a phone can show it whole."""

import base64
import io
import warnings
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tabtransformer.evaluation.comparison import title
from tabtransformer.evaluation.metrics import Calibration, Decisions, Metric
from tabtransformer.evaluation.results import Analyses, BudgetResult, EmbeddingMap, Shape
from tabtransformer.labels.target import ClassValue, Task
from tabtransformer.scoring.backbone import PretrainingRecord

COLOURS = {
    "pretrained": "#0b5fc2",
    "untrained": "#7fb3e6",
    "no_hints": "#3d4f66",
    "linear": "#e08a00",
    "single_column": "#8fb339",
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
OURS, GREY = COLOURS["pretrained"], "#777777"
MOST_CLASSES_NAMED, LONGEST_NAME = 10, 24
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


class Picture(NamedTuple):
    uri: str  # with the SVG itself
    description: str


def _panel(height: float = 3.0) -> Axes:
    return Figure((4.2, height), layout="constrained").subplots()


def _picture(axes: Axes, description: str) -> Picture:
    svg, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(svg, format="svg", metadata={"Date": None})
    uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Picture(uri, description)


def _short(name: object) -> str:
    """Shorten a name for a chart, and drop the control characters that XML forbids."""
    text = "".join(each if each.isprintable() else " " for each in str(name))
    return text if len(text) <= LONGEST_NAME else text[: LONGEST_NAME - 1] + "…"


def _axis_title(metric: Metric) -> str:
    return f"{metric.title} ({'higher' if metric.sign > 0 else 'lower'} is better)"


@_styled
def budgets(results: list[BudgetResult], metric: Metric, are_comparable: bool) -> Picture:
    """Plot each method's score by budget. Lines join only scores on the same test rows."""
    axes, methods = _panel(3.6), list(results[-1].scores)
    for index, method in enumerate(methods):
        places = [at for at, result in enumerate(results) if method in result.intervals]
        scores = [results[at].intervals[method][metric.key] for at in places]
        x = np.array(places) + 0.4 * (index - (len(methods) - 1) / 2) / len(methods)
        colour, ours = COLOURS[method], method == "pretrained"
        axes.vlines(x, [s.low for s in scores], [s.high for s in scores], colour, alpha=0.55)
        axes.plot(
            x,
            [each.value for each in scores],
            "o-" if are_comparable else "o",
            color=colour,
            linewidth=2.6 if ours else 1.3,
            markersize=4,
            zorder=3 + ours,
            label=title(method, results[0].task),
        )
    axes.set(xlabel="Labels", ylabel=_axis_title(metric), xlim=(-0.4, len(results) - 0.6))
    axes.set_xticks(range(len(results)), [f"{result.labels:,}" for result in results])
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize=8)
    return _picture(axes, f"Each method's {metric.title} by budget. A table has the figures.")


@_styled
def decisions(found: Decisions) -> list[Picture]:
    trade, lift, flags = _panel(), _panel(), found.flags
    trade.plot(found.recalls, found.precisions, color=OURS)
    trade.axhline(found.rate, color=GREY, linestyle="--", label="Flagging at random")
    trade.set(title="Precision against recall", xlim=(0, 1.02), ylim=(0, 1.02))
    trade.set(xlabel="Positives found (recall)", ylabel="Flags that are right (precision)")
    trade.yaxis.set_major_formatter(PercentFormatter(1))
    lift.plot(found.shares, np.array(found.precisions) / found.rate, color=OURS)
    lift.axhline(1, color=GREY, linestyle="--")
    lift.set(title="Lift", xlabel="Rows flagged, from the top", ylabel="Times as many as at random")
    lift.set_ylim(bottom=0)
    if flags.recall and flags.precision:
        label = f"The threshold, {flags.threshold:.3g}"
        trade.plot(flags.recall.value, flags.precision.value, "ko", label=label)
        lift.plot(flags.share, flags.precision.value / found.rate, "ko")
    trade.legend(fontsize=8)
    for axes in (trade, lift):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return [_picture(trade, "Precision against recall."), _picture(lift, "Lift by rows flagged.")]


@_styled
def calibration(found: Calibration, task: Task) -> Picture:
    axes, x, seen = _panel(), found.predicted, found.observed
    axes.axline((x[0], x[0]), slope=1, color=GREY, linestyle="--")
    axes.vlines(x, [each.low for each in seen], [each.high for each in seen], OURS, alpha=0.55)
    axes.plot(x, [each.value for each in seen], "o-", color=OURS, markersize=4)
    axes.set(title="Calibration", xlabel="Predicted", ylabel="Came true")
    if task != "regression":
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return _picture(axes, "What came true against what was predicted, in bins of rows.")


@_styled
def shape(column: str, found: Shape, task: Task) -> Picture:
    axes, count = _panel(2.8), len(found.effects)
    y, bars = np.arange(len(found.values)), []
    for index, effects in enumerate(found.effects.values()):
        colours = None if count > 1 else [OURS if each > 0 else "#e08a00" for each in effects]
        places = y + 0.8 * (index - (count - 1) / 2) / count
        bars.append(axes.barh(places, effects, 0.8 / count, color=colours))
    names = list(map(_short, found.effects))
    if count > 1:
        axes.legend(bars, names, fontsize=8)
    of = "" if count > 1 else f" of {names[0]}"
    score = "prediction" if task == "regression" else f"log odds{of}"
    axes.set(title=_short(column), xlabel=f"Adds to the {score}")
    axes.set_yticks(y, list(map(_short, found.values)))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.invert_yaxis()
    axes.set_axisbelow(True)
    return _picture(axes, f"The effect of each value of {column}.")


@_styled
def curves(pretraining: PretrainingRecord) -> list[Picture]:
    lines = {
        "loss": ("Training rows", COLOURS["untrained"], ".-"),
        "held_out_loss": ("Held-out rows", OURS, ".-"),
        "frequency_loss": ("Guessing by frequency", GREY, "--"),
    }
    pictures = []
    for objective in pretraining["predictability"]:
        axes = _panel(2.6)
        for key, (label, colour, style) in lines.items():
            steps, losses = zip(*pretraining["curves"][f"{objective}_{key}"], strict=True)
            axes.plot(steps, losses, style, color=colour, label=label)
        axes.set(xlabel="Step", ylabel=f"{objective.upper()} loss")
        axes.legend(fontsize=8)
        pictures.append(_picture(axes, f"{objective.upper()} loss against the step."))
    return pictures


@_styled
def maps(mapped: EmbeddingMap, classes: list[ClassValue], task: Task) -> list[Picture]:
    labels, pictures = np.array(mapped.labels), []
    for method, points in mapped.points.items():
        axes, (x, y) = _panel(3.4), np.array(points).T
        if classes:
            numbers, counts = np.unique(labels, return_counts=True)
            order = numbers[np.argsort(-counts, kind="stable")]  # rare classes are drawn on top
            dots = [axes.scatter(x[labels == n], y[labels == n], 9, linewidths=0) for n in order]
            names = [_short(classes[number]) for number in order[:MOST_CLASSES_NAMED]]
            where: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 2}
            axes.legend(dots[: len(names)], names, markerscale=2, fontsize=8, **where)
        else:
            ranked = axes.scatter(x, y, 9, np.searchsorted(np.sort(labels), labels), linewidths=0)
            ranks = np.linspace(0, len(labels) - 1, 5).astype(int)
            shown = [f"{value:g}" for value in np.sort(labels)[ranks]]
            axes.figure.colorbar(ranked, ax=axes).set_ticks(ranks.tolist(), labels=shown)
        axes.set(title=title(method, task), xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        pictures.append(_picture(axes, f"t-SNE map of the rows: {title(method, task)}."))
    return pictures


@_styled
def inside(analyses: Analyses, metric: Metric, task: Task) -> list[Picture]:
    probe, noisy, missing = _panel(), _panel(), _panel()
    panels = (probe, analyses.probe), (noisy, analyses.noisy), (missing, analyses.missing)
    for axes, by_method in panels:
        for method, scores in by_method.items():
            x = range(len(scores)) if axes is probe else analyses.shares
            if method == "mean_filled":
                axes.plot(x, scores, "x--", color=OURS, label="Mean embedding")
                continue
            learned = axes is missing and method == "pretrained"
            label = "Learned missing embedding" if learned else title(method, task)
            axes.plot(x, scores, ".-", color=COLOURS[method], label=label)
        axes.legend(fontsize=8)
        axes.set_ylabel(_axis_title(metric))
    probe.set(title="Linear probe", xlabel="Layers")
    probe.xaxis.set_major_locator(MaxNLocator(integer=True))
    noisy.set(title="Noisy test values", xlabel="Cells taken from other rows")
    missing.set(title="Missing test values", xlabel="Cells left empty")
    for axes in (noisy, missing):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return [
        _picture(axes, f"{axes.get_title()}: the score, beside the MLP's.") for axes, _ in panels
    ]
