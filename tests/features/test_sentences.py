import numpy as np
import pytest
import torch

from tabtransformer.features import sentences


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_sentence_model_takes_a_gpu_only_when_asked(minilm, monkeypatch):
    model = sentences.SentenceModel.fetch(minilm)
    sentences._loaded.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with (
        pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"),
        sentences.computing_on("cuda"),
    ):
        model.embed(["works well"])
    assert np.linalg.norm(model.embed(["works well"])) == pytest.approx(1)
