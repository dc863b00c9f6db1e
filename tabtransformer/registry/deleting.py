"""Deleting versions with their files, in steps that a later call finishes if this one is killed.

A version's files belong to its logged model, and MLflow frees them only in `mlflow gc`, on the
server. So they are deleted here. The version goes first, so that none is ever without its files.
Until they are gone too, a tag on the registered model says where they are.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tabtransformer.errors import TemporaryError, UserError
from tabtransformer.registry.catalogue import Entry
from tabtransformer.registry.runs import INPUTS_TAG
from tabtransformer.registry.store import Store, is_left_behind, located, paged

_TAG = "pruning."  # before a version's number. Its value is the id of the logged model
_LOGGED_MODEL = re.compile(r"\bm-[0-9a-f]{32}\b")
_FILES = "/artifacts"  # within a logged model's folder


def logged_model_of(entry: Entry) -> str:
    """Return the id of the logged model that has a version's files; "" if none is known."""
    return entry.model_id or next(reversed(_LOGGED_MODEL.findall(entry.source)), "")


def shares_files(copy: Entry, original: Entry) -> bool:
    """Say whether a version is another one under a second name, as MLflow lets a user make it."""
    logged = logged_model_of(original)
    is_alike = bool(logged) and logged == logged_model_of(copy)
    is_of_its_run = copy.source.startswith(f"runs:/{original.run_id}/")
    return copy.uri != original.uri and (is_alike or is_of_its_run or copy.source == original.uri)


@dataclass(frozen=True)
class Deletion:
    """What is left to delete of one version."""

    store: Store
    name: str
    number: int
    logged_model: str
    is_registered: bool = True

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(entry.store, entry.name, entry.number, logged_model_of(entry))

    @classmethod
    def begun(cls, store: Store, name: str) -> Iterator[Self]:
        """Yield the deletions that were cut off once their version was gone."""
        with store.explaining():
            tags, numbers = store.client.get_registered_model(name).tags, store.numbers(name)
        for key, logged in tags.items():
            number = key.removeprefix(_TAG)
            if number != key and number.isdecimal() and int(number) not in numbers:
                yield cls(store, name, int(number), logged, is_registered=False)

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @cached_property
    def _location(self) -> str | None:
        """That of the logged model's files; None if the logged model is gone."""
        try:
            found = self.logged_model and self.store.client.get_logged_model(self.logged_model)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found.artifact_location if found else None

    @cached_property
    def _folder(self) -> ArtifactRepository | None:
        """The logged model's own folder, unless it lies in a project that this is a copy of."""
        store, location = self.store, self._location
        if not (location and location.endswith(f"/{self.logged_model}{_FILES}")):
            return None
        if database := store.database:
            if is_left_behind(location, database):
                return None
            location = located(location, database)
        return get_artifact_repository(location.removesuffix(_FILES), store.uri, store.registry_uri)

    def size(self) -> int:
        """Return how many bytes it frees."""
        with self.store.explaining():
            return sum(_sizes(self._folder)) if self._folder else 0

    def carry_out(self) -> None:
        client, tag = self.store.client, f"{_TAG}{self.number}"
        with self.store.explaining():
            if self.is_registered:
                if client.get_model_version(self.name, str(self.number)).aliases:
                    raise TemporaryError(f"{self.uri} has just got an alias. Run prune again.")
                client.set_registered_model_tag(self.name, tag, self.logged_model)
                client.delete_model_version(self.name, str(self.number))
            if folder := self._folder:
                folder.delete_artifacts()
                if list(_sizes(folder)):  # S3 refuses in silence
                    raise UserError(
                        f"The files of {self.uri} are still at {self._location}. Run prune again "
                        "with the right to delete them."
                    )
            if self._location:
                client.delete_logged_model(self.logged_model)
            client.delete_registered_model_tag(self.name, tag)


def _sizes(folder: ArtifactRepository, path: str | None = None) -> Iterator[int]:
    for each in folder.list_artifacts(path):
        yield from _sizes(folder, each.path) if each.is_dir else [each.file_size or 0]


@dataclass(frozen=True)
class OpenRun:
    """An MLflow run that has not ended well: a job is at work on it, or was cut off."""

    id: str
    name: str
    backbone: str  # the one that it fine-tunes or continues from; "" for none


def open_runs(store: Store) -> list[OpenRun]:
    """Return those of all experiments that count as running."""
    return _runs(store, "attributes.status = 'RUNNING'")


def runs_with(store: Store, inputs: str) -> list[OpenRun]:
    """Return the runs of an unfinished stage, however they ended."""
    return _runs(store, f"tags.{INPUTS_TAG} = '{inputs}'")


def _runs(store: Store, wanted: str) -> list[OpenRun]:
    client = store.client
    with store.explaining():
        experiments = [each.experiment_id for each in paged(client.search_experiments)]
        runs = list(paged(client.search_runs, experiments, wanted))
    return [
        OpenRun(
            run.info.run_id,
            run.info.run_name,
            run.data.params.get("backbone") or run.data.params.get("continued_from", ""),
        )
        for run in runs
    ]
