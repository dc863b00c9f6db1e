"""The stored form of a backbone or a model: manifest, vocabulary and weights."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from tabtransformer.errors import UserError
from tabtransformer.storage import formats, fs
from tabtransformer.table.vocabulary import Vocabulary

MANIFEST, VOCABULARY, WEIGHTS = "manifest.json", "vocabulary.json", "weights.safetensors"
NAME = "bundle"
IN_MLFLOW_MODEL = f"data/{NAME}"


@dataclass(frozen=True)
class Bundle:
    manifest: dict[str, Any]  # it starts with the format's stamp
    vocabulary: Vocabulary
    weights: dict[str, Tensor]

    def to_files(self) -> dict[str, bytes]:
        """The manifest comes last: a folder without one is no bundle."""
        return {
            VOCABULARY: self.vocabulary.to_json().encode(),
            WEIGHTS: safetensors.torch.save(self.weights),
            MANIFEST: json.dumps(self.manifest, indent=2, ensure_ascii=False).encode(),
        }

    @classmethod
    def from_files(cls, read: Callable[[str], bytes], kind: formats.Format, source: str) -> Self:
        """`read` gives a file's content by its name."""
        manifest = formats.parse(read(MANIFEST), kind, source)
        try:
            vocabulary = Vocabulary.from_json(read(VOCABULARY), source)
            weights = safetensors.torch.load(read(WEIGHTS))
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{source} is damaged ({error}). Pull it again.") from error
        return cls(manifest, vocabulary, weights)

    def write(self, folder: Path) -> None:
        for name, content in self.to_files().items():
            fs.write(str(folder / name), content)

    @classmethod
    def read(cls, folder: Path, kind: formats.Format, source: str) -> Self:
        """Read a bundle, or the bundle inside an MLflow model folder."""
        folder = _own_folder(folder)
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{source} holds no tabtransformer {kind}: it has no {MANIFEST}.")
        return cls.from_files(lambda name: (folder / name).read_bytes(), kind, source)


def _own_folder(folder: Path) -> Path:
    return inner if (inner := folder / IN_MLFLOW_MODEL).is_dir() else folder


def is_backbone(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):  # reading it will say what is wrong
        return bool(
            json.loads((_own_folder(folder) / MANIFEST).read_bytes())["format"] == "backbone"
        )
    return False
