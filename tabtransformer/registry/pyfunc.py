"""What `mlflow.pyfunc.load_model` calls. Stored models name this module, so it must not move."""

from dataclasses import dataclass
from typing import Any

from mlflow.exceptions import BAD_REQUEST, MlflowException

from tabtransformer.errors import UserError
from tabtransformer.registry.loading import load_either
from tabtransformer.registry.request_bodies import wrap_parsers
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model


@dataclass(frozen=True)
class _Scorer:
    scorer: Backbone | Model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        try:
            if isinstance(self.scorer, Backbone):
                return self.scorer.embed(model_input)
            ids = self.scorer.vocabulary.encode_frame(model_input)
        except UserError as error:  # a server answers this with 400, and no traceback
            raise MlflowException(str(error), BAD_REQUEST) from None
        return self.scorer.output_table(ids).to_pandas().set_axis(model_input.index)

    def get_raw_model(self) -> Backbone | Model:
        return self.scorer


def _load_pyfunc(path: str) -> _Scorer:
    wrap_parsers()
    return _Scorer(load_either(path))
