"""Training the default head's prior network. docs/reference/method.md describes it."""
