"""The former home of `Ignored`."""

from tabtransformer.features.vocabulary import Ignored

__all__ = ["Ignored"]
