"""`export --fast`: finding the unlabeled rows that a model is distilled on."""

import json
import logging
import tempfile
from contextlib import suppress

from tabtransformer.errors import UserError
from tabtransformer.finetuning.distillation import MOST_ROWS, Agreement, distil
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.table.files.scan import scan
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.vocabulary.sampling import sample_ids

log = logging.getLogger(__name__)

MOST_CELLS = 20_000_000


def _shards_of(
    model: Model, dialect: Dialect, tracking_uri: str | None
) -> tuple[list[str], Dialect]:
    """Return the pipeline's, or else those that the backbone was pretrained on."""
    if known := model.lineage.get("unlabeled"):
        own = Dialect.model_validate_json(model.lineage.get("unlabeled_csv", "{}"))
        return json.loads(known), dialect if dialect.model_fields_set else own
    with suppress(UserError, KeyError):
        return [load_backbone(model.lineage["backbone"], tracking_uri).lineage["data"]], dialect
    raise UserError("--fast learns from unlabeled rows. Name them with --unlabeled.")


def distilled(
    model: Model | Backbone, named: list[str] | None, dialect: Dialect, tracking_uri: str | None
) -> tuple[Model, Agreement]:
    if not isinstance(model, Model):
        raise UserError("--fast takes a fine-tuned model, not a backbone.")
    sources, dialect = (named, dialect) if named else _shards_of(model, dialect, tracking_uri)
    with tempfile.TemporaryDirectory(prefix="tt-fast-") as copies:
        try:
            table = scan(sources, dialect, copies)
        except UserError as error:
            advice = "" if named else " If the shards have moved, name them with --unlabeled."
            raise UserError(f"{error}{advice}") from error
        model.vocabulary.check(table)
        rows = min(MOST_ROWS, MOST_CELLS // len(model.vocabulary.features))
        ids = sample_ids(table, model.vocabulary, rows, seed=0)
    log.info("Distilling on %s rows of %s.", f"{len(ids):,}", table.source)
    return distil(model, ids)
