import pytest

from tabtransformer.cluster.resources import cluster_demand
from tabtransformer.config import Compute
from tabtransformer.errors import UserError

NODES = [{"CPU": 3}, {"CPU": 3, "GPU": 2}]


@pytest.mark.parametrize("compute", [Compute(workers=5), Compute(workers=2, gpu=True)])
def test_what_fits_is_granted(compute):
    assert cluster_demand(compute, NODES).workers == compute.workers


@pytest.mark.parametrize(
    "compute",
    [
        Compute(workers=6),
        Compute(workers=3, gpu=True),
        Compute(cpus_per_worker=4),
        Compute(workers=2, gpu=True, cpus_per_worker=2),
    ],
)
def test_what_no_placement_can_give_is_refused(compute):
    with pytest.raises(UserError, match="6 CPUs and 2 GPUs on 2 node"):
        cluster_demand(compute, NODES)
