"""`predict` and `embed`: in this process, or as tasks of Ray Data."""

import logging
import posixpath
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from tabtransformer.config.pipeline_file import explain
from tabtransformer.errors import UserError
from tabtransformer.process import console
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.batch import Scoring, refuse_overwriting
from tabtransformer.scoring.extras import Extras
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.output import check_name, writing
from tabtransformer.scoring.watch import Watch
from tabtransformer.stages.scoring.on_ray import score_on_ray
from tabtransformer.storage import fs
from tabtransformer.table.files.listing import list_files
from tabtransformer.table.files.scan import scan
from tabtransformer.table.readers.csv.dialect import Dialect

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    rows: str
    output: str
    keep: Sequence[str]
    dialect: Dialect
    extras: Extras

    @classmethod
    def of(
        cls,
        rows: str,
        output: str,
        keep: Sequence[str],
        csv: dict[str, Any],
        interval: bool = False,
        reasons: int = 0,
    ) -> Self:
        return cls(rows, output, keep, dialect_of(csv), Extras(interval, reasons))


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
    refuse_overwriting((file.uri for file in list_files([request.rows])), output)
    # Beside the output there is room for a copy of text files, and all nodes can see it.
    scratch = posixpath.join(posixpath.dirname(output), f".copies-{uuid.uuid4().hex[:8]}")
    with ExitStack() as held:
        held.callback(fs.delete_folder, scratch)
        table = scan([request.rows], request.dialect, scratch)
        scoring = Scoring.plan(scorer, table, request.keep, output, request.extras)
        scored = score_on_ray(scoring, table, held) if on_ray else scoring.score(table.row_groups)
        watch, done, flagged, expected = Watch(scorer.vocabulary), 0, 0, 0.0
        show = held.enter_context(console.progress("Scoring rows", table.rows, log_seconds=10))
        with writing(output, scoring.schema, table.dialect) as write:
            for rows, seen in scored:
                write(rows)
                watch.add(seen)
                if "probability" in scoring.scores.names:
                    chances = rows["probability"].to_numpy()
                    flagged, expected = flagged + (chances > 0.5).sum(), expected + chances.sum()
                show(done := done + len(rows))
    for warning in watch.warnings(table.source):
        log.warning("%s", warning)
    if isinstance(scorer, Model) and (remark := scorer.remark_on_flags(done, flagged, expected)):
        log.warning("%s", remark)
    return table.rows, list(watch.unseen.lines(scorer.vocabulary))
