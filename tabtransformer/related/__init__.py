"""Related tables, which add columns to the main table: looked-up cells, and summaries of events."""

from tabtransformer.related.joining import (
    cut_offs,
    fit_relations,
    key_rows,
    latest_events,
    match_rate,
    propose_link,
    related_columns,
    with_related,
)
from tabtransformer.related.partitions import Run
from tabtransformer.related.relations import AS_OF, AsOf, Link, Relation, Relations, Rows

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
