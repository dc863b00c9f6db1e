"""The pretraining stage: shards and a vocabulary in, a registered backbone out."""

import logging
from dataclasses import asdict
from typing import Any

from tabtransformer import console, formats
from tabtransformer.cluster.session import RaySession
from tabtransformer.config import Pipeline
from tabtransformer.errors import UserError
from tabtransformer.evaluation.predictability import predictability
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.registry.runs import INPUTS_TAG, Experiment, Run
from tabtransformer.registry.store import Version
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.stages.checkpoints import CheckpointFolder
from tabtransformer.table.order import RowOrder
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.loop import Metrics

log = logging.getLogger(__name__)


def _shaping_settings(pipeline: Pipeline) -> dict[str, Any]:
    """Return the settings that affect the weights, under their dotted keys."""
    settings = {"recipe": pipeline.recipe, "seed": pipeline.seed}
    for name, section in (("model", pipeline.model), ("pretrain", pipeline.pretrain)):
        settings |= {f"{name}.{key}": value for key, value in asdict(section).items()}
    del settings["pretrain.log_every"], settings["pretrain.checkpoint_every"]
    return settings


def pretrain_backbone(
    pipeline: Pipeline,
    table: Table,
    vocabulary: Vocabulary,
    ray: RaySession,
    experiment: Experiment,
) -> Version:
    settings, steps = _shaping_settings(pipeline), pipeline.pretrain.steps
    objectives = pipeline.pretrain.objectives
    model = PretrainingModel(
        vocabulary.id_counts(), pipeline.model, pipeline.pretrain, pipeline.seed
    )
    inputs = formats.digest("pretrain", table.fingerprint, vocabulary.digest, settings)
    # Only the latest version counts, so that `latest` is always this pipeline's last result.
    latest = experiment.store.latest(pipeline.backbone_name)
    if latest and latest.tags.get(INPUTS_TAG) == inputs:
        log.info("Pretraining: up to date, as %s.", latest.uri)
        return latest

    checkpoints = CheckpointFolder(pipeline.path("checkpoints", inputs), inputs)
    checkpoint = checkpoints.latest()
    start = checkpoint.step if checkpoint else 0
    lineage = {
        INPUTS_TAG: inputs,
        "data": table.source,
        "data_fingerprint": table.fingerprint,
        "data_rows": str(table.rows),
        "vocabulary": vocabulary.digest,
        "seed": str(pipeline.seed),
    }
    compute = {f"compute.{key}": value for key, value in pipeline.compute}
    with experiment.run("pretrain", inputs, settings | lineage | compute) as run:
        if start < steps:
            ray.start()
            from tabtransformer.stages.trainer import train_on_ray

            log.info(
                "Pretraining: %s, %d steps of %d rows on %d worker(s)%s.",
                " and ".join(name.upper() for name in objectives),
                steps,
                pipeline.pretrain.batch_size,
                pipeline.compute.workers,
                f", resuming after step {start}" if start else "",
            )
            with console.progress("Pretraining", steps, start) as show:

                def on_news(step: int, metrics: Metrics) -> None:
                    show(step)
                    if metrics:
                        _report(run, pipeline, step, metrics)

                train_on_ray(pipeline, ray.demand(), table, vocabulary, checkpoints, start, on_news)
            checkpoint = checkpoints.latest()
        if checkpoint is None or checkpoint.step != steps:
            raise UserError(
                f"Pretraining ended with no checkpoint of its last step in {checkpoints.uri}. On a "
                "cluster, workdir must be on S3 or on a disk that all nodes share."
            )
        model.load_state_dict(checkpoint.under("model/"))
        order = RowOrder(table.row_groups, pipeline.seed, pipeline.pretrain.shuffle_rows)
        record = {
            "curves": {
                key: list((run.history(key) | {steps: last}).items())
                for key, last in checkpoint.metrics.items()
                if key.endswith("_loss")
            },
            "predictability": predictability(model, vocabulary, order.read_held_out(vocabulary)),
        }
        backbone = Backbone(
            vocabulary, model.encoders, pipeline.recipe, lineage, pretraining=record
        )
        version = run.register(pipeline.backbone_name, backbone, steps)
        run.log_metrics(checkpoint.metrics, steps, version.model_id)
    log.info("Registered %s.", version.uri)
    return version


def _report(run: Run, pipeline: Pipeline, step: int, metrics: Metrics) -> None:
    losses = [
        f"{name} {metrics[f'{name}_loss']:.3f} (held out {metrics[f'{name}_held_out_loss']:.3f}, "
        f"by frequency {metrics[f'{name}_frequency_loss']:.3f})"
        for name in pipeline.pretrain.objectives
    ]
    log.info(
        "  step %d/%d  %s  %s rows/s  data wait %.0f%%",
        step,
        pipeline.pretrain.steps,
        "  ".join(losses),
        f"{metrics['rows_per_second']:,.0f}",
        100 * metrics["data_wait_share"],
    )
    if step < pipeline.pretrain.steps:  # the last step's are logged with the backbone
        try:
            run.log_metrics(metrics, step)
        except UserError as error:
            log.warning("Training goes on without this step's metrics. %s", error)
