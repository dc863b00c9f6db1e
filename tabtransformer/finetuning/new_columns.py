"""Columns that a backbone never saw. They have no token, and go to the head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import VocabularySettings
from tabtransformer.table.columns.base import Feature
from tabtransformer.table.columns.text import Text
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary.builder import Builder
from tabtransformer.table.vocabulary.sentences import with_sentences
from tabtransformer.table.vocabulary.summary import Summary

FEW_ROWS = 1000  # in fewer, the usual least count would leave hardly a category

Listed = Mapping[str, Sequence[str]]  # columns, by their role


def lacking_in(backbone: Backbone, listed: Listed) -> dict[str, list[str]]:
    """Return the listed columns that it lacks, or that it does not read as the text they are."""
    roles = backbone.vocabulary.roles
    texts = [column for column, role in roles.items() if role == Text.role]
    return {
        role: [n for n in names if not match([n], texts if role == Text.role else roles)]
        for role, names in listed.items()
    }


def settings_for(rows: int, settings: VocabularySettings) -> VocabularySettings:
    return replace(settings, min_count=min(settings.min_count, 2)) if rows < FEW_ROWS else settings


def builder_of(table: Table, settings: VocabularySettings, listed: Listed) -> Builder:
    """Return a builder that counts only the listed columns."""
    own = table.require((name for names in listed.values() for name in names), "listed as features")
    others = sorted(table.columns.keys() - own.values())
    return Builder.for_table(table, settings_for(table.rows, settings), None, others, **listed)


def with_head_columns(backbone: Backbone, builder: Builder, summary: Summary) -> Backbone:
    vocabulary = backbone.vocabulary
    added = [
        replace(feature, head_only=True)
        for name, feature in builder.outcomes(summary).items()
        if isinstance(feature, Feature) and name not in vocabulary.names
    ]
    grown = with_sentences(vocabulary.adding(added), summary, builder.settings.text_model)
    return backbone.with_vocabulary(grown)
