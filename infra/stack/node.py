"""`ray start`, for a worker node on loopback."""

from tabtransformer.cluster.ray_internals import run_command_line_as_loopback_node

if __name__ == "__main__":
    run_command_line_as_loopback_node()
