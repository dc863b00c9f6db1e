"""A round of choosing rows to label: a pool is cut to a shortlist, and rows are picked from it."""

import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl
from sklearn.utils import check_random_state

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.backbone.runtime import default_settings
from tabtransformer.data.values import as_text
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.fit import with_hinted_words_from, with_label_masked
from tabtransformer.finetuning.in_memory import as_labels, label_name
from tabtransformer.finetuning.selector import Selector
from tabtransformer.finetuning.shortlist import Shortlist, size_for
from tabtransformer.finetuning.so_far import hints_for, numbered
from tabtransformer.heads.gp.basis import embedded
from tabtransformer.labels.hints import Given
from tabtransformer.labels.target import ClassValue, Examples
from tabtransformer.registry.loading import load_backbone
from tabtransformer.related import AsOf
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.related import Related, with_related_columns

MOST_COUNT = 2000


@default_settings()
def select_rows(
    backbone: Any,
    pool: Any,
    count: int,
    labeled: tuple[Any, Any] | None = None,
    random_state: int | np.random.RandomState | None = 0,
    *,
    hints: Given = None,
    positive: ClassValue | None = None,
    classes: Sequence[ClassValue] = (),
    ignore: Sequence[str] = (),
    related: Related = None,
    as_of: AsOf = None,
) -> np.ndarray:
    """Choose the rows of a pool whose labels would teach a model the most.

    Args:
        backbone: A loaded backbone, a registry URI or a pulled folder.
        pool: A pandas, polars or Arrow frame. It may hold the labeled rows too.
        count: How many rows to choose. Rounds of 10 to 50 work best.
        labeled: `(X, y)`, all that is labeled so far. A null label marks a row that was skipped.
            Neither these rows nor their duplicates are chosen.
        random_state: The seed.
        hints: What you know beforehand, as the estimators take it. They guide the search for a
            class that has few labels or none.
        positive: The class that the hints are about, unless the names tell, as yes and no do.
        classes: All the classes. Only a hint on one that has no label yet may need them.
        ignore: Columns of the backbone to mask. One with the name of `y` is masked anyway, so name
            it here only while there are no labels.
        related: The backbone's related tables, if it has any, by name: each a frame or a path.
        as_of: Only events before this time or number count. Text may name a column. A labeled row
            keeps an earlier cut-off if it has that in the column `_as_of`.

    Returns:
        Positions in `pool`, best first. There are fewer than `count` only if no more rows differ.

    Example:
        first = select_rows(backbone, pool, 20)
        second = select_rows(backbone, pool, 20, labeled=(pool[first], labels_of_first))
    """
    check_count(count)
    if isinstance(backbone, Model):
        raise UserError("select_rows needs a backbone, not a model. Give it `model.backbone`.")
    if not isinstance(backbone, Backbone):
        backbone = load_backbone(backbone)
    name = (label_name(labeled[1]) if labeled is not None else None) or ""
    backbone = with_label_masked(backbone.masking(ignore), name)
    pool = with_related_columns(pool, backbone.vocabulary, related, as_of)
    backbone, random = (
        with_hinted_words_from(backbone, hints, pool),
        check_random_state(random_state),
    )
    ids = frame_ids(pool, vocabulary := backbone.vocabulary)
    seen, has_label, so_far = ids[:0], np.zeros(0, bool), numbered(pl.Series([]), "y")
    if labeled is not None and len(labels := as_labels(labeled[1])):
        cells = with_related_columns(labeled[0], vocabulary, related, as_of)
        seen, has_label = (
            frame_ids(cells, vocabulary),
            as_text(labels, name).is_not_null().to_numpy(),
        )
        if len(seen) != len(labels):
            raise UserError(f"labeled has {len(seen)} rows but {len(labels)} labels.")
        so_far = numbered(
            labels.filter(has_label), name or "y", "multiclass" if len(classes) else None
        )

    def warn(message: str) -> None:
        warnings.warn(f"{message} To be sure, name it in positive=.", stacklevel=6)

    directions = hints_for(hints, vocabulary, so_far, list(classes), positive, warn)
    # Each round gets a shortlist of its own.
    random = np.random.RandomState([random.randint(2**31), len(seen)])
    known = Examples(seen[has_label], so_far.labels)
    selector = Selector.of(backbone, known, random.randint(2**31), directions)
    shortlist = shortlist_of(
        selector, ids, np.arange(len(ids)), row_hashes(seen), size_for(count), random
    )
    chosen = choose(selector, shortlist, count)
    if len(chosen) < count:
        message = f"Only {len(chosen)} rows are left that differ from the others."
        warnings.warn(message, stacklevel=3)
    return chosen


def check_count(count: int, random: int = 0) -> None:
    if not isinstance(count, Integral) or min(count, random) < 0 or not count + random:
        raise UserError(f"The number of rows to choose must be 1 or more, not {count}.")
    if count + random > MOST_COUNT:
        raise UserError(f"A round has at most {MOST_COUNT:,} rows. Small rounds choose better.")


def shortlist_of(
    selector: Selector,
    ids: np.ndarray,
    positions: np.ndarray,
    handed_out: np.ndarray,
    size: int,
    random: np.random.RandomState,
) -> Shortlist:
    """Return the shortlist of some rows, without any whose hash is in `handed_out`."""
    is_new = ~np.isin(row_hashes(ids), handed_out)
    ids = ids[is_new]
    return Shortlist.of(size, positions[is_new], ids, selector.interest(ids), random)


def choose(selector: Selector, shortlist: Shortlist, count: int) -> np.ndarray:
    """Return the chosen rows' positions, best first."""
    if not shortlist.pool_rows:
        raise UserError(
            "No row is left to choose: each is like one that is labeled or handed out or, with "
            "data.group or data.time, is kept for scoring."
        )
    rows = embedded(selector.backbone.encoders, shortlist.ids)
    return shortlist.positions[selector.pick(shortlist, rows, count)]
