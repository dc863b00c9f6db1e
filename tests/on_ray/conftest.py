import pytest

from tabtransformer.cluster.session import embedded_ray


@pytest.fixture(scope="package", autouse=True)
def _ray():
    with embedded_ray(cpus=4):
        import ray.data  # noqa: F401  # or its log handler would keep one test's captured stream

        yield
