"""A head that is defined here works throughout, and every head gives its backbone back."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tabtransformer import TabTransformerClassifier, heads, load_model
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads.base import EncoderHead, Link
from tabtransformer.labels.target import Examples, Target
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings
from tests.support import ROOT, customers

TRAIN = customers(80, seed=1)


class Centroids(EncoderHead):
    name = "centroids"

    @classmethod
    def fit(cls, backbone, training):
        head, (ids, labels) = cls.blank(backbone, {}, {}), map(torch.tensor, training.train)
        with torch.no_grad():
            features = backbone.encoders.features(ids)
            means = torch.stack([features[labels == each].mean(dim=0) for each in (0, 1)])
            head.head.load_state_dict({"weight": means, "bias": -means.square().sum(dim=1) / 2})
        return head, Link(training.classes)

    @classmethod
    def blank(cls, backbone, manifest, weights):
        return cls(backbone, torch.nn.Linear(backbone.encoders.feature_width, 2))


def test_a_new_head_is_fitted_stored_and_explained(backbone, test_rows, tmp_path):
    labels = (TRAIN["churned"] == "yes").cast(int).to_numpy()
    train, target = Examples(frame_ids(TRAIN, backbone.vocabulary), labels), Target("y", [0, 1], 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "HEADS", [*heads.HEADS, Centroids])
        head, link = heads.fit_head(backbone, 2, train, None, HeadSettings("centroids"), 0)
        Model(backbone.vocabulary, head, target, link, {}).save(tmp_path)
        model = load_model(tmp_path)
    assert np.mean(model.predict(test_rows) == (test_rows["churned"] == "yes").to_numpy()) > 0.8
    odds = model.base_value + model.explain(test_rows[:20]).sum_horizontal()
    assert (odds > 0).to_list() == (model.predict(test_rows[:20]) == 1).tolist()
    with pytest.raises(UserError, match="has the centroids head"):
        model.predict_interval(test_rows)
    with pytest.raises(UserError, match="no head 'centroids'"):
        load_model(tmp_path)


@pytest.fixture
def with_rtd(backbone):
    shape = len(backbone.encoders.token_at), backbone.encoders.settings.width
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return replace(backbone, objectives={"rtd.weight": weight})


@pytest.mark.parametrize("head", ["gp", "linear"])
def test_a_fit_on_a_models_backbone_is_the_fit_on_the_real_one(with_rtd, test_rows, tmp_path, head):
    def fitted(on, head="gp"):
        return TabTransformerClassifier(on, head=head).fit(TRAIN, TRAIN["churned"]).model_

    fitted(replace(with_rtd, recipe="paper"), head).save(tmp_path)
    again, expected = load_model(tmp_path).backbone, fitted(with_rtd).predict_proba(test_rows)
    assert (again.recipe, again.digest) == ("paper", with_rtd.digest)
    np.testing.assert_array_equal(fitted(again).predict_proba(test_rows), expected)
    without = fitted(replace(with_rtd, objectives={})).predict_proba(test_rows)
    assert np.abs(without - expected).max() > 1e-3


def test_a_backbones_digest_covers_the_objectives_weights(with_rtd):
    changed = {"rtd.weight": with_rtd.objectives["rtd.weight"] + 1}
    assert replace(with_rtd, objectives=changed).digest != with_rtd.digest


def test_a_model_that_was_stored_without_them_still_has_a_backbone():
    backbone = load_model(ROOT / "tests/stored/0.2/binary-gp").backbone
    assert (backbone.recipe, backbone.objectives) == ("default", {})
