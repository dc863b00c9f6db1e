"""Label draws, heads and the estimators. Needs no Ray."""
