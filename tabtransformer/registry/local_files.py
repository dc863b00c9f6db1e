"""The files of an SQLite store lie beside it, also once its folder was moved or copied.

MLflow records them by absolute path, and has no call that changes one. So a reader works out the
new path, and a pipeline corrects the database before it logs anything.
"""

import glob
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

FOLDER = "mlartifacts"
_PATH = re.compile(rf"(?P<home>/.*)/{FOLDER}(?P<own>/(?P<model>models/m-)?\w+/artifacts)?")
# A version's `source` stays, and so tells where its project was when it was registered.
_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def located(recorded: str, database: Path) -> str:
    """Return where an experiment's, a run's or a model's files are now."""
    if not (match := _PATH.fullmatch(recorded)):
        return recorded  # the user chose that place
    here = f"{database.with_name(FOLDER)}{match['own'] or ''}"
    was_left_behind = match["model"] and not os.path.isdir(here)
    return recorded if was_left_behind else here


def correct(file: Path, database: Path) -> None:
    """Rewrite the paths in `file`, which is the store's database or its registry's."""
    with closing(sqlite3.connect(file, timeout=60)) as connection, connection:
        connection.create_function("located", 1, lambda path: path and located(path, database))
        for table, column in _COLUMNS.items():
            connection.execute(f"UPDATE {table} SET {column} = located({column})")


def moved_along(path: str, source: str, database: Path) -> str:
    """Return a path or glob as it lies to the store now, if there is anything at that place.

    `source` is that of the version which names it.
    """
    if not (os.path.isabs(path) and (match := _PATH.fullmatch(source))):
        return path
    here = os.path.normpath(database.parent / os.path.relpath(path, match["home"]))
    return here if os.path.exists(here) or glob.glob(here, recursive=True) else path
