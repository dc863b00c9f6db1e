"""Which MLflow store to use, and looking up and fetching its model versions."""

import logging
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit
from urllib.request import getproxies

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tabtransformer import storage
from tabtransformer.errors import UserError, suggestion

SQLITE = "sqlite:///"
DATABASE = "mlflow.db"
_MODEL_URI = re.compile(r"models:/([^/@]+)(?:/(latest|\d+)|@([\w-]+))")


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    tags: dict[str, str]
    artifacts: str
    model_id: str | None

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


def _configured_uri() -> str | None:
    """Return the URI from MLFLOW_TRACKING_URI or `mlflow.set_tracking_uri`."""
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None


def _parse(model_uri: str) -> tuple[str, str | None, str | None]:
    if not (match := _MODEL_URI.fullmatch(model_uri)):
        raise UserError(
            f"{model_uri} is neither a folder nor a registry URI, such as "
            "models:/churn-50/latest, models:/churn-50/3 or models:/churn-50@champion."
        )
    return match[1], match[2], match[3]


class Store:
    """One MLflow store. MLflow's global state is never changed."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.shown = re.sub(r"//[^/]*@", "//", uri)  # without user and password
        self._check_reachable()
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        try:
            self.client = mlflow.MlflowClient(uri, uri)
        except Exception as error:  # each database driver has its own errors
            raise self._failure(error) from error

    @classmethod
    def for_pipeline(cls, uri: str | None, workdir: str) -> Self:
        uri = uri or _configured_uri()
        if uri is None:
            if storage.is_remote(workdir):
                raise UserError("A work directory on S3 needs MLFLOW_TRACKING_URI or tracking_uri.")
            os.makedirs(workdir, exist_ok=True)
            uri = f"{SQLITE}{workdir}/{DATABASE}"
        return cls(uri)

    @classmethod
    def for_reading(cls, uri: str | None, model_uri: str) -> Self:
        """With no store set, look in the default work directory of the model's pipeline."""
        pipeline = _parse(model_uri)[0].rpartition("-")[0]
        uri = uri or _configured_uri() or f"{SQLITE}{Path('runs', pipeline, DATABASE).absolute()}"
        if uri.startswith(SQLITE) and not os.path.exists(uri.removeprefix(SQLITE).split("?")[0]):
            raise UserError(
                f"There is no MLflow store at {uri}. Set MLFLOW_TRACKING_URI to the one that "
                f"holds {model_uri}: for a local run, {SQLITE}WORKDIR/{DATABASE}."
            )
        return cls(uri)

    @property
    def how_to_open(self) -> str:
        if self.uri.startswith("http"):
            return self.shown
        beside_python = Path(sys.executable).with_name("mlflow")
        program = "mlflow" if shutil.which("mlflow") == str(beside_python) else str(beside_python)
        return shlex.join([program, "ui", "--backend-store-uri", self.shown])

    def _check_reachable(self) -> None:
        """Fail at once on a server that is down: MLflow's client would retry for minutes."""
        parts = urlsplit(self.uri)
        if parts.scheme in ("http", "https") and parts.scheme not in getproxies():
            try:
                port = parts.port or (443 if parts.scheme == "https" else 80)
                socket.create_connection((parts.hostname, port), timeout=10).close()
            except (OSError, ValueError) as error:
                raise self._failure(error) from error

    def _failure(self, error: Exception) -> UserError:
        cause = str(error).replace(self.uri, self.shown).strip().partition("\n")[0]
        return UserError(f"Cannot use the MLflow store at {self.shown}: {cause}")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn MLflow's errors into one message that names the store."""
        try:
            yield
        except MlflowException as error:
            raise self._failure(error) from error

    def version_of(self, found: ModelVersion) -> Version:
        artifacts = self.client.get_model_version_download_uri(found.name, found.version)
        return Version(found.name, int(found.version), dict(found.tags), artifacts, found.model_id)

    def latest(self, name: str) -> Version | None:
        with self.explaining():
            found = self.client.search_model_versions(
                f"name = {name!r}", max_results=1, order_by=["version_number DESC"]
            )
            if not found:
                return None
            return self.version_of(self.client.get_model_version(name, found[0].version))

    def resolve(self, model_uri: str) -> Version:
        """Pin a URI to the version that it means now."""
        name, number, alias = _parse(model_uri)
        with self.explaining():
            if (latest := self.latest(name)) is None:
                names = [model.name for model in self.client.search_registered_models()]
                pretrain = " `tabtransformer pretrain` registers one." * name.endswith("-backbone")
                hint = suggestion(name, set(names) - {name}) or pretrain
                raise UserError(f"There is no model {name!r} in {self.shown}.{hint}")
            if alias:
                return self.version_of(self.client.get_model_version_by_alias(name, alias))
            if number and number != "latest":
                return self.version_of(self.client.get_model_version(name, number))
            return latest

    def download(self, version: Version, folder: Path) -> None:
        """Fill an existing folder with a version's MLflow model."""
        with self.explaining():
            repository = get_artifact_repository(version.artifacts, self.uri, self.uri)
            repository.download_artifacts("", str(folder))
