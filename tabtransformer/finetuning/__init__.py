"""From a backbone and labeled rows to a model: the fit, the estimators, and choosing rows."""
