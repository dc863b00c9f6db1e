"""A backbone or a model as ONNX, with the tables that turn raw values into its ids."""

import json
import logging
import math
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.data.values import LONGEST_CATEGORY
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.storage import formats

GRAPH, ENCODING, SCRIPT = "model.onnx", "encoding.json", "score.py"
OPSET = 18
_TAIL, _TAIL_TERMS = 2.0, 24


def log_ndtr(x: Tensor) -> Tensor:
    """The log of the normal distribution function, which ONNX lacks.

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
    """(rows, features) ids -> (rows, classes) probabilities, or (rows,) values.

    A model with a threshold also gives each row's class number.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.link = model.network, model.link
        self.threshold, self.positive = model.threshold, model.target.positive

    def forward(self, ids: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        expected = self.link.expected(self.network(ids))
        if self.threshold is None or self.positive is None:
            return expected
        is_flagged = expected[:, self.positive] >= self.threshold
        return expected, torch.where(is_flagged, self.positive, 1 - self.positive)


def encoding_tables(vocabulary: Vocabulary) -> dict[str, Any]:
    return formats.stamp("encoding") | {
        "missing": MISSING,
        "unseen": UNSEEN,
        "first_level": FIRST_VALUE,
        "longest_category": LONGEST_CATEGORY,
        "null_values": vocabulary.null_values if vocabulary.takes_marks else [],
        "features": [feature.exported() for feature in vocabulary.shipped().features],
    }


def export(scorer: Backbone | Model, folder: Path) -> None:
    features, encoding = scorer.vocabulary.features, encoding_tables(scorer.vocabulary)
    network: nn.Module
    if isinstance(scorer, Backbone):
        network, output = scorer.encoders, "embeddings"
    else:
        network, target = _WithLink(scorer), scorer.target
        output = "probabilities" if target.classes else "prediction"
        encoding |= {"label": target.name, "classes": target.classes, "positive": target.positive}
        encoding["threshold"] = scorer.threshold
    encoding |= {"output": output, "lineage": scorer.lineage}
    outputs = [output] if encoding.get("threshold") is None else [output, "class"]
    _write_graph(network.eval(), len(features), outputs, folder / GRAPH)
    (folder / ENCODING).write_text(json.dumps(encoding, ensure_ascii=False), encoding="utf-8")
    shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / SCRIPT)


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
