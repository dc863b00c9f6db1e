"""The fine-tuning stage: a backbone and labels in, one registered model per budget out."""
