"""Finding MinIO and PostgreSQL, which are programs and not Python packages."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock


def minio() -> str:
    """Return the `minio` on PATH, or else conda-forge's."""
    return shutil.which("minio") or str(_installed("minio-server", "minio", "minio") / "minio")


def postgresql() -> Path:
    """Return the folder of conda-forge's `initdb` and `postgres`."""
    return _installed("postgresql", "postgresql", "postgres")


def _installed(package: str, folder: str, program: str) -> Path:
    """Install a package into this Python's environment, and return the folder of its programs."""
    prefix = Path(sys.prefix, folder).resolve()  # conda writes it into the programs
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "bin" / program).exists():
            print(f"Installing {package} from conda-forge into {prefix}", file=sys.stderr)
            subprocess.run([sys.executable, "-P", __file__, package, prefix], check=True)
    return prefix / "bin"


async def _install(package: str, prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(["conda-forge"], [package])
    await rattler.install(packages, prefix, show_progress=False)
    os._exit(0)  # rattler's threads may crash a Python that shuts down


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
