"""What `submit` and `schedule` check first, as a short job on the cluster itself."""
