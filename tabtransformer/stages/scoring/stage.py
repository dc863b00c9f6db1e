"""`predict` and `embed`: in this process, or as tasks of Ray Data."""

import logging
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
from tabtransformer.scoring.batch import Scored, Scoring, Tally
from tabtransformer.scoring.extras import Extras
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.output import check_name
from tabtransformer.scoring.parts import Parts, is_folder
from tabtransformer.scoring.replacing import refuse_loss, refuse_protected
from tabtransformer.scoring.watch import Watch
from tabtransformer.stages.scoring.on_ray import map_on_ray
from tabtransformer.storage import formats, fs
from tabtransformer.storage.claims import claim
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
    overwrite: bool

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
        overwrite: bool = False,
    ) -> Self:
        return cls(rows, output, keep, dialect_of(csv), Extras(interval, reasons), gpu, overwrite)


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
    refuse_protected(output, (file.uri for file in list_files([request.rows], quietly=True)))
    if (in_parts := is_folder(output)) and _lies_in(output, request.rows):
        raise UserError(f"{output} lies in the input, whose next reader would take it for rows.")
    with ExitStack() as held:
        # Beside the output there is room for a copy of text files, and all nodes can see it.
        scratch = held.enter_context(claim(f"{output.rstrip('/')}/parts" if in_parts else output))
        table = scan([request.rows], request.dialect, scratch)
        scoring = Scoring.plan(scorer, table, request.keep, output, request.extras)
        scoring = replace(scoring, device=GPU) if request.gpu else scoring
        run = None
        if on_ray:
            run = partial(map_on_ray, held=held, needs_gpu=request.gpu)
        write = _write_parts if in_parts else _write_file
        tallies = held.enter_context(closing(write(scoring, table, request, run)))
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
    scoring: Scoring, table: Table, request: Request, on_ray: OnRay | None
) -> Generator[Tally, None, None]:
    uri, state = request.output, _state_of(request.output)
    if not request.overwrite:
        refuse_loss(uri, scoring, table)
    if fs.is_remote(uri) and (size := table.rows * scoring.row_bytes) > LARGEST_OBJECT:
        raise UserError(
            f"The output would have about {size / 1e9:,.0f} GB, which is too much for one "
            "object on S3. End its name with /, and it is written as a folder of parts."
        )
    tasks = table.tasks(BATCHES_PER_TASK * scoring.batch_rows)

    def scored() -> Iterator[Scored]:
        if on_ray:
            yield from on_ray(lambda index: scoring.score(tasks[index]), len(tasks))
        else:
            yield from scoring.score(table.row_groups)
        if not request.overwrite and _state_of(uri) != state:
            raise UserError(f"{uri} was changed while the rows were scored, so it stays as it is.")

    yield from scoring.write(scored(), uri, table.dialect)


def _state_of(uri: str) -> tuple[int | None, int | None]:
    found = fs.info(uri)
    return found.size, found.mtime_ns


def _write_parts(
    scoring: Scoring, table: Table, request: Request, on_ray: OnRay | None
) -> Generator[Tally, None, None]:
    """Each task writes its own part. Those that an earlier run wrote are kept."""
    rows = min(table.rows // USUAL_PARTS, LARGEST_PART // scoring.row_bytes)
    tasks = table.tasks(max(rows, BATCHES_PER_TASK * scoring.batch_rows)) or [[]]
    sizes = [sum(piece.rows for piece in task) for task in tasks]
    inputs = formats.digest(scoring.scorer.digest, table.fingerprint, str(scoring.schema), sizes)
    uri, dialect = request.output, table.dialect
    parts = Parts.open(uri, len(tasks), inputs, request.overwrite)
    if len(missing := parts.missing()) < len(tasks):
        log.info("%d of %d parts are in %s already.", len(tasks) - len(missing), len(tasks), uri)

    def write(place: int) -> Iterator[Tally]:
        return scoring.write(
            scoring.score(tasks[missing[place]]), parts.uri(missing[place]), dialect
        )

    places = range(len(missing))
    yield from on_ray(write, len(places)) if on_ray else chain.from_iterable(map(write, places))
    parts.finish()
