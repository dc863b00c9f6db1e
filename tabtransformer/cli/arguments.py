"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
