"""Whether drift warnings fire for changed columns, and for no others."""

import json
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.accuracy.splits import Split
from benchmarks.trust.tables import Rows, Tables
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.drift import FileDrift, Unseen, count_ids, differences, far_cells
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import ROLES
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.in_memory import vocabulary_of

CHANGED_COLUMNS, CHANGED_ROWS = 4, 500  # of each role, in each table
FILES = 12


def _counted(vocabulary: Vocabulary, rows: pl.DataFrame) -> tuple[np.ndarray, Unseen]:
    ids, unseen = frame_ids(rows, vocabulary), Unseen()
    unseen.note(vocabulary, frame_columns(rows, vocabulary.columns), ids)
    return count_ids(vocabulary, ids), unseen


def _drifted(vocabulary: Vocabulary, rows: pl.DataFrame) -> set[str]:
    return set(differences(vocabulary, *_counted(vocabulary, rows), are_new=True))


def _other_mix(cells: pl.Series) -> pl.Series:
    """Give half of the commonest category's rows the second commonest."""
    first, second = cells.value_counts(sort=True)[:2, 0]
    at = (cells == first).arg_true()[::2]
    return cells.clone().scatter(at, second)


def _by_file(vocabulary: Vocabulary, files: list[pl.DataFrame]) -> dict[str, str]:
    found, unseen = FileDrift(vocabulary), Unseen()
    for number, rows in enumerate(files):
        counts, own = _counted(vocabulary, rows)
        found.add(f"{number}.csv", counts, own, ())
        unseen.add(own)
    return found.differences(unseen)


def _vocabularies(tables: Tables) -> Iterator[tuple[Split, dict[str, list[str]], Vocabulary]]:
    for table in json.loads((tables.source / "tables.json").read_text()):
        split = tables.split(table)
        train = split.rows("train").drop(split.spec["label"], *split.text_columns)
        roles = {role: split.spec[role] for role in ROLES if role in split.spec}
        vocabulary = vocabulary_of(frame_columns(train, train.columns), table, **roles)
        yield split, roles, vocabulary


def drift(tables: Tables) -> Rows:
    fired: dict[str, list[bool]] = defaultdict(list)
    for split, roles, vocabulary in _vocabularies(tables):
        rows = split.rows(tables.scored)
        numbers = [name for name in roles["numeric"] if rows[name].dtype.is_numeric()]
        for order in (*numbers[:2], *roles["categorical"][:2]):
            files = list(rows.sort(order, maintain_order=True).iter_slices(-(-len(rows) // FILES)))
            fired["None: sorted files"].append(bool(_by_file(vocabulary, files)))
            for name in numbers[2:3]:
                files[2] = files[2].with_columns(pl.col(name).cast(float) * 100)
                is_named = "in 2.csv" in _by_file(vocabulary, files).get(name, "")
                fired["A number times 100, in one of the sorted files"].append(is_named)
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


def far(tables: Tables) -> Rows:
    found: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, int))
    for split, roles, vocabulary in _vocabularies(tables):
        rows = split.rows(tables.scored)
        numbers = pl.col([name for name in roles["numeric"] if rows[name].dtype.is_numeric()])
        cases = {
            "The table's own": rows,
            "100 times a column's largest": rows[:1].with_columns(
                rows.select(numbers.max() * 100.0)
            ),
            "-999": rows[:1].with_columns(numbers.cast(float).fill_null(0) * 0 - 999),
        }
        for name, each in cases.items():
            cells = far_cells(vocabulary, frame_columns(each, vocabulary.columns))
            count = len(each) * each.select(numbers).width
            found[name] += [count, sum(len(own.rows) for own in cells)]
    yield "Numbers", "Cells", "Counted as far"
    for name, counts in found.items():
        yield name, *(f"{count:,}" for count in counts)
