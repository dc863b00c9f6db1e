"""Starting or joining Ray, checking what it can give, and submitting jobs to it."""
