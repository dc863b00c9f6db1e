"""Tasks with a GPU, on a Ray that has only been told of one."""

import pytest

from tests.support import python

pytestmark = pytest.mark.servers
SCRIPT = """
import os
from tabtransformer.cluster.session import embedded_ray

with embedded_ray(cpus=2, gpus=1):
    from tabtransformer.cluster.tasks import map_tasks

    loaded = []

    def work(item):
        loaded.append(item)
        return item, os.getpid(), len(loaded), os.environ["CUDA_VISIBLE_DEVICES"]

    items, processes, calls, cards = zip(*map_tasks(work, "abcd", gpu=True))
print("found", "".join(items), len(set(processes)), max(calls), *set(cards))
"""


def test_they_share_one_process_and_one_copy_of_the_model():
    assert "found abcd 1 4 0" in python(SCRIPT)
