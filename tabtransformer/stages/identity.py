"""What identifies a stage. The same identity resumes, or counts as up to date.

A pretraining that release 0.1 began or finished must keep its identity. So a later setting counts
only once it differs from the value that gives the behaviour of 0.1. tests/stored pins the digests.
The exception is a table of more than one window, of which releases 0.1 and 0.2 saw too little.
"""

import hashlib
from dataclasses import fields
from typing import Any

import numpy as np

from tabtransformer.config.schema import Pipeline
from tabtransformer.config.sources import builder_for
from tabtransformer.errors import UserError
from tabtransformer.settings import value_in_0_1
from tabtransformer.storage import formats
from tabtransformer.table.row_order import held_out_rows
from tabtransformer.table.schema import Table

# These count whatever their value. Never add to them.
_SETTINGS_OF_0_1 = {
    "vocabulary": "min_count max_categories max_distinct",
    "model": """width layers heads norm column_id_width column_id_added numeric_tokens numeric_bins
        mask_with""",
    "pretrain": """objective steps batch_size learning_rate schedule weight_decay corruption_rate
        corruption replacement rtd_head shuffle_rows""",
    "finetune": "head C learning_rate patience max_epochs",
}
# A newer file format changes no id, so it is no reason to count again.
_VOCABULARY_RULES = {"format": "vocabulary", "format_version": 1}


def shaping_settings(pipeline: Pipeline, *sections: str) -> dict[str, Any]:
    """Return, by dotted key, the settings of these sections that identify a result."""
    settings = {}
    for name in sections:
        section = getattr(pipeline, name)
        for setting in fields(section):
            value = getattr(section, setting.name)
            is_old = setting.name in _SETTINGS_OF_0_1[name].split()
            shapes_result = setting.metadata.get("shapes_result", True)
            if is_old or (shapes_result and value != value_in_0_1(setting)):
                settings[f"{name}.{setting.name}"] = value
    return settings


def vocabulary_settings(pipeline: Pipeline) -> dict[str, Any]:
    settings = shaping_settings(pipeline, "vocabulary")
    return {key.removeprefix("vocabulary."): value for key, value in settings.items()}


def vocabulary_inputs(pipeline: Pipeline, table: Table) -> str:
    """The columns count with the types that release 0.1 gave them, so that its runs keep theirs."""
    try:
        builder = builder_for(pipeline, table.as_in_0_1())
    except UserError:  # so no run of that release has this table
        builder = builder_for(pipeline, table)
    left_out = {name: why.reason for name, why in builder.left_out.items()}
    roles = builder.plan, sorted(builder.listed), left_out
    return formats.digest(
        _VOCABULARY_RULES, table.fingerprint, roles, vocabulary_settings(pipeline)
    )


def pretraining_settings(pipeline: Pipeline) -> dict[str, Any]:
    own = shaping_settings(pipeline, "model", "pretrain")
    return {"recipe": pipeline.recipe, "seed": pipeline.seed} | own


def pretraining_inputs(
    pipeline: Pipeline, table: Table, vocabulary_digest: str, parent_digest: str | None = None
) -> str:
    """`parent_digest` is that of the backbone which the pretraining continues from."""
    inputs = pretraining_inputs_in_0_2(pipeline, table, vocabulary_digest, parent_digest)
    is_one_window = table.rows - held_out_rows(table.rows) <= pipeline.pretrain.shuffle_rows
    return inputs if is_one_window else formats.digest(inputs, "rows from the whole table")


def pretraining_inputs_in_0_2(
    pipeline: Pipeline, table: Table, vocabulary_digest: str, parent_digest: str | None = None
) -> str:
    """Return the name under which releases 0.1 and 0.2 kept this pretraining's checkpoints."""
    parts = ["pretrain", table.fingerprint, vocabulary_digest, pretraining_settings(pipeline)]
    if parent_digest:
        parts.append(parent_digest)
    return formats.digest(*parts)


def snapshot_of(table: Table) -> dict[str, str]:
    """Return the lineage's entry for a Delta or Iceberg table. It is no part of any identity."""
    return {"data_snapshot": table.snapshots} if table.snapshots else {}


def fingerprint(*arrays: np.ndarray) -> str:
    """Return a short name for the content of encoded rows."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
