"""Ray's real autoscaler, with a node provider of Ray's that starts local processes."""

from typing import Any

from infra.stack import ray_internals

HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # as that provider knows it
HEAD_ENVIRONMENT = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_FAKE_CLUSTER": "1",
    "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
}
IDLE_SECONDS = 15
STAGES = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)


def config(node_types: dict[str, dict[str, int]], gcs_address: str) -> dict[str, Any]:
    types = {
        name: {"resources": own | {"object_store_memory": 1 << 29}, "max_workers": 1}
        for name, own in node_types.items()
    }
    types["ray.head.default"] = {"resources": {"CPU": 0}, "max_workers": 0}
    return {
        "cluster_name": "stack",
        "max_workers": len(node_types),
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "provider": {
            "type": "external",
            "module": f"{ray_internals.__name__}.local_node_provider",
            "gcs_address": gcs_address,
            "head_node_id": HEAD_ID,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {name: own | {"node_config": {}} for name, own in types.items()},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in STAGES},
    }
