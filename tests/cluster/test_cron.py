import re
import shlex

import pytest
import yaml

from tabtransformer.errors import UserError
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.submit import checked
from tests.support import ROOT

HEAD = "http://head:8265"


def test_the_manifest_carries_the_pipeline_and_no_credentials(project, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    overrides = ["name=My_Table." + "x" * 60, "data.positive=$(HOME): 'yes' #\n---"]
    status, output, errors = cli(
        "schedule", project, *overrides, "--cron=@daily", "--address", HEAD
    )
    assert (status, "hunter2" in output) == (0, False)
    assert "labeled.parquet mounted" in errors
    config_map, cron_job = yaml.safe_load_all(output)
    assert re.fullmatch(r"my-table-x+-schedule", cron_job["metadata"]["name"])
    assert len(cron_job["metadata"]["name"]) == 52
    (tmp_path / "in-the-pod.yaml").write_text(config_map["data"]["pipeline.yaml"])
    assert load_pipeline(tmp_path / "in-the-pod.yaml") == load_pipeline(project, overrides)
    pod = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert pod["volumes"][0]["configMap"]["name"] == config_map["metadata"]["name"]
    assert pod["containers"][0]["args"] == ["--address", HEAD]


def test_a_refresh_has_a_cron_job_of_its_own(project, cli):
    given = "schedule", project, "--stage=refresh", "--address", HEAD
    status, output, errors = cli(*given, "--cron=@monthly")
    assert (status, "shards mounted" in errors) == (0, True)
    _, cron_job = yaml.safe_load_all(output)
    (container,) = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert cron_job["metadata"]["name"] == "churn-refresh"
    assert container["command"][1:] == ["submit", "/pipeline/pipeline.yaml", "--stage=refresh"]
    assert "use `submit --stage refresh`" in cli(*given)[2]


def test_only_an_earlier_manifest_is_replaced(project, cli, tmp_path):
    def schedule(output, cron="@daily"):
        return cli("schedule", project, f"--cron={cron}", "--address", HEAD, "--output", output)

    file = tmp_path / "cron.yaml"
    assert (schedule(file)[0], schedule(file, "@hourly")[0]) == (0, 0)
    assert "@hourly" in file.read_text()
    file.write_text(file.read_text() + "---\nkind: Secret\nmetadata: {name: mine}\n")
    for other in (file, project, tmp_path / "labeled.parquet"):
        before = other.read_bytes()
        assert "is no earlier manifest" in schedule(other)[2]
        assert other.read_bytes() == before


def test_the_example_is_what_its_command_writes(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = (ROOT / "jobs/cronjob.yaml").read_text()
    command = re.search(r"^#   tabtransformer ((?:.*\\\n)*.*)", example, re.MULTILINE)[1]
    status, output, errors = cli(*shlex.split(command.replace("\\\n#", "")))
    assert (status, errors) == (0, "")
    assert list(yaml.safe_load_all(example)) == list(yaml.safe_load_all(output))


@pytest.mark.parametrize("text", ["0 3 * * *", "*/15 0-6,22 1 JAN-mar ?", "05 4 * * mon-fri/2"])
def test_cron_expressions(text):
    assert checked(f" {text}  ") == text


@pytest.mark.parametrize(
    "text", ["", "0 3", "60 * * * *", "* * 0 * *", "* 5-1 * * *", "*/0 * * * *", "* * * * 7", "@x"]
)
def test_what_kubernetes_would_refuse(text):
    with pytest.raises(UserError, match="--cron"):
        checked(text)
