"""The `benchmark` command: speed and memory on this machine. See docs/performance.md."""
