"""The prior over functions, which a small network adapts to the labels in a few rounds.

`make prior` trains its weights on many tasks. It sees statistics of the terms, and no row.
"""

import hashlib
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from tabtransformer.backbone.encoder import Linear
from tabtransformer.heads.gp.basis import CONDITIONS, DETAILS, SIGNED, Basis, Kind, Source
from tabtransformer.heads.gp.leaning import LEANINGS, Leaning
from tabtransformer.heads.gp.process import Design, similarity

WEIGHTS = Path(__file__).with_name("prior.safetensors")
ROUNDS = 5
STATE, HIDDEN = 24, 48
TERM_STATISTICS, TASK_STATISTICS = 16, 18
# Where the rounds start. There are two similarities: a broad one and a narrow one.
BIAS_VARIANCE, INTERACTIONS, NOISE = 2.0, 0.15, 0.2
RATE_FACTORS = (0.5, 1.5)
HINT_MEAN, HINT_VARIANCE = 0.7, 0.5
MANY_HINTS = 8  # more than these share their weight
LEAST_NOISE, MOST_VARIANCE = 1e-3, 30.0


@dataclass(frozen=True)
class Prior:
    """A Gaussian process per output: a weighted sum of the features, plus similarities."""

    means: Tensor  # (outputs, features), of the weights
    variances: Tensor  # (outputs, features)
    rates: Tensor  # (outputs or 1, similarities, conditions)
    interactions: Tensor  # (outputs, similarities), their variances
    bias: Tensor  # (outputs,), its variance
    noise: Tensor  # (outputs,), of a regression's standardised label
    confidence: Tensor  # (outputs,), a factor on the probit, or on a regression's precision

    def of(self, output: int) -> "Prior":
        """Return the prior of one output."""
        own = (getattr(self, field.name) for field in fields(self))
        return Prior(*(each[min(output, len(each) - 1)].unsqueeze(0) for each in own))

    def mean(self, rows: Design) -> Tensor:
        return self.means @ rows.features.T

    def similarities(self, rows: Design, others: Design) -> Tensor:
        """Return (outputs, similarities, rows, others) covariances."""
        return self.interactions[..., None, None] * similarity(rows.met, others.met, self.rates)

    def linear(self, rows: Design, others: Design) -> Tensor:
        """Return the (outputs, rows, others) covariance of all but the similarities."""
        weighted = rows.features * self.variances.unsqueeze(1)
        return weighted @ others.features.T + self.bias.view(-1, 1, 1)

    def covariance(self, rows: Design, others: Design) -> Tensor:
        return self.linear(rows, others) + self.similarities(rows, others).sum(dim=1)

    def variance(self, rows: Design) -> Tensor:
        """Return the (outputs, rows) diagonal of the covariance."""
        constant = self.bias + self.interactions.sum(dim=1)
        return self.variances @ rows.features.square().T + constant.unsqueeze(1)


@dataclass(frozen=True)
class State:
    """What the network keeps between rounds."""

    leaning: Leaning
    described: Tensor  # (outputs or 1, terms, HIDDEN), all that is known without labels
    terms: Tensor  # (outputs, terms, STATE)
    task: Tensor  # (outputs, STATE)


class PriorNetwork(nn.Module):
    """The network that sets a prior's variances and rates, from statistics of the labels.

    Each term has a state, which each round updates from its column's other terms and from the task.
    All terms share the weights, so any table fits, and the order of its columns does not matter.
    """

    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.describe = Linear(len(Kind) * (1 + DETAILS) + 1 + len(Source), HIDDEN, generator)
        self.lean = nn.Parameter(torch.zeros(LEANINGS, HIDDEN))
        self.observe = Linear(TERM_STATISTICS + STATE, HIDDEN, generator)
        self.observe_task = Linear(TASK_STATISTICS, HIDDEN, generator)
        self.summarise = Linear(HIDDEN, STATE, generator)
        self.update_task = Linear(TASK_STATISTICS + 2 * STATE, HIDDEN, generator)
        self.task_state = Linear(HIDDEN, STATE, generator)
        self.from_column = Linear(2 * STATE, HIDDEN, generator)
        self.to_terms = Linear(HIDDEN, HIDDEN, generator)
        self.mix = Linear(HIDDEN, HIDDEN, generator)
        self.term_state = Linear(HIDDEN, STATE, generator)
        self.term_outputs = nn.Parameter(torch.zeros(STATE, 2 + len(RATE_FACTORS)))
        self.hint_outputs = nn.Parameter(torch.zeros(STATE, 2))
        self.task_outputs = nn.Parameter(torch.zeros(STATE, 3 + len(RATE_FACTORS)))

    def start(self, basis: Basis, leaning: Leaning) -> State:
        """Return the state before any label is seen."""
        terms = basis.terms
        kinds = nn.functional.one_hot(terms.kinds, len(Kind)).float()
        details = nn.functional.pad(terms.details, (1, 0), value=1.0)
        share = (terms.variances * basis.width).log().unsqueeze(1) / 4 + 1
        sources = nn.functional.one_hot(basis.sources, len(Source)).float()
        sources[:, Source.OWN] = basis.are_directions
        inputs = [(kinds.unsqueeze(2) * details.unsqueeze(1)).flatten(1), share, sources]
        described = self.describe(torch.cat(inputs, dim=1)).unsqueeze(0)
        if basis.hints:
            described = described + leaning.of_terms @ self.lean
        outputs = len(leaning.signs)
        blank = torch.zeros(outputs, len(kinds), STATE)
        return State(leaning, described, blank, torch.zeros(outputs, STATE))

    def forward(self, basis: Basis, state: State, of_terms: Tensor, of_task: Tensor) -> State:
        """Update the state from (outputs, terms, TERM_STATISTICS), (outputs, TASK_STATISTICS)."""
        columns, act = basis.terms.columns, nn.functional.silu
        hidden = self.observe(torch.cat([of_terms, state.terms], dim=2)) + state.described
        hidden = act(hidden + self.observe_task(of_task).unsqueeze(1))
        # The log of a mean of exponentials lies between the mean and the maximum.
        is_used = state.leaning.is_used.unsqueeze(2)
        exponentials = (6 * (self.summarise(hidden) / 3).tanh()).exp() * is_used
        empty = hidden.new_zeros(len(hidden), int(columns.max()) + 1, STATE)
        counts = empty[..., :1].index_add(1, columns, is_used)
        by_column = empty.index_add(1, columns, exponentials) / counts
        overall = by_column.mean(dim=1).log() / 2
        task = act(self.update_task(torch.cat([of_task, overall, state.task], dim=1)))
        column = by_column.log() / 2
        column = self.from_column(torch.cat([column, column - overall.unsqueeze(1)], dim=2))
        column = act(column + self.to_terms(task).unsqueeze(1))
        change = self.term_state(act(self.mix(hidden) + column.index_select(1, columns)))
        return replace(state, terms=state.terms + change, task=state.task + self.task_state(task))

    def prior(self, basis: Basis, state: State) -> Prior:
        """Return the prior that a state stands for."""
        terms = basis.terms
        own = 10 * (state.terms @ self.term_outputs / 10).tanh()
        task = 6 * (state.task @ self.task_outputs / 12).tanh()
        factors = 1 / ((-own[..., 0]).exp() + terms.variances / MOST_VARIANCE)
        means = (own[..., 1] / 10).tanh() * factors.sqrt() * terms.are(SIGNED)
        if basis.hints:
            hinted, leaning = terms.are([Kind.HINT]), state.leaning
            of_hints = 4 * (state.terms[:, hinted] @ self.hint_outputs / 4).tanh()
            shared = (leaning.counts / MANY_HINTS).clamp(min=1).rsqrt() * leaning.directions
            places = hinted.nonzero()[:, 0]
            means = means.index_copy(1, places, shared * (HINT_MEAN + of_hints[..., 0]))
            variances = shared.square() * HINT_VARIANCE * of_hints[..., 1].exp() + 1e-8
            factors = factors.index_copy(1, places, variances)
        rates = own[:, terms.are(CONDITIONS), 2:].mT.exp() * basis.rates
        rates = rates * torch.tensor(RATE_FACTORS).unsqueeze(1)
        return Prior(
            means=terms.spread(means),
            variances=terms.spread(factors),
            rates=rates / (1 + rates / 4),
            interactions=INTERACTIONS * task[:, 3:].exp(),
            bias=BIAS_VARIANCE * (task[:, 0] / 2).exp(),
            noise=LEAST_NOISE + NOISE * task[:, 1].exp(),
            confidence=(task[:, 2] / 3).exp(),
        )


def first_prior(basis: Basis, leaning: Leaning) -> Prior:
    """Return the prior before any label is seen."""
    network = trained_network()
    return network.prior(basis, network.start(basis, leaning))


def weights_digest() -> str:
    return hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()[:16]


@cache
def trained_network() -> PriorNetwork:
    network = PriorNetwork()
    network.load_state_dict(safetensors.torch.load_file(WEIGHTS))
    return network.requires_grad_(False)
