"""A slip of the keyboard gets a message that leads to what was meant."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("pretrain pipeline.yml", 1, "Did you mean 'pipeline.yaml'?"),
        ("pretrain other/pipeline.yaml", 1, "`tabtransformer init` writes one."),
        ("pretrain pipeline.yaml --steps 100", 2, "Did you mean pretrain.steps=VALUE?"),
        ("run pipeline.yaml --pretrain.batch-size=64", 2, "mean pretrain.batch_size=VALUE?"),
        ("select pipeline.yaml --cont 5", 2, "--count"),
        ("select pipeline.yaml --count", 2, "requires an argument"),
        ("pull models:/churn/latest model", 1, "`tabtransformer models` lists"),
        ("pull models:/chrun-all/latest model", 1, "`tabtransformer models` lists"),
    ],
)
def test_the_message_leads_to_what_was_meant(
    cli, tmp_path, monkeypatch, arguments, status, message
):
    monkeypatch.chdir(tmp_path)
    Path("pipeline.yaml").write_text("name: churn")
    Path("runs/churn").mkdir(parents=True)
    Path("runs/churn/mlflow.db").touch()
    ended, _, errors = cli(*arguments.split())
    assert ended == status
    assert message in errors


@pytest.mark.parametrize("arguments", ["pull a b --steps=5", "init --data a.csv"])
def test_no_setting_is_suggested_that_would_be_refused(cli, arguments):
    status, _, errors = cli(*arguments.split())
    assert (status, "=VALUE" in errors) == (2, False)
