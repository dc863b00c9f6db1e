"""The threshold or aim that a new version gets: the pipeline's, or else the last version's."""

import ast
import json

from tabtransformer.config.schema import Finetune
from tabtransformer.registry.store import Store, Version
from tabtransformer.settings import Threshold

AIM_TAG = "threshold_aim"


def aim_for(settings: Finetune, latest: Version | None, store: Store) -> Threshold | None:
    """`latest` is the last version, if it has the same positive class."""
    if settings.threshold is not None or latest is None:
        return None if settings.threshold == "auto" else settings.threshold
    if AIM_TAG in latest.tags:
        return json.loads(latest.tags[AIM_TAG])
    # Release 0.2 stored it only among the parameters.
    stored = (
        store.params_of(latest).get("finetune.threshold") if "threshold" in latest.tags else None
    )
    return ast.literal_eval(stored) if stored else None
