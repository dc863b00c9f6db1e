"""Which budgets need a job, and which version is the champion, on a real MLflow store."""

import polars as pl
import pytest

from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.run import finetune, plan_schedule
from tabtransformer.registry.store import Store
from tests.support import customers, register

QUICK = "report={draws: 1, baselines: [], analyses: false}"


@pytest.fixture
def store(project, backbone):
    store = Store.for_pipeline(None, load_pipeline(project).workdir)
    register(store, "churn", backbone)
    return store


def test_only_a_missing_budget_or_a_changed_backbone_or_labels_needs_a_job(
    project, store, backbone
):
    def needed(*overrides):
        done = plan_schedule(pipeline := load_pipeline(project, [QUICK, *overrides])).done
        return [str(budget) for budget in pipeline.finetune.budgets if str(budget) not in done]

    finetune(load_pipeline(project, [QUICK, "finetune.budgets=50"]))
    assert needed() == ["200"]
    assert needed("finetune.budgets=50,401") == ["401"]
    customers(400, seed=9).write_parquet(other := project.with_name("other.parquet"))
    assert needed(f"data.labeled={other}") == needed(f"data.test={other}") == ["50", "200"]
    register(store, "churn", backbone)
    assert needed() == ["50", "200"]
    assert needed("finetune.backbone=models:/churn-backbone/1") == ["200"]
    assert plan_schedule(load_pipeline(project)).backbone == "models:/churn-backbone/2"


def test_the_champion_moves_only_to_a_version_that_is_no_worse(project, store, cli):
    good = customers(400, seed=1)
    files = {
        "validation": customers(300, seed=4),
        "good": good,
        "noise": good.with_columns(pl.col("churned").shuffle(0)),
    }
    for name, rows in files.items():
        rows.write_parquet(project.with_name(f"{name}.parquet"))

    def champion_after(labels, validation="validation.parquet"):
        overrides = [f"data.labeled={project.parent}/{labels}.parquet", "finetune.budgets=50"]
        overrides += [f"data.validation={project.parent / validation}"] * bool(validation)
        finetune(load_pipeline(project, [QUICK, *overrides]))
        return store.champion("churn-50").number

    assert champion_after("noise", validation="") == 1
    assert champion_after("good", validation="") == 1
    assert champion_after("good") == 2  # the same version, now with rows to judge it on
    assert champion_after("noise") == 2
    assert champion_after("good") == 4  # a tie
    assert cli("promote", "models:/churn-50/3", "--tracking-uri", store.uri)[0] == 0
    assert champion_after("good") == 3  # a rerun leaves the user's choice
