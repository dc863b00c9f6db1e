"""What a file's first bytes say that it is."""

import re

from tabtransformer.errors import UserError

FIRST_BYTES = 512
_EXPORT = "Export the table as parquet or CSV."
_FOREIGN = {
    rb"SQLite format 3\0": ("a SQLite database", _EXPORT),
    rb".{8}DUCK.\0": ("a DuckDB database", _EXPORT),
    rb"\0\x01\0\0Standard (Jet|ACE)": ("an Access database", _EXPORT),
    rb"ORC.{0,8}[\0-\x08]": ("an ORC file", _EXPORT),
    rb"Obj\x01": ("an Avro file", _EXPORT),
    rb"\x89HDF": ("an HDF5 file", _EXPORT),
    rb"\x80[\x02-\x05]": ("a Python pickle", _EXPORT),
    rb"\x93NUMPY": ("a NumPy array", _EXPORT),
    rb"\$FL[23]@": ("an SPSS file", _EXPORT),
    rb"<stata_dta>": ("a Stata file", _EXPORT),
    rb"\0{12}\xc2\xea\x81\x60": ("a SAS file", _EXPORT),
    rb"RD[XA][23]\n|X\n\0\0\0": ("an R data file", _EXPORT),
    rb"%PDF-": ("a PDF document", _EXPORT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": ("an image", _EXPORT),
    rb"(?i:\s*<(!doctype html|html|\?xml ))": ("an HTML or XML page", _EXPORT),
    rb"version https://git-lfs": ("a pointer of Git LFS", "Fetch its content with `git lfs pull`."),
    rb"\x1f\x8b": ("compressed with gzip", "Give it the extension .gz."),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", "Give it the extension .bz2."),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "Give it the extension .zst."),
    rb"\xfd7zXZ": ("compressed with xz", "Unpack it first."),
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": ("an archive", "Unpack it first."),
}


def is_binary(first_bytes: bytes) -> bool:
    """UTF-16 counts too. Bytes 1 and 28 to 31 don't: some text files have them as separators."""
    return bool(re.search(rb"[\0\x02-\x08\x0e-\x19]", first_bytes))


def is_json(first_bytes: bytes) -> bool:
    start = first_bytes.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # in any Unicode
    return bool(re.match(rb'\s*(\{\s*["}]|\[\s*[\[\]{])', start))


def may_be_csv(first_bytes: bytes) -> bool:
    is_other = first_bytes.startswith((b"PK\x03", b"PAR1\x15", b"ARROW1\0")) or is_json(first_bytes)
    return not is_other and not _foreign(first_bytes)


def _foreign(first_bytes: bytes) -> tuple[str, str] | None:
    found = (kind for start, kind in _FOREIGN.items() if re.match(start, first_bytes, re.DOTALL))
    return next(found, None)


def refuse_foreign(uri: str, first_bytes: bytes) -> None:
    """Refuse a file of a known kind that no reader takes."""
    if found := _foreign(first_bytes):
        raise UserError(f"{uri} is {found[0]}. {found[1]}")
