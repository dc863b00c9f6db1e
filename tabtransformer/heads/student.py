"""The head of `export --fast`: a network with no transformer, which learns to copy a model."""

import math
from typing import Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from tabtransformer.backbone.encoder import Linear
from tabtransformer.backbone.ids import MISSING, UNSEEN
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.errors import UserError
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import (
    Bounds,
    Head,
    Link,
    Manifest,
    Pretrained,
    Training,
    Weights,
    id_sizes,
)

HIDDEN = 32
# Altered copies show the student more rows, and the ids that no row has.
TAUGHT_ROWS, SWAP_RATE, BLANK_RATE = 60_000, 0.15, 0.01
STEPS, BATCH_ROWS, LEARNING_RATE = 1500, 512, 0.01
KNOTS = 24  # between which a number's vector is a straight line


class Student(Head):
    """(rows, columns) ids -> (rows, outputs): the sum of a vector per cell, through a small MLP.

    The vector's last numbers go straight to the outputs.
    """

    name = "student"
    batch_rows = 4096
    starts: Tensor

    def __init__(self, vocabulary: Vocabulary, outputs: int, seed: int = 0) -> None:
        super().__init__()
        sizes, generator = id_sizes(vocabulary), Generator().manual_seed(seed)
        self.table = nn.Parameter(torch.zeros(sum(sizes), HIDDEN + outputs))
        self.mix = Linear(HIDDEN, HIDDEN, generator)
        self.output = Linear(HIDDEN, outputs, generator)
        self.register_buffer("starts", torch.tensor([0, *sizes[:-1]]).cumsum(0), persistent=False)

    @classmethod
    def fit(cls, backbone: Pretrained, training: Training) -> tuple[Self, Link]:
        raise UserError("The student head learns from a model, not labels. Use `export --fast`.")

    @classmethod
    def load(cls, manifest: Manifest, vocabulary: Vocabulary, weights: Weights) -> Self:
        student = cls(vocabulary, Link(**manifest["link"]).outputs)
        student.load_state_dict(weights)
        return student

    def pretrained(self) -> Pretrained:
        raise UserError("A model from `export --fast` has no encoders, and so no embeddings.")

    def intervals(self, link: Link) -> Bounds:
        raise UserError("A copy from `export --fast` has no intervals. Use the model itself.")

    def forward(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # ONNX would make a loop of `embedding_bag`
            return self.from_cell_inputs([nn.functional.embedding(ids + self.starts, self.table)])
        sums = nn.functional.embedding_bag(ids + self.starts, self.table, mode="sum")
        return self.from_sums(sums)

    def cell_inputs(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(self.table[ids + self.starts], torch.arange(ids.shape[1]))]

    def from_cell_inputs(self, inputs: list[Tensor]) -> Tensor:
        return self.from_sums(inputs[0].sum(dim=1))

    def from_sums(self, sums: Tensor) -> Tensor:
        hidden = sums[:, :HIDDEN].relu()
        return sums[:, HIDDEN:] + self.output(hidden + self.mix(hidden).relu())


def teach(teacher: Head, link: Link, vocabulary: Vocabulary, ids: np.ndarray, seed: int) -> Student:
    """Return a student that gives about the teacher's outputs for rows like these."""
    count = max(TAUGHT_ROWS - len(ids), len(ids) // 5)
    ids = np.concatenate([ids, _altered(ids, count, vocabulary, seed)])
    outputs = torch.from_numpy(in_batches(teacher, ids))
    if link.classes:  # only the differences between logits count
        outputs = outputs - outputs.mean(dim=1, keepdim=True)
    mean, spread = outputs.mean(dim=0), outputs.std(dim=0).mean().clamp(min=1e-6)
    student = Student(vocabulary, link.outputs, seed)
    _train(student, vocabulary, torch.tensor(ids).long(), (outputs - mean) / spread, seed)
    with torch.no_grad():
        student.table[:, HIDDEN:] *= spread
        student.output.weight *= spread
        student.output.bias.mul_(spread).add_(mean)
    return student


def _altered(ids: np.ndarray, count: int, vocabulary: Vocabulary, seed: int) -> np.ndarray:
    """Return random rows, with some cells from other rows, some missing and some unseen."""
    random, used = np.random.RandomState(seed), set(vocabulary.columns)
    rows, others = (ids[random.randint(len(ids), size=count)] for _ in range(2))
    draws = random.rand(*rows.shape)
    can_be_unseen = [f.column in used and not isinstance(f, Numeric) for f in vocabulary.features]
    rows = np.where(draws < SWAP_RATE, others, rows)
    rows = np.where((draws < 2 * BLANK_RATE) & can_be_unseen, UNSEEN, rows)
    return np.where(draws < BLANK_RATE, MISSING, rows).astype(np.int32)


def _knots(vocabulary: Vocabulary) -> tuple[Tensor, Tensor, Tensor]:
    """Lay out the knots: the learned vectors between which each id's vector is interpolated.

    A number's many ids share a few knots, so that neighbouring values learn together. Returns each
    knot's column, and for each id its two knots and their weights.
    """
    lower, fractions = [], []
    columns: list[int] = []
    for column, feature in enumerate(vocabulary.features):
        places = np.arange(len(feature.id_counts), dtype=float)
        if isinstance(feature, Numeric) and len(places) > KNOTS + 2:
            places[2:] = np.linspace(2, KNOTS + 1, len(places) - 2)
        lower.append(len(columns) + places.astype(int))
        fractions.append(places % 1)
        columns += [column] * (int(places[-1]) + 2)
    knots = torch.tensor(np.concatenate(lower)).unsqueeze(1) + torch.arange(2)
    fraction = torch.tensor(np.concatenate(fractions)).float()
    return torch.tensor(columns), knots, torch.stack([1 - fraction, fraction], 1)


def _train(
    student: Student, vocabulary: Vocabulary, ids: Tensor, targets: Tensor, seed: int
) -> None:
    generator = Generator().manual_seed(seed)
    columns, knots, weights = _knots(vocabulary)
    vectors = torch.zeros(len(columns), student.table.shape[1])
    # Each column starts as a straight line, since noise between its knots would be slow to fade.
    slopes = torch.randn(ids.shape[1], HIDDEN, generator=generator) / math.sqrt(ids.shape[1])
    places = torch.arange(len(columns)) - torch.searchsorted(columns, columns)
    along = 2 * places / columns.bincount()[columns] - 1
    vectors[:, :HIDDEN] = slopes[columns] * along.unsqueeze(1)
    learned = [vectors.requires_grad_(), *student.mix.parameters(), *student.output.parameters()]
    optimizer = torch.optim.AdamW(learned, weight_decay=0.01, fused=True)
    for step in range(STEPS):
        rise = min(1, (step + 1) / (0.05 * STEPS))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * rise * (1 - step / STEPS)
        rows = torch.randint(len(ids), (BATCH_ROWS,), generator=generator)
        cells = ids[rows] + student.starts
        own, shares = knots[cells].flatten(1), weights[cells].flatten(1)
        sums = nn.functional.embedding_bag(own, vectors, mode="sum", per_sample_weights=shares)
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(student.from_sums(sums), targets[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        student.table.copy_((vectors[knots] * weights.unsqueeze(2)).sum(dim=1))
