"""A pipeline's files of labels."""

from collections.abc import Sequence
from functools import cache

from tabtransformer.config.schema import Pipeline, Source
from tabtransformer.config.sources import builder_for, scan_source
from tabtransformer.errors import UserError
from tabtransformer.labels.classes import refuse_stray_answers, with_named_classes
from tabtransformer.labels.label_files import LabelFiles
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.reading import LabelReader
from tabtransformer.labels.records import Record
from tabtransformer.table.files.listing import NoFilesError
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table


class LabelSources:
    """`data.labeled`, `data.test` and `data.validation`, with every row that they hold."""

    def __init__(
        self,
        pipeline: Pipeline,
        label: str,
        next_round: str | None = None,
        shards: Table | None = None,
    ) -> None:
        """`select` gives the file that it is about to write, and the shards that it has scanned."""
        self.pipeline, data = pipeline, pipeline.data
        self.shards = cache(
            lambda: (shards or scan_source(pipeline, "unlabeled")) if data.unlabeled else None
        )
        self.reader = LabelReader(label, data, self.shards, self._has_features)
        files = label_files(pipeline, "labeled", next_round)
        self.records = [record for record in files.records if record.label == label]
        self.labeled = with_named_classes(self.reader.read(files), data)
        refuse_stray_answers(self.labeled, data)
        self.test = self._held_out("test", files.records)
        self.validation = self._held_out("validation", files.records)

    @property
    def tables(self) -> list[LabeledTable]:
        return [each for each in (self.labeled, self.test, self.validation) if each is not None]

    def _held_out(self, source: Source, records: Sequence[Record]) -> LabeledTable | None:
        if not getattr(self.pipeline.data, source):
            return None
        table = self.reader.read(label_files(self.pipeline, source), records)
        if _files_of(table) & _files_of(self.labeled):
            raise UserError(f"{table.source} is also in data.labeled, so it is not held out.")
        return with_named_classes(table, self.pipeline.data)

    def _has_features(self, table: Table) -> bool:
        data, shards = self.pipeline.data, self.shards()
        if not shards or len(table.columns) == len(
            match([*data.key, data.label or ""], table.columns)
        ):
            return False
        return not builder_for(self.pipeline, shards).features_lacking_in(table.columns, shards)


def _files_of(table: LabeledTable) -> set[str]:
    return {file.uri for each in table.lines.tables for file in each.files}


def label_files(pipeline: Pipeline, source: Source, next_round: str | None = None) -> LabelFiles:
    paths, dialect = getattr(pipeline.data, source), pipeline.data.csv.of(source)
    try:
        return LabelFiles.find(
            paths, pipeline.data.label or "", dialect, pipeline.workdir, next_round
        )
    except NoFilesError as error:
        if source != "labeled" or next_round:
            raise
        raise UserError(
            f"{error} If there are no labels yet, `tabtransformer pretrain` and then "
            "`tabtransformer select` choose rows to label."
        ) from error
