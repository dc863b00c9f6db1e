"""A backbone's output layers, read as the chance of a cell given the rest of its row."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone import objectives
from tabtransformer.backbone.encoder import TabTransformer
from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, ColumnSpec
from tabtransformer.backbone.runtime import batch_rows, padded
from tabtransformer.errors import UserError
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.heads.base import Pretrained, pop_prefixed


@dataclass(frozen=True, eq=False)
class Target:
    """A column whose cells MLM predicts. It predicts *classes*, each of one or more ids."""

    feature: Categorical | Numeric
    place: int  # among the features
    token: int
    tokens: list[int]  # all that are read from the column, such as a date's month
    classes: np.ndarray  # per id
    weight: np.ndarray  # (width, classes)
    bias: np.ndarray

    @cached_property
    def frequencies(self) -> np.ndarray:
        """Per class, its share of the unlabeled rows."""
        counts = np.bincount(self.classes, self.feature.id_counts) + 0.5
        return counts / counts.sum()

    @cached_property
    def shares(self) -> np.ndarray:
        """Per id, its share of its class."""
        counts = self.feature.id_counts + 1e-9
        return counts / np.bincount(self.classes, counts)[self.classes]

    def chances(self, hidden: np.ndarray, factor: float = 1) -> np.ndarray:
        """Return (cells, classes) chances from the encoder's output, given that none is empty."""
        offsets = factor * self.bias + np.log(self.frequencies)
        offsets[self.classes[MISSING]] = -np.inf
        # By torch, since numpy's threads would spin while the other batches need the cores.
        products = torch.from_numpy(hidden) @ torch.from_numpy(factor * self.weight).float()
        return (products + torch.from_numpy(offsets)).softmax(dim=1).numpy()


class Conditionals:
    """Runs a backbone's encoders, on their own device, for the columns that it can predict."""

    def __init__(self, backbone: Pretrained) -> None:
        self.backbone, encoders, vocabulary = backbone, backbone.encoders, backbone.vocabulary
        weights = pop_prefixed("mlm.", dict(backbone.objectives))
        if not weights:
            raise UserError(
                "This needs a backbone that was pretrained to restore cells. Give the backbone "
                "itself, not a fine-tuned model, and pretrain it with `recipe: default` and "
                "pretrain.objective `both` or `mlm`."
            )
        self.mlm = mlm = objectives.MaskedLanguageModelling(
            encoders.token_columns, encoders.settings, 0
        )
        mlm.load_state_dict(weights)
        heads = {token: [each.detach().numpy() for each in own] for token, own in mlm.heads()}
        self.places = encoders.token_at.cpu().numpy()
        features = [vocabulary.features[place] for place in self.places]
        derived = vocabulary.relations.outputs if vocabulary.relations else ()
        self.targets: dict[str, Target] = {}
        for token, feature in enumerate(features):
            name, spec = feature.column, encoders.token_columns[token]
            is_plain = type(feature) in (Categorical, Numeric, Datetime) and feature.name == name
            if is_plain and _has_values(spec) and name not in (*derived, *vocabulary.unused):
                assert isinstance(feature, Categorical | Numeric)
                classes = mlm.token_of.per_column()[token].numpy()
                weight, (bias,) = (each[:, : classes.max() + 1] for each in heads[token])
                tokens = [at for at, other in enumerate(features) if other.column == name]
                place = int(self.places[token])
                self.targets[name] = Target(feature, place, token, tokens, classes, weight, bias)
        own = {name: role for name, role in vocabulary.roles.items() if name not in derived}
        self.skipped = vocabulary.left_out | {
            name: "free text" if role == "text" else "the backbone has not learned its values"
            for name, role in own.items()
            if name not in self.targets
        }

    def restored(self, ids: np.ndarray, masked: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Return MLM's (cells, width) output for the wanted cells, row by row.

        All three arguments are (rows, tokens).
        """
        parts = [
            output.flatten(0, 1)[_places(wanted[rows]).to(output.device)].cpu().numpy()
            for rows, output in self._outputs("mlm", ids, masked)
        ]
        return np.concatenate(
            [np.zeros((0, self.backbone.encoders.settings.width), np.float32), *parts]
        )

    def chances(self, target: Target, ids: np.ndarray, masked: np.ndarray) -> np.ndarray:
        """Return each row's (rows, classes) chances for one column, which is masked too."""
        masked, wanted = masked.copy(), np.zeros_like(masked)
        masked[:, target.tokens] = wanted[:, target.token] = True
        return target.chances(self.restored(ids, masked, wanted))

    def replaced(self, ids: np.ndarray) -> np.ndarray | None:
        """Return by RTD, if any, how much each cell's row raises its log odds of a swap."""
        if "rtd.weight" not in (weights := self.backbone.objectives):
            return None
        found = np.zeros(ids.shape, np.float32)
        for rows, output in self._outputs("rtd", ids, None):
            weight, bias = (weights[f"rtd.{name}"].to(output.device) for name in ("weight", "bias"))
            found[rows] = ((output * weight).sum(dim=-1) + bias).cpu().numpy()
        return found

    @torch.inference_mode()
    def _outputs(
        self, objective: str, ids: np.ndarray, masked: np.ndarray | None
    ) -> Iterator[tuple[slice, Tensor]]:
        encoder = self.backbone.encoders.members[objective]
        assert isinstance(encoder, TabTransformer)
        device = encoder.embedding.table.device
        for start in range(0, len(ids), size := batch_rows(device, ids.shape[1])):
            batch = ids[rows := slice(start, start + size)]
            hidden = None if masked is None else padded(masked[rows], device)
            yield rows, encoder(padded(batch, device).long(), hidden)[: len(batch)]


def _places(wanted: np.ndarray) -> Tensor:
    return torch.from_numpy(np.flatnonzero(wanted))


def _has_values(spec: ColumnSpec) -> bool:
    return bool(spec.counts[FIRST_VALUE:].any())
