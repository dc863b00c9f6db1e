"""The vocabulary of a pretraining that continues: the earlier one, with what is new."""

import logging
from collections.abc import Callable
from dataclasses import replace

from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import listing
from tabtransformer.stages import identity
from tabtransformer.stages.vocabulary.stage import count, kept, with_text_model
from tabtransformer.storage import formats
from tabtransformer.table.columns.base import Feature, LeftOut
from tabtransformer.table.columns.categorical import Categorical, CategoricalCounter
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.builder import Builder

log = logging.getLogger(__name__)


class Growth:
    """Known categories keep their ids, and numbers and texts their encoding."""

    def __init__(self, pipeline: Pipeline, table: Table, earlier: Vocabulary) -> None:
        self.pipeline, self.table, self.earlier, data = pipeline, table, earlier, pipeline.data
        known = set(match(earlier.columns, table.columns).values())
        self.listed = {
            role: [
                n for n in table.require(names, f"listed in data.{role}").values() if n not in known
            ]
            for role, names in data.roles.items()
        }
        unwanted = [*earlier.left_out, *data.ignore, *data.key, *filter(None, [data.label])]
        new = table.columns.keys() - known - {*match(unwanted, table.columns).values()}
        self.columns = new.union(*self.listed.values())
        self.categorical = [each for each in earlier.features if isinstance(each, Categorical)]

    @property
    def inputs(self) -> str | None:
        """None if nothing can grow."""
        if not (self.columns or self.categorical):
            return None
        asked = sorted(self.columns), self.listed, identity.vocabulary_settings(self.pipeline)
        return formats.digest("grown", self.earlier.digest, self.table.fingerprint, asked)

    def build(self, start_ray: Callable[[], None]) -> Vocabulary:
        if self.inputs is None:
            return self.earlier
        return kept(self.pipeline, self.inputs, lambda: self._grown(start_ray))

    def _grown(self, start_ray: Callable[[], None]) -> Vocabulary:
        table, earlier, settings = self.table, self.earlier, self.pipeline.vocabulary
        spelled = match([feature.column for feature in self.categorical], table.columns)
        listed = self.listed | {"categorical": [*self.listed["categorical"], *spelled.values()]}
        others = table.columns.keys() - self.columns - {*spelled.values()}
        builder = Builder.for_table(table, settings, None, sorted(others), **listed)
        summary = count(builder, table, start_ray)

        features = {feature.name: feature for feature in earlier.features}
        for feature in self.categorical:
            counter = summary.counters.get(spelled.get(feature.column, ""))
            if isinstance(counter, CategoricalCounter) and counter.counts is not None:
                grown = feature.extended(counter.counts, earlier.rows / table.rows, settings)
                if added := grown.values[len(feature.values) :]:
                    log.info("  New in %s: %s", feature.name, listing(added))
                features[feature.name] = grown

        new = replace(
            summary, counters={c: own for c, own in summary.counters.items() if c in self.columns}
        )
        outcomes = {
            name: each for own in new.counters.values() for name, each in own.build().items()
        }
        left_out = {name: why.reason for name, why in outcomes.items() if isinstance(why, LeftOut)}
        vocabulary = replace(
            earlier, features=[*features.values()], left_out=earlier.left_out | left_out
        )
        vocabulary = vocabulary.adding(
            each for each in outcomes.values() if isinstance(each, Feature)
        )
        for column in sorted(vocabulary.roles.keys() & self.columns):
            log.info("  New column: %s (%s)", column, vocabulary.roles[column])
        return with_text_model(vocabulary, new, self.pipeline, start_ray)
