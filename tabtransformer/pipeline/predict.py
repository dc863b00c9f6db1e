"""The scoring commands: files of rows in, a scorer's columns out, in this process or on Ray."""

import json
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from tabtransformer.backbone.devices import check_gpu
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.filters import scan_where
from tabtransformer.data.listing import list_files, would_list
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files
from tabtransformer.data.writing import confirming, writing
from tabtransformer.errors import UserError, listing
from tabtransformer.features.encoding import sample_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.hint_sum import HintSum
from tabtransformer.pipeline import audit
from tabtransformer.pipeline.config_file import files_with_flags
from tabtransformer.registry.loading import load_backbone
from tabtransformer.related import Link, Relations, key_rows, with_related
from tabtransformer.scoring.cleaning import Auditor, FilledTable, Filler, OddCells
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.outputs import Parts, Written, is_folder, refuse_loss, refuse_protected
from tabtransformer.scoring.related import doubts, refuse_unknown, used_relations
from tabtransformer.scoring.scorers import Scorer
from tabtransformer.scoring.streaming import BatchSummary, DriftWatch, ScoredBatch, Scoring
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import formats, fs
from tabtransformer.storage.locking import claim

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone
    from tabtransformer.scoring.export import Agreement

log = logging.getLogger(__name__)

GPU = "cuda"
KEYS = "keys:"  # as an input, before a related table's name: a row for each of its keys
BATCHES_PER_TASK = 4
USUAL_PARTS, LARGEST_PART = 2000, 1 << 30
LARGEST_OBJECT = 90e9  # pyarrow uploads in pieces of 10 MB, and S3 takes 10,000
MOST_CELLS = 20_000_000  # that `export --fast` learns from
_OUTPUTS: dict[type[Scorer], type[Scoring]] = {Filler: FilledTable, Auditor: OddCells}

# (work, tasks) -> all that the work yields for each task, in order
Runner = Callable[[Callable[[Any], Iterable[Any]], Sequence[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Request:
    """The arguments that all scoring commands share."""

    rows: Files
    output: str
    keep: Sequence[str]
    gpu: bool = False
    overwrite: bool = False
    related: Mapping[str, Files] = field(default_factory=dict)
    as_of: str | None = None

    @property
    def keys_of(self) -> str | None:
        """The related table whose keys are the rows, if the input says so."""
        return next((p.removeprefix(KEYS) for p in self.rows.paths if p.startswith(KEYS)), None)


def score_files(scorer: Scorer, request: Request, on_ray: bool = False) -> Written:
    """Write a scorer's output, and return what there is to report of it."""
    output, vocabulary = request.output, scorer.source.vocabulary
    kind = _OUTPUTS.get(type(scorer), Scoring)
    if request.gpu and not on_ray:
        check_gpu(torch.device(GPU))
    relations = needed_relations(vocabulary, request.related, request.as_of)
    of_related = [path for files in request.related.values() for path in files.paths]
    for paths in (of_related, [] if request.keys_of else request.rows.paths):
        refuse_protected(output, (file.uri for file in list_files(paths, quietly=True)))
    folders = [*of_related, *(request.rows.paths if (in_parts := is_folder(output)) else ())]
    # These outputs have the input's columns, so nothing would show that they are no shards.
    is_listed = kind is not Scoring and any(would_list(p, output) for p in request.rows.paths)
    if is_listed or any(_lies_in(output, folder) for folder in folders):
        raise UserError(f"{output} lies in the input, whose next reader would take it for rows.")
    with ExitStack() as held:
        # Beside the output there is room for a copy of text files, and all nodes can see it.
        scratch = held.enter_context(claim(f"{output.rstrip('/')}/parts" if in_parts else output))
        ray = _ray_session(held, request.gpu) if on_ray else None
        tables, keep = scan_related(relations, request.related, scratch), request.keep
        if name := request.keys_of:
            link = _link_to_rows(relations, name)
            table = key_rows(link, tables[name], request.as_of, scratch, ray.map if ray else map)
            keep = list(dict.fromkeys([*link.by, *keep]))
        else:
            table = scan(request.rows, scratch, [*vocabulary.own_columns, *keep])
        read = (file.uri for each in (table, *tables.values()) for file in each.files)
        # A catalog's files are known only now. Copies of a query's rows are no loss.
        refuse_protected(output, (uri for uri in read if not _lies_in(uri, scratch)))
        if relations:
            table = _joined(table, relations, tables, request.as_of, scratch, ray)
        scoring = kind.plan(scorer, table, keep, output)
        if request.gpu:
            scoring = replace(scoring, scorer=replace(scorer, device=GPU))
        run = _ray_runner(ray, request.gpu) if ray else _run_here
        write = _write_parts if in_parts and kind is not OddCells else _write_file
        summaries = held.enter_context(closing(write(scoring, table, request, run)))
        watch, sums, done = DriftWatch(scorer.source), Counter[str](), 0
        with process.progress("Scoring rows", table.rows, log_seconds=10) as show:
            for summary in summaries:
                watch.add(summary.counts)
                sums.update(summary.sums)
                show(done := done + summary.rows)
    if isinstance(scoring, OddCells):
        return audit.outcome(scoring, done, sums, output)
    for warning in (*watch.warnings(table.source), *scorer.warnings(done, sums)):
        log.warning("%s", warning)
    rows, notes = table.rows, [f"  {line}" for line in watch.unseen.lines(vocabulary)]
    notes[:0] = ["Cells with a rare or unseen category:"] * bool(notes)
    if isinstance(scoring, FilledTable):
        rows *= max(scoring.scorer.draws, 1)
        notes += scoring.report(done, sums)
    return Written(f"Wrote {rows:,} row{'s' * (rows != 1)} to {output}", notes, {"rows": rows})


def needed_relations(
    vocabulary: Vocabulary, related: Mapping[str, Files], as_of: str | None
) -> Relations | None:
    """Return the relations that scoring needs. Refuse flags that name other tables, or lack one."""
    refuse_unknown(vocabulary, related, as_of, "--related and --as-of")
    relations = used_relations(vocabulary)
    if absent := [name for name in (relations.tables if relations else ()) if name not in related]:
        flags = " ".join(f"--related {name}=PATH" for name in absent)
        raise UserError(
            f"The model needs the related table(s) {listing(absent)}, and stores none of their "
            f"rows. Give {flags}."
        )
    return relations


def scan_related(
    relations: Relations | None, related: Mapping[str, Files], folder: str
) -> dict[str, Table]:
    """Scan the tables that the relations read. Text files are copied below `folder`."""
    tables = relations.tables if relations else {}
    return {name: scan(related[name], folder, own.held) for name, own in tables.items()}


def _link_to_rows(relations: Relations | None, name: str) -> Link:
    names = relations.children(None) if relations else []
    if not relations or name not in names:
        own = f"one of {listing(names)}" if names else "but the model has none"
        raise UserError(f"{KEYS} takes a related table that joins the rows, {own}.")
    return relations.link(name)


def _joined(
    table: Table,
    relations: Relations,
    tables: Mapping[str, Table],
    as_of: str | None,
    folder: str,
    ray: RaySession | None,
) -> Table:
    for name in relations.children(None) if as_of and as_of not in table.columns else ():
        if table.files == tables[name].files and not relations.link(name).is_lookup:
            message = "The input is %s itself, so each event is scored. %s%s gives a row per key."
            log.warning(message, name, KEYS, name)
    joined = with_related(table, relations, tables, as_of, folder, ray.map if ray else map)
    for doubt in doubts(table, joined, relations, tables, as_of):
        log.warning("%s", doubt)
    return joined


def _lies_in(uri: str, folder: str) -> bool:
    return f"{fs.identity(uri)}/".startswith(f"{fs.identity(folder).rstrip('/')}/")


def _run_here(work: Callable[[Any], Iterable[Any]], tasks: Sequence[Any]) -> Iterator[Any]:
    return chain.from_iterable(map(work, tasks))


def _ray_session(held: ExitStack, gpu: bool) -> RaySession:
    """Return a Ray that starts with the first task and stops when `held` closes."""
    logs = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-score-"))
    with_gpus = ComputeSettings(gpu=True, workers=max(torch.cuda.device_count(), 1))
    return held.enter_context(RaySession(logs, with_gpus if gpu else ComputeSettings()))


def _ray_runner(ray: RaySession, gpu: bool) -> Runner:
    def run(work: Callable[[Any], Iterable[Any]], tasks: Sequence[Any]) -> Iterator[Any]:
        if gpu and tasks:
            ray.resources()  # refuses a cluster that can never have a GPU
        return chain.from_iterable(ray.map(lambda task: list(work(task)), tasks, gpu))

    return run


def _write_file(
    scoring: Scoring, table: Table, request: Request, run: Runner
) -> Generator[BatchSummary, None, None]:
    """Write one file, unless that would lose cells of the file that is there."""
    uri, state = request.output, _state_of(request.output)
    is_list, opening = isinstance(scoring, OddCells), writing
    if isinstance(scoring, FilledTable):
        # A cell that someone has corrected looks like any other, so only the same file is no loss.
        opening = confirming if state[0] and not request.overwrite else writing
    elif not (request.overwrite or is_list):
        refuse_loss(uri, scoring, table)
    if (
        fs.is_remote(uri)
        and not is_list
        and (size := table.rows * scoring.row_bytes) > LARGEST_OBJECT
    ):
        raise UserError(
            f"The output would have about {size / 1e9:,.0f} GB, which is too much for one "
            "object on S3. End its name with /, and it is written as a folder of parts."
        )
    task_rows = BATCHES_PER_TASK * scoring.batch_rows
    tasks = [table.row_groups] if run is _run_here else table.tasks(task_rows)

    def scored() -> Iterator[ScoredBatch]:
        yield from run(scoring.score, tasks)
        if not request.overwrite and _state_of(uri) != state:
            raise UserError(f"{uri} was changed while the rows were scored, so it stays as it is.")

    if isinstance(scoring, OddCells):
        yield from audit.write_list(scoring, scored(), uri, scoring.style(table), request.overwrite)
    else:
        yield from scoring.write(scored(), uri, scoring.style(table), opening)


def _state_of(uri: str) -> tuple[int | None, int | None]:
    found = fs.info(uri)
    return found.size, found.mtime_ns


def _write_parts(
    scoring: Scoring, table: Table, request: Request, run: Runner
) -> Generator[BatchSummary, None, None]:
    """Write a folder with one part per task, keeping the parts that an earlier run wrote."""
    rows = min(table.rows // USUAL_PARTS, LARGEST_PART // scoring.row_bytes)
    tasks = table.tasks(max(rows, BATCHES_PER_TASK * scoring.batch_rows)) or [[]]
    sizes = [sum(piece.rows for piece in task) for task in tasks]
    scorer = scoring.scorer.source.digest, scoring.scorer.options
    filled = [list(scoring.names)] if isinstance(scoring, FilledTable) else []
    inputs = formats.digest(scorer, table.fingerprint, str(scoring.schema), sizes, *filled)
    uri, style = request.output, scoring.style(table)
    parts = Parts.open(uri, len(tasks), inputs, request.overwrite)
    if len(missing := parts.missing()) < len(tasks):
        log.info("%d of %d parts are in %s already.", len(tasks) - len(missing), len(tasks), uri)

    def write(number: int) -> Iterator[BatchSummary]:
        return scoring.write(scoring.score(tasks[number]), parts.uri(number), style)

    yield from run(write, missing)
    parts.finish()


def backbone_to_audit(model: Model, given: str | None, tracking_uri: str | None) -> "Backbone":
    """Return the given backbone, or else the one that the model was fitted on."""
    if given:
        return load_backbone(given, tracking_uri)
    source, inputs = model.lineage.get("backbone", "memory"), model.lineage.get("backbone_inputs")
    why = "it was never stored"
    if source not in ("memory", "untrained"):
        try:
            backbone = load_backbone(source, tracking_uri)
        except UserError as error:
            why = f"{source} cannot be loaded: {str(error).rstrip('.')}"
        else:
            if not inputs or inputs in backbone.lineage.values():
                return backbone
            why = f"{source} is now another one"
    raise UserError(f"--audit needs the model's backbone, but {why}. Give it with --backbone.")


# The rows for `export --fast`


def distilled(
    model: "Model | Backbone",
    named: list[Any] | None,
    flags: dict[str, Any],
    tracking_uri: str | None,
) -> tuple[Model, "Agreement"]:
    """Return a model's fast copy, taught on a sample of the named rows or of its own shards."""
    from tabtransformer.scoring.export import MOST_ROWS, distil, refuse_related

    if not isinstance(model, Model):
        raise UserError("--fast takes a fine-tuned model, not a backbone.")
    if isinstance(model.network, HintSum):
        raise UserError("A model from hints alone is as fast as can be. Export it without --fast.")
    refuse_related(model)
    source = files_with_flags(named, flags) if named else _shards_of(model, flags, tracking_uri)
    where = None if named else model.lineage.get("unlabeled_where")
    with tempfile.TemporaryDirectory(prefix="tt-fast-") as copies:
        try:
            table = scan_where(source, where, copies, model.vocabulary.columns)
        except UserError as error:
            advice = "" if named else " If the shards have moved, name them with --unlabeled."
            raise UserError(f"{error}{advice}") from error
        model.vocabulary.check(table)
        rows = min(MOST_ROWS, MOST_CELLS // len(model.vocabulary.features))
        ids = sample_ids(table, model.vocabulary, rows, seed=0)
    log.info("Distilling on %s rows of %s.", f"{len(ids):,}", table.source)
    return distil(model, ids)


def _shards_of(model: Model, flags: dict[str, Any], tracking_uri: str | None) -> Files:
    """Return the unlabeled shards of a model's pipeline, or else those of its backbone."""
    if known := model.lineage.get("unlabeled"):
        own = json.loads(model.lineage.get("unlabeled_csv", "{}"))
        if origins := model.lineage.get("unlabeled_origins"):
            # The user's password must not go to a host that only a model names.
            raise UserError(
                f"The model's unlabeled rows came from {origins}. Name them with --unlabeled, and "
                "for a database with --query too."
            )
        return files_with_flags(json.loads(known), flags or own)
    with suppress(UserError, KeyError):
        path = [load_backbone(model.lineage["backbone"], tracking_uri).lineage["data"]]
        return files_with_flags(path, flags)
    raise UserError("--fast learns from unlabeled rows. Name them with --unlabeled.")
