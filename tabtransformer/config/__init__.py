"""A pipeline file: its keys, reading it, and the tables that it names."""
