"""Local paths and s3:// URIs behind pyarrow's filesystems, with atomic writes."""

import io
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from tabtransformer.errors import UserError
from tabtransformer.storage import s3

S3 = "s3://"
PARTIAL = ".partial"
LARGEST_S3_COPY = 1 << 30  # S3 copies at most 5 GB in one request, which is all that pyarrow makes


def is_remote(uri: str) -> bool:
    return "://" in uri


def without_credentials(text: str) -> str:
    """Drop the user and the password from every URI in a text."""
    text = re.sub(r"://[^\s/]*@", "://", text)
    return re.sub(r"(?i)(?<=[?&])(password|pwd)=[^&\s]*&?", "", text)


def locate(uri: str) -> tuple[FileSystem, str]:
    """Return the filesystem that holds a path or URI, and the path within it."""
    if not is_remote(uri):
        return LocalFileSystem(), os.path.abspath(uri)
    if not uri.startswith(S3):
        raise UserError(f"{uri.partition('://')[0]}:// is not supported. Use a path or s3://.")
    path = uri.removeprefix(S3).rstrip("/")
    bucket = path.partition("/")[0]
    if "@" in bucket or ":" in bucket:
        raise UserError("Give S3 credentials in the AWS_* variables: URIs end up in logs.")
    return s3.filesystem(bucket), path


def bucket_and_key(uri: str) -> tuple[str, str]:
    bucket, _, key = locate(uri)[1].partition("/")
    return bucket, key


def plain_uri(uri: str) -> str:
    """Turn a file:, s3a: or s3n: URI, as Hadoop and Spark write them, into a path or s3://."""
    return re.sub("^s3[an]://", S3, re.sub("^file:(//)?", "", uri))


def info(uri: str) -> FileInfo:
    """Return the type, size and time of what is at a URI. Only a file has a size."""
    filesystem, path = locate(uri)
    return filesystem.get_file_info(path)


def exists(uri: str) -> bool:
    return bool(info(uri).type != FileType.NotFound)


def is_file(uri: str) -> bool:
    return bool(info(uri).is_file)


def names_in(folder: str) -> list[str]:
    """Return the sorted names in a folder; none if it does not exist."""
    filesystem, path = locate(folder)
    entries = filesystem.get_file_info(FileSelector(path, allow_not_found=True))
    return sorted(entry.base_name for entry in entries)


def read(uri: str) -> bytes:
    filesystem, path = locate(uri)
    with filesystem.open_input_file(path) as file:
        return bytes(file.read())


def open_text(uri: str, encoding: str) -> TextIO:
    """Open a text file, which may be compressed, and leave its line endings as they are."""
    filesystem, path = locate(uri)
    return io.TextIOWrapper(filesystem.open_input_stream(path), encoding, newline="")


def write(uri: str, content: bytes) -> None:
    with writing(uri) as file:
        file.write(content)


def delete(uri: str) -> None:
    filesystem, path = locate(uri)
    filesystem.delete_file(path)


def delete_folder(uri: str) -> None:
    """Delete a folder and all in it, ignoring any failure."""
    with suppress(OSError):
        filesystem, path = locate(uri)
        filesystem.delete_dir(path)


def identity(uri: str) -> str:
    """Return one name for a file however it is reached: the URI, or the path with no links."""
    return uri if is_remote(uri) else os.path.realpath(uri)


def keep_mode(old: str, new: str) -> None:
    """Give a new file the permissions of the one that it replaces, if there is one."""
    with suppress(FileNotFoundError):
        shutil.copymode(old, new)


def _move(partial: str, uri: str) -> None:
    filesystem, path = locate(uri)
    if not is_remote(uri):
        with open(partial, "rb") as written:
            os.fsync(written.fileno())
    elif filesystem.get_file_info(partial).size > LARGEST_S3_COPY:
        bucket, key = bucket_and_key(uri)
        s3.copy_in_parts(bucket, partial.partition("/")[2], key)
        filesystem.delete_file(partial)
        return
    filesystem.move(partial, path)


def is_partial(name: str, of: str) -> bool:
    """Say whether `writing` gives this name to an unfinished file named `of`."""
    return bool(re.fullmatch(rf"\.{re.escape(of)}\.[0-9a-f]{{8}}\{PARTIAL}", name))


@contextmanager
def writing(uri: str) -> Iterator[pa.NativeFile]:
    """Open a file that appears under its name only once the block has ended without an error.

    If the name is a symbolic link, the link stays and its target is written.
    """
    filesystem, path = locate(target := identity(uri))
    if (held := filesystem.get_file_info(path).type) not in (FileType.File, FileType.NotFound):
        what = "a folder" if held == FileType.Directory else "a device or a pipe"
        raise UserError(f"{uri} is {what}, where a file is to be written.")
    folder, name = posixpath.split(path)
    partial = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}{PARTIAL}"
    if not is_remote(uri):
        os.makedirs(folder, exist_ok=True)
    try:
        with filesystem.open_output_stream(partial, compression=None) as file:
            if not is_remote(uri):  # before any content, which may be private
                keep_mode(path, partial)
            yield file
        _move(partial, target)
    except BaseException:
        with suppress(OSError):
            filesystem.delete_file(partial)
        raise
