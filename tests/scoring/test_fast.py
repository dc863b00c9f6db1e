"""`export --fast`, the head's compiled similarities, and scoring on several cores or a device."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor, load_model
from tabtransformer.backbone import kernel
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads import student
from tabtransformer.heads.gp.process import FittedProcess, Similarities, holds
from tabtransformer.pipeline import predict
from tabtransformer.scoring import standalone, streaming
from tabtransformer.scoring.export import distil
from tests.support import customers

TRAIN, ROWS = customers(150, seed=1), customers(600, seed=2)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(student, "TAUGHT_ROWS", 6000)
    monkeypatch.setattr(student, "STEPS", 300)
    customers(3000).write_parquet("shards.parquet")


@given(st.integers(0, 2**32 - 1), st.integers(1, 70), st.integers(1, 3), st.integers(0, 40))
def test_every_library_gives_the_plain_similarities(seed, anchors, outputs, rows):
    random, sizes = torch.Generator().manual_seed(seed), [9, 3, 9]
    ends = torch.randint(9, (12, 2), generator=random).sort().values
    conditions = torch.cat([2 * torch.randint(2, (12, 1), generator=random), ends], dim=1)
    tensors = {
        "conditions": conditions,
        "anchors": torch.rand(anchors, 12, generator=random) < 0.4,
        "rates": torch.rand(3, 12, generator=random),
        "coefficients": torch.randn(3, anchors, outputs, generator=random),
    }
    zeros = {
        "weight": torch.zeros(1, outputs),
        "bias": torch.zeros(outputs),
        "per_id": torch.zeros(21, outputs),
    }
    head = FittedProcess(sizes, outputs > 1, **tensors, **zeros)
    ids = torch.randint(9, (rows, 3), generator=random) % torch.tensor(sizes)
    plain = head.latent_of(torch.zeros(rows, 1), head.id_values(ids), holds(conditions, ids))
    for library in kernel.runnable(torch.float32).values():
        torch.testing.assert_close(
            Similarities(library, [0, 9, 12, 21], **tensors)(ids), plain, atol=1e-5, rtol=0
        )


def test_a_pipelines_model_is_distilled_on_its_own_shards(backbone, cli):
    TRAIN.write_parquet("labeled.parquet")
    backbone.save("backbone")
    data = "data: {unlabeled: shards.parquet, labeled: labeled.parquet, label: churned}"
    finetune = "finetune: {backbone: backbone, budgets: all, threshold: 0.2}"
    Path("p.yaml").write_text(
        f"name: t\n{data}\n{finetune}\nreport: {{baselines: [], analyses: false}}"
    )
    assert cli("finetune", "p.yaml")[0] == 0
    status, output, errors = cli("export", "models:/t-all/1", "fast", "--fast")
    assert (status, "rank correlation of 0.9" in output) == (0, True), errors + output
    teacher, fast = load_model("models:/t-all/1"), load_model("fast")
    assert not any("encoder" in name for name in fast.network.state_dict())
    odd = pl.concat([ROWS, ROWS[:50].with_columns(plan=pl.lit("new"), spend=pl.lit(None, float))])
    chances = fast.predict_proba(odd)
    gaps = np.abs(chances - teacher.predict_proba(odd))
    assert (gaps[:-50].mean() < 0.02, gaps[-50:].mean() < 0.1) == (True, True)
    for rows in (odd.to_dicts(), odd, odd.to_pandas(), odd.to_dict(as_series=False)):
        np.testing.assert_allclose(
            standalone.score(rows, Path("fast").absolute()), chances, atol=1e-4
        )
    assert standalone.predict(odd, Path("fast").absolute()) == fast.predict(odd).tolist()
    assert fast.threshold == 0.2
    total = fast.base_value + fast.explain(odd).sum_horizontal()
    np.testing.assert_allclose(total, logit(chances[:, 1]), atol=1e-5)
    assert "has no encoders" in cli("embed", "fast", "shards.parquet", "out.parquet")[2]


def test_a_regression_is_distilled_and_missing_rows_are_asked_for(backbone, cli):
    model = TabTransformerRegressor(backbone).fit(TRAIN, (TRAIN["spend"] * 3).alias("y")).model_
    model.save("model")
    assert "--unlabeled" in cli("export", "model", "fast", "--fast")[2]
    assert not Path("fast").exists()
    fast = distil(model, frame_ids(customers(3000), model.vocabulary))[0]
    assert (
        np.abs(fast.predict(ROWS) - model.predict(ROWS)).mean() < 0.05 * model.predict(ROWS).std()
    )


def test_more_cores_and_another_device_give_the_same_file(backbone, cli, monkeypatch):
    TabTransformerClassifier(backbone).fit(TRAIN, TRAIN["churned"]).model_.save("model")
    arguments = "predict", "model", "shards.parquet"
    assert cli(*arguments, "one.parquet")[0] == 0
    monkeypatch.setattr(streaming, "BATCH_ROWS", 320)
    torch.set_num_threads(3)
    try:
        assert cli(*arguments, "three.parquet")[0] == 0
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    if not torch.cuda.is_available():
        assert "pip install" in cli(*arguments, "moved.parquet", "--gpu")[2]
        monkeypatch.setattr(predict, "GPU", "cpu:0")
        for module in (predict, streaming):
            monkeypatch.setattr(module, "check_gpu", lambda device: None)
    assert cli(*arguments, "moved.parquet", "--gpu")[0] == 0
    one, three, moved = (
        pl.read_parquet(f"{n}.parquet")["probability"] for n in ("one", "three", "moved")
    )
    np.testing.assert_allclose(three, one, atol=1e-6)
    np.testing.assert_allclose(moved, one, atol=1e-4)
