"""Finding a table's files, and reading their rows."""
