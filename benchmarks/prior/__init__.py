"""Training the default head's prior network. docs/method.md describes it."""
