"""Whether a text has a word, or a list a value: features for the head that a hint asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, ColumnSpec
from tabtransformer.data.values import NOT_A_NUMBER, as_series, as_text
from tabtransformer.features.kinds.base import Feature, ReadFile
from tabtransformer.features.kinds.lists import read_lists
from tabtransformer.features.kinds.text import Text
from tabtransformer.features.terms import WORD, TermEmbedder, words_of
from tabtransformer.settings import ModelSettings

HAS = FIRST_VALUE + 1  # the id of a cell with the term; FIRST_VALUE is that of one without


@dataclass(frozen=True)
class Word(Feature):
    """Whether a text has a whole word, or some words in a row, in any letter case."""

    role: ClassVar = Text.role  # the column's
    stored_by: ClassVar = "word"  # the key of the term in vocabulary.json

    text: str  # the column
    term: str
    counts: list[int] = field(default_factory=list)  # per id

    @classmethod
    def of(cls, column: str, said: str) -> Self:
        """Return the feature for what a user wrote, with no counts yet."""
        term = cls._term_of(said)
        return cls(f"{column} (has {term!r})", "named in a hint", column, term, head_only=True)

    @staticmethod
    def _term_of(said: str) -> str:
        return " ".join(words_of(said))

    def counted(self, parsed: pl.Series) -> Self:
        counts = np.bincount(self.encode(parsed), minlength=HAS + 1)
        return replace(self, counts=counts.tolist())

    def terms_in(self, parsed: pl.Series) -> list[str]:
        return parsed.str.split(" ").explode().drop_nulls().unique().sort().to_list()

    def is_known_to(self, embedder: TermEmbedder) -> bool:
        return embedder.knows(self.term)

    @property
    def column(self) -> str:
        return self.text

    @property
    def heading(self) -> None:
        return None

    @property
    def id_counts(self) -> np.ndarray:
        return np.array(self.counts)

    def parse(self, values: pl.Series | pa.Array, column: str) -> pl.Series:
        """Return each text's words, with a space before and after each."""
        texts = as_text(as_series(values), column).replace(NOT_A_NUMBER, None)
        distinct = texts.drop_nulls().unique().sort()
        spaced = [None, *(f" {self._term_of(text)} " for text in distinct)]
        return pl.Series(spaced, dtype=pl.String).gather(texts.rank("dense").fill_null(0))

    def encode(self, parsed: pl.Series) -> np.ndarray:
        return (FIRST_VALUE + self._has(parsed).cast(pl.Int32)).fill_null(MISSING).to_numpy()

    def _has(self, parsed: pl.Series) -> pl.Series:
        return parsed.str.contains(f" {self.term} ", literal=True)

    def spec(self, settings: ModelSettings) -> ColumnSpec:
        return ColumnSpec(self.id_counts, tokens=np.arange(HAS + 1))

    def stored(self) -> dict[str, Any]:
        own = super().stored()
        return {self.stored_by if key == "term" else key: own[key] for key in own}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], read: ReadFile) -> Self | None:
        if cls.stored_by not in stored:
            return None
        own = {"term" if key == cls.stored_by else key: stored[key] for key in stored}
        return super().from_stored(own, read)

    def exported(self) -> dict[str, Any]:
        return {"column": self.column, "has": self.term, "word": WORD.pattern}


@dataclass(frozen=True)
class Member(Word):
    """Whether a list has a value."""

    stored_by: ClassVar = "member"

    @staticmethod
    def _term_of(said: str) -> str:
        return "".join(read_lists(pl.Series([[said]]), "")[0])

    def terms_in(self, parsed: pl.Series) -> list[str]:
        return parsed.explode().drop_nulls().unique().sort().to_list()

    def is_known_to(self, embedder: TermEmbedder) -> bool:
        return embedder.knows(f" {self.term}")

    def parse(self, values: pl.Series | pa.Array, column: str) -> pl.Series:
        return read_lists(values, column)

    def _has(self, parsed: pl.Series) -> pl.Series:
        return parsed.list.contains(self.term)

    def exported(self) -> dict[str, Any]:
        return {"column": self.column, "has": self.term, "list": "values"}
