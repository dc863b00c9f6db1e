"""The fine-tune job and the registry, on a real MLflow store and with no Ray."""

import json
import os
from dataclasses import asdict
from unittest import mock

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.errors import UserError
from tabtransformer.finetuning import fit
from tabtransformer.labels.splits import draw_order
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.finetune import BudgetPlan
from tabtransformer.pipeline.run import finetune
from tabtransformer.registry.store import Store
from tests.support import ROOT, customers, pretrained_backbone, python, register, write_project


@pytest.fixture(scope="module")
def project(tmp_path_factory, backbone):
    project = write_project(tmp_path_factory.mktemp("finetune"))
    pipeline = load_pipeline(project)
    register(Store.for_pipeline(None, pipeline.workdir), "churn", backbone)
    return project


@pytest.fixture(scope="module")
def outcome(project):
    return finetune(load_pipeline(project))


def other(project, outcome, name, *overrides):
    """Fine-tune the same backbone under another name, in the same store."""
    shared = [f"tracking_uri={outcome.store.uri}", "finetune.backbone=models:/churn-backbone/1"]
    shared += ["report={draws: 1, baselines: [linear], analyses: false}"]
    return finetune(load_pipeline(project, [f"name={name}", *shared, *overrides])).results


def test_each_budget_is_registered_with_its_lineage(project, outcome, backbone, test_rows):
    client = outcome.store.client
    assert [r.model for r in outcome.results] == ["models:/churn-50/1", "models:/churn-200/1"]
    version = client.get_model_version("churn-50", "1")
    lineage = {
        "backbone": "models:/churn-backbone/1",
        "budget": "50",
        "seed": "0",
        "vocabulary": backbone.vocabulary.digest,
        "data": str(project.with_name("labeled.parquet")),
    }
    model = load_model("models:/churn-50/1", outcome.store.uri)
    assert lineage.items() <= version.tags.items()
    assert lineage.items() <= model.lineage.items()
    run = client.get_run(version.run_id)
    auc = roc_auc_score(test_rows["churned"], model.predict_proba(test_rows)[:, 1])
    assert (run.info.status, run.data.params["finetune.head"]) == ("FINISHED", "gp")
    assert run.data.metrics["auc"] == pytest.approx(auc)
    assert run.data.metrics["untrained_auc"] != run.data.metrics["auc"]
    assert run.data.metrics["linear_auc"] > 0.85
    stored = json.loads((project.parent / "runs/churn/results.json").read_text())
    assert stored["budgets"] == list(map(asdict, outcome.results))


def test_the_estimator_on_the_same_draw_is_the_same_model(outcome, test_rows):
    labeled, uri = customers(400, seed=1), outcome.store.uri
    drawn = labeled[np.sort(draw_order((labeled["churned"] == "yes").to_numpy(), 0)[:50])]
    estimator = TabTransformerClassifier("models:/churn-backbone/latest", tracking_uri=uri)
    ours = estimator.fit(drawn, drawn["churned"]).predict_proba(test_rows)
    assert (ours == load_model("models:/churn-50/latest", uri).predict_proba(test_rows)).all()


def test_a_fresh_model_is_planned_and_fitted_once_and_never_downloaded(project, outcome):
    def counted(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        counted(BudgetPlan, "__init__") as planned,
        counted(fit, "fit_head") as fitted,
        counted(Store, "download") as downloaded,
    ):
        other(project, outcome, "once", "finetune.budgets=50", "report.analyses=true")
    assert planned.call_count == 1
    assert [len(call.args[2].labels) for call in fitted.call_args_list] == [50, 25]
    assert [call.args[1].name for call in downloaded.call_args_list] == ["churn-backbone"]


def test_only_changed_inputs_are_redone(project, outcome, tmp_path):
    def versions(*overrides):
        results = other(project, outcome, "again", "finetune.budgets=50", *overrides)
        return results[0].model.rpartition("/")[2]

    customers(400, seed=5).write_parquet(tmp_path / "new.parquet")
    assert [versions(), versions(), versions("compute.workers=2")] == ["1", "1", "1"]
    assert versions(f"data.labeled={tmp_path}/new.parquet") == "2"
    assert [versions("finetune.C=1"), versions()] == ["3", "1"]  # it comes back


def test_without_test_rows_it_scores_on_undrawn_rows_or_by_cross_validation(project, outcome):
    results = other(project, outcome, "spare", "data.test=null", "finetune.budgets=[50,all]")
    assert [r.scored_on for r in results] == ["350 undrawn rows", "5-fold cross-validation"]
    assert [r.labels for r in results] == [50, 400]
    page = (project.parent / "runs/spare/report.html").read_text()
    assert "scored on different rows" in page
    assert "On the same rows, going from 160 to 320 labels" in page
    assert all(0.85 < r.scores["pretrained"]["auc"] < 1 for r in results)


def test_test_rows_choose_nothing_and_validation_labels_are_reported(project, outcome, tmp_path):
    paper = pretrained_backbone(customers(2000).drop("churned"), "paper")
    customers(70, seed=7).write_parquet(tmp_path / "v.parquet")
    overrides = [
        f"finetune.backbone={register(outcome.store, 'paper', paper)}",
        f"data.validation={tmp_path}/v.parquet",
        *("finetune.budgets=50", "finetune.max_epochs=5"),
    ]
    results = [
        other(project, outcome, "paper", *overrides, *more)[0] for more in ([], ["data.test="])
    ]
    assert [r.labels_beyond_budget for r in results] == [70, 70]
    first, second = (load_model(r.model, outcome.store.uri) for r in results)
    assert (first.predict_proba(customers(20)) == second.predict_proba(customers(20))).all()
    with pytest.raises(UserError, match="was pretrained with `recipe: paper`"):
        other(project, outcome, "paper", *overrides, "recipe=default")


def test_the_job_script_needs_no_ray(project, outcome):
    code = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    output = python(code, ROOT / "jobs/finetune.py", project, blocked=["ray"])
    assert "models:/churn-200/1" in output


FRESH = """
import json, pandas as pd, mlflow.pyfunc
rows = pd.read_parquet("test.parquet")
model = mlflow.pyfunc.load_model("models:/churn-200/latest")
import tabtransformer as tt
assert "/code/" in tt.__file__, "the logged model brings its own code"
assert model.metadata.signature.outputs.input_names() == ["prediction", "probability"]
assert model.predict(rows[:0]).shape == (0, 2)
records = pd.DataFrame(json.loads(rows.to_json(orient="records", double_precision=15)))
forms = [rows, rows.convert_dtypes(), rows.astype("category"), records]
backbone = "models:/churn-backbone/latest"
embeddings = mlflow.pyfunc.load_model(backbone).predict(rows)
assert (embeddings == tt.load_backbone(backbone).embed(rows)).all()
scores = [model.predict(form)["probability"].tolist() for form in forms]
scores.append(tt.load_model("models:/churn-200/1").predict_proba(rows)[:, 1].tolist())
print(json.dumps(scores))
"""


def test_a_fresh_process_with_no_ray_gets_the_same_scores(project, outcome, test_rows):
    expected = load_model("models:/churn-200/1", outcome.store.uri).predict_proba(test_rows)[:, 1]
    environment = os.environ | {"MLFLOW_TRACKING_URI": outcome.store.uri}
    output = python(FRESH, blocked=["ray"], cwd=project.parent, env=environment)
    np.testing.assert_allclose(json.loads(output), [expected] * 5, atol=1e-6)


def test_pull_then_predict_with_neither_ray_nor_mlflow(project, outcome, test_rows, tmp_path):
    main = "from tabtransformer.cli import main; main(sys.argv[1:])"
    pulled, output = tmp_path / "pulled", tmp_path / "scores.parquet"
    # No store is named: it is found in the default work directory.
    python(main, "pull", "models:/churn-50/latest", pulled, blocked=["ray"], cwd=project.parent)
    assert not [path for path in pulled.rglob("*") if path.suffix in (".pkl", ".pt", ".pyc")]
    python(
        main,
        "predict",
        pulled,
        project.with_name("test.parquet"),
        output,
        blocked=["ray", "mlflow"],
    )
    scores, model = pl.read_parquet(output), load_model("models:/churn-50/1", outcome.store.uri)
    assert scores["prediction"].to_list() == model.predict(test_rows).tolist()
    np.testing.assert_allclose(
        scores["probability"], model.predict_proba(test_rows)[:, 1], atol=1e-6
    )


def test_aliases_and_wrong_uris(outcome, tmp_path):
    uri = outcome.store.uri
    outcome.store.client.create_registered_model("foreign")
    outcome.store.client.create_model_version("foreign", str(tmp_path))
    outcome.store.client.set_registered_model_alias("churn-50", "champion", "1")
    assert load_model("models:/churn-50@champion", uri).lineage["budget"] == "50"
    for source, message in {
        "models:/churn-5/latest": "Did you mean 'churn-50'",
        "models:/churn-50/9": "not found",
        "models:/churn-50@nothing": "not found",
        "models:/churn-backbone/1": "is a backbone, but a model is needed",
        "models:/foreign/1": "holds no tabtransformer model",
        "churn-50": "neither a folder nor a registry URI",
    }.items():
        with pytest.raises(UserError, match=message):
            load_model(source, uri)
