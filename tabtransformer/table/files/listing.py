"""From files, folders, globs and s3:// URIs to one sorted list of files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyarrow.fs import FileSelector, FileType

from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs
from tabtransformer.table.readers import WORKBOOK_SUFFIXES
from tabtransformer.table.readers.base import File

log = logging.getLogger(__name__)

NOTE_SUFFIXES = (".txt", ".md", ".json", ".yaml", ".yml", ".log", ".html", ".pdf", ".py", ".zip")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def list_files(sources: Sequence[str]) -> list[File]:
    """Return each file once: sources in the given order, and a source's files by name."""
    found: dict[str, File] = {}
    for source in sources:
        files = sorted(_expand(source), key=lambda file: file.uri)
        if not files:
            raise UserError(f"There are no parquet, CSV or TSV files in {source}.")
        found |= {file.uri: file for file in files}
    return list(found.values())


def _expand(source: str) -> Iterator[File]:
    filesystem, path = fs.locate(source)
    scheme = fs.S3 if fs.is_remote(source) else ""
    info = filesystem.get_file_info(path)
    if info.type == FileType.File:
        yield File(scheme + path, info.size, info.mtime_ns, ())
        return
    root, pattern = path, None
    if info.type != FileType.Directory:
        if not (wildcard := re.search(r"[*?[]", path)):
            raise UserError(f"{source} does not exist.")
        root = path[: wildcard.start()].rpartition("/")[0]
        pattern = re.compile(glob_translate(path[len(root) + 1 :]))
    skipped = []
    for info in filesystem.get_file_info(FileSelector(root, True, recursive=True)):
        names = info.path[len(root) :].strip("/").split("/")
        if info.type != FileType.File or any(map(_is_bookkeeping, names)):
            continue
        # A glob selects the files that it matches, and all files in the folders that it matches.
        if pattern and not any(map(pattern.match, accumulate(names, "{}/{}".format))):
            continue
        is_note = info.path.lower().endswith(NOTE_SUFFIXES + WORKBOOK_SUFFIXES)
        if is_note and not path.endswith(os.path.splitext(info.path)[1]):  # as in *.txt
            skipped.append(names[-1])
            continue
        pairs = [map(unquote, name.split("=", 1)) for name in names[:-1] if "=" in name]
        partition = tuple((key, None if value == _HIVE_NULL else value) for key, value in pairs)
        yield File(scheme + info.path, info.size, info.mtime_ns, partition)
    if skipped:
        log.warning("Left out %s in %s: not parquet, CSV or TSV.", listing(skipped), source)


def _is_bookkeeping(name: str) -> bool:
    hidden = name.startswith((".", "_", "~$")) and "=" not in name
    return hidden or name.endswith((".crc", "_$folder$"))
