"""A PostgreSQL server of one's own, on loopback, for the tests and the benchmarks."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infra.stack import programs
from infra.stack.processes import START_SECONDS

NOBODY = 65534


@dataclass(frozen=True)
class Database:
    uri: str
    password: str

    def execute(self, *statements: str) -> None:
        from adbc_driver_postgresql.dbapi import connect

        uri = f"{self.uri}?password={self.password}"
        with connect(uri, autocommit=True) as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.executescript(statement)


@contextmanager
def running() -> Iterator[Database]:
    """Start a server that asks for a password. It and its data end with the block."""
    with tempfile.TemporaryDirectory(prefix="tt-postgresql-") as name, socket.socket() as free:
        folder, programs_at, password = Path(name), programs.postgresql(), secrets.token_hex(16)
        (folder / "password").write_text(password)
        how: dict[str, Any] = {"cwd": folder, "env": {}}
        if os.getuid() == 0:  # it refuses to run as root, whose folders others may not enter
            own = folder / "programs"
            shutil.copytree(programs_at.parent, own, symlinks=True, ignore=_unneeded)
            for path in (folder, folder / "password"):
                os.chown(path, NOBODY, NOBODY)
            programs_at, how = own / "bin", how | {"user": NOBODY, "group": NOBODY}
        access = "--username=ann", "--auth=scram-sha-256", "--pwfile=password"
        create = [str(programs_at / "initdb"), "data", "--encoding=UTF8", "--no-sync", *access]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **how)
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
        free.close()
        address = "-h", "127.0.0.1", "-p", port
        serve = [str(programs_at / "postgres"), "-D", "data", "-F", "-k", "", *address]
        ask = [str(programs_at / "pg_isready"), "--quiet", "--username=ann", *address]
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(serve, stderr=log, **how) as server,
        ):
            try:
                deadline = time.monotonic() + START_SECONDS
                while subprocess.run(ask, **how).returncode:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError((folder / "log").read_text())
                    time.sleep(0.1)
                yield Database(f"postgresql://ann@127.0.0.1:{port}/postgres", password)
            finally:
                server.send_signal(signal.SIGQUIT)


def _unneeded(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name in ("include", "man", "doc", "terminfo")]
