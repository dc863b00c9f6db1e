"""Teaching a network without the transformer to score unlabeled rows as a model does."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

from tabtransformer.backbone.ids import MISSING, UNSEEN
from tabtransformer.backbone.runtime import default_settings, in_batches, reproducible_sums
from tabtransformer.errors import UserError
from tabtransformer.heads.gp.basis import trends_of
from tabtransformer.heads.student import HIDDEN, Student
from tabtransformer.scoring.model import Model

MOST_ROWS, LEAST_ROWS, HELD_OUT_SHARE, MOST_HELD_OUT = 200_000, 200, 0.1, 10_000
# Altered copies show the student more rows, and the ids that no row has.
TAUGHT_ROWS, SWAP_RATE, BLANK_RATE = 60_000, 0.15, 0.01
STEPS, BATCH_ROWS, LEARNING_RATE = 1500, 512, 0.01
KNOTS = 24  # between which a number's vector is a straight line


@dataclass(frozen=True)
class Agreement:
    """On rows that the student never saw."""

    rows: int
    rank_correlation: float  # of the scores; over two classes, the mean
    mean_difference: float  # of the probabilities, or of the values
    same_class: float | None
    teacher_rate: float  # encoded rows a second
    student_rate: float


def _altered(
    ids: np.ndarray, count: int, model: Model, random: np.random.RandomState
) -> np.ndarray:
    rows, others = (ids[random.randint(len(ids), size=count)] for _ in range(2))
    draws = random.rand(*rows.shape)
    can_be_unseen = np.array([not trends_of(each) for each in model.vocabulary.features])
    is_used = np.array(
        [each.column in model.vocabulary.columns for each in model.vocabulary.features]
    )
    rows = np.where(draws < SWAP_RATE, others, rows)
    rows = np.where((draws < 2 * BLANK_RATE) & can_be_unseen & is_used, UNSEEN, rows)
    return np.where(draws < BLANK_RATE, MISSING, rows).astype(np.int32)


def _smoothing(model: Model) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each id, two knots and their weights. Neighbouring numbers learn together.

    The first tensor has, for each knot, its column.
    """
    lower, weights = [], []
    columns: list[int] = []
    for column, feature in enumerate(model.vocabulary.features):
        count = len(feature.id_counts)
        places = np.arange(count, dtype=float)
        if trends_of(feature) and count > KNOTS + 2:
            places[2:] = np.linspace(2, KNOTS + 1, count - 2)
        lower.append(len(columns) + places.astype(int))
        weights.append(places % 1)
        columns += [column] * (int(places[-1]) + 2)
    first, weight = (
        torch.tensor(np.concatenate(lower)),
        torch.tensor(np.concatenate(weights)).float(),
    )
    return (
        torch.tensor(columns),
        torch.stack([first, first + 1], 1),
        torch.stack([1 - weight, weight], 1),
    )


def _train(student: Student, model: Model, ids: Tensor, targets: Tensor, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    columns, knots, weights = _smoothing(model)
    vectors = torch.zeros(len(columns), student.table.shape[1])
    # Each column starts as a straight line, since noise between its knots would be slow to fade.
    slopes = torch.randn(ids.shape[1], HIDDEN, generator=generator) / math.sqrt(ids.shape[1])
    places = torch.arange(len(columns)) - torch.searchsorted(columns, columns)
    vectors[:, :HIDDEN] = slopes[columns] * (
        2 * places / columns.bincount()[columns] - 1
    ).unsqueeze(1)
    learned = [vectors.requires_grad_(), *student.mix.parameters(), *student.output.parameters()]
    optimizer = torch.optim.AdamW(learned, weight_decay=0.01, fused=True)
    for step in range(STEPS):
        rise = min(1, (step + 1) / (0.05 * STEPS))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * rise * (1 - step / STEPS)
        rows = torch.randint(len(ids), (BATCH_ROWS,), generator=generator)
        cells = ids[rows] + student.starts
        sums = nn.functional.embedding_bag(
            knots[cells].flatten(1),
            vectors,
            mode="sum",
            per_sample_weights=weights[cells].flatten(1),
        )
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(student.from_sums(sums), targets[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        student.table.copy_((vectors[knots] * weights.unsqueeze(2)).sum(dim=1))


@default_settings()
@reproducible_sums()
def distil(model: Model, ids: np.ndarray, seed: int = 0) -> tuple[Model, Agreement]:
    """`ids` are unlabeled rows, in random order."""
    if len(ids) < LEAST_ROWS:
        raise UserError(f"--fast needs at least {LEAST_ROWS} unlabeled rows, not {len(ids)}.")
    random = np.random.RandomState(seed)
    held_out, ids = np.split(ids[:MOST_ROWS], [min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(ids)))])
    copies = _altered(ids, max(TAUGHT_ROWS - len(ids), len(ids) // 5), model, random)
    ids = np.concatenate([ids, copies])
    outputs = torch.from_numpy(in_batches(model.network, ids))
    if model.link.classes:  # only the differences between logits count
        outputs = outputs - outputs.mean(dim=1, keepdim=True)
    mean, spread = outputs.mean(dim=0), outputs.std(dim=0).mean().clamp(min=1e-6)

    sizes = [len(feature.id_counts) for feature in model.vocabulary.features]
    student = Student(sizes, model.link.outputs, torch.Generator().manual_seed(seed))
    _train(student, model, torch.tensor(ids).long(), (outputs - mean) / spread, seed)
    with torch.no_grad():
        student.table[:, HIDDEN:] *= spread
        student.output.weight *= spread
        student.output.bias.mul_(spread).add_(mean)
    lineage = model.lineage | {"distilled_from": model.digest[:16]}
    fast = replace(model, network=student, uncertainty=None, lineage=lineage)
    return fast, _agreement(model, fast, held_out)


def _agreement(teacher: Model, student: Model, ids: np.ndarray) -> Agreement:
    scores, rates = [], []
    for model in (teacher, student):
        model.predict_encoded(ids[:1])
        began = time.perf_counter()
        scores.append(model.predict_encoded(ids))
        rates.append(len(ids) / (time.perf_counter() - began))
    theirs, ours = (each.reshape(len(ids), -1) for each in scores)
    pairs = zip(theirs.T, ours.T, strict=True)
    ranks = [spearmanr(*pair)[0] if min(map(np.ptp, pair)) else 1.0 for pair in pairs]
    same = (
        float(np.mean(teacher.decide(theirs) == student.decide(ours)))
        if teacher.link.classes
        else None
    )
    return Agreement(
        len(ids), float(np.mean(ranks)), float(np.abs(theirs - ours).mean()), same, *rates
    )
