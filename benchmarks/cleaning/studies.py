"""What is measured. A study of a table gives a few scores."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

import polars as pl

from benchmarks.accuracy import recipe
from benchmarks.accuracy.splits import Split
from benchmarks.cleaning import generated, product
from benchmarks.cleaning.tasks import SCORED_ROWS, Fault, Task
from tabtransformer.data.arrays import frame_columns
from tabtransformer.data.schema import schema_of
from tabtransformer.features.builder import Builder, vocabulary_from
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.in_memory import new_backbone
from tabtransformer.pipeline.sizing import size_for
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import PretrainSettings, VocabularySettings, output_bins_for
from tabtransformer.storage import formats

REVISION = 3  # raise it when the code of tabtransformer/cleaning changes the scores
DEVELOPED = ("adult", "bank_marketing", "hotel_bookings", "diamonds")
UNSEEN = ("qsar_bio", "seismicbumps", "sylvine", "credit_default", "crash_deaths")  # by these jobs
CURVED = ("adult", "hotel_bookings")
RIVALS = ("commonest", "neighbours", "iterative", "per_column", "rounded")
# Each differs from the defaults in one thing, and is scored on validation rows.
CURVES: dict[str, dict[str, Any]] = {
    "The defaults": {},
    **{f"{steps:,} steps": {"pretrain": {"steps": steps}} for steps in (300, 1000, 12_000)},
    **{f"Width {width}": {"model": {"width": width}} for width in (16, 64)},
    **{f"{rows:,} rows": {"rows": rows} for rows in (2000, 10_000)},
    "AdamW": {"pretrain": {"optimizer": "adamw"}},
    "Half of the cells corrupted": {"pretrain": {"corruption_rate": 0.5}},
    "Numbers predicted in 16 bins": {"model": {"output_bins": 0}},
}

Scores = dict[str, float]
Study = Callable[[Path, Path], Scores]  # takes the folders of the data and of the work


def stamp(method: str) -> str:
    return "rivals" if method in RIVALS else formats.digest(REVISION, recipe.stamp("default"))


def _rival(table: str, name: str, data: Path, work: Path) -> Scores:
    from benchmarks.cleaning import rivals

    task = Task(Split(table, data, work), "test")
    with warnings.catch_warnings(action="ignore"):
        return task.judge_filling(rivals.RIVALS[name](task))


def _default(table: str, data: Path, work: Path) -> Scores:
    task = Task(Split(table, data, work), "test")
    backbone = task.split.pretrain_here("default")
    scores = product.filling(backbone, task) | {
        "listed": product.listed_share(backbone, task.truth)
    }
    for fault in (each for each in get_args(Fault) if task.categories or each != "typos"):
        scores |= {f"{fault}_{k}": v for k, v in product.spotting(backbone, task, fault).items()}
    return scores


def _sized(table: str, data: Path, work: Path) -> Scores:
    task = Task(Split(table, data, work), "test")
    steps = size_for(rows := len(task.train), PretrainSettings.batch_size, None).steps
    sized: dict[str, Any] = {
        "pretrain": {"steps": steps},
        "model": {"output_bins": output_bins_for(rows)},
    }
    return product.filling(task.split.pretrain_here("default", **sized), task)


def _curve(table: str, name: str, data: Path, work: Path) -> Scores:
    task, settings = Task(Split(table, data, work), "validation"), CURVES[name]
    backbone = task.split.pretrain_here(
        f"rows{settings['rows']}" if "rows" in settings else "default", **settings
    )
    return product.filling(backbone, task) | product.spotting(backbone, task, "swaps")


def _pretrained(rows: pl.DataFrame) -> Backbone:
    """Pretrain as a pipeline with no settings does."""
    table = schema_of(columns := frame_columns(rows, rows.columns), "The table")
    builder = Builder.for_table(table, VocabularySettings(), None, (), None)
    vocabulary = vocabulary_from(len(rows), builder.outcomes(builder.count(columns)), None)
    tokens = vocabulary.for_pretraining()
    backbone = new_backbone(tokens, frame_ids(rows, tokens), PretrainSettings().steps, 0)
    return backbone.with_vocabulary(vocabulary)


def _hospital(data: Path, work: Path) -> Scores:
    dirty, clean = (
        pl.read_parquet(data / f"dirty/hospital{end}.parquet") for end in ("", "-clean")
    )
    return product.mending(_pretrained(dirty), dirty, clean)


def _clean(table: str, data: Path, work: Path) -> Scores:
    rows = generated.TABLES[table]()
    backbone = _pretrained(rows[:-SCORED_ROWS])
    return {"listed": product.listed_share(backbone, rows[-SCORED_ROWS:])}


def studies() -> Iterator[tuple[str, str, Study]]:
    """Yield each table and method, with what measures it."""
    for table in (*DEVELOPED, *UNSEEN):
        yield table, "default", partial(_default, table)
        yield from ((table, name, partial(_rival, table, name)) for name in RIVALS)
    yield from ((table, "sized", partial(_sized, table)) for table in UNSEEN)
    yield "hospital", "default", _hospital
    yield from ((table, "default", partial(_clean, table)) for table in generated.TABLES)
    for table in CURVED:
        yield from ((table, name, partial(_curve, table, name)) for name in CURVES)
