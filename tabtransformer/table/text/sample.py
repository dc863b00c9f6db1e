"""A bounded sample of a column's distinct texts, the same in any order and grouping of rows."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from tabtransformer.table.text.words import UNSPACED, words_of

MOST_TEXTS, MOST_CHARACTERS = 40_000, 4_000_000
# What an unlisted column needs to be text. Ids and hashes lack the spaces or the words.
LEAST_TEXTS, LEAST_PHRASES, LEAST_WORDS, LEAST_WORDED = 40, 0.2, 20, 0.4
JUDGED_TEXTS = 5000


def _no_texts() -> pl.DataFrame:
    return pl.DataFrame(schema={"value": pl.String, "count": pl.Int64, "hash": pl.UInt32})


@dataclass(frozen=True)
class TextSample:
    """The texts with the lowest hashes. One that stays has never left, so its count is exact."""

    kept: pl.DataFrame = field(default_factory=_no_texts)

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def texts(self) -> list[str]:
        return self.kept["value"].to_list()

    @classmethod
    def of(cls, counts: pl.DataFrame) -> Self:
        """`counts` has the columns `value` and `count`."""
        hashes = [zlib.crc32(text) for text in counts["value"].cast(pl.Binary).to_list()]
        hashed = counts.with_columns(hash=pl.Series(hashes, dtype=pl.UInt32))
        return cls().merge(cls(hashed))

    def merge(self, other: Self) -> Self:
        both = pl.concat([self.kept, other.kept]).group_by("hash", "value").sum()
        lowest = both.sort("hash", "value").head(MOST_TEXTS).select("value", "count", "hash")
        # The text that crosses the limit stays, or a later one could take its room.
        length = pl.col("value").str.len_chars().cast(pl.Int64)
        kept = lowest.filter(length.cum_sum() - length < MOST_CHARACTERS)
        # A filtered column would hold on to all the bytes of the batches that it came from.
        return type(self)(
            kept.with_columns(value=pl.Series(kept["value"].to_list(), dtype=pl.String))
        )

    @property
    def has_phrases(self) -> bool:
        phrases = self.kept["value"].str.contains(f"\\s|[{UNSPACED}]").sum()
        return phrases >= LEAST_PHRASES * len(self)

    @property
    def is_language(self) -> bool:
        """Say whether there are many texts, made largely of words that other texts have too."""
        if len(self) < LEAST_TEXTS or not self.has_phrases:
            return False
        texts = Counter(word for text in self.texts[:JUDGED_TEXTS] for word in set(words_of(text)))
        shared = [w for w, count in texts.items() if count > 1 and not any(map(str.isdigit, w))]
        worded = sum(texts[word] * len(word) for word in shared)
        whole = sum(count * len(word) for word, count in texts.items())
        return len(shared) >= LEAST_WORDS and worded >= LEAST_WORDED * whole
