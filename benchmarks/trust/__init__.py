"""`make trust`: whether intervals, verdicts, thresholds, explanations and warnings hold."""
