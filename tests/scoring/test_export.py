import json

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import log_ndtr
from tests.support import ROOT, customers, pretrained_backbone, python

TRAIN = customers(120, seed=1)
ROWS = pl.concat([customers(300, seed=2), customers(2).with_columns(plan=pl.Series(["new", None]))])


def test_the_tail_of_the_normal_distribution():
    x = torch.linspace(-30, 8, 2000)
    torch.testing.assert_close(log_ndtr(x), torch.special.log_ndtr(x), atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("kind", ["classes", "regression", "paper", "backbone"])
def test_onnxruntime_gives_the_same_scores(backbone, cli, tmp_path, kind):
    if kind == "backbone":
        scorer, expected = backbone, backbone.embed(ROWS)
    elif kind == "regression":
        noise = np.exp(np.random.RandomState(0).randn(len(TRAIN)) / 2)
        labels = (TRAIN["spend"] * noise / 10).alias("y")
        scorer = TabTransformerRegressor(backbone).fit(TRAIN, labels).model_
        assert scorer.link.shift == 0
        expected = scorer.predict(ROWS)
    else:
        labels = np.digitize(TRAIN["spend"], [2, 10])
        if kind == "paper":
            backbone, labels = pretrained_backbone(TRAIN.drop("churned"), "paper"), TRAIN["churned"]
        scorer = TabTransformerClassifier(backbone, max_epochs=9).fit(TRAIN, labels).model_
        expected = scorer.predict_proba(ROWS)
    scorer.save(tmp_path / "model")
    status, _, errors = cli("export", tmp_path / "model", folder := tmp_path / "onnx")
    assert (status, errors) == (0, "")
    for rows in (slice(None), slice(1)):
        scores = standalone.score(ROWS[rows].to_dicts(), folder)
        np.testing.assert_allclose(scores, expected[rows], atol=1e-4, rtol=0)
    assert str(ROOT).encode() not in (folder / "model.onnx").read_bytes()
    assert "not an empty folder" in cli("export", tmp_path / "model", folder)[2]

    code = "import json, score; print(score.score(json.loads(sys.argv[1])).tolist())"
    blocked = ["tabtransformer", "torch", "polars", "pandas"]
    output = python(code, json.dumps(ROWS[-3:].to_dicts()), blocked=blocked, cwd=folder)
    np.testing.assert_allclose(json.loads(output), expected[-3:], atol=1e-4, rtol=0)
