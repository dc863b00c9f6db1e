"""Printing the commands' results on stdout, as tables and sentences."""

import math
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:  # each command imports only what it prints
    from tabtransformer.evaluation.results import BudgetResult, HintCheck
    from tabtransformer.features.vocabulary import Vocabulary
    from tabtransformer.labels.target import Target
    from tabtransformer.pipeline.evaluate import Slice
    from tabtransformer.pipeline.init import Overview
    from tabtransformer.pipeline.run import Outcome
    from tabtransformer.pipeline.select import Round
    from tabtransformer.pipeline.submit import Scheduled
    from tabtransformer.scoring.export import Agreement


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> None:
    """Print a table, with the columns in `numbers` aligned right. It wraps only on a terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_roles(vocabulary: "Vocabulary") -> None:
    rows: list[tuple[str, ...]] = []
    for feature in vocabulary.features:
        stored = feature.stored()
        counts = (f"{stored[key]:,}" if key in stored else "" for key in ("distinct", "missing"))
        if feature.heading:
            rows.append((feature.heading, feature.role, *counts, feature.reason))
    rows += [(name, "left out", "", "", why) for name, why in sorted(vocabulary.left_out.items())]
    print_table(("Column", "Role", "Distinct", "Missing", "Reason"), rows, numbers=range(2, 4))


def _natural(name: str) -> str:
    """Return a key that sorts column_2 before column_10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(9), name)


def print_overview(overview: "Overview") -> None:
    vocabulary = overview.vocabulary
    rows: list[tuple[str, ...]] = []
    roles: dict[str, tuple[str, str]] = {}
    own = vocabulary.roles
    for feature in (each for each in vocabulary.features if each.role == own[each.column]):
        roles.setdefault(feature.column, (feature.role, feature.reason))
    roles |= {name: ("left out", why) for name, why in vocabulary.left_out.items()}
    for name in sorted(roles, key=lambda name: (name in vocabulary.left_out, _natural(name))):
        role, reason = roles[name]
        if not (seen := overview.stats.get(name)):
            rows.append((name, "", role, "", "", reason))
            continue
        counts = ("" if count is None else f"{count:,}" for count in (seen.distinct, seen.missing))
        rows.append((name, seen.type, role, *counts, reason))
    print_table(("Column", "Type", "Role", "Distinct", "Missing", "Reason"), rows, range(3, 5))
    sampled = (
        f", counted in {overview.sampled_rows:,}" if overview.sampled_rows < overview.rows else ""
    )
    print(f"\n{overview.rows:,} rows{sampled}; {overview.labels:,} labels.")
    for line in overview.related:
        print(line)
    if overview.positive is not None:
        print(f"`probability` will be that of {overview.positive!r}. data.positive names another.")
    if not overview.steps:
        return
    passes = overview.steps * overview.batch_size / overview.rows
    length = f"{overview.steps:,} steps of {overview.batch_size:,} rows ({passes:,.1f} passes)"
    if overview.seconds is None:
        print(f"Pretraining takes {length}. On a GPU node, `tabtransformer benchmark` times that.")
    else:
        print(f"Pretraining takes {length}: about {math.ceil(overview.seconds / 60)} min here.")


def _print_scores(results: Sequence["BudgetResult"], halves: bool) -> None:
    from tabtransformer.evaluation.comparison import title
    from tabtransformer.report.verdict import by_metric, contests, hint_gains

    task, methods = results[0].task, list(results[-1].scores)
    budgets: dict[str, list[str]] = {}
    for result in results:
        draws = 1 if result.cross_validated else len(result.trials["pretrained"])
        how = f"{result.sample}, mean of {draws} draws" if draws > 1 else result.sample
        budgets.setdefault(how, []).append(str(result.budget))
    hows = list(budgets)
    if len(hows) > 1:
        hows = [f"{how} ({', '.join(its)})" for how, its in budgets.items()]
    print(f"\nScored on {'; '.join(hows)}. In brackets: 90% intervals.")
    if len({result.scored_rows for result in results}) > 1:
        print("The budgets were scored on different rows, so compare only within a column.")
    for metric, own in by_metric(results).items():
        header = (metric.title, *(result.heading for result in own))
        rows = [
            (
                title(method, task),
                *(str(r.intervals.get(method, {}).get(metric.key, "")) for r in own),
            )
            for method in methods
        ]
        print()
        print_table(header, rows, range(1, len(header)))
    print()
    for verdict in (*contests(results), *hint_gains(results)):
        print(verdict.text)
    if random := results[0].random_labels:
        print(f"No model was fitted on the {random:,} random labels, which lie beyond the budget.")
        if halves:
            print("Half of them are kept for choosing the champion, and are not scored here.")
    if beyond := results[-1].labels_beyond_budget - random:
        print(f"The networks also stopped early on {beyond:,} labels beyond the budget.")


def _print_hints(checks: Sequence["HintCheck"]) -> None:
    from tabtransformer.report.verdict import hint_note

    print()
    print_table(("Hint", "By the labels"), ((c.hint, c.support) for c in checks), range(0))
    print(f"\n{hint_note(checks)}")


def ranking(positive: object) -> str:
    return (
        f"`hint_score` ranks rows, and is highest for the likeliest {positive!r}. The model from "
        "hints alone has no probabilities, unless it is given finetune.base_rate."
    )


def print_outcome(outcome: "Outcome") -> None:
    if outcome.remark:
        print(outcome.remark)
    if outcome.is_earlier:
        outcome = replace(outcome, results=[], positive={}, pretrains=False)
    if outcome.results:
        if scored := [result for result in outcome.results if result.scores]:
            _print_scores(scored, outcome.halves)
        else:
            print(f"\n{outcome.results[0].unscored}")
        if outcome.hints:
            _print_hints(outcome.hints)
        if outcome.ranked is not None:
            print(f"\n{ranking(outcome.ranked)}")
        print(f"\nModels:      {'  '.join(result.model for result in outcome.results)}")
    for name in (classes := dict.fromkeys(outcome.positive.values())):
        models = ", ".join(model for model, own in outcome.positive.items() if own == name)
        print(f"Probability: of {name!r}" + f", in {models}" * (len(classes) > 1))
    for line in outcome.champions:
        print(f"Champion:    {line}")
    print(f"Backbone:    {outcome.backbone}")
    if outcome.report:
        print(f"Report:      {outcome.report}")
    print(f"Registry:    export MLFLOW_TRACKING_URI={shlex.quote(outcome.store.shown)}")
    print(f"Open MLflow: {outcome.store.how_to_open}")


def print_evaluation(
    slices: Sequence["Slice"], target: "Target", by: str | None, only_ranks: bool
) -> None:
    from tabtransformer.evaluation.metrics import metrics_of
    from tabtransformer.report.verdict import flagging

    metrics, whole = metrics_of(target.task, only_ranks), slices[0]
    counts = {"binary": ["Positives"], "multiclass": ["Rarest class"]}.get(target.task, [])
    header = [by or "", "Rows", *counts, *(metric.title for metric in metrics)]
    rows = []
    for each in slices:
        row = ["All rows" if each.value is None else each.value[:40], f"{each.rows:,}"]
        row += [f"{each.positives:,}"] if counts else []
        row += [str(each.scores.get(metric.key, "too few")) for metric in metrics]
        if each.flags and by:
            row += [s.percent if s else "" for s in (each.flags.recall, each.flags.precision)]
        rows.append(row)
    header += ["Recall", "Precision"] if whole.flags and by else []
    print_table(header, rows, range(1, len(header)))
    print("\nIn brackets: 90% intervals.")
    if only_ranks:
        print("This model from hints alone has no probabilities, so only its ranking is scored.")
    if whole.flags and target.positive is not None:
        positive = target.classes[target.positive]
        print(f"The model expected {whole.expected:,.0f} rows of {positive!r}.")
        print(flagging(whole.flags, positive))


def print_agreement(found: "Agreement") -> None:
    same = "" if found.same_class is None else f", and the same class for {found.same_class:.1%}"
    print(
        f"Agreement with the model, on {found.rows:,} held-out rows: a rank correlation of "
        f"{found.rank_correlation:.3f}, a mean difference of {found.mean_difference:.2g}{same}."
    )
    print(
        f"Speed, on rows that are encoded already: {found.student_rate:,.0f} a second, against "
        f"the model's {found.teacher_rate:,.0f}."
    )
    if found.rank_correlation < 0.97:
        print("That is a loose copy. Give it more unlabeled rows, or keep the model itself.")
    print("`predict`, `evaluate` and load_model open the folder too.")


def print_round(chosen: "Round") -> None:
    print(*chosen.standing, sep="\n")
    random = f", {chosen.random:,} of them random," if chosen.random else ""
    print(f"\nRound {chosen.number}: wrote {chosen.rows:,} rows{random} to {chosen.output}")
    print(f"Fill in {chosen.label!r}. Then run `select` again, or `finetune`.")


def print_schedule(scheduled: Sequence["Scheduled"]) -> None:
    rows = []
    for each in scheduled:
        model = each.summary.model, each.summary.score, each.summary.champion
        rows.append((str(each.budget), each.outcome, *model, each.job or ""))
    print_table(("Budget", "Outcome", "Model", "Score", "Champion", "Job"), rows, range(1))
    for each in scheduled:
        if each.failure:
            print(f"\nBudget {each.budget}: {each.failure.message}")
        elif each.summary.standing:
            print(f"\nChampion: {each.summary.standing}")
