"""The protocol's generated table, and this package's calls on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import torch

from tabtransformer.ids import FIRST_VALUE
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.settings import ModelSettings, Precision, PretrainSettings
from tabtransformer.table.columns.base import Feature
from tabtransformer.table.columns.categorical import Categorical
from tabtransformer.table.columns.histogram import LEVELS
from tabtransformer.table.columns.numeric import Numeric
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.learner import Learner


@dataclass(frozen=True)
class Workload:
    """Half of the features are uniform numbers, and half are categories."""

    features: int = 16
    batch: int = 256
    width: int = ModelSettings.width
    depth: int = ModelSettings.layers
    cardinality: int = 10

    @cached_property
    def vocabulary(self) -> Vocabulary:
        values = [str(value) for value in range(self.cardinality)]
        cuts = (np.arange(1, LEVELS) / LEVELS).tolist()
        features: list[Feature] = [
            Numeric(f"x{index:03}", "", 0, cuts, [len(values)] * LEVELS)
            if index % 2
            else Categorical(f"x{index:03}", "", len(values), 0, 0, values, [LEVELS] * len(values))
            for index in range(self.features)
        ]
        return Vocabulary(LEVELS * len(values), features, {})

    def frame(self, rows: int) -> pl.DataFrame:
        random = np.random.RandomState(0)
        return pl.DataFrame(
            {
                name: random.rand(rows) if at % 2 else random.randint(self.cardinality, size=rows)
                for at, name in enumerate(self.vocabulary.names)
            }
        )

    def ids(self, rows: int) -> np.ndarray:
        sizes = [len(feature.id_counts) - FIRST_VALUE for feature in self.vocabulary.features]
        return FIRST_VALUE + np.random.RandomState(0).randint(sizes, size=(rows, len(sizes)))

    def learner(self, device: torch.device, precision: Precision) -> Learner:
        settings = PretrainSettings(batch_size=self.batch)
        network = ModelSettings(width=self.width, layers=self.depth)
        model = PretrainingModel(self.vocabulary.specs(network), network, settings, seed=0)
        return Learner(model, settings, 0, device, precision)
