"""`export`: a backbone or a model as ONNX with its encoding tables, and a model's fast copy."""

import json
import logging
import math
import shutil
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.backbone.runtime import default_settings, reproducible_sums
from tabtransformer.data.values import LONGEST_CATEGORY, MARKER
from tabtransformer.errors import UserError, listing
from tabtransformer.features.kinds.datetime import MILLISECONDS
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.student import teach
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import HINT_SCORE, Model
from tabtransformer.scoring.related import used_relations
from tabtransformer.storage import formats

GRAPH, ENCODING, SCRIPT = "model.onnx", "encoding.json", "score.py"
OPSET = 18
_TAIL, _TAIL_TERMS = 2.0, 24
MOST_ROWS, LEAST_ROWS = 200_000, 200  # that a fast copy learns from
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 10_000


def refuse_related(source: Backbone | Model) -> None:
    if relations := used_relations(source.vocabulary):
        raise UserError(
            f"An export cannot compute the features of the related table(s) "
            f"{listing(relations.tables)}. Use `predict` or `embed`, or serve it with MLflow."
        )


def export(source: Backbone | Model, folder: Path) -> None:
    """Write the ONNX graph, encoding.json, and the script that scores rows with both."""
    refuse_related(source)
    features, encoding = source.vocabulary.features, encoding_tables(source.vocabulary)
    network: nn.Module
    if isinstance(source, Backbone):
        network, output = source.encoders, "embeddings"
    else:
        network, target = _WithLink(source), source.target
        output = "probabilities" if target.classes else "prediction"
        output = HINT_SCORE if source.only_ranks else output
        encoding |= {"label": target.name, "classes": target.classes, "positive": target.positive}
        encoding["threshold"] = source.threshold
    encoding |= {"output": output, "lineage": source.lineage}
    outputs = [output] if encoding.get("threshold") is None else [output, "class"]
    _write_graph(network.eval(), len(features), outputs, folder / GRAPH)
    (folder / ENCODING).write_text(json.dumps(encoding, ensure_ascii=False), encoding="utf-8")
    shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / SCRIPT)


def encoding_tables(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the part of encoding.json that turns raw values into ids."""
    return formats.stamp("encoding") | {
        "missing": MISSING,
        "unseen": UNSEEN,
        "first_level": FIRST_VALUE,
        "longest_category": LONGEST_CATEGORY,
        "marker": MARKER,
        "milliseconds": MILLISECONDS,
        "null_values": vocabulary.null_values if vocabulary.takes_marks else [],
        "features": [feature.exported() for feature in vocabulary.shipped().features],
    }


def _write_graph(network: nn.Module, features: int, outputs: list[str], path: Path) -> None:
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        example, rows = torch.zeros(3, features, dtype=torch.int64), {0: torch.export.Dim("rows")}
        program = torch.export.export(network, (example,), dynamic_shapes=[rows])
        program = program.run_decompositions({torch.ops.aten.special_log_ndtr.default: log_ndtr})
        onnx = torch.onnx.export(
            program,
            input_names=["ids"],
            output_names=outputs,
            dynamic_shapes=[{0: "rows"}],
            opset_version=OPSET,
            verbose=False,
        )
    assert onnx is not None
    for node in onnx.model.graph.all_nodes():  # stack traces, with this machine's paths
        node.metadata_props.clear()
    onnx.save(path)


def log_ndtr(x: Tensor) -> Tensor:
    """Return the log of the normal distribution function, which ONNX lacks.

    In the lower tail erf has no digits left, so Laplace's continued fraction takes over.
    """
    z = (-x).clamp(min=_TAIL)
    fraction = z
    for term in range(_TAIL_TERMS, 0, -1):
        fraction = z + term / fraction
    tail = -z * z / 2 - math.log(2 * math.pi) / 2 - fraction.log()
    body = ((1 + torch.erf(x.clamp(min=-_TAIL) / math.sqrt(2))) / 2).log()
    return torch.where(x < -_TAIL, tail, body)


class _WithLink(nn.Module):
    """A model as one graph, from ids to (rows, classes) probabilities or (rows,) values.

    One that only ranks gives (rows,) scores.
    A model with a threshold also gives each row's class number.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.link = model.network, model.link
        self.threshold, self.positive = model.threshold, model.target.positive
        self.only_ranks = model.only_ranks
        self.stand_in = model.stand_in

    def forward(self, ids: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if self.only_ranks:
            return self.network(ids)[:, self.positive]
        ids = self.stand_in.in_graph(ids) if self.stand_in else ids
        expected = self.link.expected(self.network(ids))
        if self.threshold is None or self.positive is None:
            return expected
        is_flagged = expected[:, self.positive] >= self.threshold
        return expected, torch.where(is_flagged, self.positive, 1 - self.positive)


# A fast copy of a model


@dataclass(frozen=True)
class Agreement:
    """How closely and how fast a copy scores, on rows that it did not learn from."""

    rows: int
    rank_correlation: float  # of the scores; over two classes, the mean
    mean_difference: float  # of the probabilities, or of the values
    same_class: float | None
    teacher_rate: float  # encoded rows a second
    student_rate: float


@default_settings()
@reproducible_sums()
def distil(model: Model, ids: np.ndarray, seed: int = 0) -> tuple[Model, Agreement]:
    """Return a copy of a model with no transformer, taught on unlabeled rows in random order."""
    if len(ids) < LEAST_ROWS:
        raise UserError(f"--fast needs at least {LEAST_ROWS} unlabeled rows, not {len(ids)}.")
    held_out, ids = np.split(ids[:MOST_ROWS], [min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(ids)))])
    student = teach(model.network, model.link, model.vocabulary, ids, seed)
    lineage = model.lineage | {"distilled_from": model.digest[:16]}
    fast = replace(model, network=student, lineage=lineage)
    return fast, _agreement(model, fast, held_out)


def _agreement(teacher: Model, student: Model, ids: np.ndarray) -> Agreement:
    scores, rates, same = [], [], None
    for model in (teacher, student):
        model.predict_encoded(ids[:1])  # the first call also prepares the head
        began = time.perf_counter()
        scores.append(model.predict_encoded(ids).reshape(len(ids), -1))
        rates.append(len(ids) / (time.perf_counter() - began))
    theirs, ours = scores
    pairs = zip(theirs.T, ours.T, strict=True)
    ranks = [spearmanr(*pair)[0] if min(map(np.ptp, pair)) else 1.0 for pair in pairs]
    if teacher.link.classes:
        same = float(np.mean(teacher.decide(theirs) == student.decide(ours)))
    difference = float(np.abs(theirs - ours).mean())
    return Agreement(len(ids), float(np.mean(ranks)), difference, same, *rates)
