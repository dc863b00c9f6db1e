"""The heads, which turn a backbone's view of a row into a prediction.

To add one, subclass `base.EncoderHead` in a module here, list it in `HEADS`, and add its name to
`Head` in settings.py.
"""

import copy
from collections.abc import Sequence

from tabtransformer.errors import UserError
from tabtransformer.heads.base import Head, Link, Pretrained, Training
from tabtransformer.heads.gp.head import GaussianProcessHead
from tabtransformer.heads.hint_sum import HintSum
from tabtransformer.heads.linear import LinearHead
from tabtransformer.heads.mlp import MlpHead
from tabtransformer.heads.student import Student
from tabtransformer.labels.hints import Hint
from tabtransformer.labels.target import Examples
from tabtransformer.settings import HeadSettings

HEADS: list[type[Head]] = [GaussianProcessHead, LinearHead, MlpHead, Student, HintSum]


def head_named(name: str) -> type[Head]:
    for head in HEADS:
        if head.name == name:
            return head
    raise UserError(f"There is no head {name!r} in this release. Upgrade tabtransformer.")


def fit_head(
    backbone: Pretrained,
    classes: int,
    train: Examples,
    validation: Examples | None,
    settings: HeadSettings,
    seed: int,
    hints: Sequence[Hint] = (),
) -> tuple[Head, Link]:
    """Fit the head that the settings name. It gets its own copy of the encoders."""
    encoders, objectives = copy.deepcopy(backbone.encoders), dict(backbone.objectives)
    own = Pretrained(backbone.vocabulary, encoders, backbone.recipe, objectives=objectives)
    head = head_named(settings.kind(backbone.recipe))
    return head.fit(own, Training(classes, train, validation, settings, seed, hints))
