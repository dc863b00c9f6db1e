"""How a CSV or TSV file is written. Nothing here is guessed from a file's content."""

import io
import shlex
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def as_items(value: Any) -> list[str]:
    items = value.split(",") if isinstance(value, str) else as_list(value)
    return [str(item).strip() for item in items]


Texts = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class Dialect(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    separator: str | None = Field(
        default=None, description="One character, or `tab`. A comma; in `*.tsv`, a tab"
    )
    header: bool | None = Field(
        default=None,
        description="Whether the first row names the columns. True, unless `columns` is given. "
        "Unnamed columns are `column_1`, `column_2` and so on",
    )
    columns: Annotated[tuple[str, ...], BeforeValidator(as_items)] = Field(
        default=(), description="The columns' names, in the file's order"
    )
    skip_rows: int = Field(default=0, ge=0, description="Lines above the table, such as a title")
    null_values: Texts = Field(
        default=(), description="What means missing, besides an empty cell and `NaN`"
    )
    decimal: Literal[".", ","] = Field(default=".", description="The decimal mark")
    thousands: Literal[",", ".", " ", "'"] | None = Field(
        default=None, description="The mark between groups of three digits"
    )
    date_format: str | None = Field(
        default=None, description="Of dates that are not ISO, as in `%d.%m.%Y` or `%m/%d/%y %H:%M`"
    )
    encoding: str = Field(default="utf-8", description="Any of Python's, such as `cp1252`")

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator in ("tab", r"\t"):
            return "\t"
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise ValueError(f"give one character or `tab`, not {separator!r}")
        return separator

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is unknown; try utf-8, cp1252 or utf-16") from None
        return encoding

    def separator_of(self, uri: str) -> str:
        return self.separator or ("\t" if ".tsv" in uri.lower().rpartition("/")[2] else ",")


def setting(key: str, value: object) -> str:
    """Spell a setting for a message, both as a flag and as a key of the pipeline file."""
    if value is False:
        return f"--no-{key} (data.csv.{key}: false)"
    text = "tab" if value == "\t" else str(value)
    return f"--{key.replace('_', '-')} {shlex.quote(text)} (data.csv.{key})"
