"""Files on a disk or on S3, locks, and the version stamps of stored formats."""
