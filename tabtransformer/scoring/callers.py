"""Whether a model can stand in for another: each call that the old one answers must still work."""

from collections.abc import Iterator
from dataclasses import replace

from tabtransformer.data.values import ValueType
from tabtransformer.errors import UserError, listing
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.lists import Length, Values
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.related import Relations
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.related import refuse_unknown, used_relations
from tabtransformer.scoring.scorers import Predictor

_ANYTHING, _LISTS = "any value", "lists"


def other_target(new: Model, old: Model) -> str | None:
    """Say how the new model answers another question than the old one, if it does."""
    if (new.target.name, new.target.classes) != (old.target.name, old.target.classes):
        return "it predicts another label or other classes"
    if new.target.positive != old.target.positive:
        return "it gives the probability of the other class"
    return None


def breaks(new: Model, old: Model) -> Iterator[str]:
    """Yield each way in which the new model, of the same target, would fail the old one's calls."""
    yield from _of_columns(new.vocabulary, old.vocabulary)
    yield from _of_related_tables(new.vocabulary, old.vocabulary)
    ours, theirs = (Predictor(model).schema() for model in (new, old))
    if lost := [field.name for field in theirs if field not in ours]:
        yield f"it has no output {listing(lost)} of the same type"
    if _has_intervals(old) and not _has_intervals(new):
        yield "it gives no intervals"


def _of_columns(new: Vocabulary, old: Vocabulary) -> Iterator[str]:
    ours, theirs = _taken(new), _taken(old)
    if needed := [name for name in ours if name not in theirs]:
        yield f"it needs the column{'s' * (len(needed) > 1)} {listing(needed)}"
    for name, own in ours.items():
        was = theirs.get(name, own)
        if own != was and (own != _ANYTHING or was == _LISTS):
            yield f"it takes {own} in {name!r}, in place of {was}"
    if old.takes_marks and (marks := sorted({*old.null_values} - {*new.null_values})):
        yield f"it does not take {listing(marks)} for missing"


def _taken(vocabulary: Vocabulary) -> dict[str, str]:
    """Return the columns that a caller gives, each with the cells that it may hold."""
    relations = used_relations(vocabulary)
    added = relations.outputs if relations else {}
    taken = {name: _ANYTHING for name in vocabulary.columns if name not in added}
    for feature in (each for each in vocabulary.features if each.column in taken):
        if isinstance(feature, Values | Length):
            taken[feature.column] = _LISTS
        elif isinstance(feature, Numeric) and feature.role == Numeric.role:
            kinds = {ValueType.TIME: "times", ValueType.DURATION: "durations"}
            held = ValueType.TIME if isinstance(feature, Datetime) else feature.holds
            taken[feature.column] = next((k for own, k in kinds.items() if own == held), "numbers")
    return dict.fromkeys(relations.needs if relations else (), _ANYTHING) | taken


def _of_related_tables(new: Vocabulary, old: Vocabulary) -> Iterator[str]:
    ours, theirs = (used_relations(each) or Relations(None, {}) for each in (new, old))
    if needed := [name for name in ours.tables if name not in theirs.tables]:
        yield f"it needs the related table {listing(needed)}"
    for name in sorted(ours.tables.keys() & theirs.tables.keys()):
        own, was = ours.tables[name], theirs.tables[name]
        if (own.link, own.key_types) != (was.link, was.key_types):
            yield f"it joins {name} in another way"
        if unlike := [column for column in own.types if own.types[column] != was.types.get(column)]:
            yield f"it needs {listing(unlike)} in {name}, or needs another type there"
    is_alike = replace(ours, tables={}) == replace(theirs, tables={})
    if ours.is_any_timed and not needed and not is_alike:
        yield "it takes its cut-offs in another way"
    try:
        refuse_unknown(new, theirs.tables, None, "")
        refuse_unknown(new, (), 0 if theirs.is_any_timed else None, "")
    except UserError:
        yield f"it does not take all of the related tables {listing(theirs.tables)}, or a cut-off"


def _has_intervals(model: Model) -> bool:
    try:
        model.network.intervals(model.link)
    except UserError:
        return False
    return True
