"""A fitted Gaussian process in the form that a model stores: its mean, and its uncertainty."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial, reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from tabtransformer.backbone import kernel
from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.runtime import in_batches


class FittedProcess(nn.Module):
    """The process's mean: (rows, width) embeddings and (rows, columns) ids -> (rows, outputs).

    The sum of a linear function of the embeddings, a value per id of each column, and the row's
    similarity to each anchor under each sample of rates. With `has_probits`, as for two classes,
    that sum is a probit, and the output is the log of its probability. `sizes` has each column's
    number of ids.

    Two classes may also have sampled sets of rules. They add the log odds that some rule causes
    its class, times `rule_weight`.
    """

    PER_OUTPUT = "weight", "bias", "per_id", "coefficients"  # the outputs are linear in these

    weight: Tensor  # (width, outputs)
    bias: Tensor  # (outputs,)
    per_id: Tensor  # (ids of all columns, outputs)
    conditions: Tensor  # (conditions, 3)
    anchors: Tensor  # (anchors, conditions), true where a labeled row meets a condition
    rates: Tensor  # (samples, conditions)
    coefficients: Tensor  # (samples, anchors, outputs)
    rules: Tensor  # (rules, literals), places among the `literals_of` a row
    rule_escapes: Tensor  # (rules, sets): the log chance that a rule holds and causes nothing
    rule_weight: Tensor  # (outputs,)
    starts: Tensor

    def __init__(self, sizes: Sequence[int], has_probits: bool, **tensors: Tensor) -> None:
        super().__init__()
        self.has_probits, self.has_rules = has_probits, "rules" in tensors
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous())
        self.register_buffer("starts", torch.tensor([0, *sizes[:-1]]).cumsum(0), persistent=False)
        self.needs_embeddings = bool(self.weight.any())

    def forward(self, embeddings: Tensor | None, ids: Tensor) -> Tensor:
        return self.outputs(self.latent(embeddings, ids))

    def latent(self, embeddings: Tensor | None, ids: Tensor) -> Tensor:
        """Return the process's (rows, outputs) mean: probits, logits or standardised values.

        Unless it `needs_embeddings`, they may be None.
        """
        if torch.compiler.is_compiling() or not ids.is_cpu or not self._compiled:
            return self.latent_of(embeddings, self.id_values(ids), holds(self.conditions, ids))
        by_id = nn.functional.embedding_bag(ids + self.starts, self.per_id, mode="sum")
        latent = self._linear(embeddings) + by_id + self._compiled(ids)
        return latent + self._by_rules(holds(self.conditions, ids)) if self.has_rules else latent

    def _linear(self, embeddings: Tensor | None) -> Tensor:
        return self.bias if embeddings is None else embeddings @ self.weight + self.bias

    @cached_property
    def _compiled(self) -> "Similarities | None":
        if not (library := kernel.library(torch.float32)) or not len(self.conditions):
            return None
        edges = [*self.starts.tolist(), len(self.per_id)]
        return Similarities(
            library, edges, self.conditions, self.anchors, self.rates, self.coefficients
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled form, which suits only this process."""
        return {name: own for name, own in super().__getstate__().items() if name != "_compiled"}

    def id_values(self, ids: Tensor) -> Tensor:
        """Return what each cell's id adds to each output: (rows, columns, outputs)."""
        return self.per_id[ids + self.starts]

    def latent_of(self, embeddings: Tensor | None, id_values: Tensor, met: Tensor) -> Tensor:
        """Return what `latent` does, from inputs that can be differentiated by."""
        latent = self._linear(embeddings) + id_values.sum(dim=1)
        anchors = self.anchors.float()
        for rates, coefficients in zip(self.rates, self.coefficients, strict=True):
            latent = latent + similarity(met, anchors, rates) @ coefficients
        return latent + self._by_rules(met) if self.has_rules else latent

    def _by_rules(self, met: Tensor) -> Tensor:
        truths = literals_of(met).T.contiguous()
        hits = reduce(torch.mul, (truths.index_select(0, each) for each in self.rules.unbind(1)))
        escapes = (hits.T @ self.rule_escapes).exp().mean(dim=1, keepdim=True)
        return ((1 - escapes) / escapes).log() * self.rule_weight

    def outputs(self, latent: Tensor) -> Tensor:
        return torch.special.log_ndtr(latent) if self.has_probits else latent


def holds(conditions: Tensor, ids: Tensor) -> Tensor:
    """Return (rows, conditions) ones where a row meets one: a column, a lowest and a highest id."""
    cells = ids.index_select(1, conditions[:, 0])
    return ((cells >= conditions[:, 1]) & (cells <= conditions[:, 2])).float()


def literals_of(met: Tensor) -> Tensor:
    """Return what rules are made of: each condition, each one's opposite, and a constant truth."""
    return torch.cat([met, 1 - met, torch.ones_like(met[:, :1])], dim=1)


def similarity(rows: Tensor, anchors: Tensor, rates: Tensor) -> Tensor:
    """Return exp(-sum of the rates of the conditions on which two rows differ).

    (..., conditions) rates give (..., rows, anchors).
    """
    own = (rates @ rows.T).unsqueeze(-1) + (rates @ anchors.T).unsqueeze(-2)
    return ((rows * (2 * rates).unsqueeze(-2)) @ anchors.T - own).exp()


def by_token(encoders: Encoders, embeddings: Tensor) -> Tensor:
    """Regroup embeddings as (rows, tokens, size): each token's from all encoders, end to end."""
    shape = len(encoders.members), len(encoders.token_at), encoders.settings.width
    return embeddings.unflatten(1, shape).transpose(1, 2).flatten(2)


class Similarities:
    """The similarity term of a `FittedProcess`, in C: (rows, columns) ids -> (rows, outputs).

    A column's ids fall into a few cases that meet the same conditions. So an exponent is a sum of
    one entry per column, and not of one per condition.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        edges: Sequence[int],
        conditions: Tensor,
        anchors: Tensor,
        rates: Tensor,
        coefficients: Tensor,
    ) -> None:
        """Tabulate the exponents. `edges` has where each column's ids start, and the last end."""
        self.library, self.columns = library, conditions[:, 0].unique()
        self.starts = torch.tensor(edges)[self.columns]
        self.case_of, tables, count = torch.zeros(edges[-1], dtype=torch.long), [], 0
        for column in self.columns.tolist():
            own, ids = conditions[:, 0] == column, torch.arange(edges[column + 1] - edges[column])
            lows, highs = conditions[own, 1], conditions[own, 2]
            # What is met changes only where a condition begins or ends.
            firsts = torch.cat([ids[:1], lows, highs + 1]).unique().unsqueeze(1)
            met, cases = ((firsts >= lows) & (firsts <= highs)).unique(dim=0, return_inverse=True)
            runs = torch.searchsorted(firsts[:, 0], ids, right=True) - 1
            self.case_of[edges[column] : edges[column + 1]] = count + cases[runs]
            differs = (met.unsqueeze(1) != anchors[:, own]).float()
            exponents = torch.einsum("kac,sc->ksa", differs, rates[:, own]) / -math.log(2)
            tables.append(self._in_blocks(exponents.flatten(1)))
            count += len(met)
        self.tables = torch.cat(tables, dim=1).contiguous()
        self.coefficients = self._in_blocks(coefficients.flatten(0, 1).T).contiguous()

    def _in_blocks(self, by_pair: Tensor) -> Tensor:
        """Pad (n, pairs) values and cut them into the C code's blocks: (blocks, n, size)."""
        size = self.library.block_floats()
        padded = nn.functional.pad(by_pair, (0, -by_pair.shape[1] % size))
        return padded.unflatten(1, (-1, size)).transpose(0, 1)

    def __call__(self, ids: Tensor) -> Tensor:
        cases = self.case_of.take(ids.index_select(1, self.columns) + self.starts).contiguous()
        (blocks, size, _), outputs = self.tables.shape, self.coefficients.shape[1]
        sums, calls = torch.zeros(len(ids), outputs, self.library.lanes()), []
        for rows, own in zip(
            *(each.chunk(kernel.thread_count()) for each in (cases, sums)), strict=True
        ):
            pointers = (each.data_ptr() for each in (rows, self.tables, self.coefficients, own))
            numbers = len(rows), len(self.columns), blocks, size, outputs, *pointers
            calls.append(partial(self.library.add_similarities, *map(ctypes.c_ssize_t, numbers)))
        kernel.run_all(calls, (self, cases, sums))
        return sums.sum(dim=2)


@dataclass(frozen=True)
class Design:
    """Some rows as the process takes them: their features, and the conditions that they meet."""

    features: Tensor  # (rows, features), term by term
    met: Tensor  # (rows, conditions)

    def __getitem__(self, rows: Tensor) -> "Design":
        return Design(self.features[rows], self.met[rows])


@dataclass(frozen=True)
class FeatureMap:
    """Turns rows into a `Design`: directions of their embeddings, then trends, then steps."""

    # Models store these fields by their names.
    token_mean: Tensor  # (tokens, size)
    projection: Tensor  # (tokens, size, directions)
    trend_at: Tensor  # (trends,), each one's column
    trend_starts: Tensor  # (trends,), where its values per id begin
    trend_values: Tensor
    ranges: Tensor  # (steps, 3): a column, its lowest id and its highest
    chances: Tensor  # (steps,)
    step_scales: Tensor  # (steps,)
    is_condition: Tensor  # (steps,)

    def __call__(self, tokens: Tensor, ids: Tensor) -> Design:
        met = holds(self.ranges, ids)
        parts = [
            torch.einsum("rts,tsk->rtk", tokens - self.token_mean, self.projection).flatten(1),
            self.trend_values[ids.index_select(1, self.trend_at) + self.trend_starts],
            (met - self.chances) * self.step_scales,
        ]
        return Design(torch.cat(parts, dim=1), met[:, self.is_condition])


@dataclass(frozen=True)
class Uncertainty:
    """What a model stores for intervals: the prior and the labeled rows' ids.

    The posterior's covariance is computed from them when needed, since it is far larger.
    """

    features: FeatureMap
    labeled: Tensor  # (rows, columns)
    label_noise: Tensor  # (outputs, rows), the variances with which they observe the function
    variances: Tensor  # (outputs, features)
    bias: Tensor  # (outputs,)
    interactions: Tensor  # (outputs, similarities)
    rates: Tensor  # (similarities, conditions)
    noise: Tensor  # (outputs,), of a regression's new label; 0 for classes
    factor: Tensor  # (outputs,), on the whole variance
    stretch: Tensor  # (outputs,): the head's probit times this is the function's mean
    # (ids of all columns,): what each adds to the log of an interval's width, if noise is uneven
    log_widths: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        own = {n: t for n, t in (vars(self.features) | vars(self)).items() if isinstance(t, Tensor)}
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in own.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        own = dict(tensors)
        return cls(FeatureMap(*(own.pop(each.name) for each in fields(FeatureMap))), **own)

    def _covariance(self, output: int, rows: Design, others: Design) -> Tensor:
        similar = similarity(rows.met, others.met, self.rates)
        linear = rows.features * self.variances[output] @ others.features.T + self.bias[output]
        return linear + torch.einsum("s,sro->ro", self.interactions[output], similar)

    def deviation(self, output: int, variance: Tensor, noise_scale: Tensor | float) -> Tensor:
        """Return rows' standard deviations, from their `variance` and a factor on their noise."""
        variance = variance + self.noise[output] * noise_scale**2
        return (self.factor[output] * variance).sqrt().float()

    @torch.no_grad()
    def variance(self, encoders: Encoders, output: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function from embeddings and ids to the (rows,) variances of one output."""
        embedded = torch.from_numpy(in_batches(encoders, self.labeled.numpy()))
        labeled = self.features(by_token(encoders, embedded), self.labeled)
        covariance = self._covariance(output, labeled, labeled) + self.label_noise[output].diag()
        root = torch.linalg.cholesky(covariance.double())
        constant = self.bias[output] + self.interactions[output].sum()

        def at(embeddings: Tensor, ids: Tensor) -> Tensor:
            rows = self.features(by_token(encoders, embeddings), ids)
            cross = self._covariance(output, labeled, rows).double()
            explained = torch.linalg.solve_triangular(root, cross, upper=False).square().sum(dim=0)
            prior = rows.features.square() @ self.variances[output] + constant
            return (prior - explained).clamp(min=0)

        return at
