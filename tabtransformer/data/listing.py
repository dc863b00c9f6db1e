"""From files, folders, globs, s3:// URIs and the logs of lakes to one sorted list of files."""

import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa
from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo, FileSelector, FileType

from tabtransformer.data.readers import workbook
from tabtransformer.data.readers.arrow import IcebergReader, opened
from tabtransformer.data.readers.base import File
from tabtransformer.errors import UserError, listing, missing_extra
from tabtransformer.storage import fs, s3

LOG = "_delta_log"
# The features under which a data file's rows are still the table's.
_HARMLESS = {"timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_IN_WORDS = {"deletionVectors": "deletion vectors", "columnMapping": "column mapping"}


def _delta_files(root: str) -> list[File]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise missing_extra(f"{root} is a Delta table.", "delta") from None
    try:
        table = DeltaTable(root, storage_options=_storage_options(root))
        protocol, metadata = table.protocol(), table.metadata()
        features = set(protocol.reader_features or ()) - _HARMLESS - {"columnMapping"}
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        if features:
            raise _unsupported(root, features)
        added = pa.table(table.get_add_actions(flatten=True))
    except (DeltaError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot read the Delta table {root}: {cause}") from error
    if not len(added):
        raise UserError(f"The Delta table {root} has no rows.")
    paths = [fs.plain_uri(unquote(path)) for path in added["path"].to_pylist()]
    uris = [path if path.startswith(("/", fs.S3)) else f"{root}/{path}" for path in paths]
    keys = metadata.partition_columns
    values = {key: added[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys}
    infos = fs.locate(root)[0].get_file_info([fs.locate(uri)[1] for uri in uris])
    files = []
    for place, (uri, info) in enumerate(zip(uris, infos, strict=True)):
        if info.type != FileType.File:
            raise UserError(f"The Delta table {root} lacks its file {uri}.")
        partition = tuple((key, values[key][place]) for key in keys)
        snapshot = f"Delta version {table.version()}"
        files.append(File(uri, info.size, info.mtime_ns, partition, snapshot))
    return files


def _unsupported(root: str, features: set[str]) -> UserError:
    named = (f"{each} ({_IN_WORDS[each]})" if each in _IN_WORDS else each for each in features)
    return UserError(
        f"The Delta table {root} has the feature {listing(sorted(named))}, which is not supported. "
        "Drop it with ALTER TABLE ... DROP FEATURE, or export the table as parquet."
    )


def _storage_options(root: str) -> dict[str, str]:
    """Give deltalake the service and the credentials that pyarrow uses."""
    if not fs.is_remote(root):
        return {}
    import boto3

    endpoint, region = s3.endpoint(), s3.region_of(fs.bucket_and_key(root)[0])
    options = {"AWS_REGION": region, "AWS_ENDPOINT_URL": endpoint}
    options["AWS_ALLOW_HTTP"] = "true" if (endpoint or "").startswith("http:") else None
    if credentials := boto3.Session().get_credentials():
        keys = credentials.get_frozen_credentials()
        options |= {
            "AWS_ACCESS_KEY_ID": keys.access_key,
            "AWS_SECRET_ACCESS_KEY": keys.secret_key,
            "AWS_SESSION_TOKEN": keys.token,
        }
    else:
        options["AWS_SKIP_SIGNATURE"] = "true"
    return {key: value for key, value in options.items() if value}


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


def _iceberg_files(metadata: str) -> list[File]:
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


_HUDI = ".hoodie"


@dataclass(frozen=True)
class Lake:
    root: str
    kind: Literal["Delta", "Iceberg", "Hudi"]

    def live_files(self) -> list[File]:
        if self.kind == "Hudi":
            raise UserError(f"{self.root} is a Hudi table, which is not supported. Export it.")
        if self.kind == "Delta":
            return _delta_files(self.root)
        return _iceberg_files(current_metadata(self.root))


def lakes_among(uris: Iterable[str]) -> list[Lake]:
    """Return the tables whose logs these files are. A table with two logs counts as Delta."""
    found: dict[str, Lake] = {}
    for uri in uris:
        folder = posixpath.dirname(uri)
        root, name = posixpath.split(folder)
        if name == LOG:
            found[root] = Lake(root, "Delta")
        elif name == _HUDI:
            found.setdefault(root, Lake(root, "Hudi"))
        elif name == METADATA and uri.endswith(IcebergReader.suffixes):
            found.setdefault(root, Lake(root, "Iceberg"))
    return list(found.values())


def lakes_above(folder: str) -> list[Lake]:
    """Return the table that a folder is a partition of, if any."""

    def logs(folder: str) -> Iterator[str]:
        while "=" in posixpath.basename(folder) or posixpath.basename(folder) == "data":
            folder = posixpath.dirname(folder)
            for name in (LOG, _HUDI, METADATA):
                with suppress(OSError):  # the user may have access to the partition alone
                    yield from (f"{folder}/{name}/{x}" for x in fs.names_in(f"{folder}/{name}"))

    return lakes_among(logs(folder))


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
        if path.endswith(IcebergReader.suffixes):
            return _iceberg_files(scheme + path)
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
            live += _live_among(own, lake)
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


def _live_among(uris: set[str], lake: Lake) -> list[File]:
    live = lake.live_files()
    if live[0].uri.endswith(IcebergReader.suffixes):
        raise UserError(f"The Iceberg table {lake.root} can only be read whole. Give that folder.")
    return [file for file in live if file.uri in uris]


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
