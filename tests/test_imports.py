import pytest

from tabtransformer import TabTransformerClassifier
from tabtransformer.registry.store import Store
from tests.support import ROOT, customers, python, register

BEYOND_TORCH = (
    *("ray", "mlflow", "polars", "pyarrow", "pandas", "sklearn", "scipy"),
    *("pydantic", "yaml", "rich", "typer", "psutil"),
)


def test_help_imports_nothing_heavy():
    code = "from tabtransformer.cli import main; main(['--help'])"
    assert "pretrain" in python(
        code, blocked=("ray", "mlflow", "torch", "polars", "sklearn", "pyarrow")
    )


COMMAND = "from tabtransformer.cli import main; main(sys.argv[1:])"
SLOW_TO_IMPORT = "ray", "sklearn", "scipy.stats", "matplotlib"


def test_predict_imports_nothing_that_only_fits_and_reports_need(backbone, tmp_path):
    (rows := customers(50)).write_parquet(file := tmp_path / "rows.parquet")
    TabTransformerClassifier(backbone).fit(rows, rows["churned"]).model_.save(tmp_path / "model")
    arguments = "predict", tmp_path / "model", file, tmp_path / "scores.parquet"
    assert "50 rows" in python(COMMAND, *arguments, blocked=(*SLOW_TO_IMPORT, "mlflow"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict model rows.csv scores.txt", "Name the output"),
        ("audit backbone rows.csv odd/", "Name the list"),
        ("run pipeline.yaml pretrain.step=5", "pretrain.steps"),
    ],
)
def test_a_mistake_shows_before_torch_loads(project, arguments, message):
    code = "import atexit, os; atexit.register(os._exit, 0); sys.stderr = sys.stdout\n" + COMMAND
    blocked = (*SLOW_TO_IMPORT, "torch", "mlflow")
    assert message in python(code, *arguments.split(), blocked=blocked, cwd=project.parent)


def test_models_imports_no_torch(backbone, tmp_path):
    register(store := Store(f"sqlite:///{tmp_path}/mlflow.db"), "churn-backbone", backbone)
    arguments = "models", f"--tracking-uri={store.uri}"
    assert store.uri in python(COMMAND, *arguments, blocked=(*SLOW_TO_IMPORT, "torch", "polars"))


def test_gpu_check_rehearses_with_only_torch_numpy_and_safetensors():
    code = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    small = ["--device=cpu", "--columns=5", "--layers=1", "--steps=48", "--batch-size=32"]
    output = python(code, ROOT / "benchmarks/gpu_check.py", *small, blocked=BEYOND_TORCH)
    assert sum(line.endswith(" ok") for line in output.splitlines()) == 18


def test_the_benchmark_of_peers_starts_without_our_dependencies():
    """It runs in their environment."""
    code = "from benchmarks.peers.__main__ import main; main()"
    assert "--repeats" in python(code, "--help", blocked=BEYOND_TORCH, cwd=ROOT)
