"""The private APIs of Ray that let a whole cluster run on one machine. As a script: `ray`."""

import os
import uuid
from typing import Any


def run_command_line_as_loopback_node() -> None:
    """Run `ray ARGUMENTS` for a worker node on the head's own machine.

    The variable that keeps Ray on loopback also makes `ray start` refuse to join a head. This lifts
    the refusal in the starting process alone. Such nodes share Ray's folder, so each also gets a
    place of its own for jobs' code, which it would otherwise unpack over another's.
    """
    from ray._private import ray_constants, services
    from ray.scripts.scripts import main

    ray_constants.ENABLE_RAY_CLUSTER = True
    ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME += f"-{os.getpid()}"
    services.get_node_ip_address = lambda address=None: "127.0.0.1"
    main()


def local_node_provider(config: dict[str, Any], cluster: str) -> Any:
    """Return Ray's own provider of local processes. Each node gets its own place for jobs' code."""
    from ray._private import ray_constants
    from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

    class Provider(FakeMultiNodeProvider):
        def _create_node_with_resources_and_labels(self, *arguments: Any, **more: Any) -> None:
            ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = f"runtime-{uuid.uuid4().hex[:8]}"
            super()._create_node_with_resources_and_labels(*arguments, **more)

    return Provider(config, cluster)


if __name__ == "__main__":
    run_command_line_as_loopback_node()
