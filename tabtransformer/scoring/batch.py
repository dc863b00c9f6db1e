"""Scoring parquet files into a parquet file, a batch at a time."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow.parquet as pq

from tabtransformer import storage
from tabtransformer.errors import UserError
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.table.files import TEXT_SUFFIXES
from tabtransformer.table.reading import read_table
from tabtransformer.table.schema import Table

BATCH_ROWS = 8192


def score_table(
    scorer: Model | Backbone, table: Table, output: str, on_rows: Callable[[int], None]
) -> Counter[str]:
    """Write one row per input row, in order, and return each column's count of unseen cells."""
    vocabulary = scorer.vocabulary
    table.require(vocabulary.names, "needed as features")
    if output.lower().endswith(TEXT_SUFFIXES):
        raise UserError(f"The output is parquet, so name it *.parquet, not {output}.")
    if storage.locate(output)[1] in {storage.locate(file.uri)[1] for file in table.files}:
        raise UserError(f"{output} is also an input, and would be lost. Name another output.")
    schema = scorer.output_table(np.zeros((0, len(vocabulary.names)), dtype=np.int32)).schema
    unseen: Counter[str] = Counter()
    done = 0
    with storage.writing(output) as file, pq.ParquetWriter(file, schema) as writer:
        for columns in read_table(table, vocabulary.names):
            ids = vocabulary.encode(columns)
            unseen += vocabulary.count_unseen(ids)
            for batch in np.split(ids, range(BATCH_ROWS, len(ids), BATCH_ROWS)):
                writer.write_table(scorer.output_table(batch))
                done += len(batch)
                on_rows(done)
    return unseen
