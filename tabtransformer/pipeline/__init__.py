"""A pipeline: its file, its stages, and what decides whether a stage is up to date."""
