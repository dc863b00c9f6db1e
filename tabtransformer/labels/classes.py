"""Telling a label's classes from stray answers, such as `y`, `?` or `unsure`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NoReturn

import numpy as np
import polars as pl

from tabtransformer.data.values import as_series, as_text
from tabtransformer.errors import UserError, listing, nearest
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.target import MOST_CLASSES, NO, YES, ClassValue, is_quantity

RARER_BY = 4  # a typo has at most a quarter of the rows of the class that was meant
MANY_CLASSES = 6  # from so many on, some names are alike by chance
MOSTLY_NUMBERS = 0.75
_NO_ANSWER = re.compile(
    r"[?.-]+|#?n/?a|null|tbd|skip(ped)?|maybe|un(sure|clear|decided)|not sure|(don.?t|do not) know"
)


def with_named_classes(table: LabeledTable, classes: Sequence[str]) -> LabeledTable:
    """Return the table with each answer spelled as the user's `classes` are, or refuse it."""
    if not classes:
        return table
    table, at = spelled_as(table, classes)
    if at is not None:
        stray = as_text(table.answers, table.label)[at]
        raise UserError(
            f"In {table.lines.describe(at)}, {table.label!r} is {stray!r}, but data.classes has "
            f"only {listing(classes)}. {_remedy(stray, nearest(stray, classes))}"
        )
    return table


def spelled_as(
    table: LabeledTable, classes: Sequence[ClassValue]
) -> tuple[LabeledTable, int | None]:
    """Return the table with answers in the classes' letter case, and the first that is no class."""
    texts, named = as_text(table.answers, table.label), as_text(as_series(list(classes)), "classes")
    is_single = (folded := named.str.to_lowercase()).is_unique()
    spelled = texts.str.to_lowercase().replace_strict(
        folded.filter(is_single), named.filter(is_single), default=texts
    )
    strays = (~spelled.is_in(named.implode())).arg_true()
    table = table if spelled.equals(texts) else replace(table, answers=spelled)
    return table, strays[0] if len(strays) else None


def _remedy(stray: str, meant: str) -> str:
    return (
        f"Correct or empty that cell, or set data.relabel, as in {{{stray!r}: {meant!r}}}; null "
        "there skips such rows. If it is a class, name all classes in data.classes."
    )


def refuse_stray_answers(
    table: LabeledTable, task: str | None, relabel: Mapping[str, str | None]
) -> None:
    """Refuse an answer that would pass for a class but is probably a slip, such as a typo."""
    if task == "regression":
        return
    texts = as_text(table.answers, table.label).rename("class")
    counts = dict(texts.drop_nulls().value_counts().sort("class").iter_rows())

    def refuse(stray: str, cause: str, meant: str | None = None) -> NoReturn:
        others = [name for name in counts if name != stray]
        meant = meant or nearest(stray, others)
        place = table.lines.describe(int((texts == stray).arg_true()[0]))
        raise UserError(
            f"In {place}, {table.label!r} is {stray!r}, {cause}. {_remedy(stray, meant)}"
        )

    is_number = texts.cast(pl.Float64, strict=False).is_not_null()
    words = texts.filter(~is_number).drop_nulls()
    if len(words) and is_number.sum() >= MOSTLY_NUMBERS * texts.count():
        refuse(words[0], "where most labels are numbers")
    if len(counts) > MOST_CLASSES or (task is None and is_quantity(table.answers, table.label)):
        return
    for name in counts:
        if _NO_ANSWER.fullmatch(name.lower()) and not (name == "-" and "+" in counts):
            refuse(name, "which looks like no answer")
    for stray, meant in _other_spellings(counts).items():
        refuse(stray, f"which looks like another spelling of {meant!r}", meant)
    if late := _first_in_a_later_round(texts, table.picks.rounds, set(relabel.values())):
        quantity = "; for a quantity, set data.task: regression" if not len(words) else ""
        refuse(late, f"a class that no earlier round has{quantity}")


def _other_spellings(counts: dict[str, int]) -> dict[str, str]:
    """Map each class that is probably another spelling of a commoner class to that class."""
    by_count = sorted(counts, key=lambda name: -counts[name])
    spellings, first_of = {}, {}  # type: ignore[var-annotated]
    for name in by_count:
        folded = name.lower()
        meaning = "yes" if folded in YES else "no" if folded in NO else folded
        if first_of.setdefault(meaning, name) != name:
            spellings[name] = first_of[meaning]
    return spellings | likely_typos(counts)


def likely_typos(counts: dict[str, int]) -> dict[str, str]:
    """Map each rare class that resembles exactly one much commoner class to that class."""
    if len(counts) < 3:  # as in "fraud" beside "no fraud"
        return {}
    typos = {}
    for name, count in counts.items():
        commoner = [other for other in counts if counts[other] >= RARER_BY * count]
        near = get_close_matches(name, commoner, cutoff=0.6 if len(counts) < MANY_CLASSES else 0.85)
        near = near or [other for other in commoner if len(name) < 3 and other.startswith(name)]
        if len(near) == 1 and not any(map(str.isdigit, name)):
            typos[name] = near[0]
    return typos


def _first_in_a_later_round(
    texts: pl.Series, rounds: np.ndarray, settled: set[str | None]
) -> str | None:
    """Return a class that first appears in a later round than two others did, or None.

    Such a class may be a slip. Those in `settled` are accepted.
    """
    labels = pl.DataFrame({"class": texts, "round": rounds}).drop_nulls()
    firsts = labels.group_by("class").agg(pl.col("round").min()).sort("round", "class")
    late = firsts[2:].filter(pl.col("round") > max(firsts["round"][:2], default=0))["class"]
    return next((name for name in late if name not in settled), None)
