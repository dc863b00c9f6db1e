"""Arrow's IPC files and streams, and Feather."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.feather

from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.readers.base import File, Findings
from tabtransformer.table.readers.copied import CopiedReader, gathered

_FILE, _STREAM, _FIRST_FEATHER = b"ARROW1\0", b"\xff\xff\xff\xff", b"FEA1\0"


class ArrowReader(CopiedReader):
    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return first_bytes.startswith((_FILE, _STREAM, _FIRST_FEATHER))

    def row_groups(self, file: File, findings: Findings) -> Iterator[pa.Table]:
        filesystem, path = fs.locate(file.uri)
        try:
            with filesystem.open_input_file(path) as handle:
                first_bytes = handle.read(8)
                handle.seek(0)
                if first_bytes.startswith(_FILE):
                    reader = pa.ipc.open_file(handle)
                    batches = map(reader.get_batch, range(reader.num_record_batches))
                elif first_bytes.startswith(_STREAM):
                    reader = batches = pa.ipc.open_stream(handle)
                else:
                    reader = batches = pyarrow.feather.read_table(handle).to_reader()
                yield from gathered(reader.schema, batches)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {file.uri} as Arrow: {error}") from error
