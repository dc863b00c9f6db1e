"""Time and memory of the stages as tables grow. See docs/reference/performance.md."""
