"""Related tables, which add columns to the main table: looked-up cells, and summaries of events."""
