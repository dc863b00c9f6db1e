"""torch's fused AdamW, on the one flat tensor that holds the parameters."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTUM, SQUARES_DECAY, EPSILON = 0.9, 0.999, 1e-8


class AdamW:
    """Takes the steps of `torch.optim.AdamW`, which would spend two seconds importing a compiler.

    A `GradScaler` sets `grad_scale` and `found_inf` around a step, so the host reads no flag.
    """

    _step_supports_amp_scaling = True

    def __init__(self, flat: Tensor, weight_decay: float) -> None:
        self.flat, self.weight_decay, self.rate = flat, weight_decay, 0.0
        self.param_groups = [{"params": [flat]}]  # where a scaler looks for overflows
        self.moments = {name: torch.zeros_like(flat) for name in ("exp_avg", "exp_avg_sq")}
        self.steps = torch.zeros((), dtype=torch.float32, device=flat.device)

    @torch.no_grad()
    def step(self) -> None:
        assert self.flat.grad is not None
        adamw(
            params=[self.flat],
            grads=[self.flat.grad],
            exp_avgs=[self.moments["exp_avg"]],
            exp_avg_sqs=[self.moments["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[self.steps],
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=MOMENTUM,
            beta2=SQUARES_DECAY,
            lr=self.rate,
            weight_decay=self.weight_decay,
            eps=EPSILON,
            maximize=False,
        )
