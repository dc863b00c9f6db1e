"""Where a table's rows come from: sources, readers and the schema. Needs no torch and no Ray."""
