from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.cluster.capacity import WorkerResources

NODE = st.fixed_dictionaries({"CPU": st.integers(0, 5), "GPU": st.integers(0, 2)})


def can_be_placed(resources, nodes):
    """Try every placement of the workers."""
    for places in product(nodes, repeat=len(resources.bundles)):
        placed = list(zip(places, resources.bundles, strict=True))
        if all(
            sum(bundle.get(key, 0) for place, bundle in placed if place == name) <= has
            for name, node in nodes.items()
            for key, has in node.items()
        ):
            return True
    return False


@given(st.dictionaries(st.sampled_from("abc"), NODE), st.integers(1, 3), st.integers(1, 3))
def test_a_request_is_granted_exactly_when_some_placement_fits(nodes, workers, cpus):
    for gpu in (False, True):
        resources = WorkerResources(workers, cpus, gpu)
        assert resources.fit(nodes) == can_be_placed(resources, nodes)
