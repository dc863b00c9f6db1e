"""The tables of docs/accuracy.md, from the result files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean

from benchmarks.accuracy.studies import CORE, FEW, SEMI_SUPERVISED, STUDIES
from tabtransformer.evaluation.methods import title

PAGE = Path(__file__).parents[2] / "docs/accuracy.md"
DEFAULT = ("pretrained", "untrained", "linear", "catboost")
TITLES = {"rtd": "RTD", "mlm": "MLM", "lightgbm": "LightGBM", "linear": "Linear"}
FORMATS = {"auc": (100, ".1f"), "log_loss": (1, ".3f"), "rmse": (1, ",.0f")}


def _values(study: str, table: str, budget: str, method: str, metric: str) -> list[float]:
    """Return a value per draw; none unless the present recipe has measured all the draws."""
    draws = [STUDIES[study].read(path) for _, path in STUDIES[study].files(table, budget)]
    return [scores[method][metric] for scores in draws if scores] if all(draws) else []


def _cell(study: str, tables: Sequence[str], budget: str, method: str, metric: str) -> str:
    per_table = [_values(study, table, budget, method, metric) for table in tables]
    if not all(per_table):
        return "not run"
    factor, form = FORMATS[metric]
    if metric == "auc" and len(tables) > 1:
        form = ".2f"
    return format(factor * mean(map(mean, per_table)), form)


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _scores(
    study: str,
    budgets: Sequence[str],
    methods: Sequence[str],
    rows: Iterable[tuple[str, Sequence[str], str]],
) -> str:
    """Each row is a title, the tables that it averages, and a metric."""
    header = ["", *(TITLES.get(method) or title(method, "binary") for method in methods)]
    body = [
        [name, *(" / ".join(_cell(study, tables, b, m, metric) for b in budgets) for m in methods)]
        for name, tables, metric in rows
    ]
    return _markdown(header, body)


def _with_mean(study: str, budgets: Sequence[str], methods: Sequence[str] = DEFAULT) -> str:
    tables = STUDIES[study].tables
    rows = [(table, (table,), "auc") for table in tables]
    means = [("**Mean AUC**", tables, "auc"), ("Mean log loss", tables, "log_loss")]
    return _scores(study, budgets, methods, [*rows, *means])


def _others() -> str:
    rows = [
        *((f"{t}, AUC", (t,), "auc") for t in ("census_income_kdd", "spambase", "dota2games")),
        ("diabetes130, AUC", ("diabetes130",), "auc"),
        ("diabetes130, log loss", ("diabetes130",), "log_loss"),
        ("diamonds, RMSE", ("diamonds",), "rmse"),
    ]
    return _scores("others", FEW, DEFAULT, rows)


def _seconds() -> str:
    def longest(table: str, budget: str, key: str) -> str:
        values = _values("core", table, budget, "pretrained", key)
        return f"{max(values):.0f}" if values else "not run"

    header = ("", "`tabtransformer pretrain`", "Slowest fit, 500 labels", "Fit, all labels")
    cells = (("500", "pretrain_seconds"), ("500", "fit_seconds"), ("all", "fit_seconds"))
    return _markdown(
        header, ([table, *(longest(table, *cell) for cell in cells)] for table in CORE)
    )


def rewritten(page: str) -> str:
    """Replace the table below each `<!-- NAME -->` line."""
    tables = {
        "core": _with_mean("core", FEW),
        "all-labels": _with_mean("core", ["all"]),
        "bf16": _with_mean("bf16", FEW, ["pretrained"]),
        "rules": _with_mean("rules", FEW[1:]),
        "others": _others(),
        "seconds": _seconds(),
        "paper-all-labels": _with_mean("paper", ["all"], ("untrained", "mlp", "lightgbm")),
        "paper": _with_mean("paper", FEW, ("rtd", "mlm", "untrained", "mlp")),
        "paper-rivals": _scores("paper", FEW, SEMI_SUPERVISED, [("**Mean AUC**", CORE, "auc")]),
    }
    return re.sub(
        r"<!-- ([\w-]+) -->\n(?:\|.*\n)*", lambda m: f"<!-- {m[1]} -->\n{tables[m[1]]}\n", page
    )


def rewrite_page() -> None:
    PAGE.write_text(rewritten(PAGE.read_text()))
    print(f"Rewrote the tables of {PAGE}")
