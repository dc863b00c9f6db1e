"""Pretrain a TabTransformer on unlabeled table rows, then fine-tune it on a few labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tabtransformer.migrations import serve_old_modules

if TYPE_CHECKING:
    from tabtransformer.finetuning.estimators import (
        TabTransformerClassifier,
        TabTransformerRegressor,
    )
    from tabtransformer.finetuning.imputer import TabTransformerImputer
    from tabtransformer.finetuning.select import select_rows
    from tabtransformer.registry.loading import load_backbone, load_model

__version__ = "0.3.0"
__all__ = [
    "TabTransformerClassifier",
    "TabTransformerImputer",
    "TabTransformerRegressor",
    "load_backbone",
    "load_model",
    "select_rows",
]

# Imported on first use, so that `--help` is quick and `backbone` needs only torch.
_HOMES = {
    "TabTransformerClassifier": "finetuning.estimators",
    "TabTransformerImputer": "finetuning.imputer",
    "TabTransformerRegressor": "finetuning.estimators",
    "load_backbone": "registry.loading",
    "load_model": "registry.loading",
    "select_rows": "finetuning.select",
}

serve_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
