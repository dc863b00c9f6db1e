"""`predict` and `embed`: files of rows in, scores out, in this process or as tasks of Ray Data."""

import json
import logging
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar

import torch
from pydantic import ValidationError

from tabtransformer.backbone.devices import check_gpu
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.listing import list_files
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import scan
from tabtransformer.data.writing import check_name
from tabtransformer.errors import UserError
from tabtransformer.features.vocabulary import sample_ids
from tabtransformer.pipeline.config_file import explain
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.export import MOST_ROWS, Agreement, distil
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.outputs import Parts, is_folder, refuse_loss, refuse_protected
from tabtransformer.scoring.scorers import Extras, Scored, Scoring, Tally, Watch
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import formats, fs
from tabtransformer.storage.locking import claim

Result = TypeVar("Result")


def map_on_ray(
    work: Callable[[int], Iterable[Result]],
    count: int,
    held: ExitStack,
    needs_gpu: bool,
) -> Iterator[Result]:
    """Yield the tasks' results in order. Ray runs until `held` closes."""
    if not count:
        return iter(())
    logs = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-score-"))
    compute = (
        ComputeSettings(gpu=True, workers=max(torch.cuda.device_count(), 1))
        if needs_gpu
        else ComputeSettings()
    )
    ray = held.enter_context(RaySession(logs, compute))
    ray.start()
    if needs_gpu:
        ray.resources()  # or refuses a cluster that can never have one
    from tabtransformer.cluster.tasks import stream, unwrapped

    held.enter_context(unwrapped())
    streamed = stream(count, lambda index: list(work(index)), needs_gpu)
    return (each for results in streamed for each in results)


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
        with process.progress("Scoring rows", table.rows, log_seconds=10) as show:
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


MOST_CELLS = 20_000_000


def _shards_of(
    model: Model, dialect: Dialect, tracking_uri: str | None
) -> tuple[list[str], Dialect]:
    """Return the pipeline's, or else those that the backbone was pretrained on."""
    if known := model.lineage.get("unlabeled"):
        own = Dialect.model_validate_json(model.lineage.get("unlabeled_csv", "{}"))
        return json.loads(known), dialect if dialect.model_fields_set else own
    with suppress(UserError, KeyError):
        return [load_backbone(model.lineage["backbone"], tracking_uri).lineage["data"]], dialect
    raise UserError("--fast learns from unlabeled rows. Name them with --unlabeled.")


def distilled(
    model: Model | Backbone, named: list[str] | None, dialect: Dialect, tracking_uri: str | None
) -> tuple[Model, Agreement]:
    if not isinstance(model, Model):
        raise UserError("--fast takes a fine-tuned model, not a backbone.")
    sources, dialect = (named, dialect) if named else _shards_of(model, dialect, tracking_uri)
    with tempfile.TemporaryDirectory(prefix="tt-fast-") as copies:
        try:
            table = scan(sources, dialect, copies)
        except UserError as error:
            advice = "" if named else " If the shards have moved, name them with --unlabeled."
            raise UserError(f"{error}{advice}") from error
        model.vocabulary.check(table)
        rows = min(MOST_ROWS, MOST_CELLS // len(model.vocabulary.features))
        ids = sample_ids(table, model.vocabulary, rows, seed=0)
    log.info("Distilling on %s rows of %s.", f"{len(ids):,}", table.source)
    return distil(model, ids)
