"""The stages of a pipeline: vocabulary, pretraining and fine-tuning."""
