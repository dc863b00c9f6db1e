"""Which budgets need a job, on a real MLflow store."""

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
