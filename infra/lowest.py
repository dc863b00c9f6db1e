"""Print the lowest version of each dependency that pyproject.toml admits, as pip's constraints."""

import re
import tomllib
from pathlib import Path


def pins() -> list[str]:
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    return [
        re.sub(r"([\w-]+)(?:\[.*])?[>=]=([\d.]+).*", r"\1==\2", requirement)
        for requirement in project["project"]["dependencies"]
    ]


if __name__ == "__main__":
    print(*pins(), sep="\n")
