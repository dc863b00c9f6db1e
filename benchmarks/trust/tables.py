"""The tables that the studies share, with backbones of a short pretraining."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.draws import Scored, target_of
from benchmarks.accuracy.splits import Split
from benchmarks.accuracy.studies import CORE, SET_ASIDE, WIDER, short_backbone
from tabtransformer.evaluation.comparison import Methods
from tabtransformer.settings import HeadSettings

BINARY = tuple(table for table in (*CORE, *WIDER, *SET_ASIDE) if table != "jasmine")

Rows = Iterator[Sequence[str]]  # of a Markdown table, the header first


@dataclass(frozen=True)
class Tables:
    source: Path
    work: Path
    scored: Scored

    def split(self, table: str) -> Split:
        return Split(table, self.source, self.work)

    def binary(self) -> Iterator[tuple[Split, Methods]]:
        """The tables that are set aside are scored only on their test rows."""
        for table in BINARY:
            if self.scored == "test" or table not in SET_ASIDE:
                split = self.split(table)
                yield split, Methods(short_backbone(split), target_of(split), HeadSettings(), 0)
