"""Related tables, which add columns to the main table: looked-up cells, and summaries of events."""

from tabtransformer.related.cells import AsOf, Rows
from tabtransformer.related.fitting import fit_relations
from tabtransformer.related.joining import cut_offs, latest_events, related_columns, with_related
from tabtransformer.related.partitions import Run
from tabtransformer.related.proposals import key_rows, match_rate, propose_link
from tabtransformer.related.relations import AS_OF, Link, Relation, Relations

__all__ = [
    "AS_OF",
    "AsOf",
    "Link",
    "Relation",
    "Relations",
    "Rows",
    "Run",
    "cut_offs",
    "fit_relations",
    "key_rows",
    "latest_events",
    "match_rate",
    "propose_link",
    "related_columns",
    "with_related",
]
