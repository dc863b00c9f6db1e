"""What `select` knows so far: labels of perhaps one class or none, and hints on any class."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tabtransformer.data.values import as_numbers, as_series, as_text
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.hints import Given, Hint, check_columns, classes_named, hints_of
from tabtransformer.labels.target import (
    NO,
    YES,
    ClassValue,
    Target,
    Task,
    is_quantity,
    names_leave_doubt,
)

FEW_NUMBERS = 5  # so few distinct numbers are taken for classes


class Numbered(NamedTuple):
    labels: np.ndarray  # values, or places among the classes
    classes: list[str]  # those that have a label
    name: str

    @property
    def is_regression(self) -> bool:
        return self.labels.dtype.kind == "f"


def numbered(labels: pl.Series, name: str, task: Task | None = None) -> Numbered:
    """Return labels, none of which is null, as values or as numbers of their classes.

    A few whole numbers of which most differ are a quantity, though so few could be classes.
    """
    if not len(labels):
        return Numbered(np.zeros(0, float if task == "regression" else np.int64), [], name)
    text = as_text(labels, name)
    is_numeric = not text.cast(pl.Float64, strict=False).has_nulls()
    is_spread = is_numeric and text.n_unique() > max(FEW_NUMBERS, 0.6 * len(text))
    if task == "regression" or (task is None and (is_spread or is_quantity(labels, name))):
        return Numbered(as_numbers(labels, name), [], name)
    classes, numbers = np.unique(np.array(text.to_list(), dtype=object), return_inverse=True)
    if len(classes) > 1:
        Target.of_classes(labels, name)  # refuses what `finetune` would, such as Yes beside yes
    return Numbered(numbers, classes.tolist(), name)


def hints_for(
    given: Given,
    vocabulary: Vocabulary,
    so_far: Numbered,
    listed: Sequence[ClassValue],
    positive: ClassValue | None,
    warn: Callable[[str], object],
) -> list[Hint]:
    """Resolve hints. A class with no label yet gets a number after those of `so_far`.

    Args:
        listed: All the classes, if they are known.
        warn: Takes a sentence, if the positive class has to be guessed.
    """
    if not given:
        return []
    if so_far.is_regression:
        return hints_of(given, vocabulary, Target(so_far.name, [], None))
    check_columns(given, vocabulary, so_far.name)
    named = classes_named(given, vocabulary)
    classes: list[ClassValue] = list(so_far.classes)
    mentioned: list[ClassValue | None] = [*listed] if listed else [positive, *named]
    for each in mentioned:
        if each is None or (classes and Target("", classes, None).place_of(each) is not None):
            continue
        if not listed and (near := suggestion(str(each), so_far.classes)):
            raise UserError(
                f"No label so far has the class {each!r}.{near} If it is a class of its own, "
                "list all the classes."
            )
        classes.append(as_text(as_series([each]), so_far.name).item())
    is_of_positive = None in named
    if not listed:  # stand-ins for classes that have no name yet
        classes += [f"class {at + 1}" for at in range(len(classes), 2 if is_of_positive else 3)]
    target = Target(so_far.name, classes, None)
    if len(classes) == 2 and is_of_positive:
        place = _positive(target, so_far, warn) if positive is None else target.place_of(positive)
        if place is None:
            raise UserError(f"The positive class {positive!r} is none of {listing(classes)}.")
        target = Target(so_far.name, classes, place)
    return hints_of(given, vocabulary, target)


def _positive(target: Target, so_far: Numbered, warn: Callable[[str], object]) -> int:
    """Return the class that says yes or, failing that, the one with fewer labels."""
    says = [(name in YES) - (name in NO) for name in (str(c).lower() for c in target.classes)]
    if says[0] != says[1]:
        if 1 in says and len(so_far.classes) == 2 and names_leave_doubt(target.classes):
            warn(f"The hints are taken to be about the class {target.classes[says.index(1)]!r}.")
        return int(np.argmax(says))
    if not len(so_far.labels):  # then either is sought in the same way
        return 1
    counts = np.bincount(so_far.labels, minlength=2)
    place = int(counts[1] <= counts[0])
    warn(f"The hints are taken to be about the class other than {target.classes[1 - place]!r}.")
    return place
