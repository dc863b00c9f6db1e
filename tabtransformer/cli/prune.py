"""The command that deletes old versions and checkpoints."""

from typing import Annotated

import typer
from rich.filesize import decimal

from tabtransformer.cli.answer import answer
from tabtransformer.cli.arguments import Overrides, PipelineFile
from tabtransformer.cli.display import print_table

Keep = Annotated[
    int, typer.Option(metavar="N", min=1, help="How many of each name's newest versions stay.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Delete them. Without it, they are only listed.")]


def prune(file: PipelineFile, keep: Keep, overrides: Overrides = None, yes: Yes = False) -> None:
    """List the pipeline's old versions and checkpoints that nothing needs, or delete them."""
    from tabtransformer.pipeline.config_file import load_pipeline

    pipeline = load_pipeline(file, overrides or ())
    from tabtransformer.pipeline import prune

    found = prune.prune(pipeline, keep, delete=yes)
    answer(
        tracking_uri=found.store.shown,
        deleted=yes,
        versions=[{"uri": uri, "bytes": size} for uri, size in found.versions.items()],
        checkpoints=[{"path": path, "bytes": size} for path, size in found.checkpoints.items()],
        bytes=found.size,
        kept=found.kept,
    )
    if found.kept:
        print_table(("Kept", "Because"), found.kept.items(), range(0))
        print()
    if not (going := found.versions | found.checkpoints):
        print(f"Nothing of {pipeline.name} is left to delete in {found.store.shown}.")
        return
    rows = [(each, decimal(size)) for each, size in going.items()]
    print_table(("Deleted" if yes else "To delete", "Size"), rows, range(1, 2))
    size = decimal(found.size)
    print(f"\nFreed {size}." if yes else f"\nNothing was deleted. --yes would free {size}.")
