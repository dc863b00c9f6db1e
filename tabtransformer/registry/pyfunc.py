"""What `mlflow.pyfunc.load_model` calls. Stored models name this module, so it must not move."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.bundle import MANIFEST
from tabtransformer.scoring.model import Model


@dataclass(frozen=True)
class _Scorer:
    scorer: Backbone | Model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        if isinstance(self.scorer, Backbone):
            return self.scorer.embed(model_input)
        ids = self.scorer.vocabulary.encode_frame(model_input)
        return self.scorer.output_table(ids).to_pandas().set_axis(model_input.index)

    def get_raw_model(self) -> Backbone | Model:
        return self.scorer


def _load_pyfunc(path: str) -> _Scorer:
    kind = json.loads(Path(path, MANIFEST).read_bytes())["format"]
    return _Scorer(Backbone.load(path) if kind == "backbone" else Model.load(path))
