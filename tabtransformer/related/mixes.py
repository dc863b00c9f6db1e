"""A key's mix of a column's categories or words, as scores on directions learned from all keys.

A key's events are one document. Its *terms* are their values and, for a text, their words. The
directions are the principal ones of the documents' TF-IDF. Terms are stored only as hashes.
"""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from tabtransformer.related.accumulators import Slots, places_in, rounded

DIRECTIONS, MOST_TERMS = 32, 3000
LEAST_KEYS = 3  # that have a term
LEAST_COVERED = 0.2  # of the events, with a known term; the values of an id have none
LEAST_PHRASES = 0.2  # of the distinct values, for their words to be terms
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"


def has_phrases(values: pl.Series) -> bool:
    """Say whether many of the distinct values have several words, as texts and paths do."""
    distinct = values.drop_nulls().unique()
    return distinct.str.contains(rf"[\s/{_UNSPACED}]").sum() >= LEAST_PHRASES * len(distinct)


def _terms_of(distinct: pl.Series, has_words: bool) -> pl.DataFrame:
    """Return the `place` of each distinct value, once with each `term` that it has."""
    values = pl.DataFrame({"term": distinct}).with_row_index("place")
    if not has_words:
        return values
    words = pl.col("term").str.normalize("NFKC").str.to_lowercase().str.extract_all(_WORD)
    split = values.with_columns(words.list.unique()).explode("term").drop_nulls()
    return pl.concat([values, split.with_columns(term=" " + pl.col("term"))])


def _counted(
    at: np.ndarray, rows: int, values: pl.Series, has_words: bool
) -> tuple[sparse.csr_array, sparse.csr_array, pl.Series]:
    """Return (rows, values) counts, a (values, terms) matrix of ones, and those terms, sorted."""
    distinct = values.drop_nulls().unique()
    places, pairs = places_in(values, distinct), _terms_of(distinct, has_words)
    terms, held = pairs["term"].unique().sort(), places >= 0
    counts = sparse.csr_array(
        (np.ones(held.sum()), (at[held], places[held])), (rows, len(distinct))
    )
    cells = pairs["place"].to_numpy(), places_in(pairs["term"], terms)
    return (
        counts,
        sparse.csr_array((np.ones(len(pairs)), cells), (len(distinct), len(terms))),
        terms,
    )


def _hashes(terms: pl.Series) -> np.ndarray:
    digests = (hashlib.sha256(term).digest()[:8] for term in terms.cast(pl.Binary).to_list())
    return np.frombuffer(b"".join(digests), "<u8")


def _packed(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def _unpacked(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def _damped(counts: np.ndarray) -> np.ndarray:
    return np.log1p(counts)


@dataclass(frozen=True)
class Directions:
    """The known terms of a column, and their vectors. Arrays are in base64, for JSON."""

    has_words: bool
    hashes: str
    weights: str  # each term's inverse document frequency
    vectors: str  # (terms, directions)

    @classmethod
    def fit(cls, keys: np.ndarray, values: pl.Series, has_words: bool) -> Self | None:
        """Learn from each event's key, as a number, and value. None if too little is shared."""
        from sklearn.utils.extmath import randomized_svd

        keys = np.unique(keys, return_inverse=True)[1]
        of_values, has_term, terms = _counted(keys, int(keys.max()) + 1, values, has_words)
        counts = of_values @ has_term
        holders = np.bincount(counts.indices, minlength=len(terms))
        kept = np.argsort(-holders, kind="stable")[: min(MOST_TERMS, (holders >= LEAST_KEYS).sum())]
        covered = of_values.sum(axis=0) @ (has_term[:, kept].sum(axis=1) > 0)
        if len(kept) < 2 or covered < LEAST_COVERED * of_values.sum():
            return None
        counts = counts[:, kept].sorted_indices()
        counts = counts[np.diff(counts.indptr) > 0]
        weights = (1 + np.log((1 + counts.shape[0]) / (1 + holders[kept]))).astype(np.float16)
        counts.data = _damped(counts.data) * weights[counts.indices]
        counts.data /= np.repeat(np.sqrt(counts.power(2).sum(axis=1)), np.diff(counts.indptr))
        # The leading directions hold the mean too. It is taken out within their span.
        size = min(DIRECTIONS + 8, *counts.shape)
        span = randomized_svd(counts, size, n_iter=4, random_state=0)[2].T
        scores = counts @ span
        _, sizes, rotation = np.linalg.svd(scores - scores.mean(axis=0), full_matrices=False)
        count = min(DIRECTIONS, int((sizes > 1e-3 * len(scores) ** 0.5).sum()))
        vectors = span @ rotation[:count].T
        vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), range(count)])
        packed = _packed(_hashes(terms.gather(kept)), "<u8"), _packed(weights, "<f2")
        return cls(has_words, *packed, _packed(vectors, "<f2")) if count else None

    @cached_property
    def known(self) -> pl.Series:
        return pl.Series(_unpacked(self.hashes, "<u8"))


class Mixes:
    """How often each slot's events have each known term."""

    def __init__(self, slots: Slots, directions: Directions) -> None:
        self.slots, self.directions = slots, directions
        self._counts = sparse.csr_array((len(slots), len(directions.known)))

    def add(self, at: np.ndarray, values: pl.Series) -> None:
        of_values, has_term, terms = _counted(
            at, len(self.slots), values, self.directions.has_words
        )
        places = places_in(pl.Series(_hashes(terms)), self.directions.known)
        held = np.flatnonzero(places >= 0)
        shape = len(terms), len(self.directions.known)
        is_known = sparse.csr_array((np.ones(len(held)), (held, places[held])), shape)
        self._counts = self._counts + of_values @ (has_term @ is_known)

    def get(self, statistic: str) -> np.ndarray:
        return getattr(self, statistic)

    @cached_property
    def _growth(self) -> tuple[sparse.csc_array, np.ndarray, np.ndarray]:
        """The counts, and for each how often its key had the term before that slot, and after."""
        counts = self._counts.tocsc()
        counts.sort_indices()
        is_first = np.diff(self.slots.key[counts.indices], prepend=-1) != 0
        is_first[counts.indptr[counts.indptr < counts.nnz]] = True
        below = counts.data.cumsum() - counts.data
        before = below - np.maximum.accumulate(below * is_first)
        return counts, before, before + counts.data

    def _total(self, gains: np.ndarray, by_term: np.ndarray) -> np.ndarray:
        counts = self._growth[0]
        own = sparse.csc_array((gains, counts.indices, counts.indptr), counts.shape)
        return self.slots.summed(own @ by_term)

    @property
    def variety(self) -> np.ndarray:
        """How many of the known terms a key has had."""
        return self._total((self._growth[1] == 0) * 1.0, np.ones(len(self.directions.known)))

    @property
    def typicality(self) -> np.ndarray:
        """How much of a key's mix the directions hold, from 0 to 1. An odd mix has little."""
        return np.sqrt(np.square(self.mix).sum(axis=1))

    @cached_property
    def mix(self) -> np.ndarray:
        """The (slots, directions) scores; NaN with no known term."""
        weights = _unpacked(self.directions.weights, "<f2").astype(np.float64)
        vectors = _unpacked(self.directions.vectors, "<f2").reshape(len(weights), -1)
        before, after = map(_damped, self._growth[1:])
        lengths = np.sqrt(self._total(after**2 - before**2, weights**2))
        scores = self._total(after - before, vectors * weights[:, None])
        return rounded(scores / lengths[:, None], 1.0)
