"""The pretraining stage: shards and a vocabulary in, a registered backbone out."""
