"""From files, folders, globs, s3:// URIs and lake tables to one sorted list of files."""

import logging
import posixpath
import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo, FileSelector, FileType

from tabtransformer.data.lakes import (
    METADATA_SUFFIXES,
    files_of_metadata,
    lakes_above,
    lakes_among,
)
from tabtransformer.data.readers import workbook
from tabtransformer.data.readers.base import File
from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

NOTE_SUFFIXES = (".txt", ".md", ".yaml", ".yml", ".log", ".html", ".pdf", ".py")
# Beside other shards, these are more often a description or a backup than rows.
SPARE_SUFFIXES = (*workbook.SUFFIXES, ".numbers", ".json", ".zip")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class NoFilesError(UserError):
    """A source names nothing that holds rows."""


def list_files(
    sources: Sequence[str], with_workbooks: bool = False, quietly: bool = False
) -> list[File]:
    """Return each file once: sources in the given order, and a source's files by name.

    `with_workbooks` keeps those that lie beside other shards.
    """
    found: dict[str, File] = {}
    for source in sources:
        files = sorted(_expand(source, with_workbooks, quietly), key=lambda file: file.uri)
        if not files:
            raise NoFilesError(f"There are no parquet, CSV or other files of rows in {source}.")
        found |= {file.uri: file for file in files}
    return list(found.values())


def is_workbook(file: File) -> bool:
    return file.uri.lower().endswith(workbook.SUFFIXES)


def folder_of(source: str) -> str:
    """Return the folder that a source's files lie in or below."""
    if fs.is_file(source):
        return posixpath.dirname(source)
    wildcard = None if fs.exists(source) else re.search(r"[*?[]", source)
    return source[: wildcard.start()].rpartition("/")[0] if wildcard else source.rstrip("/")


def would_list(source: str, uri: str) -> bool:
    """Say whether a new file would be among a source's."""
    folder = folder_of(source)
    pattern, root = source[len(folder) :].strip("/"), fs.identity(folder or ".")
    return fs.identity(uri) == fs.identity(source) or _selects(root, pattern, fs.identity(uri))


def _selects(root: str, pattern: str, uri: str) -> bool:
    """A glob selects the files that it matches, and all in the folders that it matches."""
    names = uri[len(root) :].strip("/").split("/")
    if not f"{uri}/".startswith(f"{root}/") or any(map(_is_bookkeeping, names)):
        return False
    return not pattern or any(map(_glob(pattern).match, accumulate(names, "{}/{}".format)))


@cache
def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(glob_translate(pattern))


def _expand(source: str, with_workbooks: bool, quietly: bool) -> list[File]:
    filesystem, path = fs.locate(source)
    scheme = fs.S3 if fs.is_remote(source) else ""
    info = filesystem.get_file_info(path)
    if info.type == FileType.File:
        if path.endswith(METADATA_SUFFIXES):
            return files_of_metadata(scheme + path)
        return [File(scheme + path, info.size, info.mtime_ns, ())]
    root, pattern = path, ""
    if info.type != FileType.Directory:
        if not (wildcard := re.search(r"[*?[]", path)):
            raise NoFilesError(f"{source} does not exist.")
        root = path[: wildcard.start()].rpartition("/")[0]
        pattern = path[len(root) + 1 :]

    selects = partial(_selects, scheme + root, pattern)
    infos = filesystem.get_file_info(FileSelector(root, True, recursive=True))
    by_uri = {scheme + info.path: info for info in infos if info.type == FileType.File}
    files = [_file(uri, info, root) for uri, info in by_uri.items() if selects(uri)]
    live = []
    for lake in lakes_among(by_uri) + lakes_above(scheme + root):
        own = {file.uri for file in files if file.uri.startswith(f"{lake.root}/")}
        files = [file for file in files if file.uri not in own]
        if selects(lake.root):
            live += lake.live_files()
        elif own:
            live += lake.live_files(own)
    notes = _notes(files, source, bool(live), with_workbooks)
    if notes and not quietly:
        skipped = listing(posixpath.basename(file.uri) for file in notes)
        log.warning("Left out %s in %s. Such a file is read when named.", skipped, source)
    return live + [file for file in files if file not in notes]


def _file(uri: str, info: FileInfo, root: str) -> File:
    folders = info.path[len(root) :].split("/")[:-1]
    pairs = [map(unquote, name.split("=", 1)) for name in folders if "=" in name]
    partition = tuple((key, None if value == _HIVE_NULL else value) for key, value in pairs)
    return File(uri, info.size, info.mtime_ns, partition)


def _notes(files: list[File], source: str, has_shards: bool, with_workbooks: bool) -> list[File]:
    def has(file: File, suffixes: tuple[str, ...]) -> bool:
        is_asked_for = source.endswith(posixpath.splitext(file.uri)[1])  # as in *.txt
        return file.uri.lower().endswith(suffixes) and not is_asked_for

    unwanted: tuple[str, ...] = NOTE_SUFFIXES
    if has_shards or not all(has(file, NOTE_SUFFIXES + SPARE_SUFFIXES) for file in files):
        unwanted += SPARE_SUFFIXES
    wanted = workbook.SUFFIXES if with_workbooks else ()
    return [file for file in files if has(file, unwanted) and not has(file, wanted)]


def _is_bookkeeping(name: str) -> bool:
    hidden = name.startswith((".", "_", "~$")) and "=" not in name
    return hidden or name.endswith((".crc", "_$folder$"))
