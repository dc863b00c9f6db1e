"""Measuring one table's draws. A spawned process can import this, but not `__main__`."""

import argparse
import sys

import torch
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.draws import Draw
from benchmarks.accuracy.results import Results
from benchmarks.accuracy.splits import Split
from benchmarks.accuracy.studies import STUDIES


def _results(options: argparse.Namespace, study: str) -> Results:
    if options.trial:
        return Results(STUDIES[study], options.work / "trials" / options.trial)
    return Results(STUDIES[study])


def missing(options: argparse.Namespace, study: str, table: str) -> list[tuple[str, str, int]]:
    draws = _results(options, study).missing(table)
    return [each for each in draws if not options.methods or each[0] in options.methods]


def measure(options: argparse.Namespace, table: str) -> None:
    """One process has all of a table's studies, which share its backbones."""
    torch.set_num_threads(1)
    split = Split(table, options.data, options.work)
    for study in (name for name in options.studies if table in STUDIES[name].tables):
        for method, budget, number in missing(options, study, table):
            print(f"{study}: {table}, {method}, {budget} labels, draw {number}", file=sys.stderr)
            draw = Draw(split, budget, number, "validation" if options.trial else "test")
            with threadpool_limits(1):
                scores = STUDIES[study].methods[method].measure(draw)
            _results(options, study).write(table, budget, number, method, scores)
