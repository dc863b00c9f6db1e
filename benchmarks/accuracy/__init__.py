"""The accuracy benchmark. docs/accuracy.md has its protocol and its results."""
