"""The one rule for which labeled rows may score a model. docs/scores.md states it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from tabtransformer.data.names import match
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.fitted_rows import FittedRows, text_hashes
from tabtransformer.labels.labeled_table import LabeledTable

log = logging.getLogger(__name__)

_LEADING_ZEROS = r"(^|\x1f)0+(\d)"  # a spreadsheet may have dropped them


def value_hashes(texts: pl.Series) -> np.ndarray:
    """Return `text_hashes` of keys or groups."""
    plain = texts.str.replace_all(_LEADING_ZEROS, "${1}${2}")
    hashes = np.append(0, text_hashes(plain.drop_nulls().unique().sort()))
    return hashes[plain.rank("dense").fill_null(0).to_numpy()]


def _is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    return (hashes != 0) & np.isin(hashes, known)


def with_bunches(fitted: FittedRows, table: LabeledTable, column: str) -> FittedRows:
    """Add a column in which the labels were found to come in bunches."""
    return replace(fitted, bunched_in=column, bunches=value_hashes(table.bunches([column])[0]))


def fitted_rows(
    table: LabeledTable, vocabulary: Vocabulary | None, group: Sequence[str], time: str | None
) -> FittedRows:
    """With no vocabulary yet, rows are known by all but their features."""
    fitted = FittedRows.of(vocabulary, table.encode(vocabulary).ids) if vocabulary else FittedRows()
    if (table.picks.rounds > 0).any():
        fitted = replace(fitted, label_ids=text_hashes(table.picks.label_ids))
    if table.key:
        fitted = replace(fitted, key=table.key, keys=value_hashes(table.keys()))
    if group:
        fitted = replace(fitted, group=tuple(group), groups=value_hashes(table.groups(group)))
    if time and not np.isnan(times := table.times(time)).all():
        fitted = replace(fitted, time=time, latest=float(np.nanmax(times)))
    return fitted


def unfit_to_score(
    table: LabeledTable, fitted: FittedRows, vocabulary: Vocabulary | None
) -> dict[str, np.ndarray]:
    """Return, for each reason that some rows would flatter the model, which those are."""
    label_ids, keys = text_hashes(table.picks.label_ids), value_hashes(table.keys(key=fitted.key))
    is_fitted = _is_among(label_ids, fitted.label_ids) | _is_among(keys, fitted.keys)
    # Two ids are two rows. Two keys need not be, after a spreadsheet.
    is_known = (label_ids != 0) & bool(len(fitted.label_ids) and fitted.label_ids.all())
    if vocabulary and len(at := np.flatnonzero(~is_known)):
        is_fitted[at] |= fitted.repeated_in(vocabulary, table.encode(vocabulary).ids[at])
    reasons = {"are among those that the model is fitted on": is_fitted}
    reasons["were chosen by `select`, so they are no sample of the table"] = table.picks.is_chosen
    if fitted.group:
        is_shared = _is_among(value_hashes(table.groups(fitted.group)), fitted.groups)
        reasons[f"share their {' and '.join(fitted.group)} with a fitted row"] = is_shared
    if fitted.bunched_in and match([fitted.bunched_in], table.columns):
        (bunches,) = table.bunches([fitted.bunched_in])
        is_shared = _is_among(value_hashes(bunches), fitted.bunches) & ~table.picks.is_random
        reasons[
            f"share their {fitted.bunched_in} with a fitted row, and labels are bunched in it"
        ] = is_shared
    if fitted.time and fitted.latest is not None:
        is_early = ~(table.times(fitted.time) > fitted.latest)
        reasons[f"are no later in {fitted.time} than the latest fitted row"] = is_early
    return {reason: is_out for reason, is_out in reasons.items() if is_out.any()}


def held_out(
    table: LabeledTable, fitted: FittedRows, vocabulary: Vocabulary | None, quietly: bool = False
) -> tuple[LabeledTable, str]:
    """Return the rows that may score the model. If none is left, also say why."""
    is_kept, causes = np.ones(len(table), dtype=bool), {}
    for reason, is_out in unfit_to_score(table, fitted, vocabulary).items():
        if count := int((is_kept & is_out).sum()):
            causes[reason] = count
        is_kept &= ~is_out
    if not is_kept.any():
        reasons = ", or ".join(causes)
        return table.take(np.flatnonzero(is_kept)), (
            f"All rows of {table.source} {reasons}, so they would flatter the model."
        )
    for reason, count in () if quietly else causes.items():
        log.warning("Left %s rows of %s unscored: they %s.", f"{count:,}", table.source, reason)
    return table.take(np.flatnonzero(is_kept)), ""
