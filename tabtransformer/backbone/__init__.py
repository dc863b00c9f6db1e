"""The network, its objectives and the pretraining loop. Needs only torch, numpy and safetensors."""
