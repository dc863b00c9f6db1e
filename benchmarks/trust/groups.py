"""Tables whose features give a row's group away, and whose label is a coin toss per group."""

import numpy as np
import polars as pl

from benchmarks.accuracy.draws import examples_of
from benchmarks.trust.tables import Rows, Tables
from tabtransformer.data.arrays import frame_columns
from tabtransformer.data.values import as_text
from tabtransformer.evaluation.comparison import Methods, Trials
from tabtransformer.evaluation.groups import find_hidden_group
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.labels.splits import SplitBy
from tabtransformer.labels.target import Examples, Target
from tabtransformer.settings import HeadSettings

ROWS, SEEDS, GROUPS = 300, 6, (12, 60)


def grouped_table(groups: int, rows: int, seed: int) -> pl.DataFrame:
    random = np.random.RandomState(seed)
    group = random.randint(groups, size=rows)
    numbers = random.randn(groups, 5)[group] + 0.05 * random.randn(rows, 5)
    label = random.permutation(np.arange(groups) % 2)[group]
    columns = {f"number_{index}": cells for index, cells in enumerate(numbers.T)}
    return pl.DataFrame(columns | {"customer": [f"c{each}" for each in group], "label": label})


def _is_warned(methods: Methods, rows: Examples, frame: pl.DataFrame) -> bool:
    cells = {name: as_text(frame[name], name).fill_null("") for name in frame.columns}
    columns = {name: own.to_numpy() for name, own in cells.items()}
    return find_hidden_group(methods, rows, columns) is not None


def groups(tables: Tables) -> Rows:
    yield "Tables", "AUC, split by rows", "Warned", "AUC with `data.group`"
    for count in GROUPS:
        found = []
        for seed in range(SEEDS):
            frame = grouped_table(count, ROWS, seed)
            vocabulary = vocabulary_of(frame_columns(frame, frame.columns[:-2]), "generated")
            target = Target.infer(frame["label"], "label")
            methods = Methods(new_backbone(vocabulary, None, 0, 0), target, HeadSettings(), 0)
            rows = Examples(frame_ids(frame, vocabulary), frame["label"].to_numpy())
            plans = (
                Trials.plan(rows, None, ROWS, 1, 0, split_by)
                for split_by in (SplitBy(), SplitBy(frame["customer"].to_numpy()))
            )
            aucs = [methods.scored("pretrained", plan).estimate("auc").value for plan in plans]
            found.append([*aucs, _is_warned(methods, rows, frame.drop("label"))])
        by_row, by_group, warned = np.mean(found, axis=0)
        yield f"{SEEDS} of {count} groups", f"{by_row:.2f}", f"{warned:.0%}", f"{by_group:.2f}"
    needless = []
    for split, methods in tables.binary():
        frame = split.rows("labels/500-0")
        rows = examples_of(split, methods.backbone, frame)
        needless.append(_is_warned(methods, rows, frame.drop(methods.target.name)))
    yield f"{len(needless)} public ones, 500 random labels", "", f"{np.mean(needless):.0%}", ""
