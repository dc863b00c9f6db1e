"""The flags that say how a text file or a sheet is written."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

_PANEL = "Text files and sheets"
_FLAGS: dict[str, tuple[Any, str]] = {
    "separator": (str, "One character, or `tab`. Default: a comma; in *.tsv, a tab."),
    "header": (bool, "Whether the first row names the columns. Else: column_1, column_2, ..."),
    "columns": (str, "Names, separated by commas, for a file that has no header."),
    "skip_rows": (int, "Lines above the table, such as a title."),
    "skip_after_header": (int, "Rows between the header and the data, such as one of units."),
    "null_values": (list[str], "Text that means missing, besides an empty cell. Repeatable."),
    "decimal": (str, "The decimal mark. Default: a point."),
    "thousands": (str, "The mark between groups of three digits."),
    "date_format": (list[str], "Of dates that are not ISO, as in %d.%m.%Y. Repeatable."),
    "encoding": (str, "Default: utf-8."),
    "quote": (str, 'The character around cells, or `none`. Default: ".'),
    "escape": (str, "The character before a literal quote or separator."),
    "sheet": (str, "A workbook's sheet, by name or by number. Default: the first."),
}


def with_csv_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags. Those that are used reach it as `csv`, a dict."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _FLAGS}
        if len(given["date_format"] or ()) == 1:
            (given["date_format"],) = given["date_format"]
        command(**arguments, csv={k: v for k, v in given.items() if v not in (None, [])})

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "csv"]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, typer.Option(help=text, show_default=False, rich_help_panel=_PANEL)
            ],
        )
        for name, (kind, text) in _FLAGS.items()
    ]
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
    return run
