"""The vocabulary stage: shards in, vocabulary.json out."""
