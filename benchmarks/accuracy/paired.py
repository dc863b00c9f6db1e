"""Differences between two methods or trials, paired by table."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from benchmarks.accuracy.results import Results
from benchmarks.accuracy.studies import FEW, Study


def with_error(differences: Sequence[float]) -> str:
    """Return the mean of some tables' differences, and its standard error."""
    error = f" ± {stdev(differences) / len(differences) ** 0.5:.1f}" if len(differences) > 1 else ""
    return f"{mean(differences):+.1f}{error}"


def compare(studies: Sequence[Study], trial: Path, earlier: Path) -> str:
    """Say, per budget, by how many points of AUC a trial's model leads an earlier one's."""
    lines = []
    for budget in FEW:
        differences = []
        for study in (each for each in studies if "pretrained" in each.methods):
            sides = [Results(study, folder, any_recipe=True) for folder in (trial, earlier)]
            for table in study.tables:
                new, old = (side.values(table, budget, "pretrained", "auc") for side in sides)
                if new and old:
                    differences.append(100 * (mean(new) - mean(old)))
        if differences:
            lines.append(f"{budget} labels: {with_error(differences)} on {len(differences)} tables")
    return "\n".join(lines)
