"""The supervised heads, and the network that puts one on the encoders."""

from torch import Generator, Tensor, nn

from tabtransformer.errors import UserError
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.gp_head import GaussianProcessHead
from tabtransformer.model.seeded import Linear


def mlp(inputs: int, width: int, outputs: int, generator: Generator) -> nn.Sequential:
    """The paper's MLP: (rows, inputs) -> (rows, outputs), through 4 and 2 times the width."""
    return nn.Sequential(
        Linear(inputs, 4 * width, generator),
        nn.BatchNorm1d(4 * width),
        nn.SELU(),
        Linear(4 * width, 2 * width, generator),
        nn.BatchNorm1d(2 * width),
        nn.SELU(),
        Linear(2 * width, outputs, generator),
    )


def new_head(kind: str, encoders: Encoders, outputs: int, seed: int = 0) -> nn.Module:
    """Return an untrained head of a fixed shape."""
    width, generator = encoders.feature_width, Generator().manual_seed(seed)
    if kind == "linear":
        return Linear(width, outputs, generator)
    if kind == "mlp":
        return mlp(width, width, outputs, generator)
    raise UserError(f"There is no head {kind!r} in this release. Upgrade tabtransformer.")


class Network(nn.Module):
    """(rows, columns) ids -> (rows, classes) logits, or (rows, 1) standardised values."""

    def __init__(self, encoders: Encoders, head_kind: str, head: nn.Module) -> None:
        super().__init__()
        self.encoders = encoders
        self.head_kind = head_kind
        self.head = head

    @property
    def number_weight(self) -> float:
        """A token is `width` values of unit variance. An MLP on few labels would overlook less."""
        return self.encoders.settings.width**0.5 if self.head_kind == "mlp" else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.head, GaussianProcessHead):
            return self.head(self.encoders(ids), ids)
        return self.head(self.encoders.features(ids, self.number_weight))
