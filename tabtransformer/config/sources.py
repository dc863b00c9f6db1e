"""A pipeline's tables."""

from tabtransformer.config.schema import Pipeline, Source
from tabtransformer.errors import UserError
from tabtransformer.table.files.scan import scan
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary.builder import Builder


def scan_source(pipeline: Pipeline, source: Source) -> Table:
    """Settle the file list and the schema that every stage uses."""
    if not (paths := getattr(pipeline.data, source)):
        raise UserError(f"This stage needs data.{source} in the pipeline file.")
    return scan(paths, pipeline.data.csv.of(source), pipeline.workdir)


def builder_for(pipeline: Pipeline, table: Table) -> Builder:
    data = pipeline.data
    return Builder.for_table(table, pipeline.vocabulary, data.label, data.left_out, **data.roles)
