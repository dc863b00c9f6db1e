"""The vocabulary: building it from counts, encoding with it, and comparing rows with it."""

# Pickles of release 0.1 name all three classes here.
from tabtransformer.table.columns.categorical import Categorical
from tabtransformer.table.columns.numeric import Numeric
from tabtransformer.table.vocabulary.vocabulary import Vocabulary

__all__ = ["Categorical", "Numeric", "Vocabulary"]
