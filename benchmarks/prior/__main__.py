"""Train the prior network on random tasks, and write its weights into the package."""

import argparse
import copy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks.accuracy.splits import Split
from benchmarks.events.sets import EventSet
from benchmarks.prior.loss import losses
from benchmarks.prior.tasks import Source, draw_tasks
from tabtransformer.heads.gp.prior import WEIGHTS, PriorNetwork
from tabtransformer.storage import fs

# Each table's share of the tasks, and its backbone's steps. No table that is set aside is here.
TABLES = {
    "adult": (1.0, 3000),
    "bank_marketing": (1.0, 3000),
    "online_shoppers": (1.0, 3000),
    "blastchar": (1.0, 3000),
    "shrutime": (1.0, 3000),
    "htru2": (0.7, 3000),
    "amazon_employee": (0.7, 3000),
    "attrition": (0.8, 3000),
    "hotel_bookings": (1.0, 3000),
    "jasmine": (0.6, 600),
    "census_income_kdd": (0.7, 600),
    "spambase": (0.7, 600),
    "diabetes130": (0.7, 500),
    "diamonds": (0.5, 600),
    "airbnb_nyc": (0.7, 600),
    "open_payments": (0.4, 600),
    "rules_100": (1.5, 600),
}
EVENTS = {"retail": 0.5, "oulad": 0.5, "icu": 0.4}  # and their shares
# The fewest and most labeled rows, the tasks that share them, and the share of the steps.
SIZES = [(10, 35, 8, 0.12), (35, 90, 8, 0.5), (90, 280, 4, 0.3), (280, 800, 2, 0.08)]
REGRESSIONS, HINTED, CHOSEN = 0.17, 0.55, 0.22  # shares of the steps
CHOSEN_TASKS, MOST_CHOSEN = 3, 200
RATE, MATRIX_RATE, AVERAGING = 1.5e-3, 4e-3, 0.997


def source_of(split: Split, steps: int) -> Source:
    if steps == 3000:  # the accuracy benchmark's own
        return Source.of(split, split.pretrain("default")[0])
    name = "text-short" if split.text_columns else "short"
    split = replace(split, text_as="inferred") if split.text_columns else split
    return Source.of(split, split.pretrain_here(name, pretrain={"steps": steps}))


def _normalised(values: list[float]) -> np.ndarray:
    return np.array(values) / sum(values)


def _gradient(network: PriorNetwork, sources: list[Source], random: np.random.Generator) -> float:
    """Leave the gradient of some random tasks in the network, and return their loss."""
    while True:
        shares = [*(share for share, _ in TABLES.values()), *EVENTS.values()]
        source = sources[random.choice(len(sources), p=_normalised(shares))]
        fewest, most, count, _ = SIZES[random.choice(len(SIZES), p=[size[3] for size in SIZES])]
        rows = round(np.exp(random.uniform(np.log(fewest), np.log(most))))
        signs, are_hinted = random.random() > REGRESSIONS, random.random() < HINTED
        are_chosen = signs and rows <= MOST_CHOSEN and random.random() < CHOSEN
        count = CHOSEN_TASKS if are_chosen else count
        if tasks := draw_tasks(source, rows, count, signs, random, are_hinted, are_chosen):
            network.zero_grad()
            loss = losses(network, tasks) @ tasks.weights
            loss.backward()
            if torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5).isfinite():
                return loss.item()


def train(network: PriorNetwork, sources: list[Source], steps: int, seed: int, out: Path) -> None:
    named = dict(network.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.endswith(".weight")]
    optimizers = [
        torch.optim.Muon(matrices, MATRIX_RATE, weight_decay=0.01),
        torch.optim.Adam(named.values(), RATE, betas=(0.9, 0.99)),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: min((step + 1) / 30, 1 - step / steps))
        for each in optimizers
    ]
    random, average, recent = np.random.default_rng(seed), copy.deepcopy(network), []
    for step in range(1, steps + 1):
        recent.append(_gradient(network, sources, random))
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            for mean, own in zip(average.parameters(), network.parameters(), strict=True):
                mean.lerp_(own, max(1 - AVERAGING, min(5 / step, 1)))
        if step % 250 == 0 or step == steps:
            print(f"step {step}: loss {np.mean(recent[-250:]):.4f}", file=sys.stderr)
            fs.write(str(out), safetensors.torch.save(average.state_dict()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="make prior ARGS=...", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of split.py")
    parser.add_argument("--work", type=Path, default=Path("runs/accuracy"), help="for backbones")
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=Path, help="weights to go on from")
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    sources = [
        source_of(Split(table, options.data, options.work), steps)
        for table, (_, steps) in TABLES.items()
    ]
    sources += [Source.of_events(EventSet(name, options.data), options.work) for name in EVENTS]
    network = PriorNetwork()
    if options.start:
        network.load_state_dict(safetensors.torch.load_file(options.start))
    train(network, sources, options.steps, options.seed, options.output)


if __name__ == "__main__":
    main()
