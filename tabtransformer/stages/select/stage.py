"""One round of choosing rows to label."""

import logging
from dataclasses import dataclass

import numpy as np

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Compute, Pipeline
from tabtransformer.config.sources import scan_source
from tabtransformer.errors import UserError
from tabtransformer.finetuning.selection.rows import check_count, choose
from tabtransformer.finetuning.selection.selector import Selector
from tabtransformer.finetuning.selection.shortlist import size_for
from tabtransformer.labels.sources import LabelSources
from tabtransformer.model.isolation import default_settings
from tabtransformer.stages.finetune.context import open_backbone
from tabtransformer.stages.select.history import History
from tabtransformer.stages.select.pool import shortlist_table
from tabtransformer.stages.select.round_file import check_output, write_round
from tabtransformer.stages.select.sides import Sides
from tabtransformer.storage import locking
from tabtransformer.table.vocabulary.sampling import sample_ids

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
    shards = scan_source(pipeline, "unlabeled")
    shards.require(pipeline.data.key, "data.key")
    backbone = open_backbone(pipeline, pipeline.backbone_uri, label, shards)
    backbone.vocabulary.check(shards)
    # Two rounds at once would hand out the same rows.
    with locking.hold(pipeline.lock("select")), RaySession(pipeline.workdir, Compute()) as ray:
        sources = LabelSources(pipeline, label, output, shards)
        history = History.read(sources, pipeline.data, backbone.vocabulary, draws=random > 0)
        seed = pipeline.seed, history.last_round + 1
        sides = Sides.of(shards, pipeline.data, history.training, history.scoring, history.taken)
        plain = sides.draw(shards, random, np.random.RandomState(seed))
        selector = Selector.of(backbone, history.known, pipeline.seed)
        if not count:
            chosen, sample = (
                plain[:0],
                sample_ids(shards, backbone.vocabulary, size_for(0), pipeline.seed),
            )
        else:
            how = history.handed_out, sides.taking(plain), size_for(count), seed, ray.start
            shortlist = shortlist_table(selector, shards, *how)
            chosen, sample = choose(selector, shortlist, count), shortlist.ids[shortlist.plain]
        if not (rows := len(chosen) + len(plain)):
            raise UserError("No row is left to draw: each is labeled or handed out.")
        if rows < count + random:
            log.warning("Only %d rows are left to hand out.", rows)
        write_round(pipeline, label, shards, history, chosen, plain, output)
    standing = [*history.standing(selector, sample, pipeline.seed)]
    if count and (cut := sides.describe(shards)):
        standing.append(cut)
    return Round(history.last_round + 1, rows, len(plain), label, output, standing)
