"""The user's settings for text files and sheets. What is not set is found from the file."""

import io
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tabtransformer.errors import setting

NO_QUOTE = "none"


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

    separator: str | None = Field(default=None, description="One character, or `tab`")
    header: bool | None = Field(
        default=None,
        description="Whether the first row names the columns. True, unless `columns` is given. "
        "Unnamed columns are `column_1`, `column_2` and so on",
    )
    columns: Annotated[tuple[str, ...], BeforeValidator(as_items)] = Field(
        default=(), description="The columns' names, in the file's order"
    )
    skip_rows: int = Field(default=0, ge=0, description="Lines above the table, such as a title")
    skip_after_header: int = Field(
        default=0, ge=0, description="Rows between the header and the data, such as one of units"
    )
    null_values: Texts = Field(
        default=(), description="What means missing in every column, besides an empty cell"
    )
    decimal: Literal[".", ","] = Field(default=".", description="The decimal mark")
    thousands: Literal[",", ".", " ", "'"] | None = Field(
        default=None, description="The mark between groups of three digits"
    )
    date_format: str | tuple[str, ...] | None = Field(
        default=None,
        description="As in `%d/%m/%Y`, or `%Q` for milliseconds since 1970. One, or a list",
    )
    encoding: str = Field(default="utf-8", description="Any of Python's, such as `cp1252`")
    quote: str = Field(
        default='"', description="The character around a cell that holds the separator, or `none`"
    )
    escape: str | None = Field(
        default=None, description="The character before a literal quote or separator, often `\\`"
    )
    sheet: Annotated[str | None, Field(coerce_numbers_to_str=True)] = Field(
        default=None, description="A workbook's sheet, by name or by number"
    )

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator in ("tab", r"\t"):
            return "\t"
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise ValueError(f"give one character or `tab`, not {separator!r}")
        return separator

    @field_validator("quote")
    @classmethod
    def _one_character_or_none(cls, quote: str) -> str:
        if quote.lower() in (NO_QUOTE, ""):
            return NO_QUOTE
        if len(quote) != 1 or quote.isspace():
            raise ValueError(f"give one character or `{NO_QUOTE}`, not {quote!r}")
        return quote

    @field_validator("escape")
    @classmethod
    def _one_visible_character(cls, escape: str | None) -> str | None:
        if escape is not None and (len(escape) != 1 or escape.isspace()):
            raise ValueError(f"give one character, not {escape!r}")
        return escape

    @field_validator("date_format")
    @classmethod
    def _one_alone(cls, given: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        """Drop repeated date formats and unwrap a list of one, so equal settings hash alike."""
        formats = tuple(dict.fromkeys(as_list(given)))
        return formats if len(formats) > 1 else next(iter(formats), None)

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is unknown; try utf-8, cp1252 or utf-16") from None
        return encoding

    @property
    def date_formats(self) -> tuple[str, ...]:
        return tuple(filter(None, as_list(self.date_format)))

    @property
    def has_header(self) -> bool:
        return not self.columns if self.header is None else self.header

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark, if the user gave it or a thousands mark that leaves no choice."""
        if "decimal" in self.model_fields_set or self.decimal == ",":
            return self.decimal
        return {",": ".", ".": ","}.get(self.thousands or "")

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _marks_differ(self) -> Self:
        if self.thousands and self.thousands == self.decimal_mark:
            raise ValueError(f"the decimal mark and the thousands mark are both {self.decimal!r}")
        return self


NAME_THE_COLUMNS = (
    f" If its first row is no header, give either {setting('columns', 'NAME,NAME,...')} or "
    f"{setting('header', False)}."
)
