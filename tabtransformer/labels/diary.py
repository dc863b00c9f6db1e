"""The cut-off at which each label that states none was first seen, kept in a work directory.

Without it, a later `data.as_of` would give old labels the events that came after them. Where old
labels cannot be told from new ones, it refuses.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from tabtransformer.data.schema import File
from tabtransformer.data.values import as_text
from tabtransformer.errors import UserError, listing
from tabtransformer.labels.cut_offs import seconds, write_frame
from tabtransformer.labels.labeled_table import LabeledTable, Places
from tabtransformer.related import AS_OF
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

MOST_CORRECTED, MOST_CORRECTED_SHARE = 2, 0.05  # more changed answers may be next month's
LEAST_COPIED = 20  # if so many known keys all have their old answers, they may be a copy
_ENTRY = "file", "key", "answer", "cut_off"
_LOWERED = "key", "cut_off", "lowered", "events"
_STATE_IT = f"each its cut-off in a column {AS_OF}"


@dataclass
class Diary:
    """Knows a label again by its key, also if its file is renamed or its answer corrected."""

    uri: str
    key: Sequence[str]  # or else the columns that join the related tables
    files: Collection[str]  # of labels, as they are now: see `name_of`
    events: Callable[[], str]  # a digest of the related tables, as they are now
    seen: list[pl.DataFrame] = field(default_factory=list)
    recalled: set[int] = field(default_factory=set)

    @staticmethod
    def name_of(file: File) -> str:
        return formats.digest(file.fingerprint)

    @cached_property
    def entries(self) -> pl.DataFrame:
        return _read(self.uri, _ENTRY).with_row_index("entry")

    @property
    def _lowered_uri(self) -> str:
        """The file of the labels that were last used at an earlier cut-off than their first."""
        return f"{self.uri.removesuffix('.parquet')}.earlier.parquet"

    def _lines(self, table: LabeledTable) -> pl.DataFrame:
        own = {
            "file": _files_of(table.lines),
            "key": table.keys(key=self.key).fill_null(""),
            "answer": as_text(table.answers, table.label),
        }
        return pl.DataFrame(own).with_row_index("line")

    def recall(self, table: LabeledTable) -> pl.DataFrame:
        """Return a line for each label, with its `entry` and `cut_off` if it was seen before."""
        lines, pairs = self._lines(table), self.entries.clear().with_row_index("line")
        is_unchanged = pl.col("file").is_in(list(self.files))
        is_free = ~is_unchanged & ~pl.col("entry").is_in(list(self.recalled))
        for pool, alike in (
            (is_unchanged, ["file", "key", "answer"]),
            (is_unchanged, ["file", "key"]),
            (is_free, ["key", "answer"]),
            (is_free, ["key"]),
        ):
            turn = pl.int_range(pl.len()).over(alike).alias("turn")
            new, old = (
                rest.join(pairs, on=number, how="anti", maintain_order="left").with_columns(turn)
                for rest, number in ((lines, "line"), (self.entries.filter(pool), "entry"))
            )
            found = old.join(new.select("line", *alike, "turn"), on=[*alike, "turn"])
            pairs = pl.concat([pairs, found.select(pairs.columns)])
        return lines.join(pairs, on="line", how="left", maintain_order="left", suffix="_then")

    def settle(self, table: LabeledTable, at: np.ndarray) -> pl.Series:
        """Return some labels' cut-offs: as they were first seen, unless the table's are earlier."""
        now = table.cut_offs.gather(at)
        lines = self.recall(table.take(at)).with_columns(now=now)
        are_alike = _is_time("cut_off") == _is_time("now")
        lines = lines.with_columns(cut_off=pl.when(are_alike).then("cut_off").otherwise("now"))
        is_old = pl.Series(seconds(lines["cut_off"]) < seconds(now))
        lines = lines.with_columns(kept=lines["cut_off"].zip_with(is_old, now))
        self._refuse_new_answers(lines.filter(is_old), table.source)
        self._refuse_raising(lines, table.source)
        cut_offs = table.cut_offs.clone().scatter(at, lines["kept"])
        self._refuse_copies(self._lines(table).with_columns(kept=cut_offs), lines, table.source)
        if len(old := lines["kept"].filter(is_old)):
            log.info(
                "%s labels of %s keep the cut-off at which they were first seen: %s. A column %s "
                "in their file overrides that, and deleting %s undoes it.",
                *(f"{len(old):,}", table.source, listing(old.unique().sort()), AS_OF, self.uri),
            )
        if count := (lines["kept"] != lines["cut_off"]).sum():
            message = "%s labels of %s now have an earlier cut-off than when they were first seen."
            log.warning(message, f"{count:,}", table.source)
        self.recalled.update(lines["entry"].drop_nulls())
        self.seen.append(lines)
        return cut_offs

    def _refuse_new_answers(self, old: pl.DataFrame, source: str) -> None:
        rewritten = old.filter(pl.col("file") != pl.col("file_then"))
        changed = rewritten.filter(pl.col("answer") != pl.col("answer_then"))
        if len(changed) > max(MOST_CORRECTED, MOST_CORRECTED_SHARE * len(rewritten)):
            raise UserError(
                f"{len(changed):,} labels of {source} have changed since they were seen at the "
                f"cut-off {changed['kept'][0]}, and data.as_of has moved. Are they corrections, or "
                f"the answers for {changed['now'][0]}? Give {_STATE_IT}."
            )

    def _refuse_copies(self, every: pl.DataFrame, lines: pl.DataFrame, source: str) -> None:
        new = lines.filter(pl.col("entry").is_null(), pl.col("key") != "")
        known = every.drop_nulls().unique(["key", "answer", "kept"])
        if known["kept"].n_unique() < 2 or not len(new):
            return
        pairs = new.join(known, on="key")
        pairs = pairs.filter(seconds(pairs["kept_right"]) < seconds(pairs["kept"]))
        for (_, earlier), own in pairs.group_by("file", "kept_right"):
            if len(own) >= LEAST_COPIED and (own["answer"] == own["answer_right"]).all():
                raise UserError(
                    f"{len(own):,} new labels of {source} repeat the keys and the answers of the "
                    f"cut-off {earlier}, so they may be a copy of those. Delete the "
                    f"copy. Or, if they are new, give {_STATE_IT}."
                )

    def _refuse_raising(self, lines: pl.DataFrame, source: str) -> None:
        """Refuse to undo an earlier `as_of`, which may have been a correction.

        It was only a trial if `as_of` comes back while the events are still the same.
        """
        both = lines.join(_read(self._lowered_uri, _LOWERED), on=["key", "cut_off"])
        if not len(raised := both.filter(seconds(both["kept"]) > seconds(both["lowered"]))):
            return
        is_back = seconds(raised["now"]).max() <= seconds(self.entries["cut_off"]).max()
        if not (is_back and (raised["events"] == self.events()).all()):
            first, lowered = raised["cut_off"][0], raised["lowered"][0]
            raise UserError(
                f"{len(raised):,} labels of {source} were first seen at the cut-off {first}, and "
                f"then used at {lowered}. If {first} is right, delete {self._lowered_uri}. If not, "
                f"give {_STATE_IT}."
            )

    def save(self) -> None:
        """Store the labels that were settled, and keep those whose file is away."""
        if not self.seen:
            return
        seen, earlier = pl.concat(self.seen), _read(self._lowered_uri, _LOWERED)
        away = self.entries.filter(~pl.col("entry").is_in(list(self.recalled)))
        entries = pl.concat(each.select(_ENTRY) for each in (seen, away))
        if not entries.equals(self.entries.select(_ENTRY)):
            write_frame(self.uri, entries)
        lowered = earlier.join(seen, on=["key", "cut_off"], how="anti")
        if len(now := seen.filter(pl.col("kept") != pl.col("cut_off"))):
            own = now.select("key", "cut_off", lowered="kept", events=pl.lit(self.events()))
            lowered = pl.concat([lowered, own.unique(maintain_order=True)])
        if not lowered.equals(earlier):
            write_frame(self._lowered_uri, lowered)


def _is_time(name: str) -> pl.Expr:
    return pl.col(name).str.contains(r"\d-\d")


def _read(uri: str, names: Sequence[str]) -> pl.DataFrame:
    if not fs.exists(uri):
        return pl.DataFrame(schema=dict.fromkeys(names, pl.String))
    return pl.read_parquet(fs.read(uri))


def _files_of(lines: Places) -> pl.Series:
    names = np.full(len(lines.rows), "", dtype=object)
    for table, at in lines.by_table():
        ends = np.cumsum([piece.rows for piece in table.row_groups])
        own = np.array([Diary.name_of(piece.shard.file) for piece in table.row_groups], object)
        names[at] = own[ends.searchsorted(lines.rows[at], side="right")]
    return pl.Series(names.tolist(), dtype=pl.String)
