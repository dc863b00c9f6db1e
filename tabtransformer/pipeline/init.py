"""`tabtransformer init`: a pipeline file for a user's table, and what to check in it."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from os.path import relpath
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from tabtransformer.cluster.session import RaySession
from tabtransformer.data.arrays import covered
from tabtransformer.data.dialect import as_list
from tabtransformer.data.keys import keys_in
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.data.values import ValueType, as_numbers, as_series, written_text
from tabtransformer.errors import UserError, listing, setting, suggestion
from tabtransformer.features.builder import Builder, remarks, vocabulary_from
from tabtransformer.features.counting import tagged_in
from tabtransformer.features.kinds import ROLES
from tabtransformer.features.kinds.base import LeftOut
from tabtransformer.features.kinds.numeric import unknown_code
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.label_checks import giveaways, label_copies
from tabtransformer.labels.cut_offs import PLAIN_AS_OF
from tabtransformer.labels.target import ClassValue
from tabtransformer.pipeline.config import Budget, Finetune, Pipeline, builder_for
from tabtransformer.pipeline.config_file import apply_override, change_paths, load_pipeline, settle
from tabtransformer.pipeline.finetune_inputs import as_used
from tabtransformer.pipeline.hints import check_hints, hints_example, named_target
from tabtransformer.pipeline.init_backbone import as_shown, named_backbone, take_links, take_roles
from tabtransformer.pipeline.init_codes import Codes, find_codes
from tabtransformer.pipeline.init_related import propose_links
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.related import PREVIEW_ROWS, RelatedStage
from tabtransformer.pipeline.sizing import learning_rate_for, rows_per_second, size_for
from tabtransformer.related import AS_OF
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import output_bins_for
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

ROUNDS = "labels"  # the folder for `select`, beside the pipeline file
_HEADING = "# Paths are relative to this file. "
_INFERRED = "Check the column roles: they were inferred."
COLUMNS_AT_ONCE = 50
LEAST_ID_ROWS = 100


@dataclass(frozen=True)
class ColumnStats:
    type: str
    distinct: int | None = None  # None for nested values, as is `missing`
    missing: int | None = None
    like_an_id: bool = False  # text or whole numbers, none of which repeats


def column_stats(table: Table) -> dict[str, ColumnStats]:
    """Return each column's type and counts in a sample, for the user to look over."""
    pieces, held = table.sample(), {name: c.value_types.keys() for name, c in table.columns.items()}
    types = {name: " and ".join(own) or "empty" for name, own in held.items()}
    found = {name: ColumnStats(types[name]) for name in held}
    flat = [name for name in held if ValueType.NESTED not in held[name]]
    for start in range(0, len(flat), COLUMNS_AT_ONCE):
        parts: dict[str, list[pl.Series]] = {n: [] for n in flat[start : start + COLUMNS_AT_ONCE]}
        for batch in read_sample(pieces, list(parts)):
            for name in parts:
                if held[name] & {ValueType.TEXT, ValueType.BOOLEAN, ValueType.LIST}:
                    text = written_text(batch, name)
                    parts[name].append(text.hash().set(text.is_null(), None))
                else:
                    numbers = as_numbers(as_series(batch[name]), name)
                    parts[name].append(pl.Series(numbers, nan_to_null=True))
        for name, series in parts.items():
            cells = pl.concat(series)
            filled = cells.drop_nulls()
            distinct = filled.n_unique()
            may_name = held[name] in ({ValueType.TEXT}, {ValueType.NUMBER})
            is_whole = may_name and bool((filled % 1 == 0).all())
            like_an_id = is_whole and LEAST_ID_ROWS <= distinct == len(filled)
            found[name] = ColumnStats(types[name], distinct, cells.null_count(), like_an_id)
    return found


@dataclass(frozen=True)
class Overview:
    """What `init` prints: the columns of a sample of the unlabeled rows, and the run's size."""

    vocabulary: Vocabulary
    related: list[str]  # how each related table joins, and what it gives
    stats: dict[str, ColumnStats]
    sampled_rows: int
    rows: int
    labels: int
    positive: ClassValue | None
    models: Sequence[str] = ()  # that `run` will register
    steps: int = 0  # none on a given backbone
    batch_size: int = 0
    seconds: float | None = None  # of pretraining; None if another machine will do it
    backbone: str | None = None  # the given one


def stock_pipelines() -> dict[str, Path]:
    """Return the presets for machines. A wheel has them in the package, a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "pipelines"
    folder = folder if folder.is_dir() else package.with_name("pipelines")
    return {path.stem: path for path in sorted(folder.glob("*.yaml")) if path.stem != "events"}


def write_pipeline(
    data: dict[str, Any],
    overrides: Sequence[str],
    output: Path,
    name: str | None,
    preset: str,
    backbone: str | None = None,
    tracking_uri: str | None = None,
) -> Overview:
    """Write a pipeline file. `data` has what the user gave: any label, and at least one table.

    With no label it only pretrains, and with a backbone it only fine-tunes.
    """
    if output.exists():
        raise UserError(f"{output} exists already. Name another with --output, or delete it.")
    if preset not in (stock := stock_pipelines()):
        hint = suggestion(preset, stock) or f" There are {listing(stock)}."
        raise UserError(f"There is no preset {preset!r}.{hint}")
    if data.get("key") and not data.keys() & {"unlabeled", "related"}:
        raise UserError("--key joins the labels to the shards, so give those with --unlabeled.")
    typed, sizes = repr([data, overrides, backbone]), yaml.safe_load(stock[preset].read_bytes())
    rounds = {"labeled": str(output.parent / ROUNDS)} if data.get("label") else {}
    document: dict[str, Any] = {
        "name": name or _name_for(data, backbone),
        "workdir": None,
        **({"tracking_uri": tracking_uri} if tracking_uri else {}),
        "recipe": None,
        "seed": 0,
        "data": {"unlabeled": None} | rounds | data,
        "model": {},
        "pretrain": {},
        "finetune": {"backbone": backbone} if backbone else {},
        "compute": sizes["compute"],
    }
    for override in overrides:
        apply_override(override, document)
    if not isinstance(section := document["data"], dict):
        raise UserError("data must hold keys and values, as in data.ignore=[zip].")
    given, is_labeled = named_backbone(document, output.parent), "labeled" in data
    if given and not section.get("label"):
        raise UserError(f"{given.source} is pretrained already. Say what to predict: --label NAME.")
    if given:
        take_links(section, given, is_labeled)
    elif is_labeled and section.get("unlabeled") is None:
        section["unlabeled"] = data["labeled"]
    if section.get("unlabeled") is None:
        section.pop("unlabeled", None)
    document["recipe"] = document["recipe"] or (given.recipe if given else "default")
    if given:
        overview, example = _on_backbone(document, given, output.parent, is_labeled)
    else:
        overview, example = _from_rows(document, sizes["pretrain"], output.parent, is_labeled)
    # A path that was typed as absolute stays so.
    change_paths(document, lambda path: path if path in typed else relpath(path, output.parent))
    text = "".join(
        yaml.safe_dump({key: own}, sort_keys=False, allow_unicode=True)
        + example * (key == "finetune")
        for key, own in document.items()
        if own != {} or not (given or key == "finetune")
    )
    heading = _HEADING + ("The roles are the backbone's." if given else _INFERRED)
    fs.write(str(output), f"{heading}\n{text}".encode())
    written = load_pipeline(output)
    models = [written.model_name(budget) for budget in written.finetune.budgets]
    return replace(
        overview,
        models=[written.backbone_name] if written.ends_at_backbone else models,
        steps=0 if given else written.pretrain.steps,
        batch_size=written.pretrain.batch_size,
        backbone=written.finetune.backbone if given else None,
    )


def _name_for(data: dict[str, Any], backbone: str | None) -> str:
    """Name a pipeline after its first table and, if a backbone has that name, its label too."""
    related = [table["path"] for table in data.get("related", {}).values()]
    first = as_list(data.get("labeled") or data.get("unlabeled") or related[0])[0]
    if isinstance(first, dict):  # a database, or a table in a catalog
        first = first.get("uri", "").partition("?")[0] or next(iter(first.values())).split(".")[-1]

    def plain(text: str) -> str:
        return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-_")[:100]

    name = plain(Path(first).name.partition(".")[0]) or "table"
    is_taken = re.match(rf"models:/(.*\.)?{name}-backbone\b", backbone or "")
    return plain(f"{name}-{data.get('label')}") if is_taken else name


def _on_backbone(
    document: dict[str, Any], backbone: Backbone, folder: Path, is_labeled: bool
) -> tuple[Overview, str]:
    """Fill in a pipeline that fine-tunes a given backbone. Also return an example of hints."""
    pipeline = settle(document, (), folder, "")
    labels = Labels.read(pipeline, (), remembers=False) if is_labeled else None
    if labels and not pipeline.data.unlabeled:
        table = labels.labeled.lines.tables[0]
    else:
        with RaySession(pipeline.workdir) as ray:
            table = RelatedStage(pipeline).rows(ray.map)
    held = labels.labeled.features if labels else table.columns
    source = labels.labeled.source if labels else table.source
    absent = take_roles(document["data"], pipeline.data, backbone, held, source)
    _fill_in_labels(document, labels)
    data = (pipeline := settle(document, (), folder, "")).data
    target = labels.target if labels else named_target(data)
    rows = labels.labeled if labels else table
    used = as_used(pipeline, backbone, data.label or "", rows, target).vocabulary
    stats, positive = column_stats(table), None
    if labels:
        for part in labels.tables:
            part.encode(used)  # or refuses
        _warn(pipeline, used, {}, labels)
        labels.labeled.check_likeness(used, tagged_in(backbone.lineage))
        positive = _positive_class(labels, used, backbone.lineage.get("as_of"))
    joins = used.relations.describe().splitlines() if used.relations else []
    _warn_of_repeated_keys(pipeline, table)
    shown = as_shown(used, data, target, held, absent)
    example = hints_example(pipeline, used, target)
    return _overview(shown, joins, stats, table, labels, positive), example


def _overview(
    vocabulary: Vocabulary,
    joins: list[str],
    stats: dict[str, ColumnStats],
    table: Table,
    labels: Labels | None,
    positive: ClassValue | None,
) -> Overview:
    sampled, count = (
        sum(piece.rows for piece in table.sample()),
        len(labels.labeled) if labels else 0,
    )
    return Overview(vocabulary, joins, stats, sampled, table.rows, count, positive)


def _from_rows(
    document: dict[str, Any], preset: dict[str, Any], folder: Path, is_labeled: bool
) -> tuple[Overview, str]:
    """Fill in a pipeline that pretrains. Also return an example of hints."""
    related = document["data"].get("related")
    joins = propose_links(document, folder, is_labeled) if related else []
    pipeline = settle(document, (), folder, "")
    labels = Labels.read(pipeline, (), remembers=False) if is_labeled else None
    stage = RelatedStage(pipeline, list(labels.labeled.columns) if labels else ())
    with RaySession(pipeline.workdir) as ray:
        table = stage.rows(ray.map)
    read = [table, *stage.tables.values(), *(labels.labeled.lines.tables[:1] if labels else ())]
    for sentence in dict.fromkeys(filter(None, map(Table.describe_reading, read))):
        log.info("%s", sentence)
    shared = match(table.columns, labels.labeled.features) if labels else table.columns
    codes = find_codes(pipeline, table, shared)
    vocabulary, ids = _with_codes(pipeline, table, labels, codes.categories)
    _fill_in(document, pipeline, table, labels, vocabulary)
    own_vocabulary, vocabulary = vocabulary, _with_related(vocabulary, stage)
    for part in labels.tables if labels else ():
        part.encode(vocabulary)  # or refuses
    target = labels.target if labels else named_target(pipeline.data)
    if not related and table.rows == sum(piece.rows for piece in table.sample()):
        check_hints(pipeline, vocabulary, table, target)  # else a sample may lack what one names
    if relations := vocabulary.relations:
        given = (line.partition(": ")[2] for line in relations.describe().splitlines())
        joins = [f"{how}\n  {what}" for how, what in zip(joins, given, strict=True)]
    seconds = _size(document, preset, pipeline, table.rows, vocabulary)

    stats = column_stats(table)
    if labels and not pipeline.data.key and (extra := vocabulary.left_out.keys() - stats.keys()):
        own = column_stats(labels.labeled.rows.tables[0])
        stats |= {name: own[held] for name, held in match(extra, own).items()}
    if ids:
        log.warning("Left out as ids: %s.", listing(ids))
    _warn_of_codes(codes, vocabulary, stats)
    _warn(pipeline, vocabulary, stats, labels)
    # A large table's summaries are counted in a few rows, which are no fair sample.
    fair = own_vocabulary if table.rows > PREVIEW_ROWS else vocabulary
    if labels and fair.features:
        labels.labeled.check_likeness(fair)
    _warn_of_markers(table, own_vocabulary)
    _warn_of_repeated_keys(pipeline, table)
    positive = _positive_class(labels, fair) if labels else None
    example = hints_example(
        pipeline, own_vocabulary if own_vocabulary.features else vocabulary, target
    )
    overview = _overview(own_vocabulary, joins, stats, table, labels, positive)
    return replace(overview, seconds=seconds), example


def _size(
    document: dict[str, Any],
    preset: dict[str, Any],
    pipeline: Pipeline,
    rows: int,
    vocabulary: Vocabulary,
) -> float | None:
    """Fill in the sizes that the user has not given, and return pretraining's expected seconds."""

    @cache
    def rate(width: int) -> float:
        model = replace(pipeline.model, width=width)
        return rows_per_second(pipeline.model_copy(update={"model": model}), vocabulary)

    section, width, is_here = document["pretrain"], pipeline.model.width, not pipeline.compute.gpu
    steps, batch_size = pipeline.pretrain.steps, pipeline.pretrain.batch_size
    if pipeline.recipe == "default" and not pipeline.pretrain.continue_from:
        most = batch_size if "batch_size" in section else preset["batch_size"]
        size = size_for(rows, most, rate if is_here else None)
        batch_size = batch_size if "batch_size" in section else size.batch_size
        steps = steps if "steps" in section else size.steps
        width = width if document["model"] else size.width
        sized = {"steps": steps, "batch_size": batch_size}
        document["pretrain"] = (
            preset | sized | {"learning_rate": learning_rate_for(batch_size)} | section
        )
        document["model"] = {"width": width, "output_bins": output_bins_for(rows)} | document[
            "model"
        ]
    return steps * batch_size / rate(width) if is_here else None


def _with_codes(
    pipeline: Pipeline, table: Table, labels: Labels | None, codes: list[str]
) -> tuple[Vocabulary, list[str]]:
    """Return a sample's vocabulary, in which the codes are categories, and its id columns."""
    data = pipeline.data.model_copy(update={"categorical": (*pipeline.data.categorical, *codes)})
    pipeline = pipeline.model_copy(update={"data": data})
    vocabulary, ids = _preview(pipeline, table, labels) if labels else _sample(pipeline, table)
    features = [
        replace(each, reason="a code, by its name") if each.column in codes else each
        for each in vocabulary.features
    ]
    return replace(vocabulary, features=features), ids


def _sample(pipeline: Pipeline, table: Table) -> tuple[Vocabulary, list[str]]:
    """Return the vocabulary of a sample, and the columns that it takes for ids."""
    if not pipeline.data.has_own_features(table):
        keys = match(pipeline.data.key, table.columns).values()
        left_out = {name: "the key" if name in keys else "no feature" for name in table.columns}
        return Vocabulary(table.rows, [], left_out), []
    builder = builder_for(pipeline, table)
    builder.warn(table)
    summary = builder.summarise(table.sample())
    for remark in remarks(summary):
        log.warning("%s", remark)
    outcomes = builder.outcomes(summary)
    if pipeline.data.related and all(isinstance(each, LeftOut) for each in outcomes.values()):
        reasons = {name: each.reason for name, each in outcomes.items()}
        vocabulary = Vocabulary(summary.rows, [], reasons)
    else:
        vocabulary = vocabulary_from(summary.rows, outcomes)
    keys = table.require(pipeline.data.key, "data.key").values()
    vocabulary.left_out.update({key: "the key" for key in keys if key in vocabulary.left_out})
    return vocabulary, [n for n, why in outcomes.items() if isinstance(why, LeftOut) and why.is_id]


def _preview(pipeline: Pipeline, table: Table, labels: Labels) -> tuple[Vocabulary, list[str]]:
    """Return a sample's vocabulary and id columns, for the columns that the labeled rows share."""
    labeled, data, target = labels.labeled.rows.tables[0], pipeline.data, labels.target
    shared = match(table.columns, labels.labeled.features)
    if not shared:
        advice = table.header_advice or labeled.header_advice
        raise UserError(f"{labeled.source} and {table.source} share no column.{advice}")
    label = match([target.name], table.columns).get(target.name, target.name)
    absent = [column for column in table.columns if column not in shared]
    if len(shared.keys() - {label}) == 1 < len(absent):
        (only,) = shared.keys() - {label}
        raise UserError(
            f"{labeled.source} and {table.source} share only the column {only!r}. If it says which "
            "row a label is about, give it as --key."
        )
    listed = {name for names in data.roles_among(()).values() for name in names}
    labels.labeled.require(sorted(listed), "listed as a feature")
    ignoring = data.model_copy(update={"ignore": (*data.ignore, *absent)})
    vocabulary, ids = _sample(pipeline.model_copy(update={"data": ignoring}), table)
    left_out = vocabulary.left_out
    left_out |= dict.fromkeys(absent, "not in the labeled rows")
    only_labeled = labeled.columns.keys() - {
        *shared.values(),
        *match([label], labeled.columns).values(),
    }
    left_out |= dict.fromkeys(only_labeled, "not in the unlabeled rows")
    if data.is_timed:
        left_out |= dict.fromkeys(match([AS_OF, PLAIN_AS_OF], only_labeled).values(), "the cut-off")
    left_out[label] = f"the label, {target.task}"
    return vocabulary, ids


def _with_related(vocabulary: Vocabulary, stage: RelatedStage) -> Vocabulary:
    """Add the features that the related tables give a few rows."""
    if not stage.tables:
        return vocabulary
    pipeline, data = stage.pipeline, stage.pipeline.data
    with stage.preview() as (table, relations):
        assert relations
        own = [*data.left_out, *(table.columns.keys() - relations.outputs.keys())]
        roles = {
            role: [*filter(relations.outputs.__contains__, names)]
            for role, names in data.roles.items()
        }
        builder = Builder.for_table(table, pipeline.vocabulary, data.label, own, relations, **roles)
        return replace(vocabulary.adding(builder.preview(table).features), relations=relations)


def _fill_in(
    document: dict[str, Any],
    pipeline: Pipeline,
    table: Table,
    labels: Labels | None,
    vocabulary: Vocabulary,
) -> None:
    section, data = document["data"], pipeline.data
    if data.label:
        _fill_in_labels(document, labels)
    for role in ROLES:
        section[role] = [column for column, own in vocabulary.roles.items() if own == role]
        section[role] += [
            n for n in data.roles[role] if data.is_related(n) and n not in table.columns
        ]
    named = match([data.label or "", *data.key], table.columns)
    section["ignore"] = sorted((vocabulary.left_out.keys() & table.columns) - {*named.values()})
    section["ignore"] += [
        n for n in data.ignore if data.related and not covered([n], table.columns)
    ]


def _fill_in_labels(document: dict[str, Any], labels: Labels | None) -> None:
    """Fill in the task, and the budgets that the labels allow."""
    if labels:
        document["data"]["task"] = labels.target.task
    if not labels or labels.are_chosen:
        document["finetune"].setdefault("budgets", ["all"])
        return
    count, least = len(labels.labeled.labels), labels.least_budget
    budgets: list[Budget] = [b for b in Finetune.budgets if least <= int(b) <= count]
    if not budgets or int(budgets[-1]) < count < int(Finetune.budgets[-1]):
        budgets.append("all")
    document["finetune"].setdefault("budgets", budgets)


def _positive_class(
    labels: Labels, vocabulary: Vocabulary, as_of: str | None = None
) -> ClassValue | None:
    """Return the positive class for `init` to print; None if there is none or it is in doubt.

    It is not written to the pipeline file, where it would overrule a registered model's.
    """
    target = labels.target
    if doubt := vocabulary.features and labels.doubt_of_shares(vocabulary, as_of):
        log.warning("%s", doubt)
    if target.positive is None or doubt:
        return None
    if (positive := labels.evident_positive()) is None:
        message = (
            "It is unclear whether `probability` is to be that of %r or of %r. Set data.positive."
        )
        log.warning(message, *target.classes)
    return None if positive is None else target.classes[positive]


def _warn_of_codes(codes: Codes, vocabulary: Vocabulary, stats: dict[str, ColumnStats]) -> None:
    if codes.categories:
        log.warning(
            "Listed as categories, since they seem to be codes: %s. Move any that is a quantity to "
            "data.numeric.",
            listing(codes.categories),
        )
    for name in codes.too_many:
        if name in vocabulary.roles and not stats[name].like_an_id:
            log.warning(
                "%r seems to be a code, but has too many values for categories, so it counts as a "
                "number. If it is an id, move it to data.ignore.",
                name,
            )


def _warn_of_repeated_keys(pipeline: Pipeline, table: Table) -> None:
    data = pipeline.data
    # With events, the cut-off tells a key's rows apart.
    if not (data.key and data.label and data.unlabeled) or data.is_timed:
        return
    names = list(table.require(data.key, "data.key").values())
    batches = read_sample(table.sample(), names)
    keys = pl.concat(keys_in(batch, names, set(names)) for batch in batches).drop_nulls()
    if keys.n_unique() == len(keys):
        return
    log.warning(
        "The key %s repeats: %s rows have %s keys. A file of only keys and labels cannot say which "
        "row it means, unless you add a column to data.key.%s",
        listing(data.key),
        f"{len(keys):,}",
        f"{keys.n_unique():,}",
        ""
        if data.group or data.time
        else " To score on other keys or on later rows, set data.group or data.time before the "
        "first round.",
    )


def _warn_of_markers(table: Table, vocabulary: Vocabulary) -> None:
    markers = {name: table.columns[name].inferred.marker for name in vocabulary.columns}
    for marker in sorted(set(filter(None, markers.values()))):
        log.warning(
            "%r counts as a category in %s. If it means missing, give %s.",
            marker,
            listing(name for name in markers if markers[name] == marker),
            setting("null_values", marker),
        )
    for feature in vocabulary.features:
        if (code := unknown_code(feature)) is not None:
            log.warning(
                "%r holds %.0f, which counts as a number. If it means unknown, make it null. For "
                "text files and workbooks, but not parquet, %s does that.",
                feature.name,
                code,
                setting("null_values", f"{code:.0f}"),
            )


def _warn(
    pipeline: Pipeline, vocabulary: Vocabulary, stats: dict[str, ColumnStats], labels: Labels | None
) -> None:
    for name, role in vocabulary.roles.items():
        if (
            name in stats
            and stats[name].like_an_id
            and role != "text"
            and name not in pipeline.data.numeric
        ):
            log.warning("No value of %r repeats. If it is an id, move it to data.ignore.", name)
    if not labels:
        return
    examples = labels.labeled.encode(vocabulary)
    for name in dict.fromkeys(
        [*giveaways(vocabulary, examples), *label_copies(vocabulary, examples)]
    ):
        log.warning(
            "%r alone gives the label away. If it is not known when you predict, move it to "
            "data.ignore.",
            name,
        )
