"""Hints: what an expert knows of the label beforehand, such as that it falls with `tenure`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtri

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.data.names import match
from tabtransformer.data.values import Columns, as_numbers, as_written
from tabtransformer.errors import UserError, listing, nearest, suggestion
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.lists import Length, Values
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.kinds.summaries import Mix
from tabtransformer.features.kinds.text import Text
from tabtransformer.features.kinds.words import HAS, Member, Word
from tabtransformer.features.terms import TermEmbedder
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import NO, YES, Target
from tabtransformer.settings import Hints, as_hints

Given = Mapping[Any, Any] | None  # hints as a user writes them
ReadCells = Callable[[str], Iterable[Columns]]  # yields a sample of a column, in batches

SIGNS = {"up": 1, "down": -1}
FLAGS = dict.fromkeys([*NO, "off"], "0") | dict.fromkeys([*YES, "on"], "1")
# Added to a hint's variance before it is standardised, so that a rare value gets no huge effect.
LEAST_VARIANCE = 0.04
_UNUSED = "ignored, or lacking in the labels"


@dataclass(frozen=True, eq=False)
class Hint:
    """A direction in one feature, along which a class gets likelier or a value larger."""

    name: str  # as the user would write it
    place: int  # of the feature, in the vocabulary
    per_id: np.ndarray  # how far each id lies along it: mean 0 and a deviation of up to 1
    number: int  # of the class; 0 for a regression
    is_of_value: bool  # it singles out one value

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        """Return how far each of the (rows, features) ids' rows lies along the direction."""
        return self.per_id[ids[:, self.place]]


def standardised(per_id: np.ndarray, feature: Feature) -> np.ndarray:
    """Centre and scale a number per id, by the unlabeled rows."""
    counts = feature.id_counts + 1e-9
    centred = per_id - np.average(per_id, weights=counts)
    return centred / np.sqrt(np.average(centred**2, weights=counts) + LEAST_VARIANCE)


def directions(hints: Sequence[Hint], classes: int) -> np.ndarray:
    """Return (outputs, hints): 1 where a hint raises an output, -1 where it lowers it, else 0.

    Two classes have one output, which is that of the second. So has a regression.
    """
    numbers = np.array([hint.number for hint in hints], dtype=int)
    if classes > 2:
        return (np.arange(classes)[:, None] == numbers).astype(np.float32)
    return np.where((numbers == 1) | (classes == 0), 1.0, -1.0).astype(np.float32)[None]


def summed(hints: Sequence[Hint], classes: int, ids: np.ndarray) -> np.ndarray:
    """Return (rows, outputs): the sum of the hints, for each output of `directions`."""
    return np.stack([hint(ids) for hint in hints], axis=1) @ directions(hints, classes).T


# From what the user wrote to hints


def validated(given: Given) -> Hints | None:
    """Return `as_hints`, or refuse."""
    try:
        return as_hints(given)
    except ValueError as error:
        raise UserError(f"hints: {error}.") from None


def hints_of(given: Given, vocabulary: Vocabulary, target: Target) -> list[Hint]:
    """Resolve `finetune.hints`. Refuse an unknown class, column or value, and a repeat.

    A word of a text needs a vocabulary from `with_words`.
    """
    columns = _Columns(vocabulary, target.name)
    hints = [columns.hint_for(said, target) for said in _each(validated(given))]
    for first, second in combinations(hints, 2):
        _refuse_clash(first, second, vocabulary, target)
    return hints


def check_columns(given: Given, vocabulary: Vocabulary, label: str | None) -> None:
    """Refuse what `hints_of` would for any target, while the label's classes are unknown."""
    columns = _Columns(vocabulary, label)
    for said in _each(validated(given)):
        columns.hint_of_any_class(said, lambda name: 0)


def are_of_the_positive_class(given: Given, target: Target) -> bool:
    """Say whether any hint leaves its class unsaid, and so depends on which is the positive one."""
    firsts = (said.keys[0] for said in _each(validated(given)))
    return target.task == "binary" and any(_number_of(name, target) is None for name in firsts)


def classes_named(given: Given, vocabulary: Vocabulary) -> list[str | None]:
    """Return the class that each hint begins with, or None where it begins with a column."""
    columns = _Columns(vocabulary, None)
    each = _each(validated(given))
    return [None if columns.split(s) and not columns.split(s.rest) else s.keys[0] for s in each]


class _Said(NamedTuple):
    """One hint as it is written: the keys down to its direction.

    An override splits a name at its dots, so a column or a value may take up several keys.
    """

    keys: tuple[str, ...]
    way: str

    def __str__(self) -> str:
        return _written(self.keys, self.way)

    @property
    def rest(self) -> "_Said":
        return _Said(self.keys[1:], self.way)


def _each(hints: Hints | None, above: tuple[str, ...] = ()) -> Iterator[_Said]:
    for key, said in (hints or {}).items():
        if isinstance(said, str):
            yield _Said((*above, key), said)
        else:
            yield from _each(said, (*above, key))


def _written(keys: Sequence[str], way: str) -> str:
    first, *rest = (key or "null" for key in keys)
    return f"{first}: {{{_written(rest, way)}}}" if rest else f"{first}: {way}"


def _number_of(name: str, target: Target) -> int | None:
    if not (name and target.classes):
        return None
    spelled = match([name], map(str, target.classes)).get(name, name)
    return target.place_of(spelled)


class _Columns:
    """The names that a hint may have, and the features that they stand for."""

    def __init__(self, vocabulary: Vocabulary, label: str | None) -> None:
        self.vocabulary, self.label = vocabulary, label
        used = [each for each in vocabulary.features if each.column not in vocabulary.unused]
        self.plain = {each.name: each for each in used if not isinstance(each, Text | Word)}
        # Texts, lists and mixes, each by a feature that shows which it is.
        self.wordy: dict[str, Feature] = {f.column: f for f in used if isinstance(f, Length)}
        self.wordy |= {each.column: each for each in used if isinstance(each, Text)}
        self.names = [*self.plain, *self.wordy]

    def split(self, said: _Said) -> tuple[str, str | None] | None:
        """Return the column that a hint begins with, and the value after it, if any."""
        for count in range(len(said.keys), 0, -1):
            name, rest = ".".join(said.keys[:count]), said.keys[count:]
            if found := match([name], self.names):
                return found[name], ".".join(rest) if rest else None
        return None

    def word(self, column: str, value: str | None) -> Word | None:
        """Return the feature that a hint on a text or a list needs. A known category needs none."""
        wordy, plain = self.wordy.get(column), self.plain.get(column)
        if value is None or wordy is None or isinstance(wordy, Mix):
            return None
        if isinstance(plain, Categorical) and _category_id(value, plain) != UNSEEN:
            return None
        return (Member if isinstance(wordy, Values | Length) else Word).of(column, value)

    def hint_for(self, said: _Said, target: Target) -> Hint:
        if target.task != "multiclass":
            return self.hint_of_any_class(said, lambda name: _number_of(name, target), target)
        if len(said.keys) < 2 or (number := _number_of(said.keys[0], target)) is None:
            likeliest = nearest(said.keys[0], map(str, target.classes))
            keys = said.keys if self.split(said) else said.keys[1:] or ("COLUMN",)
            are_numbers = all(str(each).lstrip("-").isdecimal() for each in target.classes)
            raise UserError(
                f"The label has the classes {listing(target.classes)}, so a hint begins with one "
                f"of them. For {{{said}}}, write {{{_written((likeliest, *keys), said.way)}}} or "
                f"the like.{' For a quantity, set data.task: regression.' * are_numbers}"
            )
        return self._hint(said.rest, number, said.keys[:1])

    def hint_of_any_class(
        self, said: _Said, number_of: Callable[[str], int | None], target: Target | None = None
    ) -> Hint:
        """Take the first key for a column or, failing that, for a class."""
        first, names_a_column = said.keys[0], bool(self.split(said.rest))
        number = number_of(first) if len(said.keys) > 1 else None
        if self.split(said) or self._why_left_out(said):
            try:
                return self._hint(said, (target and target.positive) or 0)
            except UserError:
                if number is None or not names_a_column:
                    raise
        elif number is None and names_a_column and target and target.classes:
            raise UserError(
                f"The hint {{{said}}} begins with {first!r}, which is no column and no class. The "
                f"nearest are {nearest(first, self.names)!r} and "
                f"{nearest(first, map(str, target.classes))!r}."
            )
        elif number is None:
            raise self._no_column(said)
        elif not (target or names_a_column):  # the classes are unknown, so blame the nearer key
            is_class = not suggestion(first, self.names) and suggestion(said.keys[1], self.names)
            raise self._no_column(said.rest if is_class else said)
        assert number is not None
        return self._hint(said.rest, number, (first,))

    def _why_left_out(self, said: _Said) -> str | None:
        reasons = {
            name: "the key, or ignored" if why == "listed in data.ignore" else why
            for name, why in self.vocabulary.left_out.items()
        }
        reasons |= dict.fromkeys(self.vocabulary.unused, _UNUSED)
        reasons |= {self.label: "the label"} if self.label else {}
        names = [".".join(said.keys[:count]) for count in range(len(said.keys), 0, -1)]
        return next((reasons[own] for own in match(names, reasons).values()), None)

    def _no_column(self, said: _Said) -> UserError:
        name, why = said.keys[0], self._why_left_out(said)
        if why == "the label":
            return UserError(
                f"The hint {{{said}}} names the label itself. Name a column that tells of it, "
                f"such as {self.names[0]!r}."
            )
        if why:
            remedy = "list the column as categorical, numeric or text"
            remedy = "have the column in all labeled rows" if why == _UNUSED else remedy
            return UserError(
                f"The hint {{{said}}} names a column that the model leaves out ({why}). Drop the "
                f"hint, or {remedy}, and do not ignore it."
            )
        relations = self.vocabulary.relations
        if relations and name.partition(".")[0] in relations.tables:
            name = ".".join(said.keys)  # a summary of one value has it in its name
        start = f"The hint {{{said}}} names {name!r}, which is no feature."
        if below := [each for each in self.names if each.lower().startswith(f"{name.lower()}.")]:
            if len(said.keys) == 1 or name != said.keys[0]:
                return UserError(f"{start} Name one of {listing(below)}.")
            name = ".".join(said.keys)  # a struct's field
        return UserError(f"{start} The nearest is {nearest(name, self.names)!r}.")

    def _hint(self, said: _Said, number: int, of_class: tuple[str, ...] = ()) -> Hint:
        if not (found := self.split(said)):
            raise self._no_column(said)
        column, value = found
        name = _written((*of_class, column, *([] if value is None else [value])), said.way)
        if word := self.word(column, value):
            assert word.name in self.vocabulary.names, "the vocabulary must come from `with_words`"
            feature = self.vocabulary.features[self.vocabulary.names.index(word.name)]
            along = np.arange(HAS + 1) == (HAS if value else MISSING)
        elif column in self.wordy and (value is None or column not in self.plain):
            raise UserError(f"The hint {{{name}}} cannot be used: {self._remedy(column)}.")
        elif value is None:
            along = ranks_of(feature := self.plain[column])
            if along is None:
                example = next(iter(getattr(feature, "values", ())), "VALUE")
                raise UserError(
                    f"{column!r} has categories with no order, so a hint names one, as in "
                    f"{{{_written((column, example), said.way)}}}."
                )
        else:
            feature = self.plain[column]
            along = np.arange(len(feature.id_counts)) == _id_of(value, feature)
        if len(np.unique(along[feature.id_counts > 0])) < 2:
            raise UserError(f"The hint {{{name}}} holds for all rows alike, or for none. Drop it.")
        per_id = SIGNS[said.way] * standardised(1.0 * along, feature)
        return Hint(
            name, self.vocabulary.names.index(feature.name), per_id, number, value is not None
        )

    def _remedy(self, column: str) -> str:
        if isinstance(wordy := self.wordy[column], Mix):
            return (
                f"{column!r} is a mix of many values, which has no direction. Name a summary that "
                f"is one number, such as {nearest(column, self.plain)!r}"
            )
        if isinstance(wordy, Values | Length):
            lengths = [n for n, own in self.plain.items() if own.column == column]
            return f"name a value of these lists, as in {{{column}: {{VALUE: up}}}}" + "".join(
                f", or their length, {name!r}" for name in lengths
            )
        return f"name a word of this text, as in {{{column}: {{WORD: up}}}}"


def ranks_of(feature: Feature) -> np.ndarray | None:
    """Return each id's normal score. Categories have one only if they are all numbers or flags."""
    if isinstance(feature, Numeric):
        return feature.normal_scores
    if not (isinstance(feature, Categorical) and feature.values):
        return None
    values = pl.Series(feature.values).str.to_lowercase().replace(FLAGS)
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.has_nulls() or numbers.is_duplicated().any():
        return None
    order, counts = numbers.arg_sort().to_numpy(), np.array(feature.counts)
    scores = np.zeros(len(feature.id_counts))
    scores[FIRST_VALUE + order] = ndtri((counts[order].cumsum() - counts[order] / 2) / counts.sum())
    return scores


def _category_id(value: str, feature: Categorical) -> int:
    """Return a value's id. In a column of two flags, `no` stands for `false` or 0, and so on."""
    spelled = match([value], feature.values).get(value, value)
    flags = {FLAGS.get(each.lower()): each for each in feature.values}
    if len(feature.values) == 2 and flags.keys() == {"0", "1"}:
        spelled = flags.get(FLAGS.get(value.lower()), spelled)
    return int(feature.encode(pl.Series([spelled]))[0])


def _id_of(value: str, feature: Feature) -> int:
    start = f"A hint names the value {value!r} of {feature.name!r}"
    if isinstance(feature, Categorical):
        if (found := _category_id(value, feature)) == UNSEEN:
            rare = ", or too few to give it an id" if feature.rare else ""
            raise UserError(
                f"{start}, but no row has it{rare}. The nearest is "
                f"{nearest(value, feature.values)!r}."
            )
        return found
    assert isinstance(feature, Numeric)
    remedy = f"For higher values as such, write {{{feature.name}: up}} or down."
    is_part = isinstance(feature, Datetime) and feature.calendar[1] != "time"
    try:
        numbers = (as_numbers if is_part else feature.parse)(pl.Series([value]), feature.name)
    except UserError:
        raise UserError(f"{start}, which holds numbers or times. {remedy}") from None
    if (found := int(Numeric.encode(feature, numbers)[0])) == MISSING:
        return found
    held = feature.typical_values[found - FIRST_VALUE]
    if held != numbers[0] and held != np.float32(numbers[0]).item():
        shown = (
            f"{held:.12g}" if is_part or not isinstance(feature, Datetime) else feature.shown(held)
        )
        raise UserError(f"{start}, but few rows or none have it. The nearest is {shown}. {remedy}")
    return found


def _refuse_clash(first: Hint, second: Hint, vocabulary: Vocabulary, target: Target) -> None:
    is_other_class = first.number != second.number
    if first.place != second.place or (is_other_class and target.task == "multiclass"):
        return
    ours, theirs = first.per_id, -second.per_id if is_other_class else second.per_id
    is_held = vocabulary.features[first.place].id_counts > 0
    both = f"The hints {{{first.name}}} and {{{second.name}}}"
    if np.allclose(ours[is_held], -theirs[is_held], atol=1e-6):
        raise UserError(f"{both} contradict each other. Keep one.")
    if np.array_equal(ours, theirs):
        raise UserError(f"{both} say the same. Keep one.")


# Words of texts, and values of lists


def with_words(vocabulary: Vocabulary, given: Given, read: ReadCells) -> Vocabulary:
    """Add a feature for each word of a text, and each value of a list, that the hints name.

    With no such hint, it reads nothing and returns the same vocabulary.
    """
    columns, words = _Columns(vocabulary, None), {}
    for said in _each(validated(given)):
        found, after_class = columns.split(said), columns.split(said.rest)
        if after_class and (found is None or after_class[1] is not None):
            found = after_class
        if found and (word := columns.word(*found)) and word.name not in vocabulary.names:
            if found[1] and not word.term:
                raise UserError(f"The hint {{{said}}} names no word. Give letters or digits.")
            words[word.name] = word
    parsed, counted = {}, []
    for word in words.values():
        if (column := word.column) not in parsed:
            batches = (as_written(batch, column) for batch in read(column))
            cells = (vocabulary.cells_of({column: each}, column) for each in batches)
            parsed[column] = pl.concat(word.parse(each, column) for each in cells)
        counted.append(_counted(word, parsed[column], vocabulary))
    return vocabulary.adding(counted) if counted else vocabulary


def _counted(word: Word, parsed: pl.Series, vocabulary: Vocabulary) -> Word:
    """Count a word in a sample. It may be absent there, if the backbone has met it."""
    if (word := word.counted(parsed)).counts[HAS] or not word.term:
        return word
    for each in vocabulary.features:
        if type(each) in (Text, Values) and each.column == word.column:
            assert isinstance(each, Text)
            if each.embedder and word.is_known_to(TermEmbedder(**each.embedder)):
                return replace(word, counts=[*word.counts[:HAS], 1])
    raise UserError(
        f"A hint names {word.term!r} in {word.column!r}, but none of {len(parsed):,} rows has "
        f"that. The nearest is {nearest(word.term, word.terms_in(parsed))!r}."
    )


def without_words(vocabulary: Vocabulary) -> Vocabulary:
    """Return the vocabulary as it would be with no hints."""
    features = [each for each in vocabulary.features if not isinstance(each, Word)]
    return vocabulary if features == vocabulary.features else replace(vocabulary, features=features)
