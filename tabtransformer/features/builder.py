"""Building a vocabulary: each column's kind from the schema, then its features from counts."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, zip_longest
from typing import Self

import numpy as np
import pyarrow as pa

from tabtransformer.data.arrays import covered, parents_of
from tabtransformer.data.names import match
from tabtransformer.data.reading import Batch, read_sample
from tabtransformer.data.schema import Piece, Table
from tabtransformer.data.values import MOST_FEATURES, ValueType, as_written
from tabtransformer.errors import UserError, listing
from tabtransformer.features import kinds
from tabtransformer.features.kinds.base import ColumnCounter, Feature, LeftOut
from tabtransformer.features.kinds.categorical import CategoricalCounter
from tabtransformer.features.kinds.lists import ListCounter
from tabtransformer.features.kinds.summaries import MIX_TOKENS, MixCounter, SummaryCounter
from tabtransformer.features.kinds.text import Text, TextCounter
from tabtransformer.features.kinds.untyped import UntypedCounter
from tabtransformer.features.sentences import SentenceModel
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.related.relations import AS_OF, Relations
from tabtransformer.settings import VocabularySettings

log = logging.getLogger(__name__)

SCREENED_ROWS = 32_768
GATHERED_CELLS, GATHERED_TEXT_BYTES = 1 << 23, 1 << 23  # the latter in any one column
NESTED = LeftOut("nested or binary values")
MOST_SUMMARY_TOKENS = 48  # of all related tables together, since pretraining slows with each
_COUNTERS: dict[str, type[ColumnCounter]] = {  # by an output's kind
    "number": SummaryCounter,
    "category": CategoricalCounter,
    "mix": MixCounter,
}

Embed = Callable[[SentenceModel, list[str]], np.ndarray]


@dataclass(frozen=True)
class Summary:
    """The counts of each column over some rows. Those of a table's parts merge into its own."""

    rows: int
    counters: dict[str, ColumnCounter]  # by column

    def merge(self, other: Self) -> Self:
        merged = {name: own.merge(other.counters[name]) for name, own in self.counters.items()}
        return type(self)(self.rows + other.rows, merged)

    def adding(self, batches: Iterable[Batch]) -> Self:
        """Count more rows, a bounded number of cells at a time."""
        total, counters = self.rows, dict(self.counters)
        for rows, chunks in _gathered(batches):
            total += rows
            for name, arrays in chunks.items():
                for _, alike in groupby(arrays, lambda array: array.type):  # shards' types differ
                    if counters[name].is_open:
                        counters[name] = counters[name].adding(pa.chunked_array(alike))
        return type(self)(total, counters)


@dataclass(frozen=True)
class Builder:
    """Counts a table's columns, each as the kind that the schema or the user gave it."""

    counters: dict[str, ColumnCounter]  # by column, with no counts yet
    left_out: dict[str, LeftOut]  # whatever their rows hold
    settings: VocabularySettings
    texts: frozenset[str]  # categories that are counted as they are written, not as numbers
    relations: Relations | None = None  # which have added some of the columns

    @classmethod
    def for_table(
        cls,
        table: Table,
        settings: VocabularySettings,
        label: str | None = None,
        ignore: Sequence[str] = (),
        relations: Relations | None = None,
        **listed: Sequence[str],
    ) -> Self:
        """Choose each column's kind. `listed` has the user's roles, as in `numeric=["age"]`."""
        if table.rows < 2:
            raise UserError(f"{table.source} has {table.rows} rows: too few to learn from.")
        roles: dict[str, str] = {}
        for role, names in listed.items():
            for name in table.require(names, f"listed in data.{role}").values():
                roles.setdefault(name, role)
        labels = match([label] if label else [], table.columns).values()
        ignored = set(covered(ignore, table.columns))
        counters, left_out, outputs = {}, {}, relations.outputs if relations else {}
        for name, column in table.columns.items():
            if name in labels:
                left_out[name] = LeftOut("the label")
            elif name in ignored or (column.is_field and not ignored.isdisjoint(parents_of(name))):
                left_out[name] = LeftOut("listed in data.ignore")
            elif name == AS_OF:
                left_out[name] = LeftOut("the cut-off")
            elif name in outputs and (kind := _COUNTERS.get(outputs[name].kind)):
                counters[name] = kind.empty(table, name, False, settings)
            elif ValueType.NESTED not in column.value_types:
                counters[name] = _counter_for(table, name, roles.get(name), settings)
            elif name in roles:
                raise UserError(f"{name!r} holds nested or binary values, so it is no feature.")
            else:
                left_out[name] = NESTED
        if not counters:
            raise _no_features(left_out)
        texts = frozenset(
            name
            for name, counter in counters.items()
            if isinstance(counter, CategoricalCounter)
            and (counter.listed or table.columns[name].inferred.value_type is ValueType.TEXT)
        )
        builder = cls(counters, left_out, settings, texts, relations)
        _refuse_too_many(len(builder.plan), table.source)
        return builder

    @property
    def columns(self) -> list[str]:
        return list(self.counters)

    @property
    def listed(self) -> list[str]:
        return [name for name, counter in self.counters.items() if counter.listed]

    @property
    def plan(self) -> dict[str, str]:
        """The name of each feature that may be built, with how it is counted."""
        counters = self.counters.values()
        return {name: each.counted_as for each in counters for name in each.feature_names}

    def warn(self, table: Table) -> None:
        """Warn of nested columns, and of columns whose inferred type may surprise the user."""
        if nested := [name for name, why in self.left_out.items() if why == NESTED]:
            log.warning(
                "Left out %s: lists of objects, maps and bytes are no features.", listing(nested)
            )
        inferred = (name for name, counter in self.counters.items() if not counter.listed)
        for name in inferred:
            if remark := table.columns[name].inferred.remark:
                log.warning("The column %r holds %s.", name, remark)

    def summarise(self, pieces: Sequence[Piece], start: Summary | None = None) -> Summary:
        """Count the pieces' rows. A `start` from `screen` saves work, and changes no result."""
        start = start or Summary(0, self.counters)
        names = [name for name, counter in start.counters.items() if counter.is_open]
        batches = read_sample(pieces, names) if names else ()
        chosen = (
            {name: as_written(batch, name) if name in self.texts else batch[name] for name in names}
            for batch in batches
        )
        return replace(start.adding(chosen), rows=sum(piece.rows for piece in pieces))

    def screen(self, table: Table) -> Summary:
        """Find id-like columns in the first rows, so that the full count can skip them.

        Returns a summary of no rows, in which those columns' counters are already closed.
        """
        first = self.summarise(table.first_rows(SCREENED_ROWS))
        suspects = {
            name: counter.emptied()
            for name, counter in first.counters.items()
            if counter.may_close(first.rows, table.rows)
        }
        enough = table.first_rows(self.settings.max_distinct * 5 // 4)
        more = self.summarise(enough, Summary(0, suspects))
        counters = first.counters | more.counters
        return Summary(0, {name: counter.emptied() for name, counter in counters.items()})

    def outcomes(self, summary: Summary) -> dict[str, Feature | LeftOut]:
        """Return, sorted by name, every feature and every column that is left out."""
        found: dict[str, Feature | LeftOut] = dict(self.left_out)
        for counter in summary.counters.values():
            found |= counter.build()
        untrained = _head_only(self.relations) if self.relations else set()
        for name, each in found.items():
            if isinstance(each, Feature) and each.column in untrained:
                found[name] = replace(each, head_only=True)
        return dict(sorted(found.items()))

    def build(self, summary: Summary) -> Vocabulary:
        for remark in remarks(summary):
            log.warning("%s", remark)
        return vocabulary_from(summary.rows, self.outcomes(summary), self.relations)

    def preview(self, table: Table) -> Vocabulary:
        """Build from a sample, quickly and in this process. Small tables are read whole."""
        return self.build(self.summarise(table.sample()))

    def features_lacking_in(self, held: Iterable[str], table: Table) -> list[str]:
        """Return the columns that are not in `held` but, going by a sample, would be features."""
        present = match(self.columns, held)
        lacking = {name: each for name, each in self.counters.items() if name not in present}
        found = self.outcomes(self.summarise(table.sample(), Summary(0, lacking))).values()
        return list(dict.fromkeys(each.column for each in found if isinstance(each, Feature)))

    def count(self, columns: Mapping[str, pa.Array]) -> Summary:
        """Count columns that are in memory."""
        return Summary(0, self.counters).adding([{name: columns[name] for name in self.columns}])


def remarks(summary: Summary) -> Iterator[str]:
    """Yield a warning for each column whose counted cells look mistaken."""
    for name, counter in summary.counters.items():
        if counter.remark:
            yield f"The column {name!r} holds {counter.remark}."


def vocabulary_from(
    rows: int, outcomes: Mapping[str, Feature | LeftOut], relations: Relations | None = None
) -> Vocabulary:
    """Return the vocabulary of `Builder.outcomes`; refuse no features, or too many."""
    features = [each for each in outcomes.values() if isinstance(each, Feature)]
    left_out = {name: each for name, each in outcomes.items() if isinstance(each, LeftOut)}
    if not features:
        raise _no_features(left_out)
    tokens = sum(not feature.head_only for feature in features)
    _refuse_too_many(tokens, "The table")  # text may have turned out to be dates
    reasons = {name: why.reason for name, why in left_out.items()}
    return Vocabulary(rows, features, reasons, relations=relations)


def with_sentences(
    vocabulary: Vocabulary, summary: Summary, name: str | None, embed: Embed = SentenceModel.embed
) -> Vocabulary:
    """Add the features of the sentence model `name`, if any, to the summary's text columns."""
    roles = vocabulary.roles
    texts = (column for column, own in summary.counters.items() if not isinstance(own, ListCounter))
    columns = [column for column in texts if roles.get(column) == Text.role]
    if not (name and columns):
        return vocabulary
    model = SentenceModel.fetch(name)
    for column in columns:
        counter = summary.counters[column]
        counter = counter.categories if isinstance(counter, UntypedCounter) else counter
        assert isinstance(counter, TextCounter)
        added = counter.sentence_features(name, model, partial(embed, model))
        vocabulary = vocabulary.adding(added)
    return vocabulary


def _head_only(relations: Relations) -> set[str]:
    """Return the outputs that get no token. The tables take turns, until the tokens run out."""
    outputs, by_table = relations.outputs, defaultdict(list)
    for name, output in outputs.items():
        if output.is_token and output.kind != "cell":
            by_table[name.partition(".")[0]].append(name)
    names, tokens = {name for name, output in outputs.items() if not output.is_token}, 0
    for name in filter(None, chain(*zip_longest(*(by_table[each] for each in sorted(by_table))))):
        tokens += MIX_TOKENS if outputs[name].kind == "mix" else 1
        if tokens > MOST_SUMMARY_TOKENS:
            names.add(name)
    return names


def _counter_for(
    table: Table, name: str, role: str | None, settings: VocabularySettings
) -> ColumnCounter:
    column = table.columns[name]
    if ValueType.LIST in column.value_types and role not in (Text.role, None):
        raise UserError(f"{name!r} holds lists, so it is not {role}. List it in data.text instead.")
    if role is None:
        table.refuse_doubt(name, " Or list it in data.categorical or data.ignore.")
        if len(column.value_types) > 1:
            found = " and ".join(f"{held} in {uri}" for held, uri in column.value_types.items())
            has_lists = ValueType.LIST in column.value_types
            roles = "data.text" if has_lists else "data.categorical or data.numeric"
            raise UserError(
                f"The column {name!r} is {found}. List it in {roles} to convert it, or in "
                "data.ignore."
            )
    kind = next(kind for kind in kinds.KINDS if kind.recognises(column, role))
    kind.feature.check(table, name)
    return kind.empty(table, name, role is not None, settings)


def _gathered(batches: Iterable[Batch]) -> Iterator[tuple[int, dict[str, list[pa.Array]]]]:
    """Join small batches: each count has a fixed cost, which many small shards would multiply."""
    rows, text_bytes, chunks = 0, 0, defaultdict(list)
    for batch in batches:
        for name, values in batch.items():
            chunks[name].append(values)
        rows += len(values)
        strings = pa.string(), pa.large_string()
        texts = (v.nbytes for v in batch.values() if v.type in strings or v.type.num_fields)
        text_bytes += max(texts, default=0)
        if rows * len(batch) >= GATHERED_CELLS or text_bytes >= GATHERED_TEXT_BYTES:
            yield rows, chunks
            rows = text_bytes = 0
            chunks.clear()
    if rows:
        yield rows, chunks


def _refuse_too_many(features: int, source: str) -> None:
    if features > MOST_FEATURES:
        raise UserError(
            f"{source} would give {features:,} features, and the limit is {MOST_FEATURES:,}. "
            "List the least useful columns in data.ignore."
        )


def _no_features(left_out: Mapping[str, LeftOut]) -> UserError:
    reasons = "; ".join(f"{name!r}: {why.reason}" for name, why in list(left_out.items())[:8])
    return UserError(f"No column can be a feature ({reasons}).")
