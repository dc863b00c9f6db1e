"""The supervised heads, and the classifier that puts one on the encoders."""

from torch import Tensor, nn

from tabtransformer.model.encoder import Encoders


def paper_head(width: int, classes: int) -> nn.Module:
    """(rows, width) -> (rows, classes), through hidden layers of 4 and 2 times the width."""
    return nn.Sequential(
        nn.Linear(width, 4 * width),
        nn.BatchNorm1d(4 * width),
        nn.SELU(),
        nn.Linear(4 * width, 2 * width),
        nn.BatchNorm1d(2 * width),
        nn.SELU(),
        nn.Linear(2 * width, classes),
    )


class Classifier(nn.Module):
    """(rows, columns) ids -> (rows, classes) logits."""

    def __init__(self, encoders: Encoders, head: str, classes: int) -> None:
        super().__init__()
        self.encoders = encoders
        self.head_kind = head
        build = paper_head if head == "mlp" else nn.Linear
        self.head = build(encoders.feature_width, classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoders.features(ids))
