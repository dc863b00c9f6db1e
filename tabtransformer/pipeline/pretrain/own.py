"""Which version of its backbone is a pipeline's own, among trials with other settings."""

from tabtransformer.evaluation.champion import has_lost
from tabtransformer.pipeline import identity
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.registry.store import Store, Version
from tabtransformer.storage import formats

# Absent from a backbone of an earlier release, and from one of pretrain.continue_from.
SETTINGS_TAG = "settings"


def settings_digest(pipeline: Pipeline) -> str:
    """Return a digest of all that a pipeline asks of its backbone, whatever the table holds."""
    data = pipeline.data
    features = sorted(data.left_out), data.roles, data.where
    own = identity.pretraining_settings(pipeline), identity.vocabulary_settings(pipeline)
    return formats.digest(features, own)


def with_own_settings(pipeline: Pipeline, store: Store) -> Version | None:
    """Return the latest version that has the pipeline's settings, if it is still of use.

    An earlier one is not once the table has changed, unless it is the champion.
    """
    name, ours = pipeline.backbone_name, settings_digest(pipeline)
    if not (latest := store.latest(name)) or latest.tags.get(SETTINGS_TAG, ours) == ours:
        return latest
    champion, table = store.champion(name), latest.tags.get("data_fingerprint")
    for version in reversed(store.tagged(name, SETTINGS_TAG, ours)):
        if version.tags.get("data_fingerprint") == table or version == champion:
            return version
    return None


def own_backbone(pipeline: Pipeline, uri: str) -> str:
    """Return the URI, but for the one that stands for the pipeline's own backbone: that version's.

    If none has the pipeline's settings, it is the latest, or the champion to which that lost.
    """
    if pipeline.finetune.backbone or uri != pipeline.backbone_uri:
        return uri
    store, name = open_experiment(pipeline).store, pipeline.backbone_name
    if own := with_own_settings(pipeline, store):
        return own.uri
    if (latest := store.latest(name)) and has_lost(latest) and (champion := store.champion(name)):
        return champion.uri
    return uri
