"""The live files of a Delta Lake table."""

from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileType

from tabtransformer.errors import UserError, listing, missing_extra
from tabtransformer.storage import fs, s3
from tabtransformer.table.readers.base import File

LOG = "_delta_log"
# The features under which a data file's rows are still the table's.
_HARMLESS = {"timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_IN_WORDS = {"deletionVectors": "deletion vectors", "columnMapping": "column mapping"}


def live_files(root: str) -> list[File]:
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
