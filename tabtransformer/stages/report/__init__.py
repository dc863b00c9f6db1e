"""The report stage: registered models in, results.json and report.html out."""
