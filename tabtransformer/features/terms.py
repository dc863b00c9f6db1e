"""Text's default embedding: principal directions of the TF-IDF of words, pairs and spellings."""

import base64
import hashlib
import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import polars as pl
from scipy import sparse

# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character is a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_SIGNS = "!?$%\u2600-\u27bf\U0001f300-\U0001faff"
WORD = re.compile(f"[{UNSPACED}{_SIGNS}]|(?:[^\\W_{UNSPACED}]+|[{_MARKS}])+")
GRAM_SIZES = (3, 4)
GRAM = "#"  # marks a run of characters; no word starts with it

MOST_TEXTS, MOST_CHARACTERS = 40_000, 4_000_000
# What an unlisted column needs to be text. Ids and hashes lack the spaces or the words.
LEAST_TEXTS, LEAST_PHRASES, LEAST_WORDS, LEAST_WORDED = 40, 0.2, 20, 0.4
JUDGED_TEXTS = 5000

DIRECTIONS = 48
SPARE_DIRECTIONS, ITERATIONS = 16, 5
MOST_TERMS, MOST_GRAMS = 12_000, 6_000
LEAST_ROWS = 5  # that a term needs if only one distinct text has it
SPELLING_WEIGHT = 0.5  # of a word's grams together, beside the word's own 1

Product = Callable[[np.ndarray], np.ndarray]


def words_of(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def terms_of(text: str) -> list[str]:
    """Return a text's distinct words, and its pairs of neighbouring words."""
    words = words_of(text)
    return list(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))


def is_pair(term: str) -> bool:
    """A pair has no spelling of its own, and counts for nothing if it is unknown."""
    return " " in term


def grams_of(word: str) -> list[str]:
    """Return a word's runs of a few characters, which a misspelt or inflected form shares."""
    ends = f"<{word}>"
    return [GRAM + ends[at : at + n] for n in GRAM_SIZES for at in range(len(ends) - n + 1)]


def hash_of(term: str) -> str:
    return hashlib.sha256(term.encode()).hexdigest()[:16]


def _no_texts() -> pl.DataFrame:
    return pl.DataFrame(schema={"value": pl.String, "count": pl.Int64, "hash": pl.UInt32})


@dataclass(frozen=True)
class TextSample:
    """A sample of a column's distinct texts, with exact counts: those with the lowest hashes."""

    kept: pl.DataFrame = field(default_factory=_no_texts)

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def texts(self) -> list[str]:
        return self.kept["value"].to_list()

    @classmethod
    def of(cls, counts: pl.DataFrame) -> Self:
        """Sample from a frame with the columns `value` and `count`."""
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
        copied = pl.Series(kept["value"].to_list(), dtype=pl.String)
        return type(self)(kept.with_columns(value=copied))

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


def principal_directions(times: Product, transposed: Product, weights: np.ndarray) -> np.ndarray:
    """Return (width, directions), strongest first, by subspace iteration.

    `times` and `transposed` multiply by the (texts, width) matrix and by its transpose.
    """
    shares = (weights / weights.sum())[:, None]

    def covariance_times(basis: np.ndarray) -> np.ndarray:
        scores = times(basis)
        return transposed(shares * (scores - (shares * scores).sum(axis=0)))

    start = np.random.RandomState(0).randn(len(weights), DIRECTIONS + SPARE_DIRECTIONS)
    product = transposed(shares * start)
    for _ in range(ITERATIONS):
        basis = np.linalg.qr(product)[0]
        product = covariance_times(basis)
    variances, rotation = np.linalg.eigh(basis.T @ product)
    count = min(DIRECTIONS, int((variances > 1e-6).sum()))
    directions = basis @ rotation[:, ::-1][:, :count]
    return directions * np.sign(directions[np.abs(directions).argmax(axis=0), range(count)])


def packed(matrix: np.ndarray) -> str:
    """Return a matrix as base64 of float16, for JSON."""
    return base64.b64encode(matrix.astype("<f2").tobytes()).decode()


def unpacked(text: str, rows: int) -> np.ndarray:
    flat = np.frombuffer(base64.b64decode(text), "<f2")
    return flat.reshape(rows, len(flat) // max(rows, 1)).astype(np.float64)


def _incidence(lists: Iterable[Iterable[str]]) -> tuple[sparse.csr_array, list[str]]:
    """Return a matrix with a row per list and a column per distinct item, and those items."""
    places: dict[str, int] = {}
    indices, ends = [], [0]
    for items in lists:
        indices += [places.setdefault(item, len(places)) for item in items]
        ends.append(len(indices))
    shape = len(ends) - 1, len(places)
    return sparse.csr_array((np.ones(len(indices)), indices, ends), shape), list(places)


def _commonest(counts: Iterable[tuple[str, float]], most: int) -> list[str]:
    return [term for term, _ in sorted(counts, key=lambda pair: (-pair[1], pair[0]))[:most]]


@dataclass(frozen=True)
class TermEmbedder:
    """Embeds a text as the sum of its terms' vectors, weighted by TF-IDF of length 1.

    An unknown word gets the vectors of its grams, and the weight `unseen`.
    """

    terms: list[str]  # words, pairs and grams
    weights: list[float]  # the inverse document frequency of each but the grams, which come last
    unseen: float
    vectors: str  # packed, a row per term
    hashed: bool = False  # `terms` holds their hashes

    @staticmethod
    def split(text: str) -> list[str]:
        return terms_of(text)

    @classmethod
    def fit(cls, sample: TextSample) -> Self:
        present, found = _incidence(map(cls.split, sample.texts))
        rows = sample.kept["count"].to_numpy()
        importance = 1 + np.log(rows)
        texts, frequency = present.sum(axis=0), importance @ present
        is_common = (texts > 1) | (rows @ present >= LEAST_ROWS)
        kept = _commonest(((found[i], frequency[i]) for i in np.flatnonzero(is_common)), MOST_TERMS)
        in_words = Counter(g for term in found if not is_pair(term) for g in set(grams_of(term)))
        in_kept = {g for term in kept if not is_pair(term) for g in grams_of(term)}
        shared = ((g, count) for g, count in in_words.items() if count > 1 or g in in_kept)
        terms = [*kept, *_commonest(shared, MOST_GRAMS)]

        total, frequency_of = importance.sum(), dict(zip(found, frequency.tolist(), strict=True))
        weights = [round(1 + math.log((1 + total) / (1 + frequency_of[t])), 2) for t in kept]
        blank = cls(terms, weights, round(1 + math.log((1 + total) / 2), 2), "")
        if not kept:
            return blank
        weighted, own = blank._weighted(present, found)
        composed = own + SPELLING_WEIGHT * blank._spellings(found)
        directions = principal_directions(
            lambda basis: weighted @ (composed @ basis),
            lambda scores: composed.T @ (weighted.T @ scores),
            importance,
        )
        vectors = SPELLING_WEIGHT * directions
        vectors[: len(kept)] = directions[: len(kept)] + blank._spellings(kept) @ vectors
        return cls(terms, weights, blank.unseen, packed(vectors))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {term: place for place, term in enumerate(self.terms)}

    def _place(self, term: str) -> int:
        """Return a term's place in `terms`, or -1 if it is unknown."""
        return self._places.get(hash_of(term) if self.hashed else term, -1)

    def knows(self, term: str) -> bool:
        return self._place(term) >= 0

    def _spellings(self, found: Sequence[str]) -> sparse.csr_array:
        """Return a (found, terms) matrix of each word's known grams, scaled by their number."""
        values, indices, ends = [], [], [0]
        for term in found:
            grams = [] if is_pair(term) else grams_of(term)
            known = [place for place in map(self._place, grams) if place >= 0]
            indices += known
            values += [1 / math.sqrt(len(grams)) for _ in known]
            ends.append(len(indices))
        return sparse.csr_array((np.array(values), indices, ends), (len(found), len(self.terms)))

    @cached_property
    def _vectors(self) -> np.ndarray:
        return unpacked(self.vectors, len(self.terms))

    def _weighted(
        self, present: sparse.csr_array, found: list[str]
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the (texts, found) TF-IDF, and a one-hot (found, terms) matrix of known terms."""
        places = np.array(list(map(self._place, found)), dtype=np.int64)
        others = np.where([is_pair(term) for term in found], 0.0, self.unseen)
        weights = np.where(places < 0, others, np.array([*self.weights, 0.0])[places])
        lengths = np.sqrt(present @ weights**2).clip(min=1e-9)
        known = np.flatnonzero(places >= 0)
        own = sparse.csr_array(
            (np.ones(len(known)), (known, places[known])), (len(found), len(self.terms))
        )
        return sparse.csr_array(present * weights / lengths[:, None]), own

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return each text's score on each direction: (texts, directions)."""
        present, found = _incidence(
            [term for term in self.split(text) if not is_pair(term) or self._place(term) >= 0]
            for text in texts
        )
        weighted, own = self._weighted(present, found)
        unseen = [term if self._place(term) < 0 else " " for term in found]  # a pair has no grams
        return weighted @ ((own + self._spellings(unseen)) @ self._vectors)

    def stored(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("terms", "weights", "unseen", "vectors")}

    def stored_as_hashes(self) -> dict[str, Any]:
        terms = self.terms if self.hashed else list(map(hash_of, self.terms))
        return self.stored() | {"terms": terms, "hashed": True}
