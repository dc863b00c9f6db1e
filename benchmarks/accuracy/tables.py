"""The tables of docs/accuracy.md, from the result files."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.accuracy.paired import with_error
from benchmarks.accuracy.results import Results
from benchmarks.accuracy.studies import (
    ABLATED,
    ABLATION,
    BATCHES,
    CORE,
    FEW,
    SEMI_SUPERVISED,
    SET_ASIDE,
    STUDIES,
    SUPERVISED,
    WIDER,
)
from benchmarks.pages import markdown, with_tables
from tabtransformer.evaluation.comparison import title

PAGE = Path(__file__).parents[2] / "docs/accuracy.md"
DEFAULT = ("pretrained", "untrained", "linear", "catboost")
TITLES = {
    "rtd": "RTD",
    "mlm": "MLM",
    "lightgbm": "LightGBM",
    "linear": "Linear",
    "as_categories": "Text as categories",
    "skrub": "skrub",
    "tfidf": "TF-IDF, linear",
    "rows_100": "100 rows",
    "rows_400": "400 rows",
    "rows_all": "All rows",
    "sentences": "All rows, with MiniLM",
    "without": "Without",
    "with": "With random words",
    "default": "3,000 steps of 192, rate 0.005",
    "plain_rate": "300 steps of 2,048, rate 0.005",
    "scaled_rate": "300 steps of 2,048, rate 0.015",
    "corruption_15": "15% corruption",
    "corruption_50": "50% corruption",
    "static": "Static corruption",
    "shared_head": "One shared RTD classifier",
    "identifier_added": "Column identifier added",
    "no_identifier": "No column identifier",
}
FORMATS = {"auc": (100, ".1f"), "log_loss": (1, ".3f"), "rmse": (1, ",.0f")}


def _values(study: str, table: str, budget: str, method: str, metric: str) -> list[float]:
    return Results(STUDIES[study]).values(table, budget, method, metric)


def _cell(study: str, tables: Sequence[str], budget: str, method: str, metric: str) -> str:
    per_table = [_values(study, table, budget, method, metric) for table in tables]
    if not all(per_table):
        return "not run"
    factor, form = FORMATS[metric]
    if metric == "auc" and len(tables) > 1:
        form = ".2f"
    return format(factor * mean(map(mean, per_table)), form)


def _cells(
    study: str, tables: Sequence[str], budgets: Sequence[str], method: str, metric: str = "auc"
) -> str:
    cells = [_cell(study, tables, budget, method, metric) for budget in budgets]
    return "not run" if "not run" in cells else " / ".join(cells)


def _scores(
    study: str,
    budgets: Sequence[str],
    methods: Sequence[str],
    rows: Iterable[tuple[str, Sequence[str], str]],
) -> str:
    """Each row is a title, the tables that it averages, and a metric."""
    header = ["", *(TITLES.get(method) or title(method, "binary") for method in methods)]
    body = [
        [name, *(_cells(study, tables, budgets, method, metric) for method in methods)]
        for name, tables, metric in rows
    ]
    return markdown(header, body)


def _with_mean(study: str, budgets: Sequence[str], methods: Sequence[str] = DEFAULT) -> str:
    tables = STUDIES[study].tables
    rows = [(table, (table,), "auc") for table in tables]
    means = [("**Mean AUC**", tables, "auc"), ("Mean log loss", tables, "log_loss")]
    return _scores(study, budgets, methods, [*rows, *means])


def _leads() -> str:
    """The model's lead over each baseline, paired by table, and its worst table."""
    studies = dict.fromkeys(SET_ASIDE, "set_aside") | dict.fromkeys(WIDER, "wider")
    studies |= dict.fromkeys(CORE, "core")

    def leads(tables: Sequence[str], budget: str, rival: str) -> list[float]:
        pairs = [
            [_values(studies[t], t, budget, m, "auc") for m in ("pretrained", rival)]
            for t in tables
        ]
        return [100 * (mean(ours) - mean(theirs)) for ours, theirs in pairs if ours and theirs]

    rows = []
    sets = {"Five set aside": SET_ASIDE, "Ten wider": (*SET_ASIDE, *WIDER), "Five core": CORE}
    for name, tables in sets.items():
        for rival in ("catboost", "linear"):
            each = [leads(tables, budget, rival) for budget in FEW]
            if all(len(own) == len(tables) for own in each):
                worst = " / ".join(f"{min(own):+.1f}" for own in each)
                rows.append([name, TITLES.get(rival, "CatBoost"), *map(with_error, each), worst])
    return markdown(["Tables", "Lead over", *(f"{b} labels" for b in FEW), "Worst table"], rows)


def _curve(study: str, header: str, points: dict[str, str]) -> str:
    """`points` has each method's title."""
    large = STUDIES[study].tables
    sets = [*([table] for table in large), large]
    rows = [
        [name, *(_cells(study, tables, FEW[:2], method) for tables in sets)]
        for method, name in points.items()
    ]
    return markdown([header, *large, "Mean"], rows)


def _ablations() -> str:
    rows = [
        [
            TITLES[method],
            *(_cells("ablations", ABLATED, ["200"], method, key) for key in ("auc", "log_loss")),
        ]
        for method in ABLATION
    ]
    return markdown([", ".join(ABLATED), "AUC", "Log loss"], rows)


def _others() -> str:
    rows = [
        *((f"{t}, AUC", (t,), "auc") for t in ("census_income_kdd", "spambase", "dota2games")),
        ("diabetes130, AUC", ("diabetes130",), "auc"),
        ("diabetes130, log loss", ("diabetes130",), "log_loss"),
        ("diamonds, RMSE", ("diamonds",), "rmse"),
    ]
    return _scores("others", FEW, DEFAULT, rows)


def _text(study: str) -> str:
    metrics = {t: "rmse" if t == "employee_salaries" else "auc" for t in STUDIES[study].tables}
    rows = [(f"{table}, {metric.upper()}", [table], metric) for table, metric in metrics.items()]
    return _scores(study, FEW[:2], list(STUDIES[study].methods), rows)


def _random(table: str, budget: str, metric: str) -> list[float]:
    """The default model's scores on random labels, from whichever study has the table."""
    study = next(s for s in ("core", "wider", "set_aside", "others") if table in STUDIES[s].tables)
    return _values(study, table, budget, "pretrained", metric)


def _selection() -> str:
    tables = STUDIES["selection"].tables

    def means(way: str, budget: str, metric: str) -> list[float]:
        each = [
            _random(t, budget, metric)
            if way == "random"
            else _values("selection", t, budget, way, metric)
            for t in tables
        ]
        return [mean(own) if own else math.nan for own in each]

    def cell(way: str, metric: str, rows: slice) -> str:
        factor, form = FORMATS[metric]
        return " / ".join(format(factor * mean(means(way, b, metric)[rows]), form) for b in FEW[:2])

    def worth(way: str, budget: str) -> str:
        """Interpolate the random labels' curve, on a log scale."""
        curve, own = [mean(means("random", b, "auc")) for b in FEW], mean(means(way, budget, "auc"))
        if own > curve[-1]:
            return f"over {FEW[-1]}"
        return f"{np.exp(np.interp(own, curve, np.log([int(b) for b in FEW]))):.0f}"

    ways = "random", "margin", "chosen"
    rows = [[t, *(cell(w, "auc", slice(i, i + 1)) for w in ways)] for i, t in enumerate(tables)]
    rows += [
        ["**Mean AUC**", *(cell(way, "auc", slice(None)) for way in ways)],
        ["Mean log loss", *(cell(way, "log_loss", slice(None)) for way in ways)],
        ["Worth, in random labels", *(" / ".join(worth(w, b) for b in FEW[:2]) for w in ways)],
    ]
    return markdown(["", "Random", "Margin", "`select`"], rows)


def _selection_others() -> str:
    shown = (
        ("diabetes130", "auc", "AUC"),
        ("diabetes130", "log_loss", "log loss"),
        ("diamonds", "rmse", "RMSE"),
    )
    ways = ("others", "pretrained"), ("selection_others", "chosen")
    rows = [
        [f"{table}, {name}", *(_cells(study, [table], FEW[:2], way, metric) for study, way in ways)]
        for table, metric, name in shown
    ]
    return markdown(["", "Random", "`select`"], rows)


def _selection_rare() -> str:
    def cell(table: str, key: str) -> str:
        values = _values("selection_rare", table, "200", "chosen", key)
        return f"{mean(values):.1f}" if values else "not run"

    rows = [[t, cell(t, "by_chance"), cell(t, "found")] for t in STUDIES["selection_rare"].tables]
    return markdown(["", "Expected of random labels", "`select`"], rows)


def _seconds() -> str:
    def longest(table: str, budget: str, key: str) -> str:
        values = _values("core", table, budget, "pretrained", key)
        return f"{max(values):.{int(key == 'fit_seconds')}f}" if values else "not run"

    header = ("", "`tabtransformer pretrain`", "Slowest fit, 500 labels", "Fit, all labels")
    cells = (("500", "pretrain_seconds"), ("500", "fit_seconds"), ("all", "fit_seconds"))
    return markdown(header, ([table, *(longest(table, *cell) for cell in cells)] for table in CORE))


def rewritten(page: str) -> str:
    """Replace the table below each `<!-- NAME -->` line."""
    tables = {
        "core": _with_mean("core", FEW),
        "all-labels": _with_mean("core", ["all"]),
        "leads": _leads(),
        "set-aside": _with_mean("set_aside", FEW),
        "wider": _with_mean("wider", FEW),
        "rules": _with_mean("rules", FEW, ["pretrained", "catboost"]),
        "steps": _curve("curves", "Steps", {f"steps_{n}": f"{n:,}" for n in (0, 150, 600, 3000)}),
        "rows": _curve(
            "curves", "Rows", {"rows_2000": "2,000", "rows_10000": "10,000", "steps_600": "All"}
        ),
        "width": _curve("widths", "Width", {f"width_{n}": str(n) for n in (16, 32, 64)}),
        "batches": _scores("batches", FEW[:2], list(BATCHES), [("AUC", ["bank_marketing"], "auc")]),
        "text": _text("text"),
        "text-rows": _text("text_rows"),
        "random-words": _with_mean("random_words", FEW[:2], ["without", "with"]),
        "selection": _selection(),
        "selection-others": _selection_others(),
        "selection-rare": _selection_rare(),
        "ablations": _ablations(),
        "paper-supervised": _with_mean("paper", FEW[1:2], ("untrained", *SUPERVISED)),
        "others": _others(),
        "seconds": _seconds(),
        "paper-all-labels": _with_mean("paper", ["all"], ("untrained", "mlp", "lightgbm")),
        "paper": _with_mean("paper", FEW, ("rtd", "mlm", "untrained", "mlp")),
        "paper-rivals": _scores("paper", FEW, SEMI_SUPERVISED, [("**Mean AUC**", CORE, "auc")]),
    }
    return with_tables(page, tables)


def rewrite_page() -> None:
    PAGE.write_text(rewritten(PAGE.read_text()))
    print(f"Rewrote the tables of {PAGE}")
