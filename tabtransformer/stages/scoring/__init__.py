"""`predict` and `embed`: files of rows in, one file of scores out."""
