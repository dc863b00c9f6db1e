"""A pipeline's tables."""

import posixpath
import re

from tabtransformer.config.schema import Pipeline, Source
from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.files.scan import scan
from tabtransformer.table.rounds import scan_labels
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary.builder import Builder


def scan_source(pipeline: Pipeline, source: Source) -> Table:
    """Settle the file list and the schema that every stage uses."""
    if not (paths := getattr(pipeline.data, source)):
        raise UserError(f"This stage needs data.{source} in the pipeline file.")
    if source == "labeled" and not has_labels(pipeline):
        raise UserError(
            f"{paths[0]} does not exist, or is empty. If there are no labels yet, "
            "`tabtransformer pretrain` and then `tabtransformer select` choose rows to label."
        )
    read = scan_labels if source == "labeled" else scan
    return read(paths, pipeline.data.csv.of(source), pipeline.workdir)


def has_labels(pipeline: Pipeline) -> bool:
    """False while `data.labeled` is only the name of a folder that `select` will fill."""
    paths = pipeline.data.labeled
    if len(paths) != 1 or re.search(r"[.*?[]", posixpath.basename(paths[0])) or "*" in paths[0]:
        return bool(paths)
    return not is_empty(paths[0])


def is_empty(folder: str) -> bool:
    return not fs.is_file(folder) and all(name.startswith(".") for name in fs.names_in(folder))


def builder_for(pipeline: Pipeline, table: Table) -> Builder:
    data = pipeline.data
    ignore = data.ignore + data.key
    return Builder.for_table(table, pipeline.vocabulary, data.label, ignore, **data.roles)
