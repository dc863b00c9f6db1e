"""The command that writes a pipeline file."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tabtransformer.cli import display
from tabtransformer.cli.arguments import (
    AsOf,
    Query,
    Related,
    inputs_and_related,
    with_csv_flags,
)
from tabtransformer.errors import UserError


@with_csv_flags
def init(
    label: Annotated[str, typer.Option(help="The column to predict.")],
    data: Annotated[
        str | None,
        typer.Argument(help="The labeled rows, if any: a path, a database's URI or iceberg:NAME."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[dotted.key=value ...]", help="More keys, as in data.ignore=[zip]."
        ),
    ] = None,
    unlabeled: Annotated[
        list[str] | None, typer.Option(help="Rows to pretrain on; else DATA. Repeatable.")
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(help="The column that names a row. With it, DATA needs only the labels."),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B", help="The label's classes. Others are refused.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("pipeline.yaml"),
    name: Annotated[str | None, typer.Option(help="The models' name; else DATA's.")] = None,
    preset: Annotated[str, typer.Option(help="Or single-v100, or multi-gpu.")] = "laptop",
    related: Related = None,
    as_of: AsOf = None,
    query: Query = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write a pipeline file for a table, and show each column's role."""
    from tabtransformer.pipeline import init as init_pipeline

    overrides = overrides or []
    if data and (unlabeled or related) and re.match(r"[\w.-]+=", data) and not Path(data).exists():
        overrides.insert(0, data)
        data = None
    if data is None and not (unlabeled or related):
        raise UserError("Give the labeled rows or, if there are none yet, --unlabeled.")
    if as_of and not related:
        raise UserError("--as-of cuts off the events of related tables, so give those: --related.")
    texts = [*([] if data is None else [data]), *(unlabeled or ())]
    shards, paths = inputs_and_related(texts, related, query)
    tables = {table: {"path": own[0] if len(own) == 1 else own} for table, own in paths.items()}
    if data is None and csv:  # the rounds that `select` writes need no settings
        tables = {table: own | {"csv": dict(csv)} for table, own in tables.items()}
        csv = {"unlabeled": csv} if unlabeled else {}
    labeled = None if data is None else shards.pop(0)
    shards = shards[0] if len(shards) == 1 else shards
    given = {"unlabeled": shards, "labeled": labeled, "label": label, "key": key, "csv": csv}
    given["classes"] = classes and [name.strip() for name in classes.split(",")]
    given |= {"as_of": as_of, "related": tables}
    section = {name: value for name, value in given.items() if value or name == "label"}
    if data is not None:
        section["labeled"] = labeled
    overview = init_pipeline.write_pipeline(section, overrides, output, name, preset)
    display.print_overview(overview)
    print(f"\nWrote {output}, which registers {', '.join(overview.models)}.")
    file = shlex.quote(str(output))
    if data is None:
        first = shlex.quote(str(output.parent / init_pipeline.ROUNDS / "round-1.xlsx"))
        print(f"Next: tabtransformer pretrain {file}")
        print(f"Then: tabtransformer select {file} --count 25 --output {first}")
    else:
        print(f"Next: tabtransformer run {file}")
