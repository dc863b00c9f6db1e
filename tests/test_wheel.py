import os
import shutil
import subprocess
import sys
import zipfile

from tabtransformer.pipeline.config_file import load_pipeline
from tests.support import ROOT, customers, python


def test_a_wheel_has_all_that_the_package_reads(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, source, ignore=leftovers)
    # A compiler that fails: the layers are optional, and building them takes most of a minute.
    (tmp_path / "cc").symlink_to(shutil.which("false"))
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, env=environment, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == [
        "tabtransformer"
    ]
    for path in (source / "tabtransformer").rglob("*.*"):
        assert path.suffix == ".pyc" or (site / path.relative_to(source)).exists(), path
    assert (site / "tabtransformer/py.typed").exists()

    customers(100).write_csv(tmp_path / "rows.csv")
    code = f"""
sys.path.insert(0, {str(site)!r})
from tabtransformer import cli
assert cli.__file__.startswith(sys.path[0])
cli.main(["init", "rows.csv", "--label=churned", "--preset=multi-gpu"])"""
    python(code, cwd=tmp_path)
    assert load_pipeline(tmp_path / "pipeline.yaml").compute.workers == 4
