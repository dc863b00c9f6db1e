"""The results, with a line for each score, and the tables of docs/reference/cleaning.md."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from benchmarks.cleaning import generated
from benchmarks.cleaning.studies import CURVED, CURVES, DEVELOPED, UNSEEN, Scores, stamp
from benchmarks.pages import ROOT, markdown
from tabtransformer.storage import fs, locking

PUBLISHED, PAGE = Path(__file__).with_name("results.csv"), ROOT / "docs/reference/cleaning.md"
SCHEMA = dict.fromkeys(("table", "method", "metric", "recipe"), pl.String) | {"value": pl.Float64}
FILLERS = {
    "default": "`impute`",
    "sized": "As `init` sizes it",
    "per_column": "Trees per column",
    "rounded": "The same, rounded",
    "iterative": "`IterativeImputer`",
    "neighbours": "`KNNImputer`",
    "commonest": "One value",
}


def read(path: Path = PUBLISHED) -> pl.DataFrame:
    return pl.read_csv(path, schema=SCHEMA) if path.exists() else pl.DataFrame(schema=SCHEMA)


def write(table: str, method: str, scores: Scores, path: Path = PUBLISHED) -> None:
    """Replace one study's lines. Several runs may write at once."""
    lines = [(table, method, name, stamp(method), round(own, 5)) for name, own in scores.items()]
    with locking.hold(f"{path}.lock", remove=True):
        others = read(path).remove(table=table, method=method)
        every = pl.concat([others, pl.DataFrame(lines, SCHEMA, orient="row")]).sort(pl.all())
        fs.write(str(path), every.write_csv().encode())


def tables() -> dict[str, str]:
    """Return each table by the name that it stands below."""
    results = read()

    def mean(names: Sequence[str], method: str, metric: str, form: str = ".1f") -> str:
        own = results.filter(pl.col("table").is_in(names), method=method, metric=metric)["value"]
        return (
            format(own.to_numpy().mean() * (1 if metric == "rmse" else 100), form)
            if len(own)
            else "-"
        )

    def filled(names: Sequence[str], method: str) -> str:
        both = mean(names, method, "accuracy"), mean(names, method, "rmse", ".3f")
        return "" if both == ("-", "-") else " / ".join(both)

    def listed(names: Sequence[str], fault: str) -> str:
        return " / ".join(
            mean(names, "default", f"{fault}_{each}", ".0f") for each in ("precision", "recall")
        )

    rows: dict[str, Sequence[str]] = {}
    for group, title in ((DEVELOPED, "**Mean**"), (UNSEEN, "**Mean of these five**")):
        rows |= {name: [name] for name in group} | {title: group}
    hospital = [
        mean(["hospital"], "default", each) for each in ("precision", "recall", "f1", "mended")
    ]
    return {
        "filling": markdown(
            ["", *FILLERS.values(), "In the 90% bounds"],
            (
                [title, *(filled(own, each) for each in FILLERS), mean(own, "default", "coverage")]
                for title, own in rows.items()
            ),
        ),
        "spotting": markdown(
            [
                "",
                "Swaps: average precision",
                "Swaps",
                "Typos",
                "Times 100",
                "Listed of untouched cells",
            ],
            (
                [
                    title,
                    mean(own, "default", "swaps_average_precision"),
                    *(listed(own, fault) for fault in ("swaps", "typos", "units")),
                    f"{mean(own, 'default', 'listed', '.2f')}%",
                ]
                for title, own in rows.items()
            ),
        ),
        "hospital": markdown(["Precision", "Recall", "F1", "Given the right value"], [hospital]),
        "clean": markdown(
            ["Generated table", "Cells listed"],
            ([name, f"{mean([name], 'default', 'listed', '.3f')}%"] for name in generated.TABLES),
        ),
        "curves": markdown(
            ["", *(f"{table}: {job}" for table in CURVED for job in ("filling", "swaps"))],
            (
                [
                    name,
                    *(
                        cell
                        for table in CURVED
                        for cell in (
                            filled([table], name),
                            mean([table], name, "average_precision"),
                        )
                    ),
                ]
                for name in CURVES
            ),
        ),
    }
