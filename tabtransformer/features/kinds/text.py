"""Text: a number for each principal direction of its embedding. The first few become tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import NOT_A_NUMBER, ValueType, as_series, as_text
from tabtransformer.errors import UserError
from tabtransformer.features import terms
from tabtransformer.features.kinds.base import Feature, LeftOut, ReadFile
from tabtransformer.features.kinds.categorical import Categorical, CategoricalCounter
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.sentences import SentenceModel
from tabtransformer.features.terms import TermEmbedder, TextSample

TOKENS = 3
LEVELS, REACH = 96, 6.0  # even steps, out to so many standard deviations
LEAST_CATEGORY_SHARE = 0.5  # of rows in kept categories, for text to keep those too
SENTENCE_TEXTS = 3000  # that a sentence model's directions are fitted on
TEXTS_AT_ONCE = 8192


@dataclass(frozen=True)
class Text(Numeric):
    """One principal component of a text column's embedding, as a numeric feature.

    A column has several. Only the first of them stores the embedder.
    """

    role: ClassVar = "text"
    suffix: ClassVar = "text"
    usual_reason: ClassVar = "words that many different values share"
    unstored: ClassVar[tuple[str, ...]] = ("code", "cuts", "model")

    cuts: list[float] = field(init=False)
    text: str  # the column
    rank: int
    mean: float
    spread: float
    is_optional: bool = False  # the column was not listed; only the digest depends on this
    embedder: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        cuts = self.mean + self.spread * np.linspace(-REACH, REACH, LEVELS - 1)
        object.__setattr__(self, "cuts", cuts.tolist())

    @property
    def column(self) -> str:
        return self.text

    @property
    def heading(self) -> str | None:
        return None if self.rank else f"{self.column} ({self.suffix})"

    def shipped(self) -> Self:
        if not self.embedder:
            return self
        return replace(self, embedder=TermEmbedder(**self.embedder).stored_as_hashes())

    @staticmethod
    def check(table: Table, column: str) -> None:
        """Any cell can be a text."""

    @cached_property
    def _embed(self) -> Callable[[Sequence[str]], np.ndarray]:
        assert self.embedder
        return TermEmbedder(**self.embedder).embed

    def parse(self, values: pl.Series | pa.Array, column: str) -> np.ndarray:
        """Return (rows, directions), with NaN where there is no text."""
        return self._scores(as_text(as_series(values), column).replace(NOT_A_NUMBER, None))

    def _scores(self, texts: pl.Series) -> np.ndarray:
        distinct = texts.drop_nulls().unique().sort().to_list() or [""]
        starts = range(0, len(distinct), TEXTS_AT_ONCE)
        parts = [self._embed(distinct[start : start + TEXTS_AT_ONCE]) for start in starts]
        scores = np.concatenate([np.full((1, parts[0].shape[1]), np.nan), *parts])
        return scores[texts.rank("dense").fill_null(0).to_numpy()]

    def encode(self, parsed: np.ndarray) -> np.ndarray:
        return super().encode(parsed[:, self.rank])

    def decode(self, ids: np.ndarray) -> pl.Series:
        """Return nulls: no text can be read back from a direction."""
        return Feature.decode(self, ids)

    def exported(self) -> dict[str, Any]:
        entry = {"column": self.column, "cuts": self.cuts, "direction": self.rank}
        embedder = self.embedder and self.embedder | {"word": terms.WORD.pattern}
        return entry | ({"embedder": embedder} if embedder else {})


@dataclass(frozen=True)
class Sentence(Text):
    """A direction of a sentence model's embedding. Only the head takes it."""

    suffix: ClassVar = "meaning"

    text_model: str = ""  # as the user named it
    model: SentenceModel | None = field(default=None, compare=False)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], read: ReadFile) -> Self | None:
        if "text_model" not in stored:
            return None
        model = None
        if embedder := stored["embedder"]:
            model = SentenceModel(read(embedder["file"]))
            if model.file_name != embedder["file"]:
                raise OSError(f"its {embedder['file']} is not the one that it was saved with")
        return super().from_stored({**stored, "model": model}, read)

    def shipped(self) -> Self:
        return self  # it has no terms to hash

    @property
    def attachments(self) -> dict[str, bytes]:
        return {self.model.file_name: self.model.archive} if self.model else {}

    @cached_property
    def _embed(self) -> Callable[[Sequence[str]], np.ndarray]:
        assert self.embedder
        assert self.model
        model = self.model
        directions = terms.unpacked(self.embedder["directions"], self.embedder["width"])
        return lambda texts: model.embed(texts) @ directions

    def exported(self) -> dict[str, Any]:
        raise UserError(
            f"The sentence model {self.text_model} cannot be exported. Serve the model with "
            "MLflow, or pretrain without vocabulary.text_model."
        )


@dataclass(frozen=True)
class TextCounter(CategoricalCounter):
    """Counts and a sample of a column of strings, which may be text, categories, both or an id."""

    feature: ClassVar = Text
    counted_as: ClassVar = "text"

    sample: TextSample | None = field(default_factory=TextSample)  # None once it is an id
    filled: int = 0  # rows with a text

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        return role == Text.role or (role is None and ValueType.TEXT in column.value_types)

    @property
    def is_open(self) -> bool:
        return self.sample is not None

    @property
    def remark(self) -> str | None:
        return None if self._is_text else super().remark

    def _of_batch(self, counts: pl.DataFrame, missing: int) -> Self:
        sample, filled = TextSample.of(counts), int(counts["count"].sum())
        return replace(self, counts=counts, missing=missing, sample=sample, filled=filled)

    def merge(self, other: Self) -> Self:
        merged = super().merge(other)
        if self.sample is None or other.sample is None:
            return replace(merged, sample=None)
        sample = self.sample.merge(other.sample)
        is_id = not (self.listed or merged.counts is not None or sample.has_phrases)
        return replace(merged, sample=None if is_id else sample, filled=self.filled + other.filled)

    def emptied(self) -> Self:
        return replace(super().emptied(), sample=TextSample() if self.is_open else None, filled=0)

    @cached_property
    def _is_text(self) -> bool:
        return self.sample is not None and (self.listed or self.sample.is_language)

    def build(self) -> Mapping[str, Feature | LeftOut]:
        as_inferred = replace(self, listed=False)._outcome()
        if not (self._is_text and self.sample):
            return {self.name: as_inferred}
        embedder = TermEmbedder.fit(self.sample)
        if not embedder.vectors:
            unshared = LeftOut("no word repeats", is_id=True)
            return {self.name: as_inferred if isinstance(as_inferred, Feature) else unshared}
        scores = embedder.embed(self.sample.texts)
        built = self._directions(Text, scores, embedder.stored())
        repeated = sum(as_inferred.counts) if isinstance(as_inferred, Categorical) else 0
        if isinstance(as_inferred, Feature) and repeated >= LEAST_CATEGORY_SHARE * self.filled:
            built[self.name] = as_inferred
        return built

    def sentence_features(
        self, name: str, model: SentenceModel, embed: Callable[[list[str]], np.ndarray]
    ) -> list[Feature]:
        """Return a feature per principal direction of a sentence model, which `embed` runs."""
        assert self.sample is not None
        vectors = embed(self.sample.texts[:SENTENCE_TEXTS])
        importance = 1 + np.log(self.sample.kept["count"].to_numpy()[:SENTENCE_TEXTS])
        stored = terms.packed(terms.principal_directions(vectors.dot, vectors.T.dot, importance))
        embedder = {"file": model.file_name, "width": vectors.shape[1], "directions": stored}
        scores = vectors @ terms.unpacked(stored, vectors.shape[1])
        built = self._directions(Sentence, scores, embedder, text_model=name, model=model)
        return list(built.values())

    def _directions(
        self, kind: type[Text], scores: np.ndarray, embedder: dict[str, Any], **fields: Any
    ) -> dict[str, Feature]:
        """Return, by name, a feature per direction of the sample's (texts, directions) scores."""
        assert self.sample is not None
        counts = self.sample.kept["count"].to_numpy()[: len(scores)]
        rows = counts * (self.filled / counts.sum())  # that each sampled text stands for
        features: dict[str, Feature] = {}
        for rank, own in enumerate(scores.T):
            mean = np.average(own, weights=rows)
            spread = np.sqrt(np.average((own - mean) ** 2, weights=np.sqrt(rows)))
            blank = kind(
                name=f"{self.name} ({kind.suffix} {rank + 1:02})",
                reason="listed" if self.listed else kind.usual_reason,
                missing=self.missing,
                counts=[1],
                text=self.name,
                rank=rank,
                mean=round(float(mean), 4),
                spread=max(round(float(spread), 4), 1e-4),
                is_optional=not self.listed,
                embedder=None if rank else embedder,
                head_only=kind is Sentence or rank >= TOKENS,
                **fields,
            )
            levels = np.bincount(blank.encode(scores) - FIRST_VALUE, rows, LEVELS)
            features[blank.name] = replace(blank, counts=levels.round().astype(int).tolist())
        return features
