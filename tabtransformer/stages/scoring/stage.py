"""`predict` and `embed`: in this process, or as tasks of Ray Data."""

import logging
import posixpath
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from pydantic import ValidationError

from tabtransformer.config.pipeline_file import explain
from tabtransformer.errors import UserError
from tabtransformer.process import console
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.batch import Scoring, Tally, refuse_overwriting
from tabtransformer.scoring.extras import Extras
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.output import check_name
from tabtransformer.scoring.parts import Parts, is_folder
from tabtransformer.scoring.watch import Watch
from tabtransformer.stages.scoring.on_ray import map_on_ray
from tabtransformer.storage import formats, fs
from tabtransformer.table.files.listing import list_files
from tabtransformer.table.files.scan import scan
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.schema import Table
from tabtransformer.training.gpu_probe import check_gpu

log = logging.getLogger(__name__)

GPU = "cuda"
BATCHES_PER_TASK = 4
USUAL_PARTS, LARGEST_PART = 2000, 1 << 30
LARGEST_OBJECT = 90e9  # pyarrow uploads in pieces of 10 MB, and S3 takes 10,000

OnRay = Callable[[Callable[[int], Iterable[Any]], int], Iterator[Any]]  # numbered tasks, in order


@dataclass(frozen=True)
class Request:
    rows: str
    output: str
    keep: Sequence[str]
    dialect: Dialect
    extras: Extras
    gpu: bool

    @classmethod
    def of(
        cls,
        rows: str,
        output: str,
        keep: Sequence[str],
        csv: dict[str, Any],
        interval: bool = False,
        reasons: int = 0,
        gpu: bool = False,
    ) -> Self:
        return cls(rows, output, keep, dialect_of(csv), Extras(interval, reasons), gpu)


def dialect_of(csv: dict[str, Any]) -> Dialect:
    try:
        return Dialect(**csv)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def score_files(
    scorer: Model | Backbone, request: Request, on_ray: bool = False
) -> tuple[int, list[str]]:
    """Write one row per input row, in order. Returns their number, and what was unseen."""
    output = request.output
    check_name(output)
    if request.gpu and not on_ray:
        check_gpu(torch.device(GPU))
    refuse_overwriting((file.uri for file in list_files([request.rows])), output, scorer)
    if (in_parts := is_folder(output)) and _lies_in(output, request.rows):
        raise UserError(f"{output} lies in the input, whose next reader would take it for rows.")
    # Beside the output there is room for a copy of text files, and all nodes can see it.
    scratch = posixpath.join(posixpath.dirname(output), f".copies-{uuid.uuid4().hex[:8]}")
    with ExitStack() as held:
        held.callback(fs.delete_folder, scratch)
        table = scan([request.rows], request.dialect, scratch)
        scoring = Scoring.plan(scorer, table, request.keep, output, request.extras)
        scoring = replace(scoring, device=GPU) if request.gpu else scoring
        on_gpus, run = bool(scorer.vocabulary.attachments), None  # a sentence model gains by them
        if on_ray:
            run = partial(map_on_ray, held=held, on_gpus=on_gpus, needs_gpu=request.gpu)
        write = _write_parts if in_parts else _write_file
        tallies = held.enter_context(closing(write(scoring, table, output, run)))
        watch, done, flagged, expected = Watch(scorer.vocabulary), 0, 0, 0.0
        with console.progress("Scoring rows", table.rows, log_seconds=10) as show:
            for tally in tallies:
                watch.add(tally.seen)
                flagged, expected = flagged + tally.flagged, expected + tally.expected
                show(done := done + tally.rows)
    for warning in watch.warnings(table.source):
        log.warning("%s", warning)
    if isinstance(scorer, Model) and (remark := scorer.remark_on_flags(done, flagged, expected)):
        log.warning("%s", remark)
    return table.rows, list(watch.unseen.lines(scorer.vocabulary))


def _lies_in(uri: str, folder: str) -> bool:
    return f"{fs.identity(uri)}/".startswith(f"{fs.identity(folder).rstrip('/')}/")


def _write_file(
    scoring: Scoring, table: Table, uri: str, on_ray: OnRay | None
) -> Generator[Tally, None, None]:
    if fs.is_remote(uri) and (size := table.rows * scoring.row_bytes) > LARGEST_OBJECT:
        raise UserError(
            f"The output would have about {size / 1e9:,.0f} GB, which is too much for one "
            "object on S3. End its name with /, and it is written as a folder of parts."
        )
    tasks = table.tasks(BATCHES_PER_TASK * scoring.batch_rows)
    if on_ray:
        scored = on_ray(lambda index: scoring.score(tasks[index]), len(tasks))
    else:
        scored = scoring.score(table.row_groups)
    yield from scoring.write(scored, uri, table.dialect)


def _write_parts(
    scoring: Scoring, table: Table, uri: str, on_ray: OnRay | None
) -> Generator[Tally, None, None]:
    """Each task writes its own part. Those that an earlier run wrote are kept."""
    rows = min(table.rows // USUAL_PARTS, LARGEST_PART // scoring.row_bytes)
    tasks = table.tasks(max(rows, BATCHES_PER_TASK * scoring.batch_rows)) or [[]]
    sizes = [sum(piece.rows for piece in task) for task in tasks]
    inputs = formats.digest(scoring.scorer.digest, table.fingerprint, str(scoring.schema), sizes)
    parts, dialect = Parts.open(uri, len(tasks), inputs), table.dialect
    if len(missing := parts.missing()) < len(tasks):
        log.info("%d of %d parts are in %s already.", len(tasks) - len(missing), len(tasks), uri)

    def write(place: int) -> Iterator[Tally]:
        return scoring.write(
            scoring.score(tasks[missing[place]]), parts.uri(missing[place]), dialect
        )

    places = range(len(missing))
    yield from on_ray(write, len(places)) if on_ray else chain.from_iterable(map(write, places))
    parts.finish()
