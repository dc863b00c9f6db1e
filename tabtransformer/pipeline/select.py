"""The command `select`: a backbone, the shards and the labels so far in, one round's file out."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, zip_longest
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.stats import spearmanr

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.backbone.runtime import default_settings
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.listing import would_list
from tabtransformer.data.names import match
from tabtransformer.data.schema import Piece, Table
from tabtransformer.data.values import as_series
from tabtransformer.data.writing import TextStyle
from tabtransformer.errors import UserError
from tabtransformer.features.counting import counting_in, goes_round, tagged_in, time_of
from tabtransformer.features.encoding import batch_ids, read_batches, sample_ids
from tabtransformer.features.periods import sampled_times
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.select import (
    check_count,
    choose,
    shortlist_of,
)
from tabtransformer.finetuning.selector import Selector
from tabtransformer.finetuning.shortlist import Shortlist, size_for
from tabtransformer.finetuning.so_far import Numbered, hints_for, numbered
from tabtransformer.heads.gp.basis import embedded
from tabtransformer.labels.cut_offs import (
    Events,
    fixed_cut_off,
    joining,
    joining_text,
    rows_for,
    seconds,
)
from tabtransformer.labels.labeled_table import LabeledTable, Places
from tabtransformer.labels.random_rows import PoolSplit
from tabtransformer.labels.records import AnswerColumn, copy_rows, hand_out
from tabtransformer.labels.target import ClassValue, Examples, Target
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.config_data import Data
from tabtransformer.pipeline.finetune_inputs import open_backbone, settled_positive
from tabtransformer.pipeline.hints import named_target
from tabtransformer.pipeline.labels import LabelSources, positive_shown_by, refuse_label_copies
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.related import AS_OF, Relations, latest_events
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.storage import fs, locking

log = logging.getLogger(__name__)

SUFFIXES = (".xlsx", ".csv", ".tsv", ".parquet")
BATCH_CELLS, CELLS_PER_TASK, MOST_CELLS_HERE = 500_000, 4_000_000, 25_000_000
SENTENCE_ROWS = 20_000  # a sentence model is too slow for a whole table
COMPARED_ROUNDS = 2
SHOWN_SUMMARIES, MOST_OF_A_COLUMN = 16, 2
SETTLED = 0.99  # the rank correlation above which a round has changed little


@dataclass(frozen=True)
class EarlierRounds:
    """What earlier rounds have handed out, and which labels have come back."""

    known: Examples  # all labels but the random rows'
    rounds: np.ndarray  # of each of those
    classes: list[str]
    label_type: pl.DataType
    training: LabeledTable  # all rows but the random ones, also those with no label yet
    scoring: list[LabeledTable]  # the random, test and validation rows
    handed_out: np.ndarray  # the hashes of rows whose like must not be chosen
    taken: np.ndarray  # the positions of all these rows in the shards, if their cut-off is the same
    trained: np.ndarray  # those of the training rows, at whatever cut-off
    scored: np.ndarray  # and those of the others
    last_round: int
    random: np.ndarray  # the random rows' labels
    skipped: int

    @classmethod
    def read(cls, sources: LabelSources, data: Data, vocabulary: Vocabulary, draws: bool) -> Self:
        """Read the labels. Rows with no key are sought in the shards only if the round `draws`."""
        table = sources.reader.with_unanswered(sources.labeled, sources.records)
        table = table.take(np.flatnonzero(table.is_answered | (table.picks.rounds > 0)))
        others = [each.take(np.flatnonzero(each.is_answered)) for each in sources.tables[1:]]
        ids, picks = table.encode(vocabulary).ids, table.picks
        at = np.flatnonzero(table.is_answered)
        task = "multiclass" if data.classes else data.task
        numbers, classes, _ = numbered(table.answers.gather(at), table.label, task)
        if len(at):
            refuse_label_copies(vocabulary, Examples(ids[at], numbers), data)
        trains = ~picks.is_random[at]
        seen = [ids[~picks.is_random], *(each.encode(vocabulary).ids for each in others)]
        by_cells = draws or bool(picks.is_random.any())
        positions = np.concatenate([each.in_shards(by_cells) for each in (table, *others)])
        is_trained = np.arange(len(positions)) < len(table)
        is_trained[: len(table)] = ~picks.is_random
        taken = positions[found := positions >= 0]
        if table.events and (shards := sources.shards()):
            given = pl.concat(each.cut_offs for each in (table, *others)).filter(found)
            now = table.events.cut_offs_of(Places.of(shards, taken))
            taken = taken[~(seconds(given) < seconds(now))]
        return cls(
            known=Examples(ids[at[trains]], numbers[trains]),
            rounds=picks.rounds[at[trains]],
            classes=classes,
            label_type=table.answers.dtype,
            training=table.take(np.flatnonzero(~picks.is_random)),
            scoring=[table.take(np.flatnonzero(picks.is_random)), *others],
            handed_out=row_hashes(np.concatenate(seen)),
            taken=np.unique(taken),
            trained=positions[found & is_trained],
            scored=positions[found & ~is_trained],
            last_round=int(picks.rounds.max(initial=0)),
            random=numbers[~trains],
            skipped=len(table) - len(at),
        )

    def selector(self, pipeline: Pipeline, backbone: Backbone) -> Selector:
        """Fit on the labels so far, with the pipeline's hints."""
        data, given = pipeline.data, pipeline.finetune.hints
        so_far = Numbered(self.known.labels, self.classes, self.training.label)
        warn = partial(log.warning, "%s To be sure, set data.positive.")
        positive = self._positive(pipeline) if given and data.positive is None else data.positive
        hints = hints_for(given, backbone.vocabulary, so_far, data.classes or (), positive, warn)
        return Selector.of(backbone, self.known, pipeline.seed, hints)

    def _positive(self, pipeline: Pipeline) -> ClassValue | None:
        """Return the positive class that fine-tuning would take, if anything settles it yet.

        Chosen labels do not: the search may have made the rare class the commoner among them.
        """
        target, given, drawn = named_target(pipeline.data), np.zeros(0, int), np.zeros(0, int)
        if len(self.classes) >= max(len(pipeline.data.classes or ()), 2):
            target = Target(self.training.label, [*self.classes], None)
            given, drawn = self.known.labels[self.rounds == 0], self.random
        if not (target and target.task == "binary"):
            return None
        try:
            evident = positive_shown_by(pipeline, target, given, drawn)
            return target.classes[settled_positive(pipeline, target, evident)]
        except UserError:  # it is open, or the base rate names a class that has no label yet
            return None

    def standing(self, selector: Selector, sample: np.ndarray, seed: int) -> Iterator[str]:
        """Say what is labeled, and how far the last rounds moved the scores of some rows."""
        labels = self.known.labels
        if not len(labels):
            also = ", and some by the hints" if selector.hints else ""
            yield f"No labels yet, so these rows are chosen to cover the table{also}."
        elif self.classes:
            counts = np.bincount(labels, minlength=len(self.classes))
            each = ", ".join(
                f"{n:,} {name!r}" for name, n in zip(self.classes, counts, strict=True)
            )
            yield f"{len(labels):,} labels so far: {each}."
        else:
            yield f"{len(labels):,} labels so far, from {labels.min():g} to {labels.max():g}."
        if len(self.random):
            yield f"{len(self.random):,} random labels are kept for scoring."
        if self.skipped:
            yield f"{self.skipped:,} rows were handed out and have no label. They won't come again."
        if len(labels) and not selector.fit:
            also = ", and by the hints" if selector.hints else ""
            yield f"All labels are the same, so these rows are chosen to be unlike them{also}."
        if selector.fit:
            yield from self._changes(selector, sample, seed)

    def _changes(self, latest: Selector, sample: np.ndarray, seed: int) -> Iterator[str]:
        rows = embedded(latest.backbone.encoders, sample)
        after = latest.scores(rows)
        for number in np.unique(self.rounds[self.rounds > 0])[::-1][:COMPARED_ROUNDS]:
            known = self.known.take(self.rounds < number)
            earlier = Selector.of(latest.backbone, known, seed, latest.hints)
            if not earlier.fit:
                yield f"Round {number} gave the first model."
                return
            if (before := earlier.scores(rows)).shape != after.shape:
                yield f"Round {number} brought a class that the model did not know."
                return
            if min(each.std(axis=1).min() for each in (before, after)) == 0:
                return
            alike = np.mean([spearmanr(*pair)[0] for pair in zip(before, after, strict=True)])
            verdict = "hardly changed" if alike > SETTLED else "still changed"
            yield (
                f"Round {number} {verdict} the model: its scores before and after have a rank "
                f"correlation of {alike:.3f}."
            )
            after = before


@dataclass(frozen=True)
class Pool:
    """How to shortlist a part of the unlabeled rows. It is sent to Ray's tasks."""

    selector: Selector
    handed_out: np.ndarray
    split: PoolSplit
    size: int
    seed: tuple[int, ...]
    sample: np.ndarray | None  # the positions of the rows that are looked at, unless all are

    def _shortlists(self, piece: Piece, start: int) -> Iterator[Shortlist]:
        vocabulary = self.selector.backbone.vocabulary
        random = np.random.RandomState([*self.seed, *divmod(start, 2**32)])
        batch_rows = max(BATCH_CELLS // len(vocabulary.features), 1)
        for batch in read_batches(piece, vocabulary, batch_rows, also=self.split.columns):
            rows = len(batch[vocabulary.columns[0]])
            may_choose = self.split.of_rows(batch, positions := start + np.arange(rows))[0]
            is_sampled = self.sample is None or np.isin(positions, self.sample)
            at = np.flatnonzero(may_choose & is_sampled)
            ids = batch_ids({name: values.take(at) for name, values in batch.items()}, vocabulary)
            yield shortlist_of(self.selector, ids, start + at, self.handed_out, self.size, random)
            start += rows

    @default_settings()
    def shortlist(self, pieces: list[tuple[Piece, int]]) -> Shortlist:
        """Shortlist some pieces, each given with the number of its first row in the table."""
        return reduce(Shortlist.merge, (own for each in pieces for own in self._shortlists(*each)))


def shortlist_table(
    selector: Selector,
    table: Table,
    handed_out: np.ndarray,
    split: PoolSplit,
    size: int,
    seed: tuple[int, ...],
    ray: RaySession,
    most_rows: int | None = None,
) -> Shortlist:
    """Shortlist a table, or a fair sample of `most_rows`. Many rows go to Ray, to the same end."""
    vocabulary, sample = selector.backbone.vocabulary, None
    rows = min(most_rows or (SENTENCE_ROWS if vocabulary.attachments else table.rows), table.rows)
    if rows < table.rows and split.newest:
        sample = split.candidates(table, rows, seed)
    elif rows < table.rows:
        sample = np.random.default_rng(seed).choice(table.rows, rows, replace=False)
    pool, features = Pool(selector, handed_out, split, size, seed, sample), len(vocabulary.features)
    tasks, start = [], 0
    for pieces in table.tasks(max(CELLS_PER_TASK // features, 1)):
        starts = start + np.cumsum([0, *(piece.rows for piece in pieces)])
        tasks.append(list(zip(pieces, starts.tolist(), strict=False)))
        start = int(starts[-1])
    parts: Iterator[Shortlist] = map(pool.shortlist, tasks)
    if rows * features > MOST_CELLS_HERE:
        parts = ray.map(pool.shortlist, tasks)
    with process.progress("Looking at rows", rows) as show:
        whole = next(parts)
        for part in parts:
            whole = whole.merge(part)
            show(whole.pool_rows)
    return whole


def shown_summaries(relations: Relations, used: Collection[str]) -> list[str]:
    """Return a few outputs of each table: the first of each column's, before any second one."""
    shown, tables = [], [name for name in relations.tables if relations.outputs_of(name)]
    for table in tables:
        groups: dict[str, list[str]] = {table: []}  # its count and its recency come first
        for name, output in relations.outputs_of(table).items():
            if name in used and output.kind != "mix":
                groups.setdefault(output.group, []).append(name)
        firsts = (own[:MOST_OF_A_COLUMN] for own in groups.values())
        ranked = dict.fromkeys([*groups[table][:2], *filter(None, chain(*zip_longest(*firsts)))])
        best = list(ranked)[: max(SHOWN_SUMMARIES // len(tables), 3)]
        shown += [name for own in groups.values() for name in own if name in best]
    return shown


def _related_cells(
    pool: Table, positions: np.ndarray, vocabulary: Vocabulary, events: Events
) -> dict[str, pa.Array]:
    """Return what a round shows of some rows' related tables, all from before their cut-offs."""
    relations = vocabulary.relations
    assert relations
    summaries, cells = shown_summaries(relations, vocabulary.columns), {}
    copied = copy_rows(pool, [*joining(relations), *summaries], positions)
    batch = {name: copied[name].combine_chunks() for name in copied.column_names}
    cut_offs = events.cut_offs_of(Places.of(pool, positions))
    rows = rows_for(
        relations, (joining_text(relations, batch, n) for n in joining(relations)), cut_offs
    )
    if relations.is_any_timed:
        cells[AS_OF] = cut_offs.to_arrow()
    for name in summaries:
        own = as_series(batch[name])
        if relations.outputs[name].kind == "number":
            own = own.cast(pl.Float64)
            own = own.round(2).zip_with(own.abs() >= 1, own.round_sig_figs(3))
            own = own.cast(pl.Int64) if ((own % 1 == 0) & (own.abs() < 1e15)).all() else own
        cells[name] = own.to_arrow()
    used = vocabulary.used_relations  # or the events would show a masked label
    return cells | (latest_events(rows, used, events.tables(), None) if used else {})


def check_output(pipeline: Pipeline, uri: str) -> None:
    """Refuse a file that would lose labels, or whose labels the pipeline would not read."""
    if not uri.lower().endswith(SUFFIXES):
        raise UserError(f"Name the output *.xlsx, *.csv or *.parquet, not {uri}.")
    if fs.exists(uri):
        raise UserError(f"{uri} exists already, and may hold labels. Name another file.")
    if any(would_list(source, uri) for source in pipeline.data.source("unlabeled").paths):
        raise UserError(f"{uri} would lie among the unlabeled shards. Name another folder.")
    if any(would_list(source, uri) for source in pipeline.data.related_paths):
        raise UserError(f"{uri} would lie among a related table's files. Name another folder.")
    if not any(would_list(source, uri) for source in pipeline.data.source("labeled").paths):
        raise UserError(
            f"data.labeled would not include {uri}, so its labels would go unused. Name another "
            "file, or list its folder there too, as in `labeled: [labeled.csv, labels]`."
        )


@dataclass(frozen=True)
class Round:
    """What `select` wrote, for the command to print."""

    number: int
    rows: int
    random: int
    label: str
    output: str
    standing: list[str]


def check(pipeline: Pipeline, count: int, random: int, output: str) -> str:
    """Check the arguments without reading a table, and return the label's name."""
    check_count(count, random)
    if not pipeline.data.label:
        raise UserError("`select` needs data.label: the name of the column to fill in.")
    check_output(pipeline, output)
    return pipeline.data.label


def _time_for_newest(named: str | None, backbone: Backbone, shards: Table) -> str:
    """Return the column that tells which rows are the newest, or refuse."""
    vocabulary = backbone.vocabulary
    time = named or time_of(vocabulary, tagged_in(backbone.lineage))
    time = time or time_of(vocabulary, counting_in(vocabulary, shards))
    if not (time and match([time], shards.columns)):
        raise UserError(
            f"--newest needs a column of {shards.source} that says how late each row is. Name one "
            "in data.time."
        )
    return time


def _refuse_cycle(time: str, vocabulary: Vocabulary) -> None:
    """Refuse the column of earlier rounds once it may have started again, as a week does."""
    if any(each.name == time and goes_round(each) for each in vocabulary.features):
        raise UserError(
            f"{time!r} has reached the end of its cycle, so its highest values need not be the "
            "newest rows. Name a column that goes on, such as a date, in data.time."
        )


def _refuse_overtaken(held_out: LabeledTable, split: PoolSplit, shards: Table) -> None:
    """Refuse before anyone labels, if test or validation rows could not score the next model."""
    assert split.time
    times = sampled_times(shards, split.time)
    if not (held_out.times(split.time) > times[times < split.first_scored].max()).any():
        raise UserError(
            f"Only later rows score a model of the newest ones, and {held_out.source} has none "
            f"that is later in {split.time}. Take it out of the pipeline, and score on --random "
            "rows. Or leave out --newest."
        )


@default_settings()
def select(
    pipeline: Pipeline,
    count: int,
    random: int,
    output: str,
    pool_rows: int | None = None,
    newest: bool = False,
) -> Round:
    """Choose `count` rows, draw `random` more, and write them to `output` for labelling.

    With `pool_rows`, they are chosen from a fair sample of so many rows. With `newest`, all are of
    the latest month.
    """
    label, data = check(pipeline, count, random, output), pipeline.data
    if pool_rows is not None and pool_rows < (least := max(2 * count, 1)):
        raise UserError(f"--pool must be at least {least:,}, or little is left to choose from.")
    related = RelatedStage(pipeline)
    related.schema.require(data.key, "data.key")
    backbone = open_backbone(pipeline, pipeline.backbone_uri, label, related.schema)
    # Two rounds at once would hand out the same rows.
    with (
        locking.hold(pipeline.lock("select")),
        RaySession(pipeline.workdir) as ray,
    ):
        pool, relations = related.take_relations_of(backbone).build(ray)
        backbone.vocabulary.check(pool)
        sources = LabelSources(pipeline, label, output, shards := related.rows(ray.map))
        used = sources.new_columns.without_lacking(backbone.vocabulary, sources.tables)
        backbone = replace(backbone, vocabulary=used)
        history = EarlierRounds.read(sources, data, backbone.vocabulary, draws=random > 0)
        if random and data.time == AS_OF and (now := fixed_cut_off(data.as_of)):
            given = seconds(pl.concat([history.training.cut_offs, pl.Series([now])]))
            if count or (given[:-1] >= given[-1]).any():
                raise UserError(
                    f"With data.time: {AS_OF}, random rows score only if their cut-off is later "
                    "than all training rows'. Draw them by themselves, at a later data.as_of."
                )
        seed = pipeline.seed, history.last_round + 1
        time = data.time or history.training.picks.newest_time
        if newest:
            time = _time_for_newest(time, backbone, shards)
            if not data.time:
                _refuse_cycle(time, backbone.vocabulary)
        split = PoolSplit.of(
            shards, data.group, time, history.training, history.scoring, history.taken
        )
        if newest:
            split = split.only_newest(shards, chooses=count > 0, draws=random > 0)
            for table in history.scoring[1:] if count else ():
                _refuse_overtaken(table, split, shards)
        # A key may come again at a later cut-off, but not so that a row to score on is lost.
        drawn_from = split.taking(history.trained) if count else split
        plain = drawn_from.draw(shards, random, np.random.RandomState(seed))
        selector = history.selector(pipeline, backbone)
        if not count:
            chosen = plain[:0]
            sample = sample_ids(pool, backbone.vocabulary, size_for(0), pipeline.seed)
        else:
            rest = split.taking(np.append(plain, history.scored))
            how = history.handed_out, rest, size_for(count), seed, ray, pool_rows
            shortlist = shortlist_table(selector, pool, *how)
            chosen, sample = choose(selector, shortlist, count), shortlist.ids[shortlist.plain]
        if not (rows := len(chosen) + len(plain)):
            raise UserError("No row is left to draw: each is labeled or handed out.")
        if rows < count + random:
            remedy = " A larger --pool may hold more." if pool_rows else ""
            log.warning("Only %d rows are left to hand out.%s", rows, remedy)
        answer = AnswerColumn(
            label, history.label_type, data.classes or history.classes, bool(data.classes)
        )
        style = TextStyle.readable_as(data.source("labeled"))
        shown = {}
        if relations and (events := sources.reader.events):
            shown = _related_cells(pool, np.append(chosen, plain), backbone.vocabulary, events)
        number = history.last_round + 1
        newest_by = time if newest else None
        hand_out(shards, chosen, plain, number, data.key, answer, output, style, shown, newest_by)
        sources.remember()
    standing = [*history.standing(selector, sample, pipeline.seed)]
    if count and (cut := split.describe(shards)):
        standing.append(cut)
    return Round(number, rows, len(plain), label, output, standing)
