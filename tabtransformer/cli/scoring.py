"""The commands that run a model over files of rows."""

import json
import os
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tabtransformer.cli.answer import answer, so_far
from tabtransformer.cli.arguments import (
    AsOf,
    ModelArgument,
    Query,
    Related,
    TrackingUri,
    inputs_and_related,
    with_csv_flags,
)
from tabtransformer.cluster import joblog, process

if TYPE_CHECKING:
    from tabtransformer.data.sources import Files
    from tabtransformer.pipeline.evaluate import Slice
    from tabtransformer.pipeline.predict import Request
    from tabtransformer.scoring.model import Model
    from tabtransformer.scoring.scorers import Scorer

BackboneArgument = Annotated[
    str,
    typer.Argument(metavar="BACKBONE", help="As in models:/churn-backbone@champion, or a folder."),
]
Input = Annotated[
    str,
    typer.Argument(
        metavar="INPUT", help="A file, a folder, a glob, a database's URI, or iceberg:NAME."
    ),
]
InputOrKeys = Annotated[
    str,
    typer.Argument(
        metavar="INPUT",
        help="A file, a folder, a glob, a database's URI, iceberg:NAME, or keys:NAME for a row "
        "per key of a related table.",
    ),
]
Output = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="*.parquet, *.csv, *.tsv or FOLDER/.")
]
Keep = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Copy this column, such as an id, to OUTPUT. Repeatable."),
]
OnRay = Annotated[
    bool, typer.Option("--ray", help="Use Ray Data: at RAY_ADDRESS, else on this machine's cores.")
]
Address = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Run as a job of the Ray cluster at this dashboard."),
]
Gpu = Annotated[
    bool, typer.Option("--gpu", help="Run the network on a GPU; on Ray, on all of them.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace OUTPUT even if cells in it would be lost.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="Predict the positive class from this probability on."),
]


@with_csv_flags
def predict(
    model: ModelArgument,
    rows: InputOrKeys,
    output: Output,
    keep: Keep = None,
    ray: OnRay = False,
    address: Address = None,
    tracking_uri: TrackingUri = None,
    threshold: Threshold = None,
    interval: Annotated[
        bool, typer.Option("--interval", help="Add each row's 90% bounds.")
    ] = False,
    explain: Annotated[
        int, typer.Option(metavar="N", min=0, help="Add each row's N main reasons.")
    ] = 0,
    audit: Annotated[
        bool, typer.Option("--audit", help="Add the chance that each row's oddest cell is wrong.")
    ] = False,
    backbone: Annotated[
        str | None,
        typer.Option(metavar="URI", help="Audit with this backbone, in place of the model's own."),
    ] = None,
    gpu: Gpu = False,
    overwrite: Overwrite = False,
    query: Query = None,
    related: Related = None,
    as_of: AsOf = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write a prediction for each row, in order, with its probability for a class."""
    inputs = _sources(*inputs_and_related([rows], related, query), csv)
    request = _request(inputs, output, keep, gpu, overwrite, as_of)
    from tabtransformer.cli import display
    from tabtransformer.pipeline.predict import backbone_to_audit
    from tabtransformer.scoring.cleaning import AuditedPredictor
    from tabtransformer.scoring.scorers import Predictor

    loaded = _load(model, tracking_uri, threshold)
    scorer = Predictor(loaded, interval, explain)
    if audit or backbone:
        found = backbone_to_audit(loaded, backbone, tracking_uri)
        scorer = AuditedPredictor(loaded, interval, explain, backbone=found)
    _score(scorer, request, ray, address)
    if loaded.only_ranks:
        process.stderr.print(display.ranking(loaded.target.positive_class), soft_wrap=True)
    elif (positive := loaded.target.positive_class) is not None:
        process.stderr.print(f"`probability` is that of {positive!r}.", soft_wrap=True)


@with_csv_flags
def evaluate(
    model: ModelArgument,
    rows: Input,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also score each of its values.")
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Rows alike in it count as one for the intervals."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="If it has another name than in training.")
    ] = None,
    threshold: Threshold = None,
    tracking_uri: TrackingUri = None,
    query: Query = None,
    related: Related = None,
    as_of: AsOf = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Score a model on labeled rows that it has not seen, with 90% intervals."""
    from tabtransformer.cli import display
    from tabtransformer.pipeline import evaluate

    source, tables = _sources(*inputs_and_related([rows], related, query), csv)
    loaded = _load(model, tracking_uri, threshold)
    slices = evaluate.evaluate(loaded, source, label, by, group or [], tables, as_of)
    whole, *parts = slices
    answer(**_fields_of(whole), slices=[{"value": each.value} | _fields_of(each) for each in parts])
    display.print_evaluation(slices, loaded.target, by, loaded.only_ranks)


@with_csv_flags
def embed(
    model: ModelArgument,
    rows: InputOrKeys,
    output: Output,
    width: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Give N numbers per row, for search and clustering."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Mask these columns, such as a label, in every row."),
    ] = None,
    keep: Keep = None,
    ray: OnRay = False,
    address: Address = None,
    tracking_uri: TrackingUri = None,
    gpu: Gpu = False,
    overwrite: Overwrite = False,
    query: Query = None,
    related: Related = None,
    as_of: AsOf = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write each row's embedding, in order, by a backbone or by a model's encoders."""
    inputs = _sources(*inputs_and_related([rows], related, query), csv)
    request = _request(inputs, output, keep, gpu, overwrite, as_of)
    from tabtransformer.data.writing import is_text
    from tabtransformer.registry.loading import load_either
    from tabtransformer.scoring.model import Model
    from tabtransformer.scoring.scorers import Embeddings

    loaded = load_either(pinned := _pinned(model, tracking_uri), tracking_uri)
    if isinstance(loaded, Model):
        origin = {"backbone": loaded.lineage.get("backbone", ""), "model": pinned}
        loaded = replace(loaded.backbone, source=pinned)
    else:
        origin = {"backbone": pinned}
    backbone = loaded.masking(_names(ignore, loaded.vocabulary.roles), "--ignore")
    scorer = Embeddings(backbone, width, origin, in_each_row=bool(ignore) and is_text(output))
    answer(**scorer.record)
    _score(scorer, request, ray, address)


@with_csv_flags
def impute(
    backbone: BackboneArgument,
    rows: Input,
    output: Output,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Fill only these columns.")
    ] = None,
    draws: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1000, help="Write each row N times, with plausible values."
        ),
    ] = None,
    certainty: Annotated[
        bool, typer.Option("--certainty", help="Add which cells were filled, and how sure each is.")
    ] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this column as it is, gaps and all. Repeatable."),
    ] = None,
    ray: OnRay = False,
    address: Address = None,
    tracking_uri: TrackingUri = None,
    gpu: Gpu = False,
    overwrite: Overwrite = False,
    query: Query = None,
    related: Related = None,
    as_of: AsOf = None,
    *,
    csv: dict[str, Any],
) -> None:
    """Write the whole table with its gaps filled, and every other cell as it was."""
    inputs = _sources(*inputs_and_related([rows], related, query), csv)
    request = _request(inputs, output, keep, gpu, overwrite, as_of)
    from tabtransformer.registry.loading import load_backbone
    from tabtransformer.scoring.cleaning import Filler

    loaded = load_backbone(backbone, tracking_uri)
    names = _names(columns, loaded.vocabulary.columns)
    answer(backbone=loaded.source)
    _score(Filler(loaded, names, draws or 0, certainty), request, ray, address)


@with_csv_flags
def audit(
    backbone: BackboneArgument,
    rows: Input,
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="*.xlsx, *.csv, *.tsv or *.parquet.")
    ],
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1_000_000, help="List the N worst cells, whatever their chance."
        ),
    ] = None,
    keep: Keep = None,
    ray: OnRay = False,
    address: Address = None,
    tracking_uri: TrackingUri = None,
    gpu: Gpu = False,
    overwrite: Overwrite = False,
    query: Query = None,
    related: Related = None,
    as_of: AsOf = None,
    *,
    csv: dict[str, Any],
) -> None:
    """List the cells that are more likely wrong than right, worst first, and write a page."""
    inputs = _sources(*inputs_and_related([rows], related, query), csv)
    request = _request(inputs, output, keep, gpu, overwrite, as_of, is_list=True)
    from tabtransformer.registry.loading import load_backbone
    from tabtransformer.scoring.cleaning import Auditor

    loaded = load_backbone(backbone, tracking_uri)
    answer(backbone=loaded.source)
    _score(Auditor(loaded, top), request, ray, address)


def _fields_of(part: "Slice") -> dict[str, Any]:
    scores = {key: own.value for key, own in part.scores.items()}
    intervals = {key: [own.low, own.high] for key, own in part.scores.items()}
    return {
        "rows": part.rows,
        "positives": part.positives,
        "scores": scores,
        "intervals": intervals,
    }


def _names(given: list[str] | None, known: Collection[str]) -> list[str]:
    """Split a flag's lists of columns at their commas, unless a column's own name has one."""
    parts = ([each] if each in known else each.split(",") for each in given or ())
    return [name if name in known else name.strip() for own in parts for name in own]


def _pinned(source: str, tracking_uri: str | None) -> str:
    """Return the version that a URI means now, or a folder's whole path."""
    if os.path.isdir(source):
        return os.path.abspath(source)
    from tabtransformer.registry.store import Store

    return Store.for_reading(tracking_uri, source).resolve(source).uri


def _sources(
    rows: list[Any], related: dict[str, list[Any]], flags: dict[str, Any]
) -> tuple["Files", dict[str, "Files"]]:
    """Return where the rows and each related table are. The flags hold for all text files."""
    from tabtransformer.pipeline.config_file import files_with_flags

    tables = {name: files_with_flags(named, flags) for name, named in related.items()}
    return files_with_flags(rows, flags), tables


def _request(
    inputs: tuple["Files", dict[str, "Files"]],
    output: str,
    keep: list[str] | None,
    gpu: bool,
    overwrite: bool,
    as_of: str | None,
    is_list: bool = False,
) -> "Request":
    """Return the scoring commands' shared arguments. A wrong name shows before torch loads."""
    from tabtransformer.data import writing

    (writing.check_list_name if is_list else writing.check_name)(output)
    from tabtransformer.pipeline.predict import Request

    return Request(inputs[0], output, keep or [], gpu, overwrite, inputs[1], as_of)


def _load(model: str, tracking_uri: str | None, threshold: float | None) -> "Model":
    from tabtransformer.registry.loading import load_model

    loaded = load_model(pinned := _pinned(model, tracking_uri), tracking_uri)
    loaded = loaded if threshold is None else loaded.with_threshold(threshold)
    answer(model=pinned, backbone=loaded.lineage.get("backbone"), label=loaded.target.name)
    answer(positive=loaded.target.positive_class, threshold=loaded.threshold)
    return loaded


def _score(scorer: "Scorer", request: "Request", ray: bool, address: str | None) -> None:
    """Run a scorer here or, with an `address`, as a job of that cluster."""
    answer(output=request.output)
    if address:
        _submit(scorer, request, address)
    else:
        print(_written(scorer, request, ray))


def _written(scorer: "Scorer", request: "Request", ray: bool) -> str:
    """Write the output, show the notes on it, and return the line that reports the result."""
    from tabtransformer.pipeline.predict import score_files

    result, notes, facts = score_files(scorer, request, ray)
    answer(**facts)
    if notes:
        process.stderr.print("\n".join(notes), soft_wrap=True)
    return result


def _submit(scorer: "Scorer", request: "Request", address: str) -> None:
    """Submit `score_job` and follow it. The job brings the model along, so nodes need no MLflow."""
    from tabtransformer.cli.jobs import follow
    from tabtransformer.cluster.jobs import Jobs
    from tabtransformer.pipeline.config_data import as_given
    from tabtransformer.pipeline.config_file import with_paths
    from tabtransformer.storage import fs

    def shared(path: str) -> str:
        fs.locate(path)  # refuses a URI with credentials in it
        return path if fs.is_remote(path) else os.path.abspath(path) + "/" * path.endswith("/")

    def named(files: "Files") -> list[Any]:
        given = as_given(files.named)
        return [
            shared(each) if isinstance(each, str) else with_paths(each, shared) for each in given
        ]

    rows = request.rows.paths if request.keys_of else named(request.rows)
    asked = vars(request) | {"rows": (rows, request.rows.flags)}
    asked["related"] = {name: named(files) for name, files in request.related.items()}
    asked["output"] = shared(request.output)
    name, jobs = type(scorer).__name__, Jobs(address)
    arguments = ["score-job", "source", name, json.dumps(scorer.options), json.dumps(asked)]
    follow(jobs, jobs.ship("rows", "score", arguments, lambda to: scorer.save(to / "source")))


@joblog.recording_errors()
def score_job(folder: str, scorer: str, options: str, request: str) -> None:
    """Run, on a cluster, what a scoring command submitted with --address."""
    from tabtransformer.pipeline.predict import Request
    from tabtransformer.registry.loading import load_either
    from tabtransformer.scoring import cleaning, scorers

    asked = json.loads(request)
    rows, flags = asked["rows"]
    asked["rows"], asked["related"] = _sources(rows, asked["related"], flags)
    kind = getattr(scorers, scorer, None) or getattr(cleaning, scorer)
    rebuilt = kind.rebuilt(load_either(folder), folder, json.loads(options))
    result = _written(rebuilt, Request(**asked), ray=True)
    joblog.start_results()
    print(result)
    joblog.print_answer(joblog.Answer(fields=so_far()))
