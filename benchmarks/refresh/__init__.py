"""A refreshed backbone against one that is pretrained afresh."""
