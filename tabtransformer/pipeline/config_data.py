"""The `data` section of a pipeline file: its tables, and their columns' roles."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    field_validator,
    model_validator,
)

from tabtransformer.data.arrays import covered
from tabtransformer.data.dialect import Dialect, Texts, as_list
from tabtransformer.data.filters import Condition
from tabtransformer.data.lakes import IcebergTable
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files, Origin
from tabtransformer.data.sql import SCHEMES, Query
from tabtransformer.errors import UserError, listing
from tabtransformer.related.relations import AS_OF


def _as_cut_off(value: Any) -> Any:
    """Return a cut-off as text, as a file gives it, so that it is the same after `to_yaml`."""
    return str(value) if isinstance(value, int | float | date) else value


def _as_by(value: Any) -> dict[str, str]:
    pairs = value.items() if isinstance(value, dict) else [(n, n) for n in as_list(value)]
    if not pairs or not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise ValueError(f"give a column, a list of them, or {{ours: theirs}}, not {value!r}")
    return dict(pairs)


# What an input may be besides a path, by the keys that give its fields.
ORIGINS: dict[tuple[str, ...], type] = {("uri", "query"): Query, ("iceberg",): IcebergTable}


def as_input(given: Any) -> tuple[str | Origin, ...]:
    """Return what a pipeline file names as one table. No message shows it: it may be secret."""

    def one(item: Any) -> str | Origin:
        if isinstance(item, str) and not item.startswith(SCHEMES):
            return item
        for keys, kind in ORIGINS.items():
            fits = isinstance(item, dict) and item.keys() == set(keys)
            if fits and all(isinstance(value, str) and value.strip() for value in item.values()):
                return kind(*(item[key] for key in keys))
        forms = " or ".join(f"{{{': ..., '.join(keys)}: ...}}" for keys in ORIGINS)
        raise UserError(f"give a path, {forms}, with quotes around a text that has a comma")

    return tuple(map(one, as_list(given)))


def as_given(named: Sequence[str | Origin]) -> list[Any]:
    """Undo `as_input`."""
    keys = {kind: own for own, kind in ORIGINS.items()}
    return [
        item
        if isinstance(item, str)
        else dict(zip(keys[type(item)], vars(item).values(), strict=True))
        for item in named
    ]


Input = Annotated[tuple[Any, ...], PlainValidator(as_input), PlainSerializer(as_given)]
InputKey = Literal["unlabeled", "labeled", "test", "validation"]
LABELED: tuple[InputKey, ...] = "labeled", "test", "validation"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def option(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default=default, description=description, **bounds)


class Csv(Dialect):
    unlabeled: Dialect | None = option(None, "Any of the keys above, for `data.unlabeled` alone")
    labeled: Dialect | None = option(None, "The same for `data.labeled`")
    test: Dialect | None = option(None, "The same for `data.test`")
    validation: Dialect | None = option(None, "The same for `data.validation`")

    def of(self, source: InputKey) -> Dialect:
        return self.under(getattr(self, source))

    def under(self, own: Dialect | None) -> Dialect:
        """Return one source's own settings, and the shared ones where it has none."""
        shared = self.model_dump(include=set(Dialect.model_fields), exclude_unset=True)
        return Dialect(**shared | (own or Dialect()).model_dump(exclude_unset=True))


class Related(Section):
    path: Input = Field(description="Required. Its rows, given as `unlabeled` is")
    by: Annotated[dict[str, str], BeforeValidator(_as_by)] = Field(
        description="Required. The columns that join it: a name, a list, or `{ours: theirs}`"
    )
    time: str | None = option(
        None, "The column that says when each event was known, or `none`. Else it is looked up"
    )
    of: str | None = option(None, "Another related table that it joins, in place of the main one")
    csv: Dialect | None = option(None, "Any of the keys of `data.csv`, for this table alone")

    @property
    def timed_by(self) -> str | None:
        return None if self.time == "none" else self.time


class Data(Section):
    unlabeled: Input = option(
        (), "The rows to pretrain on: paths, `{uri, query}` or `{iceberg}`, or a list of them"
    )
    where: str | None = option(
        None, "A condition in SQL on the unlabeled rows, as in `country = 'DE'`"
    )
    related: Annotated[dict[str, Related], BeforeValidator(lambda given: given or {})] = option(
        {}, "By name, tables of events or lookups that add columns to each row"
    )
    as_of: Annotated[str | None, BeforeValidator(_as_cut_off)] = option(
        None, "Only events before this count: a time, a number, or a column that has one per row"
    )
    labeled: Input = option((), "The labeled rows")
    test: Input = option((), "Rows to score on")
    validation: Input = option(
        (),
        "Labels beyond the budget, which choose the "
        "[champion](../guides/refresh.md#the-contest) and stop "
        "the `mlp` head early",
    )
    label: str | None = option(
        None, "The column to predict. With no labels, `run` ends at the backbone"
    )
    key: Texts = option(
        (),
        "The columns that "
        "[join](../guides/prepare-data.md#join-labels-by-key) labels to the shards",
    )
    group: Texts = option(
        (),
        "Rows alike in these stay on "
        "[one side of a split](../guides/judge-a-model.md#keep-groups-and-time-apart)",
    )
    time: str | None = option(
        None,
        "Scores come from rows that are "
        "[later](../guides/judge-a-model.md#keep-groups-and-time-apart) in this column",
    )
    classes: Texts = option(
        (),
        "All of the label's "
        "[classes](../guides/prepare-data.md#name-the-classes). Others are refused",
    )
    relabel: dict[str, str | None] = option(
        {}, 'Labels to read as others, as in `{"y": "yes", "unsure": null}`'
    )
    positive: str | None = option(
        None,
        "The class that `probability` is of; else it is [inferred](data.md#the-positive-class)",
    )
    task: Literal["binary", "multiclass", "regression"] | None = option(None, "Else inferred")
    categorical: Texts = option((), "Columns of categories. Unlisted columns' roles are inferred")
    numeric: Texts = option((), "Columns of numbers or times")
    text: Texts = option((), "Columns of [words](../guides/prepare-data.md#use-text)")
    ignore: Texts = option((), "Columns to leave out. Those of a given backbone are masked")
    allow_label_copy: Texts = option(
        (), "Features that may [match the label](data.md#a-copy-of-the-label) one to one"
    )
    csv: Csv = Csv()
    _asked: dict[Any, Any] = PrivateAttr(default_factory=dict)  # see `Files.asked`

    def source(self, which: InputKey) -> Files:
        return Files(getattr(self, which), self.csv.of(which), self._asked)

    def related_source(self, name: str) -> Files:
        table = self.related[name]
        return Files(table.path, self.csv.under(table.csv), self._asked)

    @property
    def related_paths(self) -> list[str]:
        return [path for name in self.related for path in self.related_source(name).paths]

    @property
    def is_timed(self) -> bool:
        """Whether cut-offs matter."""
        return any(table.timed_by for table in self.related.values())

    @property
    def joining(self) -> list[str]:
        """The main table's columns that join the related ones."""
        return list(dict.fromkeys(n for own in self.related.values() if not own.of for n in own.by))

    def has_own_features(self, main: Table) -> bool:
        """Say whether the main table has more than a key. Only related tables make up for that."""
        unused = covered([*self.left_out, self.label or "", AS_OF], main.columns)
        return not self.related or len(unused) < len(main.columns)

    def is_related(self, column: str) -> bool:
        """Say whether a column's name begins with a related table's, as purchases.amount does."""
        return "." in column and column.partition(".")[0] in self.related

    def roles_among(self, held: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Return `roles`, without the related tables' columns that are only held as summaries."""
        return {
            role: tuple(name for name in names if name in held or not self.is_related(name))
            for role, names in self.roles.items()
        }

    @property
    def has_rows(self) -> bool:
        """Whether there are unlabeled rows: those given, or the first related table's keys."""
        return bool(self.unlabeled or self.related)

    @model_validator(mode="before")
    @classmethod
    def _key_of_the_first_related_table(cls, given: Any) -> Any:
        with suppress(AttributeError, KeyError, TypeError, ValueError, StopIteration):
            if not (given.get("unlabeled") or given.get("key")):
                return given | {"key": list(_as_by(next(iter(given["related"].values()))["by"]))}
        return given  # the fields' own checks name what is wrong

    @model_validator(mode="after")
    def _related_tables_fit(self) -> Self:
        for name, table in self.related.items():
            if not re.fullmatch(r"[^\W_][\w-]*", name):
                raise ValueError(f"name a related table with letters, digits and '_', not {name!r}")
            if not table.path:
                raise ValueError(f"related.{name} needs a path")
            if table.of is not None and table.of not in self.related.keys() - {name}:
                raise ValueError(f"related.{name}.of is {table.of!r}, which is no other table")
            if table.timed_by and self.as_of is None:
                raise ValueError(
                    f"related.{name} has a time, so give data.as_of: a time, a number or a "
                    "column. Only earlier events count, so that none gives the label away"
                )
        if self.related and not self.unlabeled:
            name, first = next(iter(self.related.items()))
            rows = f"with no data.unlabeled, the rows are the keys of {name}"
            if first.of:
                raise ValueError(f"{rows}, which joins {first.of}. List the events first")
            if set(self.key) != set(first.by):
                raise ValueError(f"{rows}, {listing(first.by)}. Remove data.key, or give the rows")
            if self.where:
                raise ValueError(f"{rows}, which data.where cannot filter. Give the rows")
        return self

    @field_validator("where")
    @classmethod
    def _is_a_condition(cls, where: str | None) -> str | None:
        return Condition(where).sql if where and where.strip() else None

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        """The columns that are listed as features, by their role."""
        return {"categorical": self.categorical, "numeric": self.numeric, "text": self.text}

    @property
    def left_out(self) -> tuple[str, ...]:
        """The ignored columns, and the parts of the key that are not listed as features."""
        listed = {name for names in self.roles.values() for name in names}
        return (*self.ignore, *(name for name in self.key if name not in listed))

    @model_validator(mode="after")
    def _classes_fit(self) -> Self:
        if self.classes and self.task == "regression":
            raise ValueError("a regression has no classes; remove either classes or task")
        if both := set(self.classes) & set(self.csv.of("labeled").null_values):
            raise ValueError(
                f"{listing(both)} is a class, but csv.null_values would skip its rows. Move it to "
                "csv.unlabeled.null_values, which holds for the features alone"
            )
        if self.classes and not 1 < len(set(self.classes)) == len(self.classes):
            raise ValueError("classes is a list of two or more different names, as in [yes, no]")
        return self

    @model_validator(mode="after")
    def _each_column_has_one_role(self) -> Self:
        features = [name for names in self.roles.values() for name in set(names)]
        if self.label in features:
            raise ValueError(
                f"the label {self.label!r} is listed as a feature; remove it there or, to "
                "fine-tune a backbone that has it, name that in finetune.backbone"
            )
        if keys := set(self.key) & {self.label, *(features if len(self.key) == 1 else ())}:
            raise ValueError(f"the key {listing(keys)} cannot also be the label or a feature")
        if self.label is not None and self.label in (*self.group, self.time):
            raise ValueError(f"the label {self.label!r} cannot also be the group or the time")
        listed = [*features, *set(self.ignore)]
        if twice := sorted({name for name in listed if listed.count(name) > 1}):
            raise ValueError(
                f"list {listing(twice)} in just one of categorical, numeric, text, ignore"
            )
        return self
