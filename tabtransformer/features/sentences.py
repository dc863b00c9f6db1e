"""A pretrained sentence model from a hub or a folder, kept as a zip file beside a vocabulary."""

import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from tabtransformer.errors import UserError

BATCH_TEXTS = 32

# Left to itself, the library takes any GPU that it sees, also one that this torch cannot use.
_device = ContextVar("device", default="cpu")


@contextmanager
def computing_on(device: str) -> Iterator[None]:
    """Run this thread's sentence models on a device other than the CPU."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


@dataclass(frozen=True)
class SentenceModel:
    """A sentence-transformers model, which turns texts into vectors."""

    archive: bytes = field(repr=False)  # a zip file of its folder, with weights as safetensors

    @classmethod
    def fetch(cls, name: str) -> Self:
        try:
            model = _library().SentenceTransformer(name, device="cpu")
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot load the sentence model {name!r} from a folder or the model hub: {cause}"
            ) from None
        content = io.BytesIO()
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content, "w") as archive:
            model.save(folder, create_model_card=False, safe_serialization=True)
            for path in sorted(each for each in Path(folder).rglob("*") if each.is_file()):
                entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # with no time
                archive.writestr(entry, path.read_bytes())
        return cls(content.getvalue())

    @cached_property
    def file_name(self) -> str:
        return f"text-model-{hashlib.sha256(self.archive).hexdigest()[:16]}.zip"

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return (texts, width) vectors of length 1."""
        how = {"normalize_embeddings": True, "show_progress_bar": False}
        loaded = _loaded(self, _device.get())
        return loaded.encode(list(texts), batch_size=BATCH_TEXTS, **how).astype(np.float64)


@lru_cache(maxsize=1)
def _loaded(model: SentenceModel, device: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(model.archive)).extractall(folder)
        return _library().SentenceTransformer(folder, device=device, local_files_only=True)


def _library() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import sentence_transformers
        import transformers
    except ImportError:
        raise UserError(
            "A sentence model needs the extra `text`: pip install sentence-transformers."
        ) from None
    transformers.logging.disable_progress_bar()
    return sentence_transformers
