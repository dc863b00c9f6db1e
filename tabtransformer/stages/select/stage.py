"""One round of choosing rows to label."""

import logging
from dataclasses import dataclass

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Compute, Pipeline
from tabtransformer.config.sources import is_empty, scan_source
from tabtransformer.errors import UserError
from tabtransformer.finetuning.selection.rows import check_count, choose
from tabtransformer.finetuning.selection.selector import Selector
from tabtransformer.finetuning.selection.shortlist import size_for
from tabtransformer.model.isolation import default_settings
from tabtransformer.stages.finetune.context import open_backbone
from tabtransformer.stages.select.history import History
from tabtransformer.stages.select.pool import shortlist_table
from tabtransformer.stages.select.round_file import check_output, lies_in, write_round
from tabtransformer.storage import locking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    number: int
    rows: int
    random: int
    label: str
    output: str
    standing: list[str]


def check(pipeline: Pipeline, count: int, random: int, output: str) -> str:
    """Make the checks that read no table. Returns the label's name."""
    check_count(count, random)
    if not pipeline.data.label:
        raise UserError("`select` needs data.label: the name of the column to fill in.")
    check_output(pipeline, output)
    return pipeline.data.label


@default_settings()
def select(pipeline: Pipeline, count: int, random: int, output: str) -> Round:
    label = check(pipeline, count, random, output)
    # The first round makes its folder.
    labeled = [s for s in pipeline.data.labeled if not lies_in(output, s) or not is_empty(s)]
    data = pipeline.data.model_copy(update={"labeled": tuple(labeled)})
    pipeline = pipeline.model_copy(update={"data": data})
    shards = scan_source(pipeline, "unlabeled")
    shards.require(pipeline.data.key, "data.key")
    backbone = open_backbone(pipeline, pipeline.backbone_uri, label, shards, shards)
    backbone.vocabulary.check(shards)
    # Two rounds at once would hand out the same rows.
    with locking.hold(pipeline.lock("select")), RaySession(pipeline.workdir, Compute()) as ray:
        history = History.read(pipeline, label, shards, backbone.vocabulary)
        selector, number = (
            Selector.of(backbone, history.known, pipeline.seed),
            history.last_round + 1,
        )
        size, seed = size_for(count + random), (pipeline.seed, number)
        shortlist = shortlist_table(selector, shards, history.handed_out, size, seed, ray.start)
        chosen, plain = choose(selector, shortlist, count, random)
        if (rows := len(chosen) + len(plain)) < count + random:
            log.warning("Only %d rows are left that differ from the others.", rows)
        write_round(pipeline, label, shards, history, chosen, plain, output)
    standing = history.standing(selector, shortlist.ids[shortlist.plain], pipeline.seed)
    return Round(number, rows, len(plain), label, output, list(standing))
