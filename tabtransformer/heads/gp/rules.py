"""A rival of the process, for two classes: a few rules, each of which may cause one of the classes.

A rule joins a few literals: the basis's conditions, or their opposites. Where it holds, it causes
the class with a chance of its own. The first rule always holds, and stands for all other causes.
Seeded Gibbs chains sample sets of rules, and their mean is blended with the process.

As in the process, a row is one label at most, and only the chances take its weight in full.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tabtransformer.heads.base import Weights
from tabtransformer.heads.gp.multiclass import LOGITS_PER_PROBIT
from tabtransformer.heads.gp.posterior import orientation, probit_slopes
from tabtransformer.heads.gp.process import FittedProcess, holds, literals_of
from tabtransformer.labels.target import Examples

LEAST_LABELED, MOST_LABELED = 80, 4000  # fewer rows cannot tell rules from luck
RULES, LITERALS = 5, 3
# The prior: the chances that a rule may have, their shares, and the share of absent literals.
CHANCES, CHANCE_SHARES, NO_LITERAL = (0.0, 0.25, 0.65, 0.97), (0.3, 0.14, 0.17, 0.39), 0.2
CHAINS, FIRST_SWEEPS, TRIAL_SWEEPS, SWEEPS = 16, 3, 1, 10
CHANCE_STEPS, MADE_UP_ROWS = 2, 0.5
# The process's prior was adapted to the very rows that are then left out. So this much of a label's
# pull on its own row is taken off again.
LEAK = 1.0
# The log prior of the rules' share in the blend falls at this slope, times the root of the labels.
DOUBT = 1.6
# With a lesser share after the trial's sweeps, or after all, the rules are dropped.
TRIAL_SHARE, LEAST_SHARE, MOST_SHARE = 0.16, 0.4, 0.85


def with_rules(tensors: Weights, train: Examples, left_out: Tensor, variances: Tensor) -> Weights:
    """Blend rules into the tensors of a process of one probit, if left-out rows favour that.

    Args:
        left_out: The process's (rows,) probits, each without that row's label.
        variances: Their variances, at the first rows: those that the prior was adapted to.
    """
    conditions, part = tensors["conditions"], train.take(slice(MOST_LABELED))
    if len(part.ids) < LEAST_LABELED or not len(conditions):
        return tensors
    chains = _Chains(conditions, part)
    leaks = torch.zeros(len(part.ids))
    leaks[: len(variances)] = LEAK * variances / (1 + variances) * len(variances) / len(left_out)
    process = torch.tensor(2 * part.labels - 1) * left_out[: len(leaks)]
    process -= leaks * probit_slopes(torch.ones_like(process), process)[0]
    found: list[_Samples] = []
    for sweeps, least in ((TRIAL_SWEEPS, TRIAL_SHARE), (SWEEPS, LEAST_SHARE)):
        found += [chains.sweep() for _ in range(sweeps)]
        samples = _Samples(*map(torch.cat, zip(*found, strict=True)))
        rules = samples.left_out(chains.evidence)
        if (share := _share(process, rules, chains.weights)) < least:
            return tensors
    scaled = {name: (1 - share) * tensors[name] for name in FittedProcess.PER_OUTPUT}
    return tensors | scaled | samples.tensors(share if chains.caused else -share)


def _share(process: Tensor, rules: Tensor, weights: Tensor) -> float:
    """Return the rules' expected share, from left-out probits of each row's own class."""
    shares = torch.linspace(0, MOST_SHARE, 18)
    fits = torch.special.log_ndtr(torch.lerp(process, rules, shares.unsqueeze(1))) @ weights
    count = weights.clamp(max=1).sum()
    log_odds = fits * count / len(weights) - DOUBT * count.sqrt() * shares
    return float(log_odds.softmax(dim=0) @ shares)


class _Samples(NamedTuple):
    """Some sets of rules."""

    literals: Tensor  # (samples, rules, LITERALS)
    chances: Tensor  # (samples, rules)
    likelihoods: Tensor  # (samples, rows), of each row's label

    def left_out(self, evidence: Tensor) -> Tensor:
        """Return the probit of each row's own class without its label, by importance sampling."""
        importance = self.likelihoods**-evidence
        own = (importance * self.likelihoods).sum(dim=0) / importance.sum(dim=0)
        return own.logit(eps=1e-6) / LOGITS_PER_PROBIT

    def tensors(self, factor: float) -> Weights:
        """Return a `FittedProcess`'s tensors for the probit of the caused class, times `factor`."""
        is_used = self.chances > 0
        rules, places = self.literals[is_used].sort().values.unique(dim=0, return_inverse=True)
        escapes = torch.zeros(len(rules), len(self.chances))
        at, logs = (places, is_used.nonzero()[:, 0]), (-self.chances[is_used]).log1p()
        return {
            "rules": rules,
            "rule_escapes": escapes.index_put(at, logs, accumulate=True),
            "rule_weight": torch.tensor([factor / LOGITS_PER_PROBIT]),
        }


class _Chains:
    """Gibbs chains, side by side. They start on both classes, and go on with the likelier one."""

    def __init__(self, conditions: Tensor, rows: Examples) -> None:
        self.met, columns = holds(conditions, torch.tensor(rows.ids)), conditions[:, 0]
        self.truths = literals_of(self.met).T.contiguous()  # (literals, rows)
        self.weights = torch.tensor(rows.relative_weights).float()
        self.evidence = self.weights.clamp(max=1)
        # Each column is as likely as any other, however many conditions it has.
        each = (1 - NO_LITERAL) / (2 * len(columns.unique()) * columns.bincount()[columns])
        self.prior = torch.cat([each, each, torch.tensor([NO_LITERAL])])
        self.absent, self.generator = len(self.prior) - 1, torch.Generator().manual_seed(0)

        labels = torch.tensor(rows.labels)
        rarer = int(orientation(2.0 * labels.unsqueeze(0) - 1) > 0)
        classes = (rarer + torch.arange(CHAINS)) % 2  # so that their names do not matter
        self.is_caused = (labels == classes.unsqueeze(1)).float()  # (chains, rows)
        self.literals = torch.full((CHAINS, 1 + RULES, LITERALS), self.absent)
        self.hits = torch.ones(CHAINS, 1 + RULES, len(labels))
        self.chances = torch.zeros(CHAINS, 1 + RULES)
        self.chances[:, 0] = self.is_caused.mean(dim=1).clamp(min=0.01) / 2
        for _ in range(FIRST_SWEEPS):
            self._move()
        fits = self._likelihoods(self._escapes(self.chances)).log() @ self.evidence
        fits += (self.prior.log()[self.literals].sum(dim=2) * (self.chances > 0)).sum(dim=1)
        better = int(fits.view(-1, 2).amax(dim=0).argmax())
        self.caused, kept = int(classes[better]), torch.arange(CHAINS) // 2 * 2 + better
        self.is_caused, self.literals = self.is_caused[kept], self.literals[kept]
        self.hits, self.chances = self.hits[kept], self.chances[kept]

    def sweep(self) -> _Samples:
        """Move on, and return each chain's rules, with the chances that suit them best."""
        self._move()
        chances = self.chances
        for _ in range(CHANCE_STEPS):
            chances = self._better(chances, self.weights)
        return _Samples(self.literals.clone(), chances, self._likelihoods(self._escapes(chances)))

    def _escapes(self, chances: Tensor) -> Tensor:
        """Return the (chains, rows) probabilities that no rule causes the class."""
        return ((-chances).log1p().unsqueeze(1) @ self.hits)[:, 0].exp()

    def _likelihoods(self, escapes: Tensor) -> Tensor:
        """Return the labels' probabilities, in the (..., chains, rows) shape of `escapes`."""
        return self.is_caused + (1 - 2 * self.is_caused) * escapes

    def _better(self, chances: Tensor, weights: Tensor) -> Tensor:
        """Take a step of expectation maximisation. A rule that is out of use stays so."""
        blame = self.is_caused * weights / (1 - self._escapes(chances))
        caused = chances * (self.hits @ blame.unsqueeze(2))[..., 0]
        return (chances > 0) * (caused + MADE_UP_ROWS) / (self.hits @ weights + 2 * MADE_UP_ROWS)

    def _move(self) -> None:
        for rule in range(1, 1 + RULES):
            self._redraw(rule)
        self.chances[:, 0] = self._better(self.chances, self.evidence)[:, 0]

    def _redraw(self, rule: int) -> None:
        """Draw each of a rule's literals in turn, together with its chance, given all else."""
        chances, shares = torch.tensor(CHANCES), torch.tensor(CHANCE_SHARES).log()
        self.chances[:, rule], literals = 0, self.literals[:, rule]
        fits = self._likelihoods(self._escapes(self.chances) * (1 - chances.view(-1, 1, 1))).log()
        gains = ((fits[1:] - fits[0]) * self.evidence).transpose(0, 1).contiguous()
        prior = shares[1:].unsqueeze(1) - shares[0] + self.prior.log()
        at_random = self.prior.multinomial(CHAINS * LITERALS, True, generator=self.generator)
        for place, unused in enumerate(at_random.view(LITERALS, CHAINS)):
            literals[:, place] = self.absent
            own = gains * self.truths[literals].prod(dim=1, keepdim=True)
            inside, whole = own @ self.met, own.sum(dim=2, keepdim=True)
            odds = torch.cat([inside, whole - inside, whole], dim=2).add_(prior).flatten(1)
            drawn = self._drawn(torch.nn.functional.pad(odds, (1, 0))) - 1  # -1 is out of use
            literals[:, place] = unused.where(drawn < 0, drawn % len(self.prior))
        self.chances[:, rule] = chances[1 + drawn // len(self.prior)]
        self.hits[:, rule] = self.truths[literals].prod(dim=1)

    def _drawn(self, log_odds: Tensor) -> Tensor:
        """Draw one of each chain's options. Tiny odds are raised: denormal floats are slow."""
        sums = log_odds.sub_(log_odds.amax(dim=1, keepdim=True)).clamp_(min=-30).exp_().cumsum(1)
        points = torch.rand(CHAINS, 1, generator=self.generator) * sums[:, -1:]
        return torch.searchsorted(sums, points)[:, 0]
