"""Which MLflow store to use, and looking up and fetching its model versions."""

import errno
import glob
import logging
import os
import re
import shlex
import shutil
import socket
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import getproxies

import mlflow
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from requests import RequestException

from tabtransformer.errors import OutageError, UserError, suggestion
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

SQLITE = "sqlite:///"
DATABASE = "mlflow.db"
CHAMPION = "champion"
# A registered model's tag: the version that last got the alias from this package, and any pin.
_PROMOTED_TAG, _PINNED = "promoted", " pinned"
# Another: "2 of 5" says that a run came back to version 2 when 5 was the highest.
_LATEST_TAG = "latest"
TRACKING, REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"
UNITY_CATALOG = "databricks-uc"
_MODEL_URI = re.compile(r"models:/([^/@]+)(?:/(latest|\d+)|@([\w-]+))")
FOLDER = "mlartifacts"
_USERS = "used-by"  # beside a database: a file for each far work directory that builds on it
_PATH = re.compile(rf"(?P<home>/.*)/{FOLDER}(?P<own>/(?P<model>models/m-)?\w+/artifacts)?")
# A version's `source` stays, and so tells where its project was when it was registered.
_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


@dataclass(frozen=True)
class Version:
    """One version of a registered backbone or model."""

    name: str
    number: int
    tags: dict[str, str]
    artifacts: str
    model_id: str | None
    source: str  # where its files were when it was registered

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


class Store:
    """A client of one MLflow store and its registry, which changes no global state of MLflow."""

    def __init__(self, uri: str) -> None:
        self.uri, self.database = uri, database_path(uri)
        self.registry_uri = os.environ.get(REGISTRY) or re.sub(
            "^databricks(?!-)", UNITY_CATALOG, uri
        )
        self.shown = fs.without_credentials(uri)
        self.described = self.shown
        if self.registry_uri != uri:
            self.described += f", with its registry at {fs.without_credentials(self.registry_uri)}"
        for each in {uri, self.registry_uri}:
            self._check_reachable(each)
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        # It logs a traceback of each error that it raises too.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        try:
            for path in filter(None, map(database_path, (uri, self.registry_uri))):
                if not path.exists():
                    _create_database(path)
            self.client = mlflow.MlflowClient(uri, self.registry_uri)
        except Exception as error:  # each database driver has its own errors
            raise self._failure(error) from error

    @classmethod
    def for_pipeline(cls, uri: str | None, workdir: str) -> Self:
        """Open the store that is set, or else the work directory's, creating it if need be."""
        return cls(_pipeline_uri(uri, workdir))

    @classmethod
    def for_reading(cls, uri: str | None, model_uri: str) -> Self:
        """Open the store that is set, or else that of the model's pipeline below runs/."""
        pipeline = _parse(model_uri)[0].rpartition("-")[0]
        local = Path("runs", pipeline, DATABASE).absolute()
        registry = "" if local.exists() else os.environ.get(REGISTRY, "")
        registry = registry.replace(UNITY_CATALOG, "databricks", 1)  # which tracks its runs
        uri = uri or _configured_uri() or registry
        if not uri and not local.exists() and any(Path("runs").glob(f"*/{DATABASE}")):
            raise UserError(
                f"There is no MLflow store for {model_uri} below runs/. `tabtransformer models` "
                "lists the names that are there. If it is elsewhere, set MLFLOW_TRACKING_URI: "
                f"for a local run, to {SQLITE}WORKDIR/{DATABASE}."
            )
        return cls._existing(uri or f"{SQLITE}{local}", model_uri)

    @classmethod
    def _existing(cls, uri: str, wanted: str) -> Self:
        if (path := database_path(uri)) and not path.exists():
            raise UserError(
                f"There is no MLflow store at {uri}. Set MLFLOW_TRACKING_URI to the one that "
                f"holds {wanted}: for a local run, {SQLITE}WORKDIR/{DATABASE}."
            )
        return cls(uri)

    @classmethod
    def all_for_reading(cls, uri: str | None, workdirs: Sequence[Path]) -> list[Self]:
        """Open the store that is set, or else every store in these work directories."""
        if uri := uri or _configured_uri():
            return [cls._existing(uri, "the models")]
        files = [file for workdir in workdirs if (file := workdir / DATABASE).exists()]
        if not files:
            raise UserError(
                "There is no MLflow store here. Give a pipeline file that has run, or set "
                f"MLFLOW_TRACKING_URI: for a local run, to {SQLITE}WORKDIR/{DATABASE}."
            )
        return [cls(f"{SQLITE}{file.absolute()}") for file in files]

    def holding(self, model_uri: str, workdir: str) -> str:
        """Return the URI of the store that has a model: this one, or a nearby work directory's."""
        if self.database != Path(workdir, DATABASE) or os.path.isdir(model_uri):
            return self.uri
        name = _parse(model_uri)[0]
        if self.latest(name):
            return self.uri
        own = name.rpartition("-")[0]
        folders = [
            Path(workdir).with_name(own),
            Path("runs", own),
            *sorted(Path(workdir).parent.glob("*/")),
        ]
        files = (file.absolute() for folder in folders if (file := folder / DATABASE).exists())
        stores = (type(self)(f"{SQLITE}{file}") for file in files)
        return next((store.uri for store in stores if store.latest(name)), self.uri)

    def leave_word_with(self, uri: str) -> None:
        """Make this local store one of another's `neighbours`, if it does not lie beside that."""
        ours, theirs = self.database, database_path(uri)
        if not (ours and theirs):
            return
        workdir, home = ours.parent.resolve(), theirs.parent.resolve()
        way = os.path.relpath(workdir, home)  # which holds if the whole project moves
        note = home / _USERS / formats.digest(way)
        if workdir.parent != home.parent and not note.exists():
            try:
                fs.write(str(note), os.fsencode(way))
            except (OSError, UserError):
                message = "Cannot write to %s, so its `prune` will not know of this pipeline."
                log.warning(message, home, extra={"once": True})

    def neighbours(self) -> list[str]:
        """Return the stores of other work directories, from which `holding` leads to this one."""
        if not (database := self.database) or database.name != DATABASE:
            return []
        home = database.parent.resolve()
        noted = (home / os.fsdecode(note.read_bytes()) for note in home.glob(f"{_USERS}/*"))
        folders = *database.parent.parent.glob("*/"), *Path("runs").glob("*/"), *noted
        files = {(folder / DATABASE).resolve() for folder in folders} - {database.resolve()}
        return [f"{SQLITE}{file}" for file in sorted(files) if file.exists()]

    def spelled(self, name: str) -> str:
        """Return a name, or a URI, as the registry gives it back."""
        return name.lower() if self.is_unity_catalog else name

    @property
    def is_unity_catalog(self) -> bool:
        return self.registry_uri.startswith(UNITY_CATALOG)

    def check_names(self, experiment: str, model: str) -> None:
        """Refuse an experiment's or a model's name that Databricks would not take."""
        if re.match(r"uc:|databricks(:|$)", self.registry_uri):
            raise UserError(
                f"The registry at {fs.without_credentials(self.registry_uri)} has no aliases, so "
                f"no champion. Unset {REGISTRY}, or set it to {UNITY_CATALOG} or an MLflow server."
            )
        if self.uri.startswith("databricks") and not experiment.startswith("/"):
            raise UserError("Databricks needs a path in `experiment`, as in /Users/YOU/churn.")
        if self.is_unity_catalog and model.count(".") != 2:
            raise UserError(
                "Unity Catalog needs names of three parts: set `model_prefix: CATALOG.SCHEMA.`"
            )

    def tags_of(self, lineage: Mapping[str, str]) -> dict[str, str]:
        """Return the entries that are short enough for tags. The model's files keep them all."""
        longest = 1000 if self.is_unity_catalog else 5000
        tags = {key: value.strip() for key, value in lineage.items()}  # as Unity Catalog demands
        return {key: value for key, value in tags.items() if len(value) <= longest}

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Be MLflow's default store in the block, unless the user has set one.

        Unity Catalog's client opens the default store, which would create ./mlflow.db.
        """
        with ExitStack() as undo:
            if self.is_unity_catalog and not mlflow.is_tracking_uri_set():
                os.environ[TRACKING] = self.uri
                undo.callback(os.environ.pop, TRACKING, None)
            yield

    def correct_paths(self, recorded: str) -> None:
        """Rewrite an SQLite store's paths if an experiment's `recorded` path shows it has moved."""
        if not (database := self.database) or located(recorded, database) == recorded:
            return
        try:
            # The registry's file comes first, because a move is noticed in the other.
            for file in filter(None, (database_path(self.registry_uri), database)):
                with closing(sqlite3.connect(file, timeout=60)) as connection, connection:
                    connection.create_function("located", 1, lambda p: p and located(p, database))
                    for table, column in _COLUMNS.items():
                        connection.execute(f"UPDATE {table} SET {column} = located({column})")
        except sqlite3.Error as error:
            raise self._failure(error) from error

    @property
    def how_to_open(self) -> str:
        """The URL of the store's web page, or the command that serves it."""
        if self.uri.startswith(("http", "databricks")):
            return self.shown
        beside_python = Path(sys.executable).with_name("mlflow")
        program = "mlflow" if shutil.which("mlflow") == str(beside_python) else str(beside_python)
        return shlex.join([program, "ui", "--backend-store-uri", self.shown])

    def _check_reachable(self, uri: str) -> None:
        """Fail at once on a server that is down: MLflow's client would retry for minutes."""
        parts = urlsplit(uri)
        if parts.scheme in ("http", "https") and parts.scheme not in getproxies():
            try:
                port = parts.port or (443 if parts.scheme == "https" else 80)
                socket.create_connection((parts.hostname, port), timeout=10).close()
            except (OSError, ValueError) as error:
                raise self._failure(error) from error

    def _failure(self, error: Exception) -> UserError:
        cause = fs.without_credentials(str(error)).strip().partition("\n")[0]
        if isinstance(error, MlflowException):  # a request that got no answer counts as a 500
            is_down = error.get_http_status_code() >= 500
        else:
            is_down = isinstance(error, OSError | BotoCoreError)
        is_local = self.database and database_path(self.registry_uri)
        kind = OutageError if is_down and not is_local else UserError
        return kind(f"Cannot use the MLflow store at {self.described}: {cause}")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn MLflow's errors into one message that names the store."""
        try:
            yield
        except (MlflowException, RequestException, Boto3Error, BotoCoreError, ClientError) as error:
            raise self._failure(error) from error

    def identity(self, experiment: str) -> str | None:
        """Return an id that tells this store from any other, at whatever address it is reached."""
        with self.explaining():
            found = self.client.get_experiment_by_name(experiment)
        return f"{found.experiment_id}-{found.creation_time}" if found else None

    def version_of(self, found: ModelVersion) -> Version:
        artifacts = f"models:/{found.name}/{found.version}"
        if not is_whole(found):
            raise UserError(f"The files of {artifacts} never arrived whole. Use another version.")
        if not self.is_unity_catalog:  # which hands out credentials only for a version's own URI
            artifacts = self.client.get_model_version_download_uri(found.name, found.version)
        if self.database:
            artifacts = located(artifacts, self.database)
        number, tags = int(found.version), dict(found.tags)
        return Version(found.name, number, tags, artifacts, found.model_id, found.source or "")

    def names(self) -> list[str]:
        """Return the names of all registered models."""
        with self.explaining():
            return [model.name for model in paged(self.client.search_registered_models)]

    def numbers(self, name: str) -> list[int]:
        """Return the numbers of a name's versions, rising."""
        try:
            found = list(paged(self.client.search_model_versions, f"name = {name!r}"))
        except MlflowException as error:  # Unity Catalog takes a new name for an error
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                raise
            found = []
        return sorted(int(each.version) for each in found if is_whole(each))

    def _numbered(self, name: str, number: int | str) -> Version:
        return self.version_of(self.client.get_model_version(name, str(number)))

    def versions(self, name: str, after: int = 0) -> list[Version]:
        """Return a name's versions, or those after a number, oldest first."""
        with self.explaining():
            return [self._numbered(name, each) for each in self.numbers(name) if each > after]

    def tagged(self, name: str, key: str, value: str) -> list[Version]:
        """Return a name's versions that have this tag, oldest first."""
        if self.is_unity_catalog:  # it cannot search by tags
            return [each for each in self.versions(name) if each.tags.get(key) == value]
        with self.explaining():
            wanted = f"name = {name!r} and tags.{key} = {value!r}"
            found = paged(self.client.search_model_versions, wanted)
            return [self._numbered(name, n) for n in sorted(int(each.version) for each in found)]

    def _highest(self, name: str) -> int | None:
        if self.is_unity_catalog:  # it cannot sort
            return max(self.numbers(name), default=None)
        found = self.client.search_model_versions(
            f"name = {name!r}", max_results=1, order_by=["version_number DESC"]
        )
        return int(found[0].version) if found else None

    def latest(self, name: str) -> Version | None:
        """Return the last result: the highest version, or one that a run has come back to since."""
        with self.explaining():
            if not (number := self._highest(name)):
                return None
            noted = self.client.get_registered_model(name).tags.get(_LATEST_TAG, "")
            if match := re.fullmatch(rf"(\d+) of {number}", noted):
                number = int(match[1]) if int(match[1]) in self.numbers(name) else number
            return self._numbered(name, number)

    def come_back_to(self, version: Version) -> bool:
        """Make a version the latest, and say whether another was."""
        if (latest := self.latest(version.name)) and latest.number == version.number:
            return False
        with self.explaining():
            highest = self._highest(version.name)
            noted = f"{version.number} of {highest}"
            self.client.set_registered_model_tag(version.name, _LATEST_TAG, noted)
        if highest != version.number:
            log.info(
                "%s is the latest again. For MLflow's own commands, `latest` stays version %d.",
                version.uri,
                highest,
            )
        return True

    def resolve(self, model_uri: str) -> Version:
        """Return the version that a URI with a number, `latest` or an alias means now."""
        name, number, alias = _parse(model_uri)
        with self.explaining():
            if (latest := self.latest(name)) is None:
                hint = suggestion(name, set(self.names()) - {name})
                if not hint and name.endswith("-backbone"):
                    hint = (
                        " If another pipeline pretrained it, set tracking_uri to that one's store. "
                        "Otherwise `tabtransformer pretrain` registers one."
                    )
                raise UserError(f"There is no model {name!r} in {self.described}.{hint}")
            if alias == CHAMPION and name.endswith("-backbone"):
                return self.champion(name) or latest  # releases 0.1 and 0.2 gave it no alias
            if alias:
                return self.version_of(self.client.get_model_version_by_alias(name, alias))
            if number and number != "latest":
                if int(number) < latest.number and int(number) not in self.numbers(name):
                    raise UserError(
                        f"{model_uri} is not in {self.described}. It may have been pruned. Name a "
                        f"version that `tabtransformer models` lists, such as {latest.uri}."
                    )
                return self._numbered(name, number)
            return latest

    def params_of(self, version: Version) -> dict[str, str]:
        with self.explaining():
            run_id = self.client.get_model_version(version.name, str(version.number)).run_id
            return dict(self.client.get_run(run_id).data.params) if run_id else {}

    def champion(self, name: str) -> Version | None:
        with self.explaining():
            number = self.client.get_registered_model(name).aliases.get(CHAMPION)
            return self._numbered(name, number) if number else None

    def promote(self, version: Version, pin: bool = False) -> None:
        """Give a version the alias. With `pin`, no contest takes it away."""
        name, number = version.name, str(version.number)
        with self.explaining():
            self.client.set_registered_model_alias(name, CHAMPION, number)
            self.client.set_registered_model_tag(name, _PROMOTED_TAG, number + _PINNED * pin)

    def is_pinned(self, champion: Version) -> bool:
        """Say whether a user pinned the champion, or moved the alias back to it in MLflow."""
        with self.explaining():
            promoted = self.client.get_registered_model(champion.name).tags.get(_PROMOTED_TAG, "0")
        number = int(promoted.removesuffix(_PINNED))
        return promoted.endswith(_PINNED) if number == champion.number else number > champion.number

    def tag(self, version: Version, key: str, value: str) -> None:
        with self.explaining():
            for tag in self.tags_of({key: value}).items():
                self.client.set_model_version_tag(version.name, str(version.number), *tag)

    def download(self, version: Version, folder: Path, only: str = "") -> None:
        """Fill an existing folder with a version's MLflow model, or `only` with that subfolder."""
        with self.explaining(), naming_a_full_disk(folder), self.as_default():
            repository = get_artifact_repository(version.artifacts, self.uri, self.registry_uri)
            if not only or repository.list_artifacts(only):
                repository.download_artifacts(only, str(folder))


def _configured_uri() -> str | None:
    """Return the URI from MLFLOW_TRACKING_URI or `mlflow.set_tracking_uri`."""
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None


def _pipeline_uri(uri: str | None, workdir: str) -> str:
    if uri := uri or _configured_uri():
        return uri
    if fs.is_remote(workdir):
        raise UserError("A work directory on S3 needs MLFLOW_TRACKING_URI or tracking_uri.")
    os.makedirs(workdir, exist_ok=True)
    return f"{SQLITE}{workdir}/{DATABASE}"


def is_yet_to_create(uri: str | None, workdir: str) -> bool:
    """Say whether a pipeline's store and registry are one new file in a writable folder."""
    path = database_path(_pipeline_uri(uri, workdir))
    if not path or os.environ.get(REGISTRY):
        return False
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK) and not path.exists()


def database_path(uri: str) -> Path | None:
    """Return the file of an SQLite store, or None for any other kind."""
    is_sqlite = uri.startswith(SQLITE)
    return Path(uri.removeprefix(SQLITE).partition("?")[0]).absolute() if is_sqlite else None


def _create_database(path: Path) -> None:
    """Create an SQLite store atomically: MLflow breaks one if it is cut off, or if two race."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=path.parent) as scratch:
                mlflow.MlflowClient(f"{SQLITE}{scratch}/{DATABASE}")
                Path(scratch, DATABASE).replace(path)


def _parse(model_uri: str) -> tuple[str, str | None, str | None]:
    if not (match := _MODEL_URI.fullmatch(model_uri)):
        raise UserError(
            f"{model_uri} is neither a folder nor a registry URI, such as "
            "models:/churn-50/latest, models:/churn-50/3 or models:/churn-50@champion."
        )
    return match[1], match[2], match[3]


def is_whole(version: ModelVersion) -> bool:
    """Unity Catalog lists a version before its files are uploaded, and for good if that fails."""
    return version.status == "READY"


def name_in(model_uri: str) -> str:
    return _parse(model_uri)[0]


def paged(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Yield the results on every page of one of MLflow's searches."""
    page = search(*arguments)
    yield from page
    while page.token:
        yield from (page := search(*arguments, page_token=page.token))


@contextmanager
def naming_a_full_disk(*folders: Path) -> Iterator[None]:
    """Turn a write to these folders that ran out of room into a message that names the disk."""
    try:
        yield
    except (MlflowException, OSError) as error:
        # MLflow passes on only the error's text.
        for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            if cause in f"{error} {error.__cause__ or error.__context__}":
                paths = ([folder.absolute(), *folder.absolute().parents] for folder in folders)
                disks = {str(next(each for each in path if each.is_mount())) for path in paths}
                raise UserError(
                    f"Cannot write to the disk at {' or '.join(sorted(disks))}: {cause}."
                ) from error
        raise


# Projects that have moved. MLflow records files by absolute path, and has no call that changes one.
# So a reader works out the new path, and a pipeline corrects the database before it logs anything.


def located(recorded: str, database: Path) -> str:
    """Return where an experiment's, a run's or a model's files are now."""
    if not (match := _PATH.fullmatch(recorded)):
        return recorded  # the user chose that place
    here = f"{database.with_name(FOLDER)}{match['own'] or ''}"
    was_left_behind = match["model"] and not os.path.isdir(here)
    return recorded if was_left_behind else here


def is_left_behind(recorded: str, database: Path) -> bool:
    """Say whether a model's files are not with the store, but where that was before."""
    here = Path(located(recorded, database))
    return bool(_PATH.fullmatch(recorded)) and not here.is_relative_to(database.with_name(FOLDER))


def moved_along(path: str, source: str, database: Path) -> str:
    """Return where a path or glob is now if it moved along with the store, or else the same path.

    `source` is `Version.source` of the model that names the path.
    """
    if not (os.path.isabs(path) and (match := _PATH.fullmatch(source))):
        return path
    here = os.path.normpath(database.parent / os.path.relpath(path, match["home"]))
    return here if os.path.exists(here) or glob.glob(here, recursive=True) else path
