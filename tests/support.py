"""Generated tables, and small models trained in this process."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.loop import pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.data.arrays import frame_columns
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import schema_of
from tabtransformer.data.sources import Files
from tabtransformer.features.builder import Builder
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import PAPER, ModelSettings, PretrainSettings, VocabularySettings

ROOT = Path(__file__).parents[1]
SMALL = ModelSettings(width=16, layers=1, heads=2)
SMALL_PAPER = ModelSettings(**PAPER["model"] | {"width": 16, "layers": 1, "heads": 2})

PIPELINE = """
name: churn
data:
  unlabeled: shards
  labeled: labeled.parquet
  test: test.parquet
  label: churned
model: {width: 16, layers: 1, heads: 2}
pretrain: {steps: 60, batch_size: 64, log_every: 20, checkpoint_every: 20, shuffle_rows: 800}
finetune: {budgets: [50, 200]}
report: {draws: 2}
"""


def customers(rows, seed=0):
    """A hidden segment shows, with noise, in every column, and mostly decides the label."""
    random = np.random.RandomState(seed)
    segment = random.randint(4, size=rows)

    def noisy():
        return np.where(random.rand(rows) < 0.85, segment, random.randint(4, size=rows))

    return pl.DataFrame(
        {
            "plan": np.array(["basic", "plus", "pro", "team"])[noisy()],
            "region": 10 * noisy() + random.randint(2, size=rows),
            "autopay": noisy() % 2 == 0,
            "spend": np.exp(segment + random.randn(rows) / 2),
            "tenure": np.where(
                random.rand(rows) < 0.1, np.nan, 12 * segment + random.randint(20, size=rows)
            ),
            "churned": np.where(
                random.rand(rows) < np.where(segment == 1, 0.95, 0.03), "yes", "no"
            ),
        },
        nan_to_null=True,
    ).with_columns(pl.col("tenure").cast(pl.Int64))


def remarks(rows, seed=0):
    """Return customers with a remark, whose tone alone decides `angry`."""
    random = np.random.RandomState(seed + 100)
    angry = random.rand(rows) < 0.3
    tones = (
        ["works well", "very happy", "quick reply", "great value", "would recommend", "thank you"],
        ["still broken", "very upset", "no answer", "awful service", "want refund", "never again"],
    )
    things = [
        "router",
        "invoice",
        "app",
        "phone",
        "cable",
        "account",
        "contract",
        "website",
        "technician",
        "delivery",
    ]
    texts = [
        f"The {random.choice(things)} and my {random.choice(things)}: "
        + ", ".join(random.choice(tones[int(tone)], 2, replace=False))
        for tone in angry
    ]
    return customers(rows, seed).with_columns(remark=pl.Series(texts), angry=pl.Series(angry))


def write_shards(folder, frames, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(frames):
        frame.write_parquet(folder / f"part-{index:03}.parquet", **options)
    return str(folder)


def write_project(folder):
    """Write shards that hold the label too, labeled and test rows, and a pipeline file."""
    write_shards(folder / "shards", customers(3000).iter_slices(700), row_group_size=300)
    customers(400, seed=1).write_parquet(folder / "labeled.parquet")
    customers(600, seed=2).write_parquet(folder / "test.parquet")
    (folder / "pipeline.yaml").write_text(PIPELINE)
    return folder / "pipeline.yaml"


def scan_files(paths, dialect=None, workdir=".", expected=()):
    return scan(Files(paths, dialect or Dialect()), workdir, expected)


def vocabulary_of_shards(source, settings=None, **roles):
    table = scan_files([str(source)])
    builder = Builder.for_table(table, settings or VocabularySettings(), **roles)
    return builder.build(builder.summarise(table.row_groups))


def vocabulary_of(frame):
    columns = frame_columns(frame, frame.columns)
    builder = Builder.for_table(schema_of(columns, "rows"), VocabularySettings())
    return builder.build(builder.count(columns))


def categorical_spec(counts):
    """`counts` are those of the ids, from the one for a missing cell."""
    missing, rare, *kept = counts
    values = list(map(str, range(len(kept))))
    return Categorical("c", "", len(kept), missing, rare, values, kept).spec(ModelSettings())


def numeric_spec(counts):
    missing, _, *levels = counts
    return Numeric("n", "", missing, list(range(len(levels) - 1)), levels).spec(ModelSettings())


def id_table(rows, dependent, seed=0):
    """Return ids and their specs: three skewed categories and a number, tied together or not."""
    random = np.random.RandomState(seed)
    draws = random.choice(6, size=(rows, 4), p=[0.35, 0.25, 0.15, 0.1, 0.1, 0.05])
    if dependent:
        draws = (draws[:, :1] + np.arange(4)) % 6
    draws[:, 3] = 10 * draws[:, 3] + random.randint(10, size=rows)
    ids = (FIRST_VALUE + draws).astype(np.int32)
    *categories, number = (np.bincount(column) for column in ids.T)
    return ids, [*map(categorical_spec, categories), numeric_spec(number)]


def new_learner(columns, settings, model=SMALL, precision="fp32", options=()):
    network = PretrainingModel(columns, model, settings, seed=0)
    return Learner(network, settings, 0, torch.device("cpu"), precision, options)


def train(learner, ids, held_out=None, on_checkpoint=lambda metrics: None):
    """Run the loop on `ids`, repeated as need be, and return the metrics by step."""
    settings, logged = learner.settings, {}
    rows = np.arange(settings.steps * settings.batch_size) % len(ids)
    batches = ids[rows].reshape(settings.steps, settings.batch_size, -1)
    mine = batches[learner.steps_done :, learner.share.start : learner.share.stop]
    held_out = ids[:100] if held_out is None else held_out
    pretrain(learner, [mine], held_out, logged.__setitem__, on_checkpoint)
    return {step: metrics for step, metrics in logged.items() if metrics}


def pretrained_backbone(frame, recipe="default"):
    vocabulary = vocabulary_of(frame)
    paper = recipe == "paper"
    settings = PretrainSettings(**(PAPER["pretrain"] if paper else {}) | {"steps": 120})
    learner = new_learner(vocabulary.specs(SMALL), settings, SMALL_PAPER if paper else SMALL)
    train(learner, frame_ids(frame, vocabulary))
    return Backbone(vocabulary, learner.model.encoders, recipe)


def register(store, name, backbone):
    from tabtransformer.registry.runs import Experiment

    with Experiment(store, name).run("pretrain", f"made-for-{name}", {}) as run:
        return run.register(f"{name}-backbone", backbone).uri


@contextmanager
def running_stack(folder, *servers):
    """Start those servers or all, and point this process at them."""
    from infra.stack import Stack

    stack = Stack(folder, token=os.environ["RAY_AUTH_TOKEN"])
    try:
        stack.up(*servers)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in stack.environment.items():
                if name != "MLFLOW_TRACKING_URI" or not servers:
                    patch.setenv(name, value)
            yield stack
    finally:
        stack.down()


def command(*arguments, **variables):
    """Run the command line in a process of its own."""
    line = [sys.executable, "-m", "tabtransformer", *map(str, arguments)]
    environment = os.environ | variables
    return subprocess.run(line, capture_output=True, text=True, timeout=600, env=environment)


def python(code, *arguments, blocked=(), **options):
    """Run code in a fresh process where the `blocked` packages cannot be imported."""
    block = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)}))\n"
    command = [sys.executable, "-c", block + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fill_in(path, truth, label):
    """Be the expert: write a round's labels, which `truth` has by `spend`. Returns any `id`s."""
    from openpyxl import load_workbook

    def find(spend):
        return truth.row((truth["spend"] - spend).abs().arg_min(), named=True)

    if str(path).endswith(".xlsx"):
        book = load_workbook(path)
        header, *lines = book["rows"].rows
        names = [cell.value for cell in header]
        found = [find(line[names.index("spend")].value) for line in lines]
        for line, row in zip(lines, found, strict=True):
            line[names.index(label)].value = row[label]
        book.save(path)
    else:
        is_text = str(path).endswith(".csv")
        rows = pl.read_csv(path, infer_schema=False) if is_text else pl.read_parquet(path)
        found = list(map(find, rows["spend"].cast(float)))
        rows = rows.with_columns(pl.Series(label, [row[label] for row in found]))
        (rows.write_csv if is_text else rows.write_parquet)(path)
    return [row.get("id") for row in found]


def write_workbook(path, **sheets):
    from openpyxl import Workbook

    book = Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(path)


def can_unshare():
    """Say whether this process may make mount and network namespaces."""
    command = ["unshare", "--mount", "--net", "mount", "-t", "tmpfs", "none", "/run"]
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run(command, capture_output=True).returncode
    )


def till_log(weeks, rows_a_week, seed=0, lift=lambda week: 0 * week):
    """Return sales in time order. `lift` gives what each week adds to the log odds of a return."""
    week = np.repeat(weeks, rows_a_week)
    rows, random = customers(len(week), seed).drop("churned"), np.random.RandomState(seed + 1)
    odds = -1.5 + np.log(rows["spend"].to_numpy()) / 2 - (rows["plan"] == "pro").to_numpy()
    is_returned = random.rand(len(week)) < 1 / (1 + np.exp(-odds - lift(week)))
    days = np.datetime64("2025-12-29") + 7 * week + random.randint(7, size=len(week))
    return rows.with_columns(week=week, sold_on=days, returned=is_returned)
