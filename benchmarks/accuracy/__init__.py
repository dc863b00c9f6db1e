"""The accuracy benchmark. docs/reference/accuracy.md has its protocol and its results."""
