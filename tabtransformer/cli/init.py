"""The command that writes a pipeline file."""

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tabtransformer.cli import display
from tabtransformer.cli.answer import answer
from tabtransformer.cli.arguments import (
    AsOf,
    Query,
    Related,
    TrackingUri,
    inputs_and_related,
    with_csv_flags,
)
from tabtransformer.errors import UserError

if TYPE_CHECKING:
    from tabtransformer.pipeline.config import Pipeline


@with_csv_flags
def init(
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
    label: Annotated[
        str | None, typer.Option(help="The column to predict. With none, `run` only pretrains.")
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(metavar="URI", help="Fine-tune this one, as in models:/shop-backbone."),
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
    tracking_uri: TrackingUri = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write a pipeline file for a table, and show each column's role."""
    from tabtransformer.data.sql import SQLITE
    from tabtransformer.pipeline import init as init_pipeline
    from tabtransformer.pipeline.config_file import load_pipeline

    overrides = overrides or []
    if data and (unlabeled or related) and re.match(r"[\w.-]+=", data) and not Path(data).exists():
        overrides.insert(0, data)
        data = None
    if data is None and not (unlabeled or related):
        raise UserError("Give the labeled rows or, if there are none yet, --unlabeled.")
    if not label and (data is not None or classes):
        raise UserError(
            "Say which column to predict, with --label. To pretrain with no label, give the rows "
            "as --unlabeled alone."
        )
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
    section = {name: value for name, value in given.items() if value}
    if data is not None:
        section["labeled"] = labeled
    if tracking_uri and tracking_uri.startswith(SQLITE):  # so that `run` finds it from any folder
        tracking_uri = SQLITE + os.path.abspath(tracking_uri.removeprefix(SQLITE))
    overview = init_pipeline.write_pipeline(
        section, overrides, output, name, preset, backbone, tracking_uri
    )
    display.print_overview(overview)
    print(f"\nWrote {output}, which registers {', '.join(overview.models)}.")
    written, rounds = load_pipeline(output), output.parent / init_pipeline.ROUNDS
    commands = _commands_for(written, output, None if data else rounds / "round-1.xlsx")
    for step, command in zip(("Next", "Then"), commands, strict=False):
        print(f"{step}: {command}")
    if written.ends_at_backbone:
        print(f"Then, for each label: {_init_on(written)}")
    left_out = overview.vocabulary.left_out
    answer(
        pipeline=output,
        name=written.name,
        workdir=written.workdir,
        backbone=overview.backbone,
        models=list(overview.models),
        rows=overview.rows,
        labels=overview.labels,
        roles={n: role for n, role in overview.vocabulary.roles.items() if n not in left_out},
        left_out=left_out,
        next=commands,
    )


def _commands_for(pipeline: "Pipeline", file: Path, first_round: Path | None) -> list[str]:
    """Return the commands to go on with. `first_round` is None if there are labels already."""
    steps = [["run", file]]
    if first_round and not pipeline.ends_at_backbone:
        select = ["select", file, "--count", "25", "--output", first_round]
        steps = [["pretrain", file], select] if pipeline.pretrains else [select, *steps]
    return [shlex.join(["tabtransformer", *map(str, step)]) for step in steps]


def _init_on(pipeline: "Pipeline") -> str:
    """Return the form of the command that builds on a pipeline's backbone."""
    flags = ["--backbone", f"models:/{pipeline.backbone_name}@champion"]
    for table in pipeline.data.related:
        flags += ["--related", f"{table}=PATH"]
    flags += ["--as-of", "T"] * pipeline.data.is_timed
    flags += ["--tracking-uri", "URI"] * bool(pipeline.tracking_uri)
    return f"tabtransformer init LABELS --label NAME {shlex.join(flags)} --output NAME.yaml"
