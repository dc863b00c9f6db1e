"""Starting or joining Ray, and checking what it can give."""
