"""Opening and checking what pretraining starts from, before any long work."""

from contextlib import suppress
from dataclasses import asdict

from tabtransformer.backbone.encoder import token_positions
from tabtransformer.data.names import match
from tabtransformer.errors import OutageError, UserError, listing
from tabtransformer.features.builder import Builder
from tabtransformer.features.kinds.categorical import CategoricalCounter
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.pipeline.config import Pipeline, open_experiment, scan_source
from tabtransformer.pipeline.finetune_inputs import store_holding
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.stage import Pretraining
from tabtransformer.pipeline.vocabulary import Growth, VocabularyStage
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone


class PretrainingInputs:
    """The shards, the backbone to continue from if any, and the stage that gives the vocabulary.

    With `labels`, it also refuses labeled rows that lack a feature.
    """

    def __init__(self, pipeline: Pipeline, labels: Labels | None) -> None:
        if pipeline.pretrain.batch_size < pipeline.compute.workers:
            raise UserError(
                "pretrain.batch_size is shared among compute.workers, so it is too small."
            )
        self.pipeline, self.table = pipeline, scan_source(pipeline, "unlabeled")
        self.parent: Backbone | None = None
        self.stage: VocabularyStage | Growth
        if uri := pipeline.pretrain.continue_from:
            self.parent = parent = self._open_parent(uri)
            has_begun = Pretraining(pipeline, self.table, parent.vocabulary, parent).has_begun
            self.stage = Growth(pipeline, self.table, parent.vocabulary, has_begun)
        else:
            self.stage = VocabularyStage(pipeline, self.table)
            self._check_features(self.stage.builder, labels)

    def has_steps_left(self) -> bool:
        """Say whether there is training to do, going by what is stored and counting no rows."""
        if (vocabulary := self.stage.stored()) is None:
            return True
        pretraining = Pretraining(self.pipeline, self.table, vocabulary, self.parent)
        with suppress(OutageError):
            if pretraining.registered(open_experiment(self.pipeline)):
                return False
        checkpoint = pretraining.checkpoints.latest(quietly=True)
        return not checkpoint or checkpoint.step < self.pipeline.pretrain.steps

    def _open_parent(self, uri: str) -> Backbone:
        """Load the backbone to continue from, and refuse a pipeline that does not fit it."""
        pipeline, table = self.pipeline, self.table
        store = store_holding(pipeline, uri) if uri.startswith("models:") else None
        parent = load_backbone(uri, store)
        theirs, ours = asdict(parent.encoders.settings), asdict(pipeline.model)
        if pipeline.model.attention == "auto":
            del theirs["attention"]
        differing = [f"model.{key}={value}" for key, value in theirs.items() if ours[key] != value]
        members = list(parent.encoders.members)
        if (objective := "both" if len(members) > 1 else members[0]) != pipeline.pretrain.objective:
            differing.append(f"pretrain.objective={objective}")
        if parent.recipe != pipeline.recipe:
            differing = [f"recipe={parent.recipe}"]
        if differing:
            raise UserError(
                f"To continue from {parent.source}, set {' '.join(differing)} as it has."
            )
        parent.vocabulary.check(table)
        if pipeline.data.label:
            refuse_leak(parent, pipeline.data.label)
        names = match(parent.vocabulary.columns, table.columns).values()
        if ignored := sorted(set(pipeline.data.ignore) & set(names)):
            raise UserError(f"data.ignore lists {listing(ignored)}, a feature of {parent.source}.")
        return parent

    def _check_features(self, builder: Builder, labels: Labels | None) -> None:
        """Refuse labeled rows that lack a likely feature, and a network that would get no token."""
        for part in labels.tables if labels else ():
            lacking = builder.features_lacking_in(part.features, self.table)
            part.require(lacking, "a feature, unless in data.ignore")
        model, counters = self.pipeline.model, builder.counters.values()
        if not model.numeric_tokens and not any(
            isinstance(c, CategoricalCounter) for c in counters
        ):
            token_positions(builder.preview(self.table).specs(model), model)  # or refuses
