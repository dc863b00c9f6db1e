"""Running a network over many rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

BATCH_ROWS = 256  # small enough that a batch's attention weights stay in a CPU's cache
# BLAS rounds differently for a few odd rows. Padded to a multiple of this, a row gets the same
# score alone as among others.
ROW_MULTIPLE = 16
GPU_BATCH_CELLS = 1 << 17


@torch.inference_mode()
def in_batches(network: Callable[[Tensor], Tensor], ids: np.ndarray) -> np.ndarray:
    """Apply a network, already in eval mode, to (rows, columns) ids, on its own device."""
    weight = next(network.parameters(), None) if isinstance(network, nn.Module) else None
    device = torch.device("cpu") if weight is None else weight.device
    outputs, size = None, getattr(network, "batch_rows", BATCH_ROWS)
    if device.type != "cpu":
        size = max(ROW_MULTIPLE, GPU_BATCH_CELLS // ids.shape[1])
    for start in range(0, max(len(ids), 1), size):
        batch = ids[start : start + size]
        padded = np.pad(batch, ((0, -len(batch) % ROW_MULTIPLE), (0, 0)))
        output = network(torch.from_numpy(padded).to(device)).cpu().numpy()[: len(batch)]
        if outputs is None:
            outputs = np.empty((len(ids), output.shape[1]), dtype=output.dtype)
        outputs[start : start + size] = output
    assert outputs is not None
    return outputs
