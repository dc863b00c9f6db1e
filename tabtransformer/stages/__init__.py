"""The stages of a pipeline, a folder each. What a stage does on Ray is in its `on_ray`."""
