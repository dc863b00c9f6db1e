"""Holding a backbone, which has its columns already, to what a pipeline says of them."""

import logging
from dataclasses import replace

from tabtransformer.config.schema import Data
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table

log = logging.getLogger(__name__)


def with_roles(backbone: Backbone, data: Data, labeled: Table) -> Backbone:
    """Return it without the ignored columns. Roles that it cannot take get a warning."""
    vocabulary, columns = backbone.vocabulary, backbone.vocabulary.columns
    if ignored := list(match(data.ignore + data.key, columns).values()):
        if set(ignored) == set(columns):
            raise UserError(f"data.ignore leaves none of the columns of {backbone.source}.")
        log.info("The model won't use %s, though the backbone has them.", listing(ignored))
    known = {*columns, *vocabulary.left_out, *labeled.columns}
    for name in sorted(set(data.ignore) - match(data.ignore, known).keys()):
        hint = suggestion(name, known)
        log.warning("data.ignore lists %r, which is no column here.%s", name, hint)
    roles = {feature.column: feature.role for feature in vocabulary.features}
    for role, names in data.roles.items():
        held = match(names, columns)
        if unlike := [name for name in names if roles.get(held.get(name, "")) != role]:
            log.warning(
                "data.%s lists %s, which %s lacks or has in another role. The backbone's roles "
                "hold until you pretrain again.",
                role,
                listing(unlike),
                backbone.source,
            )
    marks = {*data.csv.of("labeled").null_values, *data.csv.of("unlabeled").null_values}
    vocabulary = replace(vocabulary.without(ignored), null_values=tuple(sorted(marks)))
    return replace(backbone, vocabulary=vocabulary)
