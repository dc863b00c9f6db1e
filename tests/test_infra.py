import configparser
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import yaml

from infra import check, lowest, stack
from tabtransformer import __version__
from tabtransformer.cluster import jobs, session
from tabtransformer.pipeline.config_file import load_pipeline
from tests.support import python

ROOT = check.ROOT
DOCKERFILE = (ROOT / "infra/Dockerfile").read_text().replace("\\\n", "")
COMPOSE = yaml.safe_load((ROOT / "infra/compose.yaml").read_text())["services"]
LAUNCHER = yaml.safe_load(check.LAUNCHER.read_text())
RESOURCES = {
    path.relative_to(ROOT).as_posix(): list(yaml.safe_load_all(path.read_text()))
    for path in check.manifests()
}
RAY = {name: found[0] for name, found in RESOURCES.items() if found[0]["apiVersion"] == "ray.io/v1"}
CLUSTERS = {name: ray["spec"].get("rayClusterSpec", ray["spec"]) for name, ray in RAY.items()}
SECRET = re.compile("PASSWORD|SECRET|TOKEN")


def mappings(node):
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for inner in node:
            yield from mappings(inner)


def values(key, node):
    return [mapping[key] for mapping in mappings(node) if key in mapping]


def groups(cluster):
    return [cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])]


def largest_size(cluster):
    """The CPUs and GPUs of each node, with every group at its limit."""
    nodes = []
    for group in groups(cluster):
        (limits,) = values("limits", group)
        cpus = int(group["rayStartParams"].get("num-cpus", limits["cpu"]))
        nodes += [(cpus, limits.get("nvidia.com/gpu", 0))] * group.get("maxReplicas", 1)
    return nodes


def fits(compute, nodes):
    room = sum(min(cpus // compute.cpus_per_worker, gpus) for cpus, gpus in nodes)
    spare = sum(cpus for cpus, _ in nodes) - compute.workers * compute.cpus_per_worker
    return room >= compute.workers and spare >= 1


def job_pipeline(stage):
    job = RAY[f"jobs/rayjob-{stage}.yaml"]
    _, script, pipeline, *overrides = shlex.split(job["spec"]["entrypoint"])
    assert script == f"jobs/{stage}.py"
    return load_pipeline(ROOT / pipeline, overrides)


def test_the_launcher_file_is_valid_under_rays_schema(tmp_path):
    assert list(check.launcher_problems(check.LAUNCHER)) == []
    misspelt = tmp_path / "cluster.yaml"
    misspelt.write_text(yaml.safe_dump(LAUNCHER | {"max_worker": 2}))
    assert "max_worker" in next(check.launcher_problems(misspelt))


@pytest.mark.parametrize(
    ("version", "spec", "problem"),
    [
        ("ray.io/v1", {"groups": [{"size": 1, "labels": {"any": "key"}}]}, None),
        ("ray.io/v1", {"groups": [{"sise": 1}]}, "'sise' was unexpected"),
        ("ray.io/v1", {"groups": [{"size": "1"}]}, "spec.groups.0.size"),
        ("ray.io/v2", {}, "no schema"),
    ],
)
def test_the_check_refuses_unknown_keys_and_wrong_types(tmp_path, version, spec, problem):
    group = {"properties": {"size": {"type": "integer"}, "labels": {"type": "object"}}}
    fields = {"apiVersion": {}, "kind": {}, "spec": {"properties": {"groups": {"items": group}}}}
    (tmp_path / "RayJob.schema.json").write_text(json.dumps({"properties": fields}))
    manifest = tmp_path / "job.yaml"
    manifest.write_text(yaml.safe_dump({"apiVersion": version, "kind": "RayJob", "spec": spec}))
    found = "\n".join(check.manifest_problems(manifest, tmp_path))
    assert problem in found if problem else not found


def test_the_check_fails_without_schemas(tmp_path, capsys):
    assert check.main([str(tmp_path)]) == 1
    assert "RayCluster.schema.json" in capsys.readouterr().out


def test_nothing_is_public():
    published = [port for ports in values("ports", COMPOSE) for port in ports]
    assert published
    assert all(port.startswith("127.0.0.1:") for port in published)
    assert not values("network_mode", COMPOSE)

    services = [found["spec"] for found in mappings(RESOURCES) if found.get("kind") == "Service"]
    assert {service["type"] for service in services} == {"ClusterIP"}
    assert {c["headGroupSpec"]["serviceType"] for c in CLUSTERS.values()} == {"ClusterIP"}
    for key in ("hostNetwork", "hostPort", "externalIPs", "enableIngress", "headService"):
        assert not values(key, RESOURCES)

    for key in ("security_group", "SecurityGroupIds", "NetworkInterfaces"):
        assert not values(key, LAUNCHER)
    assert "--dashboard-host=127.0.0.1" in LAUNCHER["head_start_ray_commands"][-1]


def test_every_ray_node_has_a_token():
    for cluster in CLUSTERS.values():
        assert cluster["authOptions"] == {"mode": "token", "secretName": "tabtransformer"}
        for group in groups(cluster):
            assert values("secretRef", group) == [{"name": "tabtransformer"}]
    for name in ("ray-head", "ray-worker", "ray-gpu-worker"):
        assert "RAY_AUTH_TOKEN" in COMPOSE[name]["environment"]
    assert LAUNCHER["auth_mode"] == "token"


def test_no_file_holds_a_secret_and_compose_requires_each():
    required = set()
    for environment in values("environment", COMPOSE):
        for name in filter(SECRET.search, environment):
            reference = re.fullmatch(r"\$\{(\w+):\?[^}]*\}", environment[name])
            assert reference, name
            required.add(f"{reference[1]}=")
    example = (ROOT / "infra/.env.example").read_text().splitlines()
    assert {line for line in example if not line.startswith("#")} == required

    for variables in values("env", RESOURCES):
        assert not [v for v in variables if "value" in v and SECRET.search(v["name"])]
    assert "Secret" not in values("kind", RESOURCES)
    assert not SECRET.search(DOCKERFILE)


@pytest.fixture
def serve(tmp_path):
    """Run serve.sh with compose's variables, and an `mlflow` that prints what it is given."""
    stub = tmp_path / "mlflow"
    stub.write_text('#!/bin/sh\necho "$MLFLOW_AUTH_CONFIG_PATH" "$@"\n')
    stub.chmod(0o755)
    environment = COMPOSE["mlflow"]["environment"] | {"PATH": f"{tmp_path}:/usr/bin:/bin"}

    def run(**changes):
        command = shlex.split(COMPOSE["mlflow"]["command"])
        return subprocess.run(
            command, env=environment | changes, cwd=ROOT, capture_output=True, text=True
        )

    return run


def test_mlflow_asks_for_a_password_and_proxies_artifacts(serve):
    config_path, _, arguments = serve().stdout.partition(" ")
    assert "--app-name basic-auth" in arguments
    assert "--serve-artifacts --artifacts-destination s3://" in arguments
    config = configparser.ConfigParser()
    config.read(ROOT / config_path)
    assert config["mlflow"]["database_uri"].startswith("postgresql")
    assert "admin_password" not in config["mlflow"]
    deployment = RESOURCES["infra/mlflow/kubernetes.yaml"][0]
    assert values("command", deployment) == [shlex.split(COMPOSE["mlflow"]["command"])]


@pytest.mark.parametrize(
    "name", ["PGPASSWORD", "MLFLOW_AUTH_ADMIN_PASSWORD", "MLFLOW_FLASK_SERVER_SECRET_KEY"]
)
def test_mlflow_does_not_start_without_a_secret(serve, name):
    result = serve(**{name: ""})
    assert result.returncode
    assert name in result.stderr


@pytest.mark.parametrize(("codes", "builds"), [(["sm_70", "sm_90"], True), (["sm_75"], False)])
def test_the_image_builds_only_with_v100_code(monkeypatch, codes, builds):
    *_, after_the_installs = DOCKERFILE.split("pip install")
    guard = re.search(r'RUN python -c "(.*)"', after_the_installs)[1]
    torch = SimpleNamespace(__version__="2", cuda=SimpleNamespace(get_arch_list=lambda: codes))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        with pytest.raises(SystemExit) as ending:
            exec(guard, {})
    assert (ending.value.code == 0) == builds


def test_the_image_has_every_extra_but_those_for_benchmarks_and_development():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = re.search(r"\.whl\)\[(.*?)\]", DOCKERFILE)[1].split(",")
    assert project["optional-dependencies"].keys() - installed == {"benchmark", "dev", "tabnet"}


def test_composes_s3_has_the_nodes_keys_and_shares_no_other_port():
    """With no keys SeaweedFS lets anyone in, as its filer always does."""
    s3, flags = COMPOSE["s3"], COMPOSE["s3"]["command"].split()
    assert s3["environment"].items() <= COMPOSE["ray-head"]["environment"].items()
    assert {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} <= s3["environment"].keys()
    assert [flag for flag in flags if "ip" in flag] == ["-ip=127.0.0.1", "-s3.ip.bind=0.0.0.0"]
    assert f"-s3.port={s3['environment']['AWS_ENDPOINT_URL'].rpartition(':')[2]}" in flags


def test_every_file_names_the_image_and_the_ray_of_this_version():
    images = set(values("image", [RESOURCES, COMPOSE, LAUNCHER]))
    assert {i for i in images if "tabtransformer" in i} == {f"tabtransformer:{__version__}"}
    (version,) = set(values("rayVersion", RESOURCES))
    assert f"ray=={version}" in (ROOT / "constraints.txt").read_text().split()


def test_the_ray_jobs_share_a_pipeline_that_survives_a_retry():
    pipeline = job_pipeline("pretrain")
    assert pipeline == job_pipeline("finetune") == job_pipeline("refresh")
    for path in (pipeline.workdir, *pipeline.data.unlabeled, *pipeline.data.labeled):
        assert path.startswith("s3://")
    for stage in ("pretrain", "refresh"):
        assert fits(pipeline.compute, largest_size(CLUSTERS[f"jobs/rayjob-{stage}.yaml"]))


def test_each_cluster_fits_its_pipeline():
    single = load_pipeline(ROOT / "pipelines/single-v100.yaml").compute
    multi = load_pipeline(ROOT / "pipelines/multi-gpu.yaml").compute
    one_gpu = largest_size(CLUSTERS["infra/kuberay/single-v100.yaml"])
    assert fits(single, one_gpu)
    assert not fits(multi, one_gpu)
    assert fits(multi, largest_size(CLUSTERS["infra/kuberay/autoscaling.yaml"]))
    on_aws = [
        (kind["resources"]["CPU"], kind["resources"].get("GPU", 0))
        for kind in LAUNCHER["available_node_types"].values()
        for _ in range(kind.get("max_workers", 0))
    ]
    assert len(on_aws) <= LAUNCHER["max_workers"]
    assert fits(multi, on_aws)


def test_every_cluster_that_grows_has_the_autoscaler_that_answers_requests():
    """`capacity` can ask only version 2 whether workers will ever fit."""
    growing = [cluster for cluster in CLUSTERS.values() if cluster.get("enableInTreeAutoscaling")]
    assert {cluster["autoscalerOptions"]["version"] for cluster in growing} == {"v2"}
    for command in LAUNCHER["head_start_ray_commands"]:
        assert ("--autoscaling-config" in command) == ("RAY_enable_autoscaler_v2=1" in command)


def test_the_image_sets_what_the_package_does_for_the_processes_that_it_starts():
    """Ray's nodes and MLflow's server in a container never import the package."""
    code = "import json, os, tabtransformer.registry; print(json.dumps(dict(os.environ)))"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    ours = json.loads(python(code, env=clean)) | session.ENVIRONMENT
    ours["RAY_JOB_STOP_WAIT_TIME_S"] = str(jobs.STOP_SECONDS)
    image = stack.image_environment()
    assert image.pop("RAY_AUTH_MODE") == LAUNCHER["auth_mode"]
    assert image.items() <= ours.items()
    assert {"RAY_USAGE_STATS_ENABLED", "MLFLOW_DISABLE_TELEMETRY"} <= image.keys()


def test_the_stacks_nodes_have_the_images_settings_and_none_that_hides_a_fault():
    image = stack.image_environment()
    assert all(image.get(name, value) == value for name, value in stack.QUIET.items())
    assert not stack.QUIET.keys() & {*session.ALONE, "GLOO_SOCKET_IFNAME"}


def test_the_workflow_runs_only_scripts_and_targets_that_exist():
    steps = values("run", yaml.safe_load((ROOT / ".github/workflows/ci.yaml").read_text()))
    (script,) = (ROOT / step for step in steps if step.startswith(".ci/"))
    assert os.access(script, os.X_OK)
    targets = re.findall(r"make ([\w-]+)", f"{steps} {script.read_text()}")
    dry_run = subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, capture_output=True)
    assert (bool(targets), dry_run.returncode) == (True, 0), dry_run.stderr


def test_every_dependency_has_a_lowest_version_to_test():
    pins = lowest.pins()
    assert all(re.fullmatch(r"[\w-]+==[\d.]+", pin) for pin in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]}
    assert needed | {"onnxscript"} <= {pin.partition("=")[0] for pin in pins}
