"""Scoring as tasks of Ray Data."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Compute
from tabtransformer.scoring.batch import Scored, Scoring
from tabtransformer.table.schema import Piece, Table

BATCHES_PER_TASK = 4


def _tasks(table: Table, rows: int) -> list[list[Piece]]:
    """Cut large row groups, and join small ones, into tasks of about so many rows."""
    tasks: list[list[Piece]] = []
    room = 0
    for group in table.row_groups:
        size = math.ceil(group.rows / math.ceil(group.rows / rows))
        for start in range(0, group.rows, size):
            piece = replace(group, start=start, stop=min(start + size, group.rows))
            if piece.rows > room:
                tasks.append([])
                room = rows
            tasks[-1].append(piece)
            room -= piece.rows
    return tasks


def score_on_ray(scoring: Scoring, table: Table, held: ExitStack) -> Iterator[Scored]:
    """Yield the rows' scores in order. Ray runs until `held` closes."""
    if not (tasks := _tasks(table, BATCHES_PER_TASK * scoring.batch_rows)):
        return iter(())
    logs = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-score-"))
    held.enter_context(RaySession(logs, Compute())).start()
    from tabtransformer.cluster.failures import unwrapped
    from tabtransformer.cluster.ray_data_tasks import stream

    held.enter_context(unwrapped())
    on_gpus = bool(scoring.scorer.vocabulary.attachments)  # a sentence model
    results = stream(len(tasks), lambda index: list(scoring.score(tasks[index])), on_gpus)
    return (scored for result in results for scored in result)
