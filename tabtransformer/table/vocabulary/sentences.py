"""Giving each text column the directions of a sentence model too."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tabtransformer.table.columns.text import Text, TextCounter
from tabtransformer.table.columns.untyped import UntypedCounter
from tabtransformer.table.text.sentences import SentenceModel
from tabtransformer.table.vocabulary.summary import Summary
from tabtransformer.table.vocabulary.vocabulary import Vocabulary

Embed = Callable[[SentenceModel, list[str]], np.ndarray]


def with_sentences(
    vocabulary: Vocabulary, summary: Summary, name: str | None, embed: Embed = SentenceModel.embed
) -> Vocabulary:
    """`summary` has the counts of the columns that get them. `name` is the model's, if any."""
    roles = vocabulary.roles
    columns = [column for column in summary.counters if roles.get(column) == Text.role]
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
