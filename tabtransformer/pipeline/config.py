"""The keys of a pipeline file. `make docs` writes their descriptions into the manual."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from tabtransformer.data.dialect import as_items, as_list
from tabtransformer.data.filters import scan_where
from tabtransformer.data.names import match
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import Table
from tabtransformer.errors import UserError
from tabtransformer.features.builder import Builder
from tabtransformer.features.kinds import ROLES
from tabtransformer.pipeline.config_data import Data, InputKey, Related, Section, option
from tabtransformer.related.relations import Relations
from tabtransformer.settings import (
    HINTS,
    PAPER,
    ComputeSettings,
    GpuOption,
    HeadSettings,
    Hints,
    ModelSettings,
    PretrainSettings,
    Recipe,
    Threshold,
    VocabularySettings,
    as_hints,
    as_threshold,
    described,
)

if TYPE_CHECKING:
    from tabtransformer.registry.runs import Experiment


def _as_budgets(value: Any) -> Any:
    budgets = as_items(value)
    if not budgets or not all(re.fullmatch(r"all|0|[1-9][0-9]*", budget) for budget in budgets):
        raise ValueError(f"give label counts or `all`, as in [50, 200, all], not {value!r}")
    return list(dict.fromkeys(budgets))


def _as_aim(value: Any) -> Any:
    return value if value == "auto" else as_threshold(value)


def _as_backbone(value: Any) -> Any:
    """Take a registry URI that names no version for the champion's."""
    is_bare = isinstance(value, str) and re.fullmatch("models:/[^/@]+/?", value)
    return f"{value.rstrip('/')}@champion" if is_bare else value


def _as_base_rate(value: Any) -> Any:
    shares = list(value.values()) if isinstance(value, dict) else [value]
    with suppress(ValueError, TypeError):
        if value is None or (shares and all(0 < float(share) < 1 for share in shares)):
            return value
    raise ValueError(f"give a share such as 0.05, or a map such as {{fraud: 0.05}}, not {value!r}")


BaseRate = float | dict[str, float]
Budget = int | Literal["all"]
Baseline = Literal[
    "untrained",
    "linear",
    "single_column",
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


@dataclass(frozen=True)
class Pretrain(PretrainSettings):
    continue_from: str | None = described(
        None,
        "A backbone to [start from](../guides/update-models.md#continue-on-new-shards)",
        shapes_result=False,
    )


@dataclass(frozen=True)
class Finetune(HeadSettings):
    hints: Annotated[Hints | None, BeforeValidator(as_hints)] = described(None, HINTS)
    budgets: Annotated[tuple[Budget, ...], BeforeValidator(_as_budgets)] = described(
        (50, 200, 500),
        "Label counts, or `all`. "
        "[`0`](../guides/give-hints.md#start-with-no-labels) takes only the hints",
        shapes_result=False,
    )
    backbone: Annotated[str | None, BeforeValidator(_as_backbone)] = described(
        None,
        "A registry URI or a pulled folder, with which `run` does not pretrain; else its own",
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


class ReportSettings(Section):
    draws: int = option(5, "Draws of the labels per budget", ge=1)
    baselines: Annotated[tuple[Baseline, ...], BeforeValidator(as_items)] = option(
        ("untrained", "linear", "single_column", "boosted_trees", "mlp"),
        "What to [compare with](method.md#baselines); `[]` for nothing",
    )
    find_groups: bool = option(
        True,
        "Hold out a column in which the labels "
        "[come in groups](../guides/judge-a-model.md#keep-groups-and-time-apart)",
    )
    analyses: bool = option(True, "The map, the probe, and noisy and missing values")


@dataclass(frozen=True)
class Compute(ComputeSettings):
    gpu_options: Annotated[tuple[GpuOption, ...], BeforeValidator(as_items)] = described(
        (), "[Speed-ups](../guides/gpu.md#options) that have never run on a GPU"
    )


class Pipeline(Section):
    name: str = Field(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$",
        max_length=100,
        description="Required. Registers `NAME-backbone` and `NAME-BUDGET`",
    )
    workdir: str = Field(description="A path or an `s3://` URI; else `runs/NAME`")
    recipe: Recipe = option("default", "See [Method](method.md)")
    seed: int = option(0, "Of weights, row order, corruption and draws", ge=0, lt=2**32)
    tracking_uri: str | None = option(
        None, "The [MLflow store](../guides/update-models.md#find-the-store)"
    )
    experiment: str | None = option(
        None,
        "MLflow's; else `NAME`. [Databricks](../guides/update-models.md#databricks) needs a path",
    )
    model_prefix: str = option(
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

    @model_validator(mode="before")
    @classmethod
    def _a_given_backbone_may_have_the_label(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Take the label off the roles' lists, which may be those of the backbone's pipeline."""
        with suppress(AttributeError, KeyError, TypeError):  # the fields' checks name what is wrong
            if given["finetune"]["backbone"] and (label := (data := given["data"])["label"]):
                roles = {
                    role: [name for name in as_list(data[role]) if name != label]
                    for role in ROLES
                    if data.get(role)
                }
                return given | {"data": data | roles}
        return given

    @model_validator(mode="after")
    def _hints_are_of_use(self) -> Self:
        if message := self.finetune.unused_hints(self.recipe):
            raise ValueError(f"finetune.hints: {message}")
        if 0 in self.finetune.budgets and not self.finetune.hints:
            raise ValueError(
                "finetune.budgets: 0 is a model from hints alone, so give finetune.hints"
            )
        return self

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

    @property
    def pretrains(self) -> bool:
        """Whether the backbone is its own. If not, `run` starts at fine-tuning."""
        return self.backbone_uri == f"models:/{self.backbone_name}/latest"

    @property
    def ends_at_backbone(self) -> bool:
        """Whether it pretrains for others, and has nothing to fine-tune on."""
        data = self.data
        labeled = data.label or data.labeled or data.test or data.validation
        return self.pretrains and not (labeled or self.finetune.hints)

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
