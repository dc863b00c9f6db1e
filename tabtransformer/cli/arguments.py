"""Arguments that several commands take, and the rule for every command's flags."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tabtransformer.cli.answer import answer
from tabtransformer.errors import UserError

UsageError: Any = typer.BadParameter.__base__  # typer gives it no public name

PipelineFile = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[dotted.key=value ...]", help="Overrides, such as pretrain.steps=500."),
]
RunId = Annotated[
    str | None, typer.Option(metavar="ID", help="What results.json calls this run; else a new id.")
]
Count = Annotated[int, typer.Option(help="How many rows `select` chooses.", min=0)]
Random = Annotated[
    int, typer.Option(help="How many plain random rows it adds, to score the model on.", min=0)
]
Newest = Annotated[
    bool, typer.Option("--newest", help="`select` takes all rows from the latest month.")
]
PoolRows = Annotated[
    int | None,
    typer.Option(metavar="N", help="`select` chooses from a fair sample of N rows.", min=1),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(help="The MLflow store. Default: MLFLOW_TRACKING_URI, else runs/NAME/mlflow.db."),
]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="As in models:/churn-500/latest, or a pulled folder.")
]

Query = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SQL",
        help="Read this from the database whose URI is given. With two, the labels' comes first.",
    ),
]
Related = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=PATH",
        help="A related table, such as purchases=purchases/. Repeatable, also with one NAME.",
    ),
]
AsOf = Annotated[
    str | None,
    typer.Option(
        metavar="T", help="Use only events before this time or number, or before this column's."
    ),
]
ICEBERG = "iceberg:"  # before a table's name in its catalog


def inputs_of(texts: Sequence[str], queries: Sequence[str] | None) -> list[Any]:
    """Return a command's inputs as a pipeline file has them. Each database takes one query."""
    from tabtransformer.data.sql import SCHEMES, SQLITE

    waiting = list(queries or ())

    def one(text: str) -> Any:
        if text.startswith(ICEBERG):
            return {"iceberg": text.removeprefix(ICEBERG)}
        if text.lower().endswith((".db", ".sqlite", ".sqlite3")) and os.path.isfile(text):
            text = SQLITE + text
        if not text.startswith(SCHEMES):
            return text
        if not waiting:
            raise UserError("Give one --query for each database, as in 'select * from customers'.")
        return {"uri": text, "query": waiting.pop(0)}

    given = list(map(one, texts))
    if waiting:
        raise UserError(
            "Each --query needs a database in place of a file, as in postgresql://host/shop or "
            "sqlite:///shop.db."
        )
    return given


def inputs_and_related(
    texts: Sequence[str], related: Sequence[str] | None, queries: Sequence[str] | None
) -> tuple[list[Any], dict[str, list[Any]]]:
    """Return `inputs_of` the texts, and those of each table that `--related` names.

    The related tables' databases take their queries last, in the order given.
    """
    pairs = [text.partition("=")[::2] for text in related or ()]
    for name, path in pairs:
        if not path or not re.fullmatch(r"[^/\\:]+", name):  # it is not shown: a URI has passwords
            raise UserError("Write --related as NAME=PATH, as in purchases=purchases.parquet.")
    given = inputs_of([*texts, *(path for _, path in pairs)], queries)
    tables: dict[str, list[Any]] = {}
    for (name, _), each in zip(pairs, given[len(texts) :], strict=True):
        tables.setdefault(name, []).append(each)
    return given[: len(texts)], tables


def _setting_for(flag: str) -> str | None:
    """Return the one setting that a flag names, as --steps names pretrain.steps."""
    from tabtransformer.pipeline.config import known_keys

    name = flag.lstrip("-").replace("-", "_")
    keys = [key for key in known_keys() if f".{key}".endswith(f".{name}") and ".NAME" not in key]
    is_section = any(f".{name}." in f".{key}" for key in known_keys())
    return keys[0] if len(keys) == 1 and not is_section else None


class Command(TyperCommand):
    """Refuses a repeated flag that takes no list. Typer would keep only its last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        answer(command=self.name)
        try:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
        except UsageError as error:
            takes_settings = any(each.name == "overrides" for each in self.params)
            if takes_settings and (key := _setting_for(getattr(error, "option_name", ""))):
                message = f"No such option: {error.option_name}. Did you mean {key}=VALUE?"
                raise UsageError(message, ctx) from None
            raise
        for flag, count in Counter(given).items():
            if count > 1 and not flag.multiple:
                names = " or ".join([*flag.opts, *flag.secondary_opts])
                raise UserError(f"{names} is given {count} times. Give it once.")
        return super().parse_args(ctx, args)


_PANEL = "Text files and sheets: needed only where a message asks for one"
_FLAGS: dict[str, tuple[Any, str]] = {
    "separator": (str, "One character, or `tab`."),
    "header": (bool, "Whether the first row names the columns. Else: column_1, column_2, ..."),
    "columns": (str, "Names, separated by commas, for a file that has no header."),
    "skip_rows": (int, "Lines above the table, such as a title."),
    "skip_after_header": (int, "Rows between the header and the data, such as one of units."),
    "null_values": (list[str], "Text that means missing, besides an empty cell. Repeatable."),
    "decimal": (str, "The decimal mark."),
    "thousands": (str, "The mark between groups of three digits."),
    "date_format": (list[str], "As in %d/%m/%Y, or %Q for milliseconds. Repeatable."),
    "encoding": (str, "Default: utf-8."),
    "quote": (str, 'The character around cells, or `none`. Default: ".'),
    "escape": (str, "The character before a literal quote or separator."),
    "sheet": (str, "A workbook's sheet, by name or by number."),
}


def with_csv_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags. Those that are used reach it as `csv`, a dict.

    If the command has a --columns of its own, the one for a missing header is --column-names.
    """
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "csv"]
    renamed = {"columns": "column_names"} if any(p.name == "columns" for p in own) else {}

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(renamed.get(name, name)) for name in _FLAGS}
        if len(given["date_format"] or ()) == 1:
            (given["date_format"],) = given["date_format"]
        try:
            command(**arguments, csv={k: v for k, v in given.items() if v not in (None, [])})
        except UserError as error:
            if renamed:
                advice = r"--columns(?= .*\(data\.csv\.columns\))"
                error.args = (re.sub(advice, "--column-names", str(error)),)
            raise

    flags = [
        inspect.Parameter(
            renamed.get(name, name),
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
