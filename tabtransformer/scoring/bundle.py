"""The stored form of a backbone or a model: manifest, vocabulary and weights."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from tabtransformer import migrations
from tabtransformer.errors import UserError, listing
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.storage import formats, fs

MANIFEST, VOCABULARY, WEIGHTS = "manifest.json", "vocabulary.json", "weights.safetensors"
NAME = "bundle"
IN_MLFLOW_MODEL = f"data/{NAME}"


@dataclass(frozen=True)
class Bundle:
    """A backbone or a model as plain data, for a folder or a pickle."""

    manifest: dict[str, Any]  # it starts with the format's stamp
    vocabulary: Vocabulary
    weights: dict[str, Tensor]

    def to_files(self) -> dict[str, bytes]:
        """Return each file's content by name. The manifest is last, so it marks a whole folder."""
        weights = safetensors.torch.save(self.weights)
        checksums = {VOCABULARY: self.vocabulary.digest, WEIGHTS: _checksum(weights)}
        manifest = self.manifest | {"checksums": checksums}
        vocabulary = self.vocabulary.shipped()
        return vocabulary.attachments | {
            VOCABULARY: vocabulary.to_json().encode(),
            WEIGHTS: weights,
            MANIFEST: json.dumps(manifest, indent=2, ensure_ascii=False).encode(),
        }

    @property
    def digest(self) -> str:
        return _checksum(self.to_files()[MANIFEST])

    @classmethod
    def from_files(cls, read: Callable[[str], bytes], kind: formats.Format, source: str) -> Self:
        """Parse a bundle and verify its checksums. `read` gives a file's content by its name."""
        manifest = migrations.load(read(MANIFEST), kind, source)
        expected = manifest.pop("checksums")
        try:
            about = f"The {VOCABULARY} of {source}"
            vocabulary = Vocabulary.from_json(read(VOCABULARY), about, read)
            content = read(WEIGHTS)
            found = {VOCABULARY: vocabulary.digest, WEIGHTS: _checksum(content)}
            for name, checksum in found.items():
                if expected.get(name) not in (None, checksum):
                    raise _damaged(source, f"its {name} is not the one that it was saved with")
            return cls(manifest, vocabulary, safetensors.torch.load(content))
        except OSError as error:
            raise _damaged(source, error) from error
        except safetensors.SafetensorError as error:
            raise _damaged(source, f"{WEIGHTS}: {error}") from error

    def pickled(self) -> dict[str, Any]:
        """Return the state for a pickle: its files, so that it names no class of the network."""
        return {"stored_files": self.to_files()}

    @classmethod
    def unpickled(cls, state: dict[str, Any], kind: formats.Format) -> Self:
        """Take the bundle out of a pickle's state, and leave the object's other attributes."""
        return cls.from_files(migrations.pickled_files(state, kind).__getitem__, kind, "The pickle")

    def write(self, folder: Path) -> None:
        if _own_folder(folder) != folder:
            raise UserError(f"{folder} holds a pulled version, which would stay. Name another.")
        files, kind = self.to_files(), self.manifest["format"]
        if _format_in(folder) != kind and (held := [n for n in files if (folder / n).exists()]):
            raise UserError(
                f"{folder} holds no earlier {kind}, and would lose {listing(held)}. Name another."
            )
        for name, content in files.items():
            fs.write(str(folder / name), content)

    @classmethod
    def read(cls, folder: Path, kind: formats.Format, source: str) -> Self:
        """Read a bundle, or the bundle inside an MLflow model folder."""
        folder = _own_folder(folder)
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{source} holds no tabtransformer {kind}: it has no {MANIFEST}.")
        return cls.from_files(lambda name: (folder / name).read_bytes(), kind, source)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _damaged(source: str, cause: object) -> UserError:
    return UserError(f"{source} is damaged: {cause}. Pull or save it again.")


@contextmanager
def naming_damage(source: str) -> Iterator[None]:
    """Report a bundle as damaged if the block cannot build a network from it."""
    try:
        yield
    except (KeyError, IndexError, TypeError, RuntimeError) as error:
        cause = f"its {MANIFEST}, {VOCABULARY} and {WEIGHTS} don't fit together"
        raise _damaged(source, cause) from error


def _own_folder(folder: Path) -> Path:
    return inner if (inner := folder / IN_MLFLOW_MODEL).is_dir() else folder


def _format_in(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # reading it will say what is wrong
        return str(json.loads((_own_folder(folder) / MANIFEST).read_bytes())["format"])
    return None


def is_backbone(folder: Path) -> bool:
    return _format_in(folder) == "backbone"
