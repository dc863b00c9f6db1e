"""The keys of a pipeline file. `make docs` writes their descriptions into the manual."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import yaml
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
from tabtransformer.data.dialect import Dialect, Texts, as_items, as_list
from tabtransformer.data.filters import Condition, scan_where
from tabtransformer.data.lakes import IcebergTable
from tabtransformer.data.names import match
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files, Origin
from tabtransformer.data.sql import SCHEMES, Query
from tabtransformer.errors import UserError, listing
from tabtransformer.features.builder import Builder
from tabtransformer.related.relations import AS_OF, Relations
from tabtransformer.settings import (
    PAPER,
    ComputeSettings,
    GpuOption,
    HeadSettings,
    ModelSettings,
    PretrainSettings,
    Recipe,
    Threshold,
    VocabularySettings,
    as_threshold,
    described,
)

if TYPE_CHECKING:
    from tabtransformer.registry.runs import Experiment


def _as_budgets(value: Any) -> Any:
    budgets = as_items(value)
    if not budgets or not all(re.fullmatch(r"all|[1-9][0-9]*", budget) for budget in budgets):
        raise ValueError(f"give label counts or `all`, as in [50, 200, all], not {value!r}")
    return list(dict.fromkeys(budgets))


def _as_aim(value: Any) -> Any:
    return value if value == "auto" else as_threshold(value)


def _as_base_rate(value: Any) -> Any:
    shares = list(value.values()) if isinstance(value, dict) else [value]
    with suppress(ValueError, TypeError):
        if value is None or (shares and all(0 < float(share) < 1 for share in shares)):
            return value
    raise ValueError(f"give a share such as 0.05, or a map such as {{fraud: 0.05}}, not {value!r}")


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
BaseRate = float | dict[str, float]
Budget = int | Literal["all"]
Baseline = Literal[
    "untrained",
    "linear",
    "boosted_trees",
    "catboost",
    "mlp",
    "sparse_mlp",
    "tabnet",
    "vib",
    "entropy_regularisation",
    "pseudo_labelling",
    "denoising_autoencoder",
]
InputKey = Literal["unlabeled", "labeled", "test", "validation"]
LABELED: tuple[InputKey, ...] = "labeled", "test", "validation"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _key(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default=default, description=description, **bounds)


class Csv(Dialect):
    unlabeled: Dialect | None = _key(None, "Any of the keys above, for `data.unlabeled` alone")
    labeled: Dialect | None = _key(None, "The same for `data.labeled`")
    test: Dialect | None = _key(None, "The same for `data.test`")
    validation: Dialect | None = _key(None, "The same for `data.validation`")

    def of(self, source: InputKey) -> Dialect:
        return self.under(getattr(self, source))

    def under(self, own: Dialect | None) -> Dialect:
        """Return one source's own settings, and the shared ones where it has none."""
        shared = self.model_dump(include=set(Dialect.model_fields), exclude_unset=True)
        return Dialect(**shared | (own or Dialect()).model_dump(exclude_unset=True))


class Related(_Section):
    path: Input = Field(description="Required. Its rows, given as `unlabeled` is")
    by: Annotated[dict[str, str], BeforeValidator(_as_by)] = Field(
        description="Required. The columns that join it: a name, a list, or `{ours: theirs}`"
    )
    time: str | None = _key(
        None, "The column that says when each event was known, or `none`. Else it is looked up"
    )
    of: str | None = _key(None, "Another related table that it joins, in place of the main one")
    csv: Dialect | None = _key(None, "Any of the keys of `data.csv`, for this table alone")

    @property
    def timed_by(self) -> str | None:
        return None if self.time == "none" else self.time


class Data(_Section):
    unlabeled: Input = _key(
        (), "The rows to pretrain on: paths, `{uri, query}` or `{iceberg}`, or a list of them"
    )
    where: str | None = _key(
        None, "A condition in SQL on the unlabeled rows, as in `country = 'DE'`"
    )
    related: Annotated[dict[str, Related], BeforeValidator(lambda given: given or {})] = _key(
        {}, "By name, tables of events or lookups that add columns to each row"
    )
    as_of: Annotated[str | None, BeforeValidator(_as_cut_off)] = _key(
        None, "Only events before this count: a time, a number, or a column that has one per row"
    )
    labeled: Input = _key((), "The labeled rows")
    test: Input = _key((), "Rows to score on")
    validation: Input = _key(
        (),
        "Labels beyond the budget, which choose the "
        "[champion](../guides/update-models.md#choose-the-champion) and stop "
        "the `mlp` head early",
    )
    label: str | None = _key(None, "The column to predict")
    key: Texts = _key(
        (),
        "The columns that "
        "[join](../guides/prepare-data.md#join-labels-by-key) labels to the shards",
    )
    group: Texts = _key(
        (),
        "Rows alike in these stay on "
        "[one side of a split](../guides/judge-a-model.md#keep-groups-and-time-apart)",
    )
    time: str | None = _key(
        None,
        "Scores come from rows that are "
        "[later](../guides/judge-a-model.md#keep-groups-and-time-apart) in this column",
    )
    classes: Texts = _key(
        (),
        "All of the label's "
        "[classes](../guides/prepare-data.md#name-the-classes). Others are refused",
    )
    relabel: dict[str, str | None] = _key(
        {}, 'Labels to read as others, as in `{"y": "yes", "unsure": null}`'
    )
    positive: str | None = _key(
        None,
        "The class that `probability` is of; else it is [inferred](data.md#the-positive-class)",
    )
    task: Literal["binary", "multiclass", "regression"] | None = _key(None, "Else inferred")
    categorical: Texts = _key((), "Columns of categories. Unlisted columns' roles are inferred")
    numeric: Texts = _key((), "Columns of numbers or times")
    text: Texts = _key((), "Columns of [words](../guides/prepare-data.md#use-text)")
    ignore: Texts = _key((), "Columns to leave out")
    allow_label_copy: Texts = _key(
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
            raise ValueError(f"the label {self.label!r} is listed as a feature; remove it there")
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


@dataclass(frozen=True)
class Pretrain(PretrainSettings):
    continue_from: str | None = described(
        None,
        "A backbone to [start from](../guides/update-models.md#continue-on-new-shards)",
        shapes_result=False,
    )


@dataclass(frozen=True)
class Finetune(HeadSettings):
    budgets: Annotated[tuple[Budget, ...], BeforeValidator(_as_budgets)] = described(
        (50, 200, 500), "Label counts, or `all`", shapes_result=False
    )
    backbone: str | None = described(
        None,
        "A registry URI or a pulled folder; else `models:/NAME-backbone/latest`",
        shapes_result=False,
    )
    threshold: Annotated[Threshold | Literal["auto"] | None, BeforeValidator(_as_aim)] = described(
        None,
        "From which probability the model says yes, "
        "[an aim](../guides/predict.md#set-the-threshold) or "
        "`auto`; else as the last version had it",
        shapes_result=False,  # a budget's plan settles it, and counts that
    )
    base_rate: Annotated[BaseRate | None, BeforeValidator(_as_base_rate)] = described(
        None,
        "The positive class's "
        "[share of the table](../guides/prepare-data.md#correct-balanced-labels), or "
        "a map of each class to its share",
    )


class ReportSettings(_Section):
    draws: int = _key(5, "Draws of the labels per budget", ge=1)
    baselines: Annotated[tuple[Baseline, ...], BeforeValidator(as_items)] = _key(
        ("untrained", "linear", "boosted_trees", "mlp"),
        "What to [compare with](method.md#baselines); `[]` for nothing",
    )
    find_groups: bool = _key(
        True,
        "Hold out a column in which the labels "
        "[come in groups](../guides/judge-a-model.md#keep-groups-and-time-apart)",
    )
    analyses: bool = _key(True, "The map, the probe, and noisy and missing values")


@dataclass(frozen=True)
class Compute(ComputeSettings):
    gpu_options: Annotated[tuple[GpuOption, ...], BeforeValidator(as_items)] = described(
        (), "[Speed-ups](../guides/gpu.md#options) that have never run on a GPU"
    )


class Pipeline(_Section):
    name: str = Field(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$",
        max_length=100,
        description="Required. Registers `NAME-backbone` and `NAME-BUDGET`",
    )
    workdir: str = Field(description="A path or an `s3://` URI; else `runs/NAME`")
    recipe: Recipe = _key("default", "See [Method](method.md)")
    seed: int = _key(0, "Of weights, row order, corruption and draws", ge=0, lt=2**32)
    tracking_uri: str | None = _key(
        None, "The [MLflow store](../guides/update-models.md#find-the-store)"
    )
    experiment: str | None = _key(
        None,
        "MLflow's; else `NAME`. [Databricks](../guides/update-models.md#databricks) needs a path",
    )
    model_prefix: str = _key(
        "", "Before each registered name, as in `catalog.schema.`", pattern=r"^[A-Za-z0-9_.-]*$"
    )
    data: Data = Data()
    vocabulary: VocabularySettings = VocabularySettings()
    model: ModelSettings = ModelSettings()
    pretrain: Pretrain = Pretrain()
    finetune: Finetune = Finetune()
    report: ReportSettings = ReportSettings()
    compute: Compute = Compute()

    @model_validator(mode="before")
    @classmethod
    def _start_from_the_recipe(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in given.items() if value is not None}
        if given.get("recipe") == "paper":
            for key, defaults in PAPER.items():
                if isinstance(section := given.get(key, {}), dict):
                    given[key] = defaults | section
        return given

    @property
    def backbone_name(self) -> str:
        return self.model_name("backbone")

    def model_name(self, budget: Budget | str) -> str:
        return f"{self.model_prefix}{self.name}-{budget}"

    @property
    def experiment_name(self) -> str:
        return self.experiment or self.name

    @property
    def backbone_uri(self) -> str:
        """The backbone to fine-tune."""
        return self.finetune.backbone or f"models:/{self.backbone_name}/latest"

    def path(self, *names: str) -> str:
        """Return a path or URI inside the work directory."""
        return "/".join([self.workdir.rstrip("/"), *names])

    def lock(self, name: str) -> str:
        return self.path("locks", name)

    def to_yaml(self) -> str:
        """Return a file that loads as this pipeline from any folder."""
        given = self.model_dump(mode="json", exclude_unset=True)
        return yaml.safe_dump(given, sort_keys=False)


@dataclass(frozen=True)
class Key:
    dotted: str
    default: Any
    annotation: Any
    description: str | None  # None for a section


def keys_of(section: Any = Pipeline, prefix: str = "") -> Iterator[Key]:
    """Yield every key of a pipeline file, each section before its own."""
    if dataclasses.is_dataclass(section):
        for own in dataclasses.fields(section):
            yield Key(prefix + own.name, own.default, own.type, own.metadata["description"])
        return
    for name, field in section.model_fields.items():
        default = None if field.is_required() else field.default
        yield Key(prefix + name, default, field.annotation, field.description)
        if field.description is None:
            yield from keys_of(field.annotation, f"{prefix}{name}.")
    if section is Data:
        yield Key(f"{prefix}related.NAME", None, Related, None)
        yield from keys_of(Related, f"{prefix}related.NAME.")


def known_keys() -> list[str]:
    return [key.dotted for key in keys_of()]


def scan_source(pipeline: Pipeline, source: InputKey, also: Sequence[str] = ()) -> Table:
    """Return one of the pipeline's tables. `also` names more columns that it may have."""
    data = pipeline.data
    if not getattr(data, source):
        raise UserError(f"This stage needs data.{source} in the pipeline file.")
    listed = [name for names in (*data.roles.values(), data.ignore, data.key) for name in names]
    expected = [*also, *listed, *filter(None, [data.label])]
    where = data.where if source == "unlabeled" else None
    return scan_where(data.source(source), where, pipeline.workdir, expected)


def related_tables(pipeline: Pipeline) -> dict[str, Table]:
    data = pipeline.data
    return {
        name: scan(data.related_source(name), pipeline.workdir, list(own.by.values()))
        for name, own in data.related.items()
    }


def open_experiment(pipeline: Pipeline) -> "Experiment":
    """Open the pipeline's MLflow experiment, and create it if need be."""
    from tabtransformer.registry.runs import Experiment  # here, so that workers load no MLflow
    from tabtransformer.registry.store import Store

    store = Store.for_pipeline(pipeline.tracking_uri, pipeline.workdir)
    store.check_names(pipeline.experiment_name, pipeline.backbone_name)
    return Experiment(store, pipeline.experiment_name)


def builder_for(pipeline: Pipeline, table: Table, relations: Relations | None = None) -> Builder:
    data, settings = pipeline.data, pipeline.vocabulary
    roles = data.roles_among(table.columns)
    return Builder.for_table(table, settings, data.label, data.left_out, relations, **roles)


def own_features_lacking(pipeline: Pipeline, main: Table, held: Collection[str]) -> list[str]:
    """Return the main table's columns that are not `held`, but are likely features or join it."""
    data = pipeline.data
    lacking = [name for name in data.joining if not match([name], held)]
    if not data.has_own_features(main):
        return lacking
    features = builder_for(pipeline, main).features_lacking_in(held, main)
    return list(dict.fromkeys([*lacking, *features]))
