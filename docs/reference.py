"""`make docs`: write the configuration page from the config classes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from tabtransformer.pipeline.config import keys_of
from tabtransformer.settings import PAPER

PAGE = Path(__file__).parent / "reference/configuration.md"
OPENING = """\
<!-- Written by `make docs` from the config classes. Edit those. -->
# Configuration

`tabtransformer init` writes a pipeline file. Its `--preset` takes the sizes from a stock one:
`laptop`, `single-v100` or `multi-gpu`. Any key can be overridden after the file's name:

```sh
tabtransformer run pipeline.yaml pretrain.steps=500 finetune.budgets=50,all
```

Paths in the file are relative to the file, and those in an override to the current folder. An
unknown key is an error. A default in brackets is that of `recipe: paper`.

## Top level
"""
HEADER = "\n| Key | Default | Meaning |\n|---|---|---|"


def _shown(value: Any) -> str:
    if value is None or value == {}:
        return ""
    if isinstance(value, tuple):
        return ", ".join(map(_shown, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"`{value}`" if isinstance(value, str) else f"{value:,}"


def _choices(annotation: Any) -> Iterator[str]:
    for inner in get_args(annotation):
        yield from [inner] if get_origin(annotation) is Literal else _choices(inner)


def page() -> str:
    lines = [OPENING + HEADER]
    for key in keys_of():
        if key.description is None:
            lines.append(f"\n## {key.dotted}\n{HEADER}")
            continue
        section, _, name = key.dotted.rpartition(".")
        default, meaning = _shown(key.default), key.description
        if name in PAPER.get(section, {}):
            default += f" ({_shown(PAPER[section][name])})"
        if len(choices := tuple(_choices(key.annotation))) > 1:
            meaning += f". Choices: {_shown(choices)}"
        lines.append(f"| `{key.dotted}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
