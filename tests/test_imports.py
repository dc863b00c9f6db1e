from tests.support import ROOT, python

BEYOND_TORCH = (
    *("ray", "mlflow", "polars", "pyarrow", "pandas", "sklearn", "scipy"),
    *("pydantic", "yaml", "rich", "typer", "psutil"),
)


def test_help_imports_nothing_heavy():
    code = "from tabtransformer.cli import main; main(['--help'])"
    assert "pretrain" in python(
        code, blocked=("ray", "mlflow", "torch", "polars", "sklearn", "pyarrow")
    )


def test_gpu_check_rehearses_with_only_torch_numpy_and_safetensors():
    code = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    small = ["--device=cpu", "--columns=5", "--layers=1", "--steps=48", "--batch-size=32"]
    output = python(code, ROOT / "benchmarks/gpu_check.py", *small, blocked=BEYOND_TORCH)
    assert sum(line.endswith(" ok") for line in output.splitlines()) == 18
