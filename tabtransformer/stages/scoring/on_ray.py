"""Scoring as tasks of Ray Data."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Compute
from tabtransformer.scoring.batch import Scored, Scoring
from tabtransformer.table.schema import Table

BATCHES_PER_TASK = 4


def score_on_ray(scoring: Scoring, table: Table, held: ExitStack) -> Iterator[Scored]:
    """Yield the rows' scores in order. Ray runs until `held` closes."""
    if not (tasks := table.tasks(BATCHES_PER_TASK * scoring.batch_rows)):
        return iter(())
    logs = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-score-"))
    held.enter_context(RaySession(logs, Compute())).start()
    from tabtransformer.cluster.failures import unwrapped
    from tabtransformer.cluster.ray_data_tasks import stream

    held.enter_context(unwrapped())
    on_gpus = bool(scoring.scorer.vocabulary.attachments)  # a sentence model
    results = stream(len(tasks), lambda index: list(scoring.score(tasks[index])), on_gpus)
    return (scored for result in results for scored in result)
