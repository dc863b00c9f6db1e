"""What `models` shows: each backbone with the models that are built on it."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from string import ascii_uppercase
from typing import Any

from tabtransformer.cli.display import print_table
from tabtransformer.evaluation.metrics import Estimate, metrics_of
from tabtransformer.registry.catalogue import CELLS_TAG, FATE_TAG, SCORE_TAG, Entry, Family

Stores = Mapping[str, Mapping[str, Family]]  # by each store's URI, its families

HEADER = (
    *("Backbone, and its models", "Budget", "Score", "Aliases", "Threshold"),
    *("Settings that differ", "Registered (UTC)", "In the contest"),
)
SCORE = "A backbone's score: how often it puts two held-out rows' cells back. Guessing gives 50%."
LETTERS = "Compare only scores with the same letter: the others are of other rows or columns."
UNSCORED = "A backbone has no score if an earlier release trained it, on other held-out rows."


def print_families(stores: Stores) -> None:
    if not any(stores.values()):
        print(f"There are no such backbones or models in {', '.join(stores)}.")
    for store, families in filter(lambda pair: pair[1], stores.items()):
        backbones = [family.backbone for family in families.values() if family.backbone]
        cells = dict.fromkeys(each.tags[CELLS_TAG] for each in backbones if CELLS_TAG in each.tags)
        letters = {each: f" ({_letter(at)})" for at, each in enumerate(cells) if len(cells) > 1}
        rows = []
        for uri, family in families.items():
            rows.append(_row(uri, family.backbone, letters))
            for model in family.models:
                database = model.store.database if model.store.shown != store else None
                place = f" in {os.path.relpath(database.parent)}" if database else ""
                rows.append(_row(f"  {model.uri}{place}", model, letters))
        print(f"In {store}\n")
        print_table(HEADER, rows, range(1, 2))
        is_unscored = any(SCORE_TAG not in each.tags for each in backbones)
        notes = {SCORE: cells, LETTERS: letters, UNSCORED: is_unscored}
        print("", *(note for note, holds in notes.items() if holds), sep="\n")


def as_data(stores: Stores) -> list[dict[str, Any]]:
    """Return each backbone with its models, for `--json`."""
    return [
        (_version(family.backbone) if family.backbone else {"uri": uri})
        | {"models": list(map(_version, family.models))}
        for families in stores.values()
        for uri, family in families.items()
    ]


def _version(entry: Entry) -> dict[str, Any]:
    tags = entry.tags
    own: dict[str, Any] = {"uri": entry.uri, "tracking_uri": entry.store.shown}
    if "backbone" in tags:
        own |= {"budget": tags.get("budget"), "label": tags.get("label"), "metrics": entry.metrics}
    else:
        score = float(tags[SCORE_TAG]) if SCORE_TAG in tags else None
        own |= {"score": score, "scored_cells": tags.get(CELLS_TAG)}
    return own | {
        "aliases": entry.aliases,
        "settings": entry.settings,
        "registered": datetime.fromtimestamp(entry.created_ms / 1000, UTC).isoformat(),
        "contest": tags.get(FATE_TAG),
    }


def _letter(number: int) -> str:
    rounds, place = divmod(number, len(ascii_uppercase))
    return ascii_uppercase[place] + str(rounds or "")


def _row(title: str, entry: Entry | None, letters: Mapping[str, str]) -> tuple[str, ...]:
    if entry is None:
        return title, *[""] * (len(HEADER) - 1)
    tags, score = entry.tags, _model_score(entry.metrics)
    if SCORE_TAG in tags:
        score = f"restores {float(tags[SCORE_TAG]):.1%}{letters.get(tags[CELLS_TAG], '')}"
    budget, labels = tags.get("budget", ""), tags.get("labels")
    budget += f" ({int(labels):,})" if labels and labels != budget else ""
    settings = " ".join(f"{key}={value}" for key, value in entry.settings.items())
    if parent := tags.get("continued_from"):
        settings = f"continues {parent} {settings}".strip()
    created = f"{datetime.fromtimestamp(entry.created_ms / 1000, UTC):%F %H:%M}"
    own = budget, score, ", ".join(entry.aliases), _threshold(tags), settings, created
    return title, *own, tags.get(FATE_TAG, "")


def _model_score(metrics: Mapping[str, float]) -> str:
    for metric in (metrics_of(task)[0] for task in ("binary", "regression")):
        keys = metric.key, f"{metric.key}_low", f"{metric.key}_high"
        if metrics.keys() >= set(keys):
            return f"{metric.title} {Estimate(*(metrics[key] for key in keys))}"
        if metric.key in metrics:  # a run may have logged no interval
            return f"{metric.title} {metrics[metric.key]:.3g}"
    return ""


def _threshold(tags: Mapping[str, str]) -> str:
    """Return the probability from which a model of two classes says yes, with any aim."""
    if "threshold" not in tags and "threshold_aim" not in tags:
        return ""
    aim = json.loads(tags.get("threshold_aim", "null"))
    aims = "".join(f" ({key} {own:g})" for key, own in aim.items()) if isinstance(aim, dict) else ""
    return f"{float(tags.get('threshold', 0.5)):.3g}{aims}"
