"""What identifies a stage: a digest of its inputs. The same one resumes, or is up to date."""

import hashlib
from dataclasses import fields
from typing import Any

import numpy as np

from tabtransformer.data.schema import Table
from tabtransformer.features.builder import Builder
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.storage import formats


def shaping_settings(pipeline: Pipeline, *sections: str) -> dict[str, Any]:
    """Return, by dotted key, the settings of these sections that are set and affect a result."""
    return {
        f"{name}.{setting.name}": value
        for name in sections
        for setting in fields(getattr(pipeline, name))
        if setting.metadata.get("shapes_result", True)
        and (value := getattr(getattr(pipeline, name), setting.name)) is not None
    }


def vocabulary_settings(pipeline: Pipeline) -> dict[str, Any]:
    settings = shaping_settings(pipeline, "vocabulary")
    return {key.removeprefix("vocabulary."): value for key, value in settings.items()}


def vocabulary_inputs(pipeline: Pipeline, table: Table, builder: Builder) -> str:
    left_out = {name: why.reason for name, why in builder.left_out.items()}
    roles = builder.plan, sorted(builder.listed), left_out
    return formats.digest("vocabulary", table.fingerprint, roles, vocabulary_settings(pipeline))


def pretraining_settings(pipeline: Pipeline) -> dict[str, Any]:
    own = shaping_settings(pipeline, "model", "pretrain")
    return {"recipe": pipeline.recipe, "seed": pipeline.seed} | own


def pretraining_inputs(
    pipeline: Pipeline, table: Table, vocabulary: str, parent: str | None
) -> str:
    """Return the digest that identifies a pretraining: its table, vocabulary, settings and parent.

    `vocabulary` is a digest too, and `parent` that of the backbone that it continues from, if any.
    """
    settings = pretraining_settings(pipeline)
    return formats.digest("pretraining", table.fingerprint, vocabulary, settings, parent)


def table_lineage(table: Table) -> dict[str, str]:
    """Return what a run records of its unlabeled rows."""
    return {"data": table.source, "data_fingerprint": table.fingerprint} | snapshot_of(table)


def snapshot_of(table: Table) -> dict[str, str]:
    """Return the lineage's entry for a Delta or Iceberg table. It is no part of any identity."""
    return {"data_snapshot": table.snapshots} if table.snapshots else {}


def fingerprint(*arrays: np.ndarray) -> str:
    """Return a short name for the content of encoded rows."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
