"""Arguments that several commands take, and the rule for every command's flags."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tabtransformer.errors import UserError

PipelineFile = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[dotted.key=value ...]", help="Overrides, such as pretrain.steps=500."),
]
Count = Annotated[int, typer.Option(help="How many rows `select` chooses.", min=0)]
Random = Annotated[
    int, typer.Option(help="How many plain random rows it adds, to score the model on.", min=0)
]
TrackingUri = Annotated[
    str | None,
    typer.Option(help="The MLflow store. Default: MLFLOW_TRACKING_URI, else runs/NAME/mlflow.db."),
]
Source = Annotated[
    str, typer.Argument(metavar="MODEL", help="As in models:/churn-500/latest, or a pulled folder.")
]


class Command(TyperCommand):
    """Refuses a repeated flag that takes no list. Typer would keep only its last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and not flag.multiple:
                names = " or ".join([*flag.opts, *flag.secondary_opts])
                raise UserError(f"{names} is given {count} times. Give it once.")
        return super().parse_args(ctx, args)
