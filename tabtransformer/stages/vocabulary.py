"""The vocabulary stage: shards in, vocabulary.json out."""

import logging
from dataclasses import asdict

from tabtransformer import formats, storage
from tabtransformer.cluster.session import RaySession
from tabtransformer.config import Pipeline
from tabtransformer.errors import UserError
from tabtransformer.registry.runs import Experiment
from tabtransformer.table.builder import Builder
from tabtransformer.table.schema import Table, scan
from tabtransformer.table.vocabulary import Vocabulary

log = logging.getLogger(__name__)

FILE = "vocabulary.json"


def plan_vocabulary(pipeline: Pipeline) -> tuple[Table, Builder]:
    """Settle the file list and the schema that every stage uses."""
    data = pipeline.data
    if not data.unlabeled:
        raise UserError("This stage needs data.unlabeled in the pipeline file.")
    table = scan(data.unlabeled)
    builder = Builder.for_table(
        table, pipeline.vocabulary, data.label, data.categorical, data.numeric, data.ignore
    )
    # A slip in data.ignore would let a column through. It may name one of the labeled rows only.
    if unknown := set(data.ignore) - set(table.columns) - {data.label}:
        elsewhere = scan(data.labeled).columns if data.labeled else {}
        table.require(sorted(unknown - set(elsewhere)), "listed in data.ignore")
    for name in builder.plan:
        if lacking := len(table.files) - table.columns[name].shards:
            message = "%d of %d shards lack the column %r. It counts as missing in their rows."
            log.warning(message, lacking, len(table.files), name)
    return table, builder


def build_vocabulary(
    pipeline: Pipeline, table: Table, builder: Builder, ray: RaySession, experiment: Experiment
) -> Vocabulary:
    settings = asdict(pipeline.vocabulary)
    roles = builder.plan, sorted(builder.listed), builder.left_out
    inputs = formats.digest(formats.stamp("vocabulary"), table.fingerprint, roles, settings)
    kept = pipeline.path("vocabularies", f"{inputs}.json")
    if storage.exists(kept):
        log.info("Vocabulary: up to date.")
        vocabulary = Vocabulary.from_json(storage.read(kept), kept)
    else:
        ray.start()
        from tabtransformer.stages.counting import summarise_on_ray

        log.info("Vocabulary: counting %s rows in %d shards.", f"{table.rows:,}", len(table.files))
        vocabulary = builder.build(summarise_on_ray(builder, table))
        storage.write(kept, vocabulary.to_json().encode())
    storage.write(pipeline.path(FILE), vocabulary.to_json().encode())

    categorical = sum(feature.role == "categorical" for feature in vocabulary.features)
    counts = {"categorical": categorical, "numeric": len(vocabulary.features) - categorical}
    for role in counts:
        inferred = [f for f in vocabulary.features if f.name not in builder.listed]
        if names := [feature.name for feature in inferred if feature.role == role]:
            log.info("  Inferred as %s: %s", role, ", ".join(names))
    for name, reason in vocabulary.left_out.items():
        log.info("  Left out: %s (%s)", name, reason)
    if not experiment.has_finished(inputs):
        lineage = {"data": table.source, "data_fingerprint": table.fingerprint}
        with experiment.run("vocabulary", inputs, settings | lineage) as run:
            run.log_metrics(counts | {"rows": table.rows, "shards": len(table.files)})
            run.log_text(vocabulary.to_json(), FILE)
    return vocabulary
