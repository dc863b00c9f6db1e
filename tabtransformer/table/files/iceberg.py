"""The live files of an Iceberg table, found with no catalog."""

import re
from typing import Any

from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs
from tabtransformer.table.readers.base import File
from tabtransformer.table.readers.iceberg import IcebergReader, opened

METADATA = "metadata"
_HINT = "version-hint.text"


def current_metadata(root: str) -> str:
    """Go by the table's hint. Catalogs write none, so then go by the highest version."""
    folder = f"{root}/{METADATA}"
    names = fs.names_in(folder)
    found = [name for name in names if name.endswith(IcebergReader.suffixes)]
    versions = {name: int(n[1]) for name in found if (n := re.match("v?([0-9]+)[.-]", name))}
    wanted = max(versions.values(), default=None)
    if _HINT in names:
        hint = fs.read(f"{folder}/{_HINT}").decode(errors="replace").strip()
        if not hint.isdigit():
            versions = {name: 0 for name in found if name.startswith(hint)}
        wanted = int(hint) if hint.isdigit() else 0
    newest = [name for name, version in versions.items() if version == wanted]
    # A table that was dropped and made again leaves a second series of versions.
    is_one_series = _HINT in names or list(versions.values()).count(0) <= 1
    if len(newest) != 1 or not is_one_series:
        raise UserError(
            f"Only its catalog knows the current state of the Iceberg table {root}. Give the file "
            f"that is its metadata_location, of {listing(reversed(found), 3)} in {folder}."
        )
    return f"{folder}/{newest[0]}"


def live_files(metadata: str) -> list[File]:
    """Return the data files, or else the metadata file, which `IcebergReader` copies."""
    with opened(metadata) as table:
        current = table.current_snapshot()
        snapshot = f"Iceberg snapshot {current.snapshot_id if current else 'none'}"
        tasks = list(table.scan().plan_files())
        if not tasks or not _are_plain_parquet(table, tasks):
            return [File(metadata, len(fs.read(metadata)), None, (), snapshot)]
    found = ((fs.plain_uri(task.file.file_path), task.file.file_size_in_bytes) for task in tasks)
    return [File(uri, size, None, (), snapshot) for uri, size in found]


def _are_plain_parquet(table: Any, tasks: list[Any]) -> bool:
    fields = table.schema().fields
    return (
        all(task.file.file_format == "PARQUET" and not task.delete_files for task in tasks)
        and all(schema.fields == fields for schema in table.schemas().values())
        and not table.name_mapping()  # files that were added as they were
    )
