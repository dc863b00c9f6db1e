import gc
import logging
import os
import secrets
import shutil

# Before torch and numpy load. Two test processes run at once, and OpenMP's threads spin while
# they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"

import polars as pl
import pytest
from hypothesis import HealthCheck, settings

from tabtransformer.cluster import session
from tabtransformer.registry import store
from tests import support

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # see startup/sitecustomize.py

# The tests use no cluster, store or bucket of the person who runs them.
for variable in list(os.environ):
    if variable.startswith(("AWS_", "MLFLOW_TRACKING", "MLFLOW_REGISTRY", "RAY_")):
        del os.environ[variable]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    ORT_DISABLE_TELEMETRY="1",
    RAY_AUTH_TOKEN=secrets.token_hex(32),  # Ray reads one token per process
    **session.LEAN,  # for the stack's nodes too, which share two cores with other tests
)
_paths = [str(support.ROOT / "tests/startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles the package again

# These start Ray. They go first, and each runs whole in one of the two test processes.
LONGEST = ("cluster/test_stack.py", "on_ray", "cluster/test_embedded.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = {}
    for item in items:
        file = item.path.relative_to(support.ROOT / "tests").as_posix()
        groups[item] = next((group for group in LONGEST if file.startswith(group)), file)
        item.add_marker(pytest.mark.xdist_group(groups[item]))
        if groups[item] in LONGEST or "stack" in item.fixturenames:
            item.add_marker(pytest.mark.servers)
    items.sort(key=lambda item: (*LONGEST, groups[item]).index(groups[item]))


@pytest.fixture(scope="session")
def minilm():
    """The folder of a real sentence model."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    try:
        return snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    except OSError:
        pytest.skip("the model hub cannot be reached")


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    logger = logging.getLogger("tabtransformer")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session", autouse=True)
def _migrate_one_database(tmp_path_factory):
    """MLflow takes seconds to create an SQLite store, so all but the first are copies."""
    create, first = store._create_database, tmp_path_factory.mktemp("store") / store.DATABASE

    def copy(path):
        create(first)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(first, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_create_database", copy)
        yield


@pytest.fixture(scope="session")
def backbone():
    return support.pretrained_backbone(support.customers(4000).drop("churned"))


@pytest.fixture(scope="session")
def test_rows() -> pl.DataFrame:
    return support.customers(600, seed=2)


@pytest.fixture
def project(tmp_path):
    return support.write_project(tmp_path)


@pytest.fixture
def cli(capfd):
    """Run the command line in this process. Returns exit status, stdout and stderr."""
    from tabtransformer.cli import main

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return ending.value.code or 0, *capfd.readouterr()

    return run
