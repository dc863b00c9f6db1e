"""The commands' results, on stdout."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from tabtransformer.table.vocabulary import Categorical, Vocabulary

if TYPE_CHECKING:  # `init` prints roles without importing MLflow
    from tabtransformer.stages.pipeline import Outcome


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> None:
    """Print a table. It is wrapped only on a terminal, and its text is never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_roles(vocabulary: Vocabulary) -> None:
    rows = []
    for feature in vocabulary.features:
        distinct = f"{feature.distinct:,}" if isinstance(feature, Categorical) else ""
        rows.append((feature.name, feature.role, distinct, f"{feature.missing:,}", feature.reason))
    rows += [(name, "left out", "", "", why) for name, why in sorted(vocabulary.left_out.items())]
    print_table(("Column", "Role", "Distinct", "Missing", "Reason"), rows, numbers=range(2, 4))


def print_outcome(outcome: "Outcome") -> None:
    from tabtransformer.evaluation.comparison import METHODS

    if results := outcome.results:
        rows = [
            (
                f"{result['labels']:,}",
                *(f"{result['scores'][method]['auc']:.4f}" for method in METHODS),
                result["model"],
            )
            for result in results
        ]
        methods = {result["scored_on"]: None for result in results}
        if len(methods) == 1:
            print(f"\nAUC on {results[0]['scored_on']}")
        else:
            print("\nAUC on " + "; ".join(f"{r['scored_on']} ({r['budget']})" for r in results))
        print_table(("Labels", *METHODS.values(), "Registered as"), rows, range(len(METHODS) + 1))
        if beyond := results[0]["labels_beyond_budget"]:
            print(f"The networks also stopped early on {beyond:,} labels beyond the budget.")
        print()
    print(f"Backbone:    {outcome.backbone}")
    print(f"Registry:    export MLFLOW_TRACKING_URI={shlex.quote(outcome.store.shown)}")
    print(f"Open MLflow: {outcome.store.how_to_open}")
