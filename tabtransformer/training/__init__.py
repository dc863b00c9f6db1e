"""The step, the loops and checkpoints. Needs only torch, numpy and safetensors."""
