"""Columns that the table gained after the labels were given. A model does without those.

A column is *new* if the backbone's first version did not know it. Labels that lack any other column
are refused, since that is more likely a slip.
"""

import logging
from collections.abc import Collection, Sequence
from functools import cached_property, partial

import numpy as np

from tabtransformer.backbone.ids import MISSING
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.labeled_table import LabeledTable, is_record
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.store import Store, name_in

log = logging.getLogger(__name__)


class NewColumns:
    """Tells a pipeline's new columns from the others. It asks MLflow only once that matters."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    @cached_property
    def _first(self) -> set[str] | None:
        """The columns of the backbone's first version; None if there is no such history."""
        pipeline, uri = self.pipeline, self.pipeline.backbone_uri
        if not uri.startswith("models:/"):
            return None
        store = Store(open_experiment(pipeline).store.holding(uri, pipeline.workdir))
        if not (versions := store.versions(name_in(uri))):
            return None
        vocabulary = load_backbone(versions[0].uri, store.uri).vocabulary
        return {*vocabulary.roles, *vocabulary.left_out}

    def others_among(self, names: Collection[str]) -> list[str]:
        """Return those of these columns that are not new."""
        return [*match(names, self._first)] if names and self._first else [*names]

    def _among(self, names: Collection[str]) -> set[str]:
        return {*names} - {*self.others_among(names)}

    def without_lacking(self, vocabulary: Vocabulary, tables: Sequence[LabeledTable]) -> Vocabulary:
        """Leave out the new columns that labeled rows lack, and cannot get from the shards."""
        for table in filter(len, tables):
            vocabulary = _without(
                vocabulary,
                self._lacking_in(table, vocabulary),
                f"the labels of {table.source} predate",
                "add it to their file, or have their rows in the shards and name data.key",
            )
        return vocabulary

    def _lacking_in(self, table: LabeledTable, vocabulary: Vocabulary) -> set[str]:
        added = vocabulary.relations.outputs if vocabulary.relations else {}
        names = {name for name in vocabulary.columns if name not in added}
        in_files, in_records = set[str](), set[str]()
        for own, _ in table.rows.by_table():
            absent = names - match(names, own.columns).keys()
            (in_records if is_record(own) else in_files).update(absent)
        lacking = self._among(in_files)
        if in_records and (shards := table.shards()):  # a round's copy had every column of its day
            is_gone = table.rows.are_in(is_record) & (table.in_shards() < 0)
            for name in match(in_records, shards.columns):
                if table.are_many(is_gone & table.rows.are_in(partial(_lacks, name))):
                    lacking.add(name)
        return lacking

    def without_empty(
        self, vocabulary: Vocabulary, labeled: LabeledTable, kept: Collection[str]
    ) -> Vocabulary:
        """Leave out the new columns that are empty in all labeled rows, but for `kept` ones."""
        has_value = (labeled.encode(vocabulary).ids != MISSING).any(axis=0)
        filled = {vocabulary.features[place].column for place in np.flatnonzero(has_value)}
        return _without(
            vocabulary,
            self._among({*vocabulary.columns} - filled - {*kept}),
            f"is empty in all labeled rows of {labeled.source}",
            "label rows that have it",
        )


def _lacks(name: str, table: Table) -> bool:
    return not match([name], table.columns)


def _without(vocabulary: Vocabulary, names: set[str], why: str, remedy: str) -> Vocabulary:
    if not names or names >= {*vocabulary.columns}:  # with no column left, the labels are refused
        return vocabulary
    for name in sorted(names):
        message = "The models do without the new column %r, which %s. To use it, %s."
        log.warning(message, name, why, remedy, extra={"once": True})
    return vocabulary.without(names)
