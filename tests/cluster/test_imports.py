"""What each kind of process may load. Ray, MLflow and torch each take seconds to import."""

import pytest

from tests.support import python


@pytest.mark.parametrize(
    ("modules", "blocked"),
    [
        pytest.param("pipeline.run pipeline.select pipeline.predict", "ray", id="stages"),
        pytest.param("pipeline.pretrain.driver", "mlflow", id="worker"),
        pytest.param("cluster.tasks pipeline.pretrain.shuffle", "torch mlflow", id="task"),
        pytest.param("pipeline.submit", "torch mlflow", id="client"),
        pytest.param("pipeline.preflight", "torch", id="check"),
    ],
)
def test_a_process_loads_only_what_it_needs(modules, blocked):
    imports = "\n".join(f"import tabtransformer.{name}" for name in modules.split())
    loaded = python(f"{imports}\nprint(*sys.modules)").split()
    assert not set(blocked.split()) & set(loaded)


def test_the_actor_that_workers_report_to_needs_no_torch(tmp_path):
    from ray import cloudpickle

    from tabtransformer.cluster.training import _Mailbox

    actor = _Mailbox.__ray_metadata__.modified_class
    (file := tmp_path / "actor").write_bytes(cloudpickle.dumps(actor))
    code = "import pickle; print(pickle.load(open(sys.argv[1], 'rb')).__name__)"
    assert python(code, file, blocked=["torch"]) == "_Mailbox\n"
