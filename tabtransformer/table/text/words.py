"""Cutting a text into terms, in any script. `scoring/standalone.py` does the same."""

import hashlib
import re
import unicodedata
from itertools import pairwise

# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character is a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_SIGNS = "!?$%\u2600-\u27bf\U0001f300-\U0001faff"
WORD = re.compile(f"[{UNSPACED}{_SIGNS}]|(?:[^\\W_{UNSPACED}]+|[{_MARKS}])+")
GRAM_SIZES = (3, 4)
GRAM = "#"  # no word starts with it


def words_of(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def terms_of(text: str) -> list[str]:
    """Return its distinct words, and its pairs of neighbouring words."""
    words = words_of(text)
    return list(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))


def is_pair(term: str) -> bool:
    return " " in term


def grams_of(word: str) -> list[str]:
    """Return its runs of a few characters, which a misspelt or inflected form shares."""
    ends = f"<{word}>"
    return [GRAM + ends[at : at + n] for n in GRAM_SIZES for at in range(len(ends) - n + 1)]


def hash_of(term: str) -> str:
    return hashlib.sha256(term.encode()).hexdigest()[:16]
