"""The command `select`: a backbone, the shards and the labels so far in, one round's file out."""
