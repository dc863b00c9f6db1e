"""Rows in memory: reading their labels and weights, and building a backbone on them without Ray."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from sklearn.utils.validation import column_or_1d

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.loop import pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.row_order import held_out_rows
from tabtransformer.backbone.runtime import reproducible_sums
from tabtransformer.data.arrays import covered, frame_columns, keys_of, parents_of
from tabtransformer.data.names import lacking
from tabtransformer.data.schema import schema_of
from tabtransformer.data.values import as_series, as_text
from tabtransformer.errors import UserError, listing
from tabtransformer.features.builder import (
    Builder,
    remarks,
    vocabulary_from,
    with_sentences,
)
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import LARGEST_VALUE, Examples, Target
from tabtransformer.related import AsOf, fit_relations
from tabtransformer.related.cells import Input
from tabtransformer.related.relations import AS_OF, Link, Relations, check_links
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.projection import MOST_ROWS
from tabtransformer.scoring.related import (
    Related,
    added_columns,
    as_tables,
    carries,
    opened,
    paths_in,
    split_entries,
    take_carried,
)
from tabtransformer.settings import ModelSettings, PretrainSettings, Recipe, VocabularySettings

FEW_ROWS = 1000  # in fewer, the usual least count would leave hardly a category


# Labels and weights


def _as_column(y: Any) -> Any:
    if y is None:
        raise UserError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, pl.LazyFrame):
        y = y.collect()
    if not hasattr(y, "__len__"):
        y = np.asarray(y)
    is_table = getattr(y, "ndim", 1) > 1 or keys_of(y) is not None
    return column_or_1d(y, warn=True) if is_table or (isinstance(y, list) and np.ndim(y) > 1) else y


def as_labels(y: Any) -> pl.Series:
    """Return `y`, in any form that scikit-learn takes, as one series."""
    return as_series(_as_column(y))


def label_name(y: Any) -> str | None:
    """Return the name of a series, or of a frame's only column."""
    names = [getattr(y, "name", None)] if (keys := keys_of(y)) is None else list(keys)
    return str(names[0]) if len(names) == 1 and names[0] is not None else None


def own_classes(y: Any, target: Target) -> np.ndarray | None:
    """Return a target's classes in the type that `y` has them in, such as `pandas.cut`'s bins.

    None means that the target's own will do: `y` holds text, or objects of mixed types.
    """
    with warnings.catch_warnings(action="ignore"):  # `as_labels` has warned of a table
        y = _as_column(y)
    texts = as_text(labels := as_series(y), target.name)
    firsts = np.array([texts.index_of(text) for text in as_text(as_series(target.classes), "")])
    if isinstance(y, pl.Series | pa.Array | pa.ChunkedArray) and labels.dtype != pl.String:
        labels = labels.gather(firsts)  # numpy has no type for a date, or for a time with a zone
        is_object = labels.dtype == pl.Date or getattr(labels.dtype, "time_zone", None)
        own = np.array(labels.to_list()) if is_object else labels.to_numpy()
    elif hasattr(y, "dtype") and hasattr(y, "take"):  # first, since nulls would change the type
        own = np.asarray(y.take(firsts))
    else:
        own = np.fromiter(y.to_pylist() if hasattr(y, "to_pylist") else y, object)[firsts]
    if own.dtype != object:
        return own
    if len(types := set(map(type, own))) > 1 or types <= {str, int, float, bool}:
        return None
    return np.array(list(own)) if isinstance(own[0], np.generic) else own


def as_weights(given: Any, rows: int) -> np.ndarray:
    """Return a weight for each of so many rows, from one each, one for all, or None."""
    try:
        weights = np.asarray(1 if given is None else given, dtype=float)
    except (TypeError, ValueError) as error:
        raise UserError(f"sample_weight must hold only numbers: {error}.") from None
    if weights.ndim and weights.shape != (rows,):
        raise UserError(
            f"sample_weight has the shape {weights.shape}, but there are {rows} labels."
        )
    weights = np.broadcast_to(weights, rows)
    if len(bad := np.flatnonzero(~((weights >= 0) & (weights <= LARGEST_VALUE)))):
        raise UserError(
            f"sample_weight is {weights[bad[0]]:g} at position {bad[0]}. A weight is a finite "
            "number from 0 up, and 0 leaves its row out."
        )
    if rows and not weights.any():
        raise UserError("sample_weight is zero in every row, which leaves none.")
    return weights


def without_weightless(
    frame: Any, labels: pl.Series, weights: np.ndarray, source: str
) -> tuple[Any, pl.Series, np.ndarray]:
    """Drop the rows of weight 0, so that not even their categories and classes are counted."""
    if (kept := weights > 0).all():
        return frame, labels, weights
    columns = frame_columns(frame, list(map(str, keys_of(frame) or ())), source)
    for cells in columns.values():
        _check_length(len(cells), len(labels), source)
    rest = {name: cells.take(np.flatnonzero(kept)) for name, cells in columns.items()}
    return rest, labels.filter(kept), weights[kept]


def examples_of(
    target: Target,
    vocabulary: Vocabulary,
    frame: Any,
    labels: pl.Series,
    weights: np.ndarray,
    source: str,
) -> Examples:
    """Encode the rows that have a label."""
    ids, (has_label, encoded) = frame_ids(frame, vocabulary), target.encode(labels, source)
    _check_length(len(ids), len(labels), source)
    return Examples(ids[has_label], encoded).weighted(weights[has_label])


def refuse_absent(vocabulary: Vocabulary, held: Sequence[str]) -> None:
    """Refuse rows that lack a backbone's column, which may be a label that has no name."""
    made = vocabulary.relations.outputs if vocabulary.relations else {}
    own = (name for name in vocabulary.columns if name not in made)
    if absent := [name for name in own if {name, *parents_of(name)}.isdisjoint(held)]:
        problem = lacking("X", absent, set(held) - set(vocabulary.columns), "needed as features")
        raise UserError(f"{problem} To mask the label or any other column, list it in ignore.")


def _check_length(rows: int, labels: int, source: str) -> None:
    if rows != labels:
        raise UserError(f"{source} has {rows} rows but {labels} labels.")


# Related tables


def events_for(
    frame: Any, related: Related, as_of: AsOf, own: Related, own_as_of: AsOf
) -> dict[str, Any]:
    """Return a call's `related` and `as_of`, filled in from the estimator's own.

    Its own cut-off, unless that is a column, goes with its own tables: new ones need a new one.
    """
    (tables, links), (own_tables, own_links) = split_entries(related), split_entries(own)
    kept = {n: t for n, t in own_tables.items() if n not in tables and not carries(frame, n)}
    if as_of is None and (len(kept) == len(own_tables) or own_as_of in (keys_of(frame) or ())):
        as_of = own_as_of
    return {
        "related": _entries(kept | tables, own_links | links, [*(own or ()), *(related or ())]),
        "as_of": as_of,
    }


def without_frames(related: Related, as_of: AsOf, vocabulary: Vocabulary) -> dict[str, Any]:
    """Return an estimator's parameters for its pickle: no frames, nor the cut-off for those."""
    tables, links = split_entries(related)
    paths = {name: table for name, table in tables.items() if paths_in(table)}
    if len(paths) == len(tables):
        return {}
    column = vocabulary.relations and vocabulary.relations.as_of_column
    return {"related": _entries(paths, links, links), "as_of": column}


def _entries(
    tables: Mapping[str, Any], links: Mapping[str, Link], names: Iterable[str]
) -> dict[str, Any]:
    entries = {name: {"rows": tables.get(name), **asdict(own)} for name, own in links.items()}
    return dict.fromkeys(names) | dict(tables) | entries


def relations_of(
    rows: Any,
    label: str | None,
    ignore: Sequence[str],
    listed: Mapping[str, Sequence[str]],
    related: Related,
    as_of: AsOf,
) -> Relations | None:
    """Settle how the related tables, if any, add columns to these rows."""
    given, links = split_entries(related)
    if bare := [name for name in related or () if name not in links]:
        raise UserError(
            f"With no backbone, say how {bare[0]} joins the rows, as in related={{{bare[0]!r}: "
            "{'rows': frame, 'by': 'customer_id', 'time': 'bought_at'}}."
        )
    if not links:
        if as_of is not None:
            raise UserError("as_of is the cut-off for the events in related, but that is empty.")
        return None
    check_links(links, given)
    rows, carried = take_carried(rows, links, given)
    roles = {name: role for role, names in listed.items() for name in names}
    with opened(given) as tables:
        tables |= as_tables(rows, carried, links)
        return fit_relations(rows, links, tables, as_of, label=label, ignore=ignore, roles=roles)


def refuse_unknown_label(names: Sequence[str], related: Related) -> None:
    """Refuse the rows' own table as a related one, if any of its other columns may be `y`."""
    with opened(split_entries(related)[0]) as tables:
        for name, table in tables.items():
            if len(names) > 1 and set(names) < set(Input(name, table).names):
                raise UserError(
                    f"{name} has all the columns of X and more, so it may hold the label, which "
                    "must not be summarised. Give y as a Series that has the label's name."
                )


def own_names(frame: Any, names: Sequence[str], relations: Relations | None) -> list[str]:
    """Return a frame's columns without those that hold cut-offs or related tables' objects."""
    if not relations:
        return list(names)
    others = {AS_OF, *covered([name for name in relations.tables if carries(frame, name)], names)}
    return [name for name in names if name not in others]


def with_outputs(
    columns: Mapping[str, pa.Array],
    rows: Any,
    relations: Relations,
    ignore: Sequence[str],
    listed: Mapping[str, Sequence[str]],
    related: Related,
    as_of: AsOf,
) -> tuple[dict[str, pa.Array], dict[str, list[str]]]:
    """Add the related tables' columns, and drop a key to those that no role lists."""
    keys = [list(link.by) for link in map(relations.link, relations.children(None))]
    ids = {key[0] for key in keys if len(key) == 1 and _is_unique(columns.get(key[0]))}
    added = added_columns(rows, relations, split_entries(related)[0], as_of)
    left_out = {*ids.difference(*listed.values()), *covered(ignore, added)}
    columns = {name: cells for name, cells in {**columns, **added}.items() if name not in left_out}
    return columns, unsettled(listed, relations, columns)


def unsettled(
    listed: Mapping[str, Sequence[str]], relations: Relations, held: Iterable[str]
) -> dict[str, list[str]]:
    """Return the roles without the related tables' columns that are only held as summaries."""
    settled = relations.source_columns.difference(held)
    return {role: [name for name in names if name not in settled] for role, names in listed.items()}


def _is_unique(cells: pa.Array | None) -> bool:
    return cells is not None and as_series(cells).drop_nulls().is_unique().all()


# The backbone


def describe_left_out(vocabulary: Vocabulary, names: Sequence[str]) -> str:
    """Say why a vocabulary lacks these columns."""
    reasons = {name: vocabulary.left_out.get(name, "not in the backbone") for name in names}
    columns = "; ".join(
        f"{listing(name for name in names if reasons[name] == why)} ({why})"
        for why in dict.fromkeys(reasons.values())
    )
    return f"Left out {columns}."


def settings_for(rows: int, settings: VocabularySettings) -> VocabularySettings:
    """Return the settings for counting so many rows: a small table keeps rarer categories."""
    return replace(settings, min_count=min(settings.min_count, 2)) if rows < FEW_ROWS else settings


def vocabulary_of(
    columns: Mapping[str, pa.Array],
    source: str,
    text_model: str | None = None,
    relations: Relations | None = None,
    **listed: Sequence[str],
) -> Vocabulary:
    """Count these columns into a vocabulary. `listed` maps a role to the columns given it."""
    table = schema_of(columns, source)
    settings = settings_for(table.rows, VocabularySettings())
    builder = Builder.for_table(table, settings, None, (), relations, **listed)
    summary = builder.count(columns)
    for remark in remarks(summary):
        warnings.warn(remark, stacklevel=6)
    return with_sentences(
        vocabulary_from(summary.rows, builder.outcomes(summary), relations), summary, text_model
    )


def new_backbone(vocabulary: Vocabulary, ids: np.ndarray | None, steps: int, seed: int) -> Backbone:
    """Return the default recipe's backbone, pretrained on `ids` if there are any."""
    network = ModelSettings()
    if ids is not None and steps:
        return pretrained(vocabulary, ids, "default", network, PretrainSettings(steps=steps), seed)
    encoders = Encoders(vocabulary.specs(network), network, PretrainSettings().objectives, seed)
    return Backbone(vocabulary, encoders, "default", source="untrained")


@reproducible_sums()
def pretrained(
    vocabulary: Vocabulary,
    ids: np.ndarray,
    recipe: Recipe,
    network: ModelSettings,
    settings: PretrainSettings,
    seed: int,
) -> Backbone:
    """Pretrain a backbone in this process, with the loop that Ray's workers run."""
    columns = vocabulary.specs(network)
    model = PretrainingModel(columns, network, settings, seed)
    random = np.random.RandomState(seed)
    held_out, rows = np.split(random.permutation(len(ids)), [held_out_rows(len(ids))])

    def batches() -> Iterator[np.ndarray]:
        due = rows[:0]
        for _ in range(settings.steps):
            while len(due) < settings.batch_size:
                due = np.concatenate([due, random.permutation(rows)])
            batch, due = np.split(due, [settings.batch_size])
            yield ids[batch][None]

    learner = Learner(model, settings, seed, torch.device("cpu"))
    pretrain(learner, batches(), ids[held_out], lambda step, metrics: None, lambda metrics: None)
    # The learner has made all weights views of one vector, which safetensors would not store.
    trained = PretrainingModel(columns, network, settings, seed)
    trained.load_state_dict(model.state_dict())
    heads = trained.objectives.state_dict()
    sample = ids[np.r_[held_out, rows[:MOST_ROWS]]]
    return Backbone(vocabulary, trained.encoders, recipe, objectives=heads).finished(
        sample, len(held_out)
    )
