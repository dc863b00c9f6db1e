"""Attention within groups."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.backbone import kernel
from tabtransformer.backbone.encoder import Encoders
from tabtransformer.pipeline.config import scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.pretrain.stage import Pretraining
from tabtransformer.scoring import export, standalone
from tabtransformer.settings import ModelSettings
from tabtransformer.storage import fs
from tests.support import SMALL, categorical_spec, vocabulary_of

WIDE = pl.from_numpy(np.random.RandomState(0).randn(120, 67))


def encoder(tokens, settings):
    return Encoders([categorical_spec([0, 0, 5, 5])] * tokens, settings, ["rtd"], 0).each()[0]


@pytest.mark.parametrize(
    ("tokens", "layers", "reached"), [(48, 1, 48), (64, 1, 32), (67, 1, 23), (67, 2, 67)]
)
def test_a_token_sees_its_group_and_after_two_layers_all(tokens, layers, reached):
    x = torch.randn(1, tokens, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    encoder(tokens, replace(SMALL, layers=layers)).contextualise(x)[0, 0, 0].backward()
    assert x.grad.abs().sum(dim=2).count_nonzero() == reached


def test_the_compiled_layers_agree_with_the_plain_ones(monkeypatch):
    network, found = encoder(67, ModelSettings()), []
    ids = torch.randint(4, (5, 67), generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        output = network(ids)
        found.append([output, *torch.autograd.grad(output[..., 0].sum(), [*network.parameters()])])
        monkeypatch.setattr(kernel, "suits", lambda *_: False)
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_wide_model_is_stored_and_exported_with_its_attention(tmp_path):
    model = TabTransformerClassifier().fit(WIDE, (WIDE[:, 0] > 0).alias("y")).model_
    model.save(tmp_path)
    export.export(loaded := load_model(tmp_path), tmp_path)
    assert loaded.backbone.encoders.settings.attention == "grouped"
    np.testing.assert_allclose(
        standalone.score(WIDE, tmp_path), model.predict_proba(WIDE), atol=1e-4
    )


def test_the_paper_and_a_run_that_began_with_full_attention_keep_it(project):
    WIDE.write_parquet(shards := project.with_name("wide.parquet"))

    def pretraining(*overrides):
        pipeline = load_pipeline(project, [f"data.unlabeled={shards}", *overrides])
        return Pretraining(pipeline, scan_source(pipeline, "unlabeled"), vocabulary_of(WIDE), None)

    assert load_pipeline(project, ["recipe=paper"]).model.attention == "full"
    assert pretraining().pipeline.model.attention == "grouped"
    begun = pretraining("model.attention=full")
    fs.write(f"{begun.checkpoints.uri}/step-000000020.safetensors", b"")
    assert (pretraining().inputs, pretraining().pipeline.model.attention) == (begun.inputs, "full")
