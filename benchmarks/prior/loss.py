"""How well a prior network serves some tasks."""

import torch
from torch import Tensor

from benchmarks.prior.tasks import Tasks
from tabtransformer.heads.gp.posterior import adapt
from tabtransformer.heads.gp.prior import PriorNetwork


def losses(network: PriorNetwork, tasks: Tasks) -> Tensor:
    """Return one loss per task, on its query rows."""
    posterior = adapt(
        network, tasks.basis, tasks.labeled, tasks.targets, tasks.signs, tasks.directions
    )
    mean, variance = posterior.at(tasks.query, tasks.labeled)
    if not tasks.signs:
        errors, prior = (tasks.answers - mean).square(), posterior.prior
        spread = (variance + prior.noise.unsqueeze(1)) / prior.confidence.unsqueeze(1)
        surprise = spread.log() + 11 * (errors / spread / 10).log1p()  # Student's t
        return 0.3 * (errors.mean(dim=1) + 0.01).log() + 0.1 * surprise.mean(dim=1)
    probit = mean * posterior.probit_scale().unsqueeze(1)
    yes, no = (1 + tasks.answers) / 2, (1 - tasks.answers) / 2
    log_loss = -(yes * torch.special.log_ndtr(probit) + no * torch.special.log_ndtr(-probit))
    rate = yes.mean(dim=1)
    entropy = -(rate * rate.log() + (1 - rate) * (1 - rate).log())
    # A smooth 1 - AUC. It counts as much where the labels explain little.
    ranked = (probit - probit.mean(dim=1, keepdim=True)) / (probit.std(dim=1, keepdim=True) + 1e-3)
    swapped = (5 * (ranked.unsqueeze(1) - ranked.unsqueeze(2))).sigmoid()
    disorder = torch.einsum("tp,tpn,tn->t", yes, swapped, no) / (yes.sum(dim=1) * no.sum(dim=1))
    return 0.7 * log_loss.mean(dim=1) / entropy + 1.5 * disorder
