"""Delta and Iceberg tables, whose names, types and live rows come from their own libraries."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileType

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.readers import LakePart, reader_for
from tabtransformer.data.readers.base import File, gathered
from tabtransformer.data.schema import Shard
from tabtransformer.errors import UserError, listing, missing_extra
from tabtransformer.storage import formats, fs, s3

METADATA_SUFFIXES = (".metadata.json", ".metadata.json.gz")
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
    found = [name for name in names if name.endswith(METADATA_SUFFIXES)]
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


@dataclass(frozen=True)
class IcebergTable:
    """The source `catalog.namespace.table`, in a catalog that pyiceberg is configured for."""

    name: str

    def files(self) -> list[File]:
        """Return its live files, none of which has been copied yet."""
        catalog, *identifier = self.name.split(".")
        with _reading("Iceberg", self.name):
            from pyiceberg.catalog import load_catalog

            return _iceberg_files(load_catalog(catalog).load_table(tuple(identifier)), self.name)

    def shards(self, folder: str, expected: Sequence[str]) -> list[Shard]:
        readers = {file: reader_for(file, Dialect()) for file in self.files()}
        return [Shard(file, own, own.as_parquet(file, folder)) for file, own in readers.items()]


@contextmanager
def _reading(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError:
        raise missing_extra(f"{name} is an {kind} table.", kind.lower()) from None
    except Exception as error:
        cause = fs.without_credentials(str(error).strip().partition("\n")[0])
        raise UserError(f"Cannot read the {kind} table {name}: {cause}") from None


def files_of_metadata(metadata: str) -> list[File]:
    properties = {"py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}
    if fs.is_remote(metadata):
        properties["s3.region"] = s3.region_of(fs.bucket_and_key(metadata)[0])
        properties |= {"s3.endpoint": endpoint} if (endpoint := s3.endpoint()) else {}
        names = "s3.access-key-id", "s3.secret-access-key", "s3.session-token"
        properties |= {n: key for n, key in zip(names, s3.role_keys() or (), strict=False) if key}
    with _reading("Iceberg", metadata):
        from pyiceberg.table import StaticTable

        return _iceberg_files(StaticTable.from_metadata(metadata, properties), metadata)


def _iceberg_files(table: Any, name: str) -> list[File]:
    def rows() -> Iterator[pa.Table]:
        with _reading("Iceberg", name):
            batches = table.scan().to_arrow_batch_reader()
            yield from gathered(batches.schema, batches)

    current, fields = table.current_snapshot(), table.schema().fields
    snapshot = f"Iceberg snapshot {current.snapshot_id if current else 'none'}"
    tasks = list(table.scan().plan_files())
    if (
        not tasks
        or any(task.file.file_format != "PARQUET" or task.delete_files for task in tasks)
        or any(schema.fields != fields for schema in table.schemas().values())
        or table.name_mapping()
    ):
        state = formats.digest(snapshot, str(table.schema()))
        uri = fs.plain_uri(table.metadata_location)
        return [LakePart(uri, 0, None, (), snapshot, state=state, rows=rows)]
    found = ((fs.plain_uri(task.file.file_path), task.file.file_size_in_bytes) for task in tasks)
    return [File(uri, size, None, (), snapshot) for uri, size in sorted(found)]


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
        return files_of_metadata(current_metadata(self.root))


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
        elif name == METADATA and uri.endswith(METADATA_SUFFIXES):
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
