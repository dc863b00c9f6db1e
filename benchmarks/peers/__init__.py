"""Our encoder against other packages', in one process. See docs/reference/performance.md."""
