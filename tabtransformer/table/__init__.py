"""Finding, reading, summarising and encoding tables. Needs no torch and no Ray."""
