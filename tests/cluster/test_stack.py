"""Submitted jobs on a Ray head and two nodes, with an MLflow server and MinIO."""

import json
import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

from benchmarks.faults import injections
from benchmarks.faults.runs import Run
from infra.stack import BUCKET
from infra.stack.processes import is_alive
from tabtransformer import load_backbone
from tabtransformer.cluster.jobs import Jobs
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.registry.store import Store
from tabtransformer.storage import fs
from tests import support
from tests.lakes import LIVE, write_delta, write_iceberg
from tests.support import scan_files

PIPELINE = f"""
name: churn
workdir: s3://{BUCKET}/runs/churn
data:
  unlabeled: s3://{BUCKET}/shards
  labeled: s3://{BUCKET}/labeled.parquet
  test: s3://{BUCKET}/test.parquet
  label: churned
model: {{layers: 2}}
pretrain: {{steps: 400, batch_size: 1024, log_every: 10, checkpoint_every: 40, shuffle_rows: 2000}}
finetune: {{budgets: [50, 100]}}
report: {{draws: 1, baselines: [linear], analyses: false}}
compute: {{workers: 2}}
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with support.running_stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack
        processes = [process for server in stack.servers.values() for process in server.tree()]
    assert len(processes) > 15
    assert not list(filter(is_alive, processes))


@pytest.fixture(scope="module")
def project(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    support.write_project(folder).write_text(PIPELINE)
    for path in folder.rglob("*.parquet"):
        fs.write(f"s3://{BUCKET}/{path.relative_to(folder)}", path.read_bytes())
    return folder / "pipeline.yaml"


@pytest.fixture
def ask(stack, cli, monkeypatch):
    """Run a command with --address, which must win over Ray's variables."""
    for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.setenv(variable, stack.url("minio"))
    return lambda *arguments: cli(*arguments, "--address", stack.url("jobs"))


@pytest.fixture(scope="module")
def submitted(stack, project):
    return support.command("submit", project, "--stage=pretrain", "--address", stack.url("jobs"))


def test_from_shards_on_s3_to_predictions(stack, project, submitted, ask, cli, test_rows, tmp_path):
    assert submitted.returncode == 0, submitted.stderr
    assert "2 worker(s) on 2 node(s)" in submitted.stderr
    assert submitted.stdout.startswith("Backbone:    models:/churn-backbone/1")

    status, output, errors = ask("schedule", project, "finetune.budgets=50,401,100")
    assert status == 1, errors
    for budget in (50, 100):
        model = f"models:/churn-{budget}/1"
        assert re.search(
            rf"{budget} +done +{model} +AUC 0\.\d+ \(.*\) +{model} +churn-finetune", output
        )
    assert "Budget 401: The budget 401 is above the 400 labels" in output
    assert fs.exists(re.search("Report: (.*)", output)[1])
    results = json.loads(fs.read(f"s3://{BUCKET}/runs/churn/results.json"))
    assert [result["labels"] for result in results["budgets"]] == [50, 100]

    jobs = Jobs(stack.url("jobs"))
    before = jobs.all()
    fine_tunes = [job for job in before if "finetune" in job.submission_id]
    assert max(job.start_time for job in fine_tunes) < min(job.end_time for job in fine_tunes)
    status, output, _ = ask("schedule", project)
    assert (status, output.count("up to date"), len(jobs.all())) == (0, 2, len(before))

    pulled, scores = tmp_path / "model", tmp_path / "scores.parquet"
    assert cli("pull", "models:/churn-100@champion", pulled)[0] == 0
    assert cli("predict", pulled, f"s3://{BUCKET}/test.parquet", scores)[0] == 0
    auc = roc_auc_score(test_rows["churned"], pl.read_parquet(scores)["probability"])
    assert auc == pytest.approx(results["budgets"][1]["own_scores"]["pretrained"]["auc"], abs=1e-3)
    assert auc > 0.85
    fs.write(rows := f"s3://{BUCKET}/new/rows.csv", test_rows.write_csv().encode())
    result = f"s3://{BUCKET}/new/out/"
    assert cli("embed", pulled, rows, result)[0] == 0
    status, output, errors = ask("predict", pulled, rows, result, "--overwrite")
    assert (status, output) == (0, f"Wrote 600 rows to {result}\n"), errors
    assert fs.names_in(result) == ["_SUCCESS", "_inputs.json", "part-00000.parquet"]
    part = pl.read_parquet(fs.read(f"{result}part-00000.parquet"))
    assert_frame_equal(part, pl.read_parquet(scores), abs_tol=1e-5)
    assert re.search(r"churn-100/1 +100 +AUC 0\.\d+ \(.*\) +champion", cli("models", "churn")[1])

    client = Store(stack.url("mlflow")).client
    runs = client.search_runs([client.get_experiment_by_name("churn").experiment_id])
    seen = [*map(repr, before), *(jobs.log(job.submission_id) for job in before), *map(repr, runs)]
    logs = f"s3://{BUCKET}/runs/churn/logs"
    seen += [fs.read(f"{logs}/{name}") for name in fs.names_in(logs) if ".log" in name]
    assert "Connected to Ray cluster" in str(seen)
    for name in ("RAY_AUTH_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert stack.environment[name] not in str(seen)
    assert fs.names_in(f"s3://{BUCKET}/mlflow")


@pytest.mark.slow
def test_one_run_outlives_dead_workers_a_torn_checkpoint_a_drain_a_stop_and_an_outage(
    stack, project, submitted
):
    run = Run(stack, load_pipeline(project), "harmed")
    faults = [injections.half_written_checkpoint, injections.node_drained]
    faults += [injections.job_stopped, injections.mlflow_down]
    injections.trial(run, faults, "0", load_backbone("models:/churn-backbone/1"))
    assert (run.steps_lost()[1:], "A node is being drained" in run.log()) == ([0, 0], True)
    stack.restart()
    client = Store(stack.url("mlflow")).client
    logged = client.get_model_version("harmed-backbone", "1").run_id
    steps = {metric.step for metric in client.get_metric_history(logged, "rtd_loss")}
    assert steps >= set(range(10, 401, 10))


@pytest.mark.slow
def test_a_submitted_round_is_written_to_s3(project, submitted, ask):
    file = f"s3://{BUCKET}/rounds/1.csv"
    given = "--stage=select", "--count=7", f"--output={file}", f"data.labeled=s3://{BUCKET}/rounds"
    status, output, errors = ask("submit", project, *given)
    assert (status, "Round 1: wrote 7 rows" in output) == (0, True), errors
    assert pl.read_csv(fs.read(file))["churned"].null_count() == 7
    later = "--newest", "data.time=tenure", f"--output={(file := file.replace('1.csv', '2.csv'))}"
    status, output, errors = ask("submit", project, *given[:2], given[3], "data.test=null", *later)
    assert (status, "Only later ones will score" in output) == (0, True), errors
    assert pl.read_csv(fs.read(file))["tenure"].min() >= 46


@pytest.mark.slow
def test_a_submitted_refresh_does_a_first_run_and_then_nothing(project, ask):
    given = "--stage=refresh", "name=monthly", f"workdir=s3://{BUCKET}/runs/monthly"
    given += "pretrain.steps=20", "finetune.budgets=50", "compute.workers=1"
    status, output, errors = ask("submit", project, *given)
    assert (status, "models:/monthly-50/1" in output) == (0, True), errors
    assert ask("submit", project, *given)[1].startswith("Nothing is new")


@pytest.mark.slow
def test_a_job_is_found_by_its_id(project, submitted, ask):
    status, output, errors = ask("submit", project, "--stage=vocab", "--no-wait")
    assert status == 0, errors
    (job,) = output.split()
    status, output, errors = ask("logs", job, "--follow")
    assert (status, "Vocabulary: up to date." in errors) == (0, True)
    assert re.search(r"spend +numeric", output)
    assert ask("logs", job)[1] == errors + output
    assert re.search(rf"{job} +SUCCEEDED", ask("status", job)[1])
    assert ask("stop", job)[1] == f"{job}: SUCCEEDED\n"
    for command in ("status", "logs", "stop"):
        status, _, errors = ask(command, "no/such job?")
        assert (status, "There is no job" in errors) == (1, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("compute.gpu=true seed=1", "has 6 CPUs and 0 GPUs on 3 node(s)"),
        ("workdir=/proc/self/cwd/mine", "cannot see the work directory"),  # another folder there
        ("workdir=s3://no-bucket/run", "cannot write to s3://no-bucket/run"),
        ("tracking_uri=sqlite:///mlflow.db", "several nodes cannot share"),
        ("tracking_uri=postgresql://me:hunter2@127.0.0.1/db", "holds a user or a password"),
    ],
)
def test_what_would_fail_later_is_not_submitted(
    stack, project, ask, monkeypatch, override, message
):
    monkeypatch.chdir(project.parent)
    jobs = Jobs(stack.url("jobs"))
    before = len(jobs.all())
    status, output, errors = ask("submit", project, *override.split())
    assert (status, output, len(jobs.all())) == (1, "", before)
    assert message in errors
    assert not re.search("Traceback|hunter2", errors)


def test_a_wrong_token_or_another_server_is_named(stack, cli):
    refused = support.command("status", "--address", stack.url("jobs"), RAY_AUTH_TOKEN="0" * 32)
    assert (refused.returncode, "set RAY_AUTH_TOKEN" in refused.stderr) == (1, True)
    for server in ("mlflow", "gcs"):
        status, _, errors = cli("status", "--address", stack.url(server))
        assert (status, "No Ray dashboard answers" in errors) == (75, True)


def test_lake_tables_on_s3(stack, tmp_path):
    given = stack.environment
    write_delta(delta := f"s3://{BUCKET}/delta", AWS_ALLOW_HTTP="true")
    properties = {"s3.endpoint": given["AWS_ENDPOINT_URL"], "s3.region": "us-east-1"}
    table = write_iceberg(iceberg := f"s3://{BUCKET}/iceberg", **properties)
    for root in (delta, iceberg):
        assert support.vocabulary_of_shards(root) == support.vocabulary_of(LIVE)
    with table.update_schema() as update:
        update.delete_column("plan")
    copied = scan_files([iceberg], workdir=str(tmp_path))
    assert (copied.rows, "plan" in copied.columns) == (len(LIVE), False)


@pytest.mark.slow
def test_a_drained_node_costs_no_step(stack, project, submitted):
    """It comes last, because the node may stay away."""
    run = Run(stack, load_pipeline(project), "drained")
    injections.trial(run, [injections.node_drained], "0", load_backbone("models:/churn-backbone/1"))
    assert (run.steps_lost(), "A node is being drained" in run.log()) == ([0], True)
