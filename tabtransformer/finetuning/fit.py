"""The one fine-tuning, which the estimators, the job and the report's trials all run.

`with_roles` settles a backbone's columns. Rows are encoded for those, and `fine_tune` fits on them.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import numpy as np

from tabtransformer.backbone.runtime import reproducible_sums
from tabtransformer.data.arrays import frame_columns
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table, schema_of
from tabtransformer.data.values import as_series, find_mark
from tabtransformer.errors import UserError, listing
from tabtransformer.features.builder import Builder, Summary, with_sentences
from tabtransformer.features.counting import counting_among, tag_of, tagged_in
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.text import Text
from tabtransformer.finetuning.base_rate import SAMPLED_ROWS, BaseRates, shifted
from tabtransformer.finetuning.in_memory import settings_for
from tabtransformer.finetuning.threshold import with_threshold
from tabtransformer.heads import fit_head
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.hints import (
    Given,
    Hint,
    ReadCells,
    hints_of,
    validated,
    with_words,
    without_words,
)
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.splits import BY_ROW, Copies, Fold, SplitBy
from tabtransformer.labels.target import Examples, Target, are_mistakes
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.later_rows import StandIn
from tabtransformer.scoring.masking import revealing, without_label
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings, Threshold, VocabularySettings

log = logging.getLogger(__name__)

Roles = Mapping[str, Sequence[str]]  # the columns that the user listed, by their role


def fine_tune(
    backbone: Backbone,
    target: Target,
    train: Examples,
    settings: HeadSettings,
    seed: int,
    *,
    validation: Examples | None = None,
    split_by: SplitBy = BY_ROW,
    class_weights: np.ndarray | None = None,
    base_rates: BaseRates | None = None,
    threshold: Threshold | Literal["auto"] | None = None,
    population: np.ndarray | None = None,
    folds: Sequence[Fold] = (),
    warn: Callable[[str], object] = log.warning,
    hints: Sequence[Hint] | None = None,
) -> Model:
    """Fit a head on a copy of the backbone, correct it to the base rates, and set its threshold.

    Rows that are evidently copies are fitted as one weighted row.

    Args:
        validation: Rows for the `mlp` head to stop early on. Else it holds out a part of `train`.
        split_by: The groups and times of `train`, which that part must respect.
        class_weights: A factor on the weights of each class's rows. Unlike the rows' own weights,
            they do not describe the table, so a threshold's aim does not count by them.
        base_rates: The table's class shares, which the mean probabilities are made to match.
        threshold: A probability or an aim. `auto` lowers 0.5 only if that flags too few rows.
        population: The ids of rows like those that the model will score, for the threshold.
        folds: Folds of `train`, to check an aim on. Give none if `train` is no random sample.
        warn: Takes a message if the aim is out of reach.
        hints: In place of those in the settings.
    """
    lineage = {"backbone": backbone.source, "vocabulary": backbone.vocabulary.digest}
    lineage["seed"] = str(seed)
    population = train.ids if population is None else population
    if message := settings.unused_hints(backbone.recipe):
        raise UserError(message)
    if hints is None:
        hints = hints_of(settings.hints, backbone.vocabulary, target)
    if hints:
        lineage["hints"] = json.dumps(validated(settings.hints), ensure_ascii=False)
    lineage |= tag_of(counting := set(tagged_in(backbone.lineage)))
    hinted = {hint.place for hint in hints}
    fitted = FittedRows.of(backbone.vocabulary, train.ids)
    if copies := Copies.among(train):
        folds, split_by = copies.folds(folds, train.labels), split_by.take(copies.kept)
        train = copies.merged(train)
    # An aim is met on true probabilities, so class weights are corrected for until it is.
    corrects_for_aim = (
        class_weights is not None and not base_rates and isinstance(threshold, Mapping)
    )
    if corrects_for_aim:
        totals = np.bincount(train.labels, train.weights)
        base_rates = BaseRates(totals / totals.sum(), population[:SAMPLED_ROWS], are_given=True)

    @reproducible_sums()
    def fit(rows: Examples, split_by: SplitBy = BY_ROW) -> Model:
        kept, held = rows, validation
        if settings.kind(backbone.recipe) == "mlp":
            kept, held = split_by.stopping_rows(rows, validation, seed)
        if not target.classes:
            kept, held = _without_mistakes(kept), held and _without_mistakes(held)
        if class_weights is not None:
            kept = kept.weighted(class_weights[kept.labels])
            held = held and held.weighted(class_weights[held.labels])
        network, link = fit_head(backbone, len(target.classes), kept, held, settings, seed, hints)
        model = Model(backbone.vocabulary, network, target, link, lineage, fitted=fitted)
        stand_in = StandIn.chosen(
            backbone.vocabulary, counting, rows, model.predict_encoded, hinted
        )
        model = replace(model, stand_in=stand_in)
        if base_rates and base_rates.apply_to(rows.labels):
            offsets = base_rates.offsets(model.predict_encoded)
            return replace(model, link=replace(link, offsets=offsets))
        return model

    model = fit(train, split_by)
    if threshold is None:
        return model
    held_out = (
        (fit(train.take(kept)).predict_encoded(train.ids[held]), train.take(held))
        for kept, held in folds
    )
    model = with_threshold(model, threshold, population, held_out, warn)
    return _uncorrected(model) if corrects_for_aim else model


def _uncorrected(model: Model) -> Model:
    """Undo the correction to base rates, and move the threshold so that it flags the same rows."""
    positive, threshold = model.target.positive, model.threshold
    assert threshold is not None
    chances = np.where(np.arange(2) == positive, threshold, 1 - threshold)
    moved = shifted(chances[None], [-offset for offset in model.link.offsets])[0]
    return replace(model, link=replace(model.link, offsets=()), threshold=float(moved[positive]))


def _without_mistakes(values: Examples) -> Examples:
    return values.take(np.flatnonzero(~are_mistakes(values.labels)))


# The backbone's columns


def with_roles(
    backbone: Backbone,
    roles: Roles,
    count: Callable[[Roles], Iterable[tuple[Builder, Summary]]],
) -> Backbone:
    """Add the listed columns that the backbone lacks, for the head. Refuse a conflicting role.

    Any column may be listed as text. `count` takes the columns to add, and counts their values.
    """
    held, lacking = backbone.vocabulary.roles, {}
    for role, names in roles.items():
        if role == Text.role:
            known = match(names, [column for column in held if held[column] == role])
        else:
            known = match(names, held)
        if unlike := [name for name, own in known.items() if held[own] != role]:
            raise UserError(
                f"The backbone {backbone.source} has {listing(unlike)} in another role than "
                f"{role}. Take it off that list or, to change its role, pretrain again."
            )
        lacking[role] = [name for name in names if name not in known]
    for builder, summary in count(lacking) if any(lacking.values()) else ():
        added = [
            replace(feature, head_only=True)
            for name, feature in builder.outcomes(summary).items()
            if isinstance(feature, Feature) and name not in backbone.vocabulary.names
        ]
        grown, text_model = backbone.vocabulary.adding(added), builder.settings.text_model
        backbone = backbone.with_vocabulary(with_sentences(grown, summary, text_model))
    return backbone


def with_roles_from(
    backbone: Backbone, roles: Roles, frame: Any, text_model: str | None
) -> Backbone:
    """Return `with_roles`, with the new columns' values counted in a frame."""

    def count(lacking: Roles) -> Iterator[tuple[Builder, Summary]]:
        columns = frame_columns(frame, list(chain(*lacking.values())), "X")
        settings = VocabularySettings(text_model=text_model)
        builder = builder_of(schema_of(columns, "X"), settings, lacking)
        yield builder, builder.count(columns)

    return with_roles(backbone, roles, count)


def with_counting(backbone: Backbone, ids: np.ndarray, time: str | None = None) -> Backbone:
    """Add to the columns known to count up: those that do in these rows, and the named `time`."""
    vocabulary = backbone.vocabulary
    named = match([time] if time else [], vocabulary.columns).values()
    columns = [*tagged_in(backbone.lineage), *counting_among(vocabulary, ids), *named]
    if tag := tag_of(columns):
        return replace(backbone, lineage=backbone.lineage | tag)
    return backbone


def with_hinted_words(backbone: Backbone, hints: Given, read: ReadCells) -> Backbone:
    """Add a feature for the head for each word of a text, or value of a list, that a hint names."""
    grown = with_words(backbone.vocabulary, hints, read)
    return backbone if grown is backbone.vocabulary else backbone.with_vocabulary(grown)


def with_hinted_words_from(backbone: Backbone, hints: Given, frame: Any) -> Backbone:
    """Return `with_hinted_words`, with the words counted in a frame. Encode rows afterwards."""
    return with_hinted_words(backbone, hints, lambda column: [frame_columns(frame, [column])])


def without_hinted_words(backbone: Backbone) -> Backbone:
    plain = without_words(backbone.vocabulary)
    return backbone if plain is backbone.vocabulary else backbone.with_vocabulary(plain)


def builder_of(table: Table, settings: VocabularySettings, roles: Roles) -> Builder:
    """Return a builder that counts only the listed columns."""
    own = table.require((name for names in roles.values() for name in names), "listed as features")
    others = sorted(table.columns.keys() - own.values())
    return Builder.for_table(table, settings_for(table.rows, settings), None, others, None, **roles)


def with_label_masked(backbone: Backbone, label: str) -> Backbone:
    """Mask the label, if it is one of the backbone's columns. Call it after `with_roles`."""
    return replace(backbone, vocabulary=without_label(backbone.vocabulary, backbone.source, label))


def with_missing_marks(backbone: Backbone, marks: set[str], labeled: LabeledTable) -> Backbone:
    """Record the marks, such as -999, that meant missing in text files, so that scoring agrees.

    A mark that the labeled rows still hold, as parquet rows may, stays an ordinary value.
    """
    names = backbone.vocabulary.columns
    for _, batch in labeled.batches(names) if marks else ():
        for cells in (as_series(batch[name]) for name in names):
            marks = {mark for mark in marks if not find_mark(cells, [mark])}
    vocabulary = replace(backbone.vocabulary, null_values=tuple(sorted(marks)), takes_marks=True)
    return replace(backbone, vocabulary=vocabulary)


def refuse_leak(backbone: Backbone, label: str) -> None:
    """Refuse to go on pretraining a backbone that reads the label, which a pipeline leaves out."""
    if columns := revealing(backbone.vocabulary, label):
        how = f", by way of {listing(columns)}" * (columns != [label])
        raise UserError(
            f"The label {label!r} is a feature of the backbone {backbone.source}{how}. To "
            "fine-tune that backbone with the label masked, name it in finetune.backbone. To "
            "pretrain it further, remove data.label."
        )
