"""The report's part over the months: each one's drift, and its labels against earlier versions."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.errors import UserError
from tabtransformer.evaluation.metrics import Predictions
from tabtransformer.evaluation.months import labels_to_tell, month_score
from tabtransformer.evaluation.results import ColumnDrift, Month, Months, MonthScore
from tabtransformer.features.counting import tagged_in
from tabtransformer.features.drift import Unseen, shift_of
from tabtransformer.features.encoding import batch_ids
from tabtransformer.features.periods import Periods, holds_dates, sampled_times, times_in
from tabtransformer.labels.held_out import held_out
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.random_rows import report_half
from tabtransformer.pipeline.finetune import BudgetModel
from tabtransformer.pipeline.finetune_inputs import AIM_TAG, FinetuneInputs
from tabtransformer.pipeline.hints import unlabeled_table
from tabtransformer.registry.loading import load_model
from tabtransformer.registry.store import Version
from tabtransformer.scoring.model import Model

log = logging.getLogger(__name__)

MOST_MONTHS, MOST_VERSIONS = 12, 24
SAMPLED_ROWS, LEAST_ROWS = 60_000, 30  # of the table; of those, in a month that is shown

Scored = tuple[Predictions, np.ndarray]  # with each row's time


class MonthByMonth:
    """What the months show of the versions that have one budget's name."""

    def __init__(self, latest: BudgetModel, time: str) -> None:
        self.latest, self.time, self.context = latest, time, latest.plan.context
        store, name = self.context.experiment.store, latest.version.name
        self.versions, self.champion = store.versions(name)[-MOST_VERSIONS:], store.champion(name)
        self.table = _table_with(self.context, time)
        self.samples = _samples(self.context)

    @property
    def inputs(self) -> list[Any]:
        """All that the result depends on."""
        versions = [each.uri for each in (*self.versions, self.champion) if each]
        labels = [(table.fingerprint, len(table)) for table in self.samples]
        rows = self.table.fingerprint if self.table else None
        return [self.latest.plan.inputs, self.time, versions, labels, rows]

    def months(self) -> Months:
        log.info("  following %s over the months", self.latest.version.name)
        times = [table.times(self.time) for table in self.samples]
        known = np.concatenate([np.zeros(0), *times])
        known = known[np.isfinite(known)]
        drift: dict[float, list[ColumnDrift]] = {}
        if self.table:
            (name,) = match([self.time], self.table.columns).values()
            are_dates = holds_dates(self.table, name)
            periods = Periods.of(self.time, sampled_times(self.table, name), are_dates)
            drift = _drift(self.context, self.table, replace(periods, column=name))
        elif len(known):  # the labels alone have it, as they may have cut-offs
            periods = Periods.of(self.time, known, are_dates=bool(known.min() > 1e8))
        else:
            return Months(self.time, [], False, None, 0, "")
        starts = sorted({*drift, *periods.starts(known).tolist()})[-MOST_MONTHS:]
        scores = self._scores(periods, known, starts)
        months = [Month(periods.title(s), drift.get(s, []), scores[s]) for s in starts]
        model = self.latest.model
        needed, to_tell = labels_to_tell(
            model, model.predict_encoded(self.context.population), _aim(self.latest.version)
        )
        needed *= 1 if self.context.pipeline.data.validation else 2  # the contest takes half
        champion, needed = self.champion.uri if self.champion else None, int(float(f"{needed:.2g}"))
        return Months(self.time, months, bool(self.table), champion, needed, to_tell)

    def _scores(
        self, periods: Periods, times: np.ndarray, starts: list[float]
    ) -> dict[float, list[MonthScore]]:
        """Score the champion, and the newest versions back to one that is older than the month."""
        scores: dict[float, list[MonthScore]] = defaultdict(list)
        of_labels = periods.starts(times)
        firsts = {s: times[of_labels == s].min() for s in starts if s in of_labels}
        open_months = set(firsts)
        ours = {each.number: each for each in (*self.versions, self.champion) if each}
        for _, version in sorted(ours.items(), reverse=True):
            is_champion = self.champion and version.number == self.champion.number
            if not (months := set(firsts) if is_champion else set(open_months)):
                continue
            try:
                model = self._load(version)
                if (last := model.fitted.latest_in(self.time)) is None:
                    continue
                parts = list(self._scored(model, last))
            except UserError as error:
                log.warning("Left %s out of the months: %s", version.uri, error)
                continue
            if not parts:
                continue
            rows = Predictions.joined([own for own, _ in parts])
            of_rows = periods.starts(np.concatenate([own for _, own in parts]))
            for start in (each for each in months if each in of_rows):
                own = rows.take(of_rows == start)
                scores[start].append(month_score(version.uri, model, own, _aim(version)))
                open_months -= {start} if last < firsts[start] else set()
        return scores

    def _load(self, version: Version) -> Model:
        if version.number == self.latest.version.number:
            return self.latest.model
        return load_model(version.uri, self.context.experiment.store.uri)

    def _scored(self, model: Model, last: float) -> Iterator[Scored]:
        """Yield a model's predictions for the labels that are later than its own."""
        ours = self.context.labels.target
        if (model.target.name, model.target.classes) != (ours.name, ours.classes):
            return
        for number, table in enumerate(self.samples):
            later = table.take(np.flatnonzero(table.times(self.time) > last))
            if later and (rows := held_out(later, model.fitted, model.vocabulary, quietly=True)[0]):
                predicted = model.predict_encoded(rows.encode(model.vocabulary).ids)
                # The score is that of this month's days, so only groups widen its interval.
                groups = replace(self.context.split_by_of(rows), times=None)
                units = len(self.samples) * groups.units(len(rows)) + number
                yield Predictions(rows.labels, predicted, units), rows.times(self.time)


def _aim(version: Version) -> Any:
    return json.loads(version.tags.get(AIM_TAG, "null"))


def _samples(context: FinetuneInputs) -> list[LabeledTable]:
    """Return the labels that are fair samples of their months, whatever is fitted on them now."""
    labels, has_validation = context.labels, bool(context.pipeline.data.validation)
    labeled, picks = labels.labeled, labels.labeled.picks
    once_random = replace(labeled, picks=replace(picks, is_random=picks.was_drawn))
    random = [labels.every_random, once_random.take(np.flatnonzero(picks.was_drawn))]
    tables = [report_half(table, has_validation) for table in random if table]
    if labels.shares is None:  # or the given labels are no sample
        tables += [labeled.take(np.flatnonzero(picks.rounds == 0)), *filter(None, [labels.test])]
    return [table for table in tables if table]


def _table_with(context: FinetuneInputs, time: str) -> Table | None:
    """Return the unlabeled rows, if they can be read and have the time."""
    if not context.pipeline.data.unlabeled:
        return None
    try:
        table = unlabeled_table(context.pipeline, context.backbone)
        context.backbone.vocabulary.check(table)
    except UserError as error:  # fine-tuning needs no shards
        log.warning("The report shows no drift: %s", error)
        return None
    return table if match([time], table.columns) else None


def _drift(
    context: FinetuneInputs, table: Table, periods: Periods
) -> dict[float, list[ColumnDrift]]:
    """Compare each month of a sample with all earlier ones."""
    vocabulary, counting = context.backbone.vocabulary, tagged_in(context.backbone.lineage)
    ids, unseen = defaultdict(list), defaultdict[float, Unseen](Unseen)
    names = list(dict.fromkeys([*vocabulary.columns, periods.column]))
    for batch in read_sample(table.sample(SAMPLED_ROWS), names):
        starts = periods.starts(times_in(batch, periods.column))
        of_batch = batch_ids(batch, vocabulary)
        for start in np.unique(starts[np.isfinite(starts)]).tolist():
            at = np.flatnonzero(starts == start)
            ids[start].append(of_batch[at])
            cells = {name: values.take(at) for name, values in batch.items()}
            unseen[start].note(vocabulary, cells, of_batch[at])
    read, found = set(vocabulary.columns), {}
    known = [np.zeros_like(feature.id_counts) for feature in vocabulary.features]
    for start in sorted(ids):
        rows, shifts = np.concatenate(ids[start]), []
        for feature, earlier, cells in zip(vocabulary.features, known, rows.T, strict=True):
            own = np.bincount(cells, minlength=len(earlier))
            if feature.name in read and (
                shift := shift_of(feature, earlier, own, unseen[start], True, counting)
            ):
                shifts.append(ColumnDrift(feature.name, float(shift.size), shift.words))
            earlier += own
        if len(rows) >= LEAST_ROWS:
            found[start] = sorted(shifts, key=lambda each: -each.size)
    return found
