"""Whether drift warnings fire for changed columns, and for no others."""

import json
from collections import defaultdict

import numpy as np
import polars as pl

from benchmarks.trust.tables import Rows, Tables
from tabtransformer.finetuning.in_memory_backbone import vocabulary_of
from tabtransformer.table.columns import ROLES
from tabtransformer.table.frames import frame_columns
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.drift import Unseen, count_ids, differences

CHANGED_COLUMNS, CHANGED_ROWS = 4, 500  # of each role, in each table


def _drifted(vocabulary: Vocabulary, rows: pl.DataFrame) -> set[str]:
    counts = count_ids(vocabulary, vocabulary.encode_frame(rows))
    return set(differences(vocabulary, counts, Unseen(), are_new=True))


def _other_mix(cells: pl.Series) -> pl.Series:
    """Give half of the commonest category's rows the second commonest."""
    first, second = cells.value_counts(sort=True)[:2, 0]
    at = (cells == first).arg_true()[::2]
    return cells.clone().scatter(at, second)


def drift(tables: Tables) -> Rows:
    fired: dict[str, list[bool]] = defaultdict(list)
    for table in json.loads((tables.source / "tables.json").read_text()):
        split = tables.split(table)
        train = split.rows("train").drop(split.spec["label"], *split.text_columns)
        roles = {role: split.spec[role] for role in ROLES if role in split.spec}
        vocabulary = vocabulary_of(frame_columns(train, train.columns), table, **roles)
        rows = split.rows(tables.scored)
        fired["None: whole files"].append(bool(_drifted(vocabulary, rows)))
        for start in range(0, min(len(rows), 500) - 49, 50):
            fired["None: 50 rows at a time"].append(bool(_drifted(vocabulary, rows[start:][:50])))
        rows, changes = rows[:CHANGED_ROWS], []
        for name in roles["numeric"][:CHANGED_COLUMNS]:
            if rows[name].dtype.is_numeric():
                changes += [("A number times 100", rows[name].cast(float) * 100)]
                changes += [("A number times 2.54", rows[name].cast(float) * 2.54)]
            changes += [("A column emptied", rows[name].clear(len(rows)))]
        for name in roles["categorical"][:CHANGED_COLUMNS]:
            counts = rows[name].value_counts()["count"].to_numpy()
            if len(counts) > 1 and counts.max() > len(rows) / 2 and not rows[name].has_nulls():
                changes += [
                    ("Half of a majority moved to another category", _other_mix(rows[name]))
                ]
            changes += [("A column emptied", rows[name].clear(len(rows)))]
        for change, cells in changes:
            fired[change].append(cells.name in _drifted(vocabulary, rows.with_columns(cells)))
    yield "Change", "Cases", "Warned"
    for change, each in sorted(fired.items()):
        yield change, str(len(each)), str(np.sum(each))
