"""Delta and Iceberg tables, whose names, types and live rows come from their own libraries.

A data file is read in place if its footer proves that it holds just what the table says. Any other
is a `LakePart`, whose copy has the table's columns and none of the deleted rows.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tabtransformer.data.readers import LakePart
from tabtransformer.data.readers.base import File, gathered
from tabtransformer.data.values import value_type_of
from tabtransformer.errors import OutageError, UserError, listing, missing_extra
from tabtransformer.storage import formats, fs, s3

METADATA_SUFFIXES = (".metadata.json", ".metadata.json.gz")
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_HINT = "version-hint.text"
# Delta's features that change no file's rows, or whose effect on each file is checked.
_UNDERSTOOD = {"timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_UNDERSTOOD |= {"columnMapping", "deletionVectors", "variantType"}
_FIELD_ID, _PHYSICAL_NAME = b"PARQUET:field_id", b"delta.columnMapping.physicalName"
_MAPPING_ID = b"delta.columnMapping.id"
_EXACT = {"string", "boolean", "date", "int", "long"}  # Iceberg's types with one spelling as text
_BATCH_ROWS = 16_384


@dataclass(frozen=True)
class Lake:
    """A table that was found by its folder."""

    root: str
    kind: str

    def live_files(self, among: Collection[str] | None = None) -> list[File]:
        """Return what holds its current rows: all of them, or those in the files `among`."""
        if self.kind == "Hudi":
            raise UserError(f"{self.root} is a Hudi table, which is not supported. Export it.")
        with _reading(self.kind, self.root):
            if self.kind == "Delta":
                return _delta_files(self.root, among)
            return _iceberg_files(_current_iceberg(self.root), self.root, among)


def lakes_among(uris: Iterable[str]) -> list[Lake]:
    """Return the tables whose logs these files are. A table with two logs counts as Delta."""
    found: dict[str, Lake] = {}
    for uri in uris:
        root, name = posixpath.split(posixpath.dirname(uri))
        if (kind := _LOGS.get(name)) == "Delta":
            found[root] = Lake(root, kind)
        elif kind == "Hudi" or (kind and uri.endswith(METADATA_SUFFIXES)):
            found.setdefault(root, Lake(root, kind))
    return list(found.values())


def lakes_above(folder: str) -> list[Lake]:
    """Return the table that a folder is a partition of, if any."""
    logs: list[str] = []
    while "=" in posixpath.basename(folder) or posixpath.basename(folder) == "data":
        folder = posixpath.dirname(folder)
        for name in _LOGS:
            with suppress(OSError):  # the user may have access to the partition alone
                logs += (f"{folder}/{name}/{each}" for each in fs.names_in(f"{folder}/{name}"))
    return lakes_among(logs)


@dataclass(frozen=True)
class IcebergTable:
    """The input `catalog.namespace.table`, in a catalog that pyiceberg is configured for."""

    name: str

    def files(self, folder: str = "") -> list[File]:
        """Return what holds its current rows. Nothing is copied to `folder` yet."""
        catalog, *path = self.name.split(".")
        if len(path) < 2 or not all([catalog, *path]):
            raise UserError(f"Name an Iceberg table as CATALOG.NAMESPACE.TABLE, not {self.name!r}.")
        with _reading("Iceberg", self.name):
            from pyiceberg.catalog import list_catalogs, load_catalog

            if catalog.lower() not in list_catalogs():
                raise UserError(
                    f"pyiceberg knows no catalog {catalog!r}. Describe it in ~/.pyiceberg.yaml, or "
                    f"set PYICEBERG_CATALOG__{catalog.upper().replace('-', '_')}__URI."
                )
            table = load_catalog(catalog, init_catalog_tables="false").load_table(tuple(path))
            return _iceberg_files(table, self.name)


def files_of_metadata(uri: str) -> list[File]:
    """Return what holds the rows of the Iceberg table that a metadata file describes."""
    with _reading("Iceberg", uri):
        return _iceberg_files(_static_iceberg(uri), uri)


@contextmanager
def _reading(kind: str, name: str) -> Iterator[None]:
    """Turn a library's failure in the block into a message. Its errors have no common class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ImportError) and re.match("deltalake|pyiceberg", error.name or ""):
            article = "an" if kind == "Iceberg" else "a"
            raise missing_extra(f"{name} is {article} {kind} table.", kind.lower()) from None
        cause = fs.without_credentials(str(error).strip().partition("\n")[0])
        raise UserError(f"Cannot read the {kind} table {name}: {cause}") from None


@dataclass(frozen=True, kw_only=True)
class _DataFile(File):
    """A file that is read in place."""

    identity: tuple[Any, ...]  # without what only repeats the file's own cells

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        return self.identity


def _leaves(kind: pa.DataType, key: bytes) -> set[tuple[Any, ...]]:
    """Return each plain value's path and value type. A step is a field's name and its `key`."""
    if not kind.num_fields:
        return {(value_type_of(kind),)}
    if not pa.types.is_struct(kind):  # writers differ in what they call a list's element
        return {("[]", *leaf) for leaf in _leaves(kind.field(0).type, key)}
    steps = {(f.name, (f.metadata or {}).get(key, f.name.encode())): f.type for f in kind}
    return {(*step, *leaf) for step, inner in steps.items() for leaf in _leaves(inner, key)}


def _proven(uris: Sequence[str], schema: pa.Schema, key: bytes) -> dict[str, set[str]]:
    """Return the files whose every field is the table's, by name, `key` and type, with the table's
    columns that each lacks."""
    allowed, columns = _leaves(pa.struct(schema), key), set(schema.names)

    def lacked(uri: str) -> set[str] | None:
        try:
            filesystem, path = fs.locate(uri)
            own = pq.read_schema(path, filesystem=filesystem)
        except (pa.ArrowException, OSError, UserError) as error:
            # A catalog may have keys that we lack. An outage must not decide how a table is read.
            if uri.startswith(fs.S3) and type(error) is OSError and "DENIED" not in str(error):
                raise OutageError(f"Cannot read {uri}: {error}") from error
            return None
        return columns.difference(own.names) if _leaves(pa.struct(own), key) <= allowed else None

    with ThreadPoolExecutor(16) as pool:
        found = zip(uris, pool.map(lacked, uris), strict=True)
        return {uri: names for uri, names in found if names is not None}


def _together(files: list[File], root: str, lacked: dict[str, set[str]]) -> list[File]:
    """Tell a table's files what only all of them show: the copies in use, and the columns that no
    file holds yet, which are missing in every row."""
    live = frozenset(file.state for file in files if isinstance(file, LakePart))
    empty = sorted(set.intersection(*[lacked.get(file.uri, set()) for file in files] or [set()]))
    nulls = tuple((name, None) for name in empty)

    def told(file: Any) -> File:
        if isinstance(file, LakePart):
            return replace(file, root=root, live=live)
        return replace(file, partition=file.partition + nulls, identity=(*file.identity, *empty))

    return sorted(map(told, files), key=lambda file: file.uri)


def _no_rows(uri: str, schema: pa.Schema, snapshot: str) -> File:
    state, rows = formats.digest(str(pa.struct(schema))), partial(gathered, schema, iter(()))
    return LakePart(uri, 0, None, (), snapshot, state=state, rows=rows, root=uri)


def _delta_files(root: str, among: Collection[str] | None) -> list[File]:
    from deltalake import DeltaTable

    options = s3.options_for_delta(fs.bucket_and_key(root)[0]) if fs.is_remote(root) else {}
    table = DeltaTable(root, storage_options=options)
    if unknown := sorted(set(table.protocol().reader_features or ()) - _UNDERSTOOD):
        raise UserError(
            f"The Delta table {root} has the feature {listing(unknown)}, which is not supported. "
            "Drop it with ALTER TABLE ... DROP FEATURE, or export the table as parquet."
        )
    metadata, snapshot = table.metadata(), f"Delta version {table.version()}"
    schema, keys = pa.schema(table.schema().to_arrow()), metadata.partition_columns
    by_id = metadata.configuration.get("delta.columnMapping.mode") == "id"
    described = json.loads(table.schema().to_json()), by_id
    added = pa.table(table.get_add_actions())  # flatten=True fails if only some files have a vector
    if not len(added):
        return [_no_rows(f"{root}/", schema, snapshot)]
    values = {key: pc.struct_field(added["partition"], [key]) for key in keys}
    written = {key: values[key].cast(pa.string()) for key in keys}
    texts = tuple(key for key in keys if schema.field(key).type == pa.string())
    # Earlier releases read the text "06" as the number 6, so their results must not be reused.
    padded = {key: pc.match_substring_regex(written[key], "^0[0-9]$") for key in texts}
    retyped = [key for key in texts if pc.any(padded[key]).as_py()]
    uris = [_delta_uri(root, path) for path in added["path"].to_pylist()]
    places = {uri: place for place, uri in enumerate(uris) if among is None or uri in among}
    has_vectors = "deletion_vector" in added.column_names
    vectors = added["deletion_vector"].to_pylist() if has_vectors else [None] * len(added)
    whole = [uri for uri, place in places.items() if not (vectors[place] or by_id)]
    lacked, masks = _proven(whole, schema, _PHYSICAL_NAME), cache(partial(_masks, table, root))

    def batches(uri: str) -> Iterator[pa.RecordBatch]:
        """deltalake's own scan takes no single file, and mixes its files' rows anew each time."""
        filesystem, path = fs.locate(uri)
        place, start = places[uri], 0
        with pq.ParquetFile(path, filesystem=filesystem, coerce_int96_timestamp_unit="us") as file:
            for stored in file.iter_batches(_BATCH_ROWS):
                rows = _projected(stored.to_struct_array(), pa.struct(schema), by_id)
                constant = {key: pa.repeat(values[key][place], len(rows)) for key in keys}
                columns = [constant.get(name, rows.field(name)) for name in schema.names]
                batch = pa.record_batch(columns, schema=schema)
                if vectors[place]:  # a mask may end at the last deleted row
                    mask = masks()[uri][start : start + len(rows)]
                    batch = batch.filter(
                        pa.concat_arrays([mask, pa.repeat(True, len(rows) - len(mask))])
                    )
                start += len(rows)
                yield batch

    def rows(uri: str) -> Iterator[pa.Table]:
        with _reading("Delta", root):
            yield from gathered(schema, batches(uri))

    files: list[File] = []
    for uri, place in places.items():
        partition = tuple((key, written[key][place].as_py()) for key in keys)
        file = File(uri, added["size_bytes"][place].as_py(), fs.info(uri).mtime_ns, partition)
        identity, own = file.fingerprint, vars(replace(file, snapshot=snapshot, text_keys=texts))
        if uri in lacked:
            files.append(_DataFile(**own, identity=(*identity, *retyped)))
        else:
            state = formats.digest(described, identity, vectors[place])
            files.append(LakePart(**own, state=state, rows=partial(rows, uri)))
    return _together(files, root, {uri: names - {*keys} for uri, names in lacked.items()})


def _delta_uri(root: str, written: str) -> str:
    path = fs.plain_uri(unquote(written))
    return path if path.startswith("/") or fs.is_remote(path) else f"{root}/{path}"


def _masks(table: Any, root: str) -> dict[str, pa.Array]:
    """Return which rows are live in each file that has a deletion vector."""
    found = pa.table(table.deletion_vectors())
    paths = (path.removeprefix(table.table_uri) for path in found["filepath"].to_pylist())
    masks = (mask.values for mask in found["selection_vector"])
    return {_delta_uri(root, path): mask for path, mask in zip(paths, masks, strict=True)}


def _projected(stored: pa.Array, kind: pa.DataType, by_id: bool) -> pa.Array:
    """Give a Delta file's values the table's type: its fields and no others, under its names."""

    def key(field: pa.Field, mark: bytes) -> bytes:
        return bytes((field.metadata or {}).get(mark, field.name.encode()).lower())

    gaps = stored.is_null()
    if pa.types.is_struct(kind):
        in_table, in_file = (_MAPPING_ID, _FIELD_ID) if by_id else (_PHYSICAL_NAME, b"")
        held = {key(field, in_file): stored.field(field.name) for field in stored.type}
        if by_id and not any(map(bytes.isdigit, held)):
            raise ValueError("It maps its columns by id, and one of its files has no ids.")
        columns = [
            _projected(held[own], field.type, by_id)
            if (own := key(field, in_table)) in held
            else pa.nulls(len(stored), field.type)
            for field in kind
        ]
        return pa.StructArray.from_arrays(columns, fields=list(kind), mask=gaps)
    if pa.types.is_map(kind):
        keys = _projected(stored.keys, kind.key_type, by_id)
        items = _projected(stored.items, kind.item_type, by_id)
        return pa.MapArray.from_arrays(stored.offsets, keys, items, kind, mask=gaps)
    if pa.types.is_list(kind):
        items = _projected(stored.values, kind.value_type, by_id)
        return pa.ListArray.from_arrays(stored.offsets, items, kind, mask=gaps)
    return stored.cast(kind)


def _static_iceberg(uri: str) -> Any:
    from pyiceberg.table import StaticTable

    options = s3.options_for_iceberg(fs.bucket_and_key(uri)[0]) if fs.is_remote(uri) else {}
    options["py-io-impl"] = "pyiceberg.io.pyarrow.PyArrowFileIO"
    return StaticTable.from_metadata(uri, options)


def _current_iceberg(root: str) -> Any:
    """Open the highest version. A hint is written after the commit, so it only names the table."""
    folder = f"{root}/metadata"
    names = fs.names_in(folder)
    found = [name for name in names if name.endswith(METADATA_SUFFIXES)]
    versions = {
        name: int(n[1]) if (n := re.match("v?([0-9]+)[.-]", name)) else -1 for name in found
    }
    hint = fs.read(f"{folder}/{_HINT}").decode(errors="replace").strip() if _HINT in names else ""
    if hint.isdigit():
        hinted = [name for name in found if versions[name] == int(hint)]
    else:
        hinted = [name for name in found if hint and name.startswith(hint)]
    # A table that was dropped and made again leaves a second series, which may be the longer.
    lowest = min(versions.values())
    first = hinted or [name for name in found if versions[name] == lowest]
    later = sorted(
        (name for name in found if versions[name] > versions[first[0]]), key=versions.__getitem__
    )
    if len(first) == 1:
        start = _static_iceberg(f"{folder}/{first[0]}")
        for _, alike in groupby(reversed(later), versions.get):
            tables = [_static_iceberg(f"{folder}/{name}") for name in alike]
            is_own = [each.metadata.table_uuid == start.metadata.table_uuid for each in tables]
            if is_own == [True]:
                return tables[0]
            if any(is_own) or not hinted:
                break
        else:
            return start
    raise UserError(
        f"Only its catalog knows the current state of the Iceberg table {root}. Give its name, as "
        "{iceberg: CATALOG.NAMESPACE.TABLE}, or the file that is its metadata_location, of "
        f"{listing(reversed(found), 3)} in {folder}."
    )


def _iceberg_files(table: Any, name: str, among: Collection[str] | None = None) -> list[File]:
    schema, current = table.schema(), table.current_snapshot()
    snapshot = f"Iceberg snapshot {current.snapshot_id if current else 'none'}"
    described = str(table.metadata.table_uuid), schema.as_struct().model_dump_json()
    tasks = {fs.plain_uri(task.file.file_path): task for task in table.scan().plan_files()}
    if not tasks:
        return [_no_rows(fs.plain_uri(table.metadata_location), schema.as_arrow(), snapshot)]
    tasks = {uri: task for uri, task in tasks.items() if among is None or uri in among}
    is_our_service = table.io.properties.get("s3.endpoint", s3.endpoint()) == s3.endpoint()
    whole = [uri for uri, task in tasks.items() if is_our_service and not task.delete_files]
    # In a file that lacks one of these, the table's cells are not empty.
    filled = {field.name for field in schema.fields if field.initial_default is not None}
    specs = table.specs()
    filled |= {schema.find_column_name(f.source_id) for s in specs.values() for f in s.fields}
    lacked = _proven(whole, schema.as_arrow(), _FIELD_ID)
    lacked = {uri: names for uri, names in lacked.items() if not names & filled}
    files: list[File] = []
    for uri, task in tasks.items():
        partition = _iceberg_partition(schema, specs[task.file.spec_id], task.file.partition)
        texts = tuple(key for key, _ in partition if str(schema.find_type(key)) == "string")
        file = File(uri, task.file.file_size_in_bytes, None, partition, snapshot, texts)
        if uri in lacked:
            identity = File(uri, file.size, None, ()).fingerprint
            files.append(_DataFile(**vars(file), identity=identity))
        else:
            deletes = sorted(posixpath.basename(each.file_path) for each in task.delete_files)
            mapping = table.properties.get("schema.name-mapping.default")
            state = formats.digest(described, mapping, uri, file.size, deletes)
            rows = partial(_iceberg_rows, table, name, task)
            files.append(LakePart(**vars(file), state=state, rows=rows))
    return _together(files, table.location(), lacked)


def _iceberg_partition(schema: Any, spec: Any, values: Any) -> tuple[tuple[str, Any], ...]:
    """Return the columns that have one value in all of a file's rows, which a bucket's lacks."""
    columns = {field.field_id: field for field in schema.fields}
    pairs = []
    for place, field in enumerate(spec.fields):
        column, value = columns.get(field.source_id), values[place]
        if column and str(field.transform) == "identity" and str(column.field_type) in _EXACT:
            text = field.transform.to_human_string(column.field_type, value)
            pairs.append((column.name, None if value is None else text))
    return tuple(pairs)


def _iceberg_rows(table: Any, name: str, task: Any) -> Iterator[pa.Table]:
    from pyiceberg.expressions import AlwaysTrue
    from pyiceberg.io.pyarrow import ArrowScan

    with _reading("Iceberg", name):
        schema = table.schema().as_arrow()
        scan = ArrowScan(table.metadata, table.io, table.schema(), AlwaysTrue())
        yield from gathered(
            schema, (batch.cast(schema) for batch in scan.to_record_batches([task]))
        )
