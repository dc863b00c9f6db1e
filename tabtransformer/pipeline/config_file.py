"""Reading a pipeline file, with dotted overrides."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.sources import Files
from tabtransformer.data.sql import SQLITE
from tabtransformer.errors import UserError, suggestion
from tabtransformer.pipeline.config import Pipeline, known_keys
from tabtransformer.pipeline.config_data import Related, as_input

_PATH_KEYS = (
    "workdir",
    "data.unlabeled",
    "data.labeled",
    "data.test",
    "data.validation",
    "pretrain.continue_from",
    "finetune.backbone",
)
_HINTS = "finetune.hints."
_URI = re.compile(r"[a-z][a-z0-9+.-]+:/")


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the config's own types to convert.

    YAML's guesses would turn the class `yes` into a boolean and the column `007` into 7.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} appears twice", key.start_mark)
        return super().construct_mapping(node, deep)


def load_pipeline(path: str | Path, overrides: Sequence[str] = ()) -> Pipeline:
    """Read a pipeline file. Its paths are relative to it; an override's, to the current folder."""
    path = Path(path)
    if not path.is_file():
        beside = (each.name for each in path.parent.glob("*.y*ml") if each.is_file())
        hint = suggestion(path.name, beside) or " `tabtransformer init` writes one."
        raise UserError(f"There is no pipeline file {path}.{hint}")
    given = _parse(path.read_bytes(), str(path))
    if not isinstance(given, dict):
        raise UserError(f"{path} must hold keys and values, such as `name: churn`.")
    _anchor_paths(given, path.parent)
    return settle(given, overrides, path.parent, f"{path}: ")


def settle(given: dict[str, Any], overrides: Sequence[str], folder: Path, source: str) -> Pipeline:
    """Apply the overrides to `given`, in place, make its paths absolute, and validate it."""
    for override in overrides:
        apply_override(override, given)
    if given.get("workdir") is None:
        given["workdir"] = str(folder / "runs" / str(given.get("name")))
    _anchor_paths(given, Path.cwd())
    try:
        return Pipeline.model_validate(given)
    except ValidationError as error:
        raise UserError(source + _explain(error)) from None


def files_with_flags(given: Sequence[Any], flags: dict[str, Any]) -> Files:
    """Return the source that a command's inputs and its flags for text files describe."""
    try:
        return Files(as_input(given), Dialect(**flags))
    except ValidationError as error:
        raise UserError(_explain(error)) from None


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not a YAML file in UTF-8.") from None


def apply_override(override: str, given: dict[str, Any]) -> None:
    dotted, equals, text = override.partition("=")
    override = re.sub("(?s)://.*", "://...", override)  # for messages: a URI may hold a password
    if not equals or "://" in dotted:
        raise UserError(f"Write an override as key=value, as in seed=1, not {override!r}.")
    (*parents, key), path = _keys_of(dotted, given), []
    for parent in parents:
        path.append((given, parent))
        if given.get(parent) is None:
            given[parent] = {}
        given = given[parent]
        if not isinstance(given, dict):
            raise UserError(f"{override}: {parent} has no keys below it.")
    # Only lists, maps, quoted text and null go through YAML, so `>50K` and `*.parquet` stay text.
    is_yaml = text in ("", "null") or text[0] in "[{'\""
    given[key] = _parse(text, override) if is_yaml else text
    if dotted.startswith(_HINTS) and text == "null":
        del given[key]  # that hint goes, and with it any map that it leaves empty
        for section, parent in reversed(path[2:]):
            if not section[parent]:
                del section[parent]


def _keys_of(dotted: str, given: Any) -> list[str]:
    """Split an override's key at its dots, except within a name that the file's hints have."""
    keys, rest, is_hint = [], dotted, dotted.startswith(_HINTS)
    while rest:
        held = given if isinstance(given, dict) else {}
        names = [n for n in held if is_hint and n and f"{rest}.".startswith(f"{n}.")]
        keys.append(key := max(names, key=len, default=rest.partition(".")[0]))
        given, rest = held.get(key), rest[len(key) + 1 :]
    return keys or [""]


def _anchor_paths(given: dict[str, Any], base: Path) -> None:
    def anchored(path: str) -> str:
        return os.path.abspath(base / os.path.expanduser(path))

    change_paths(given, anchored)
    section = given.get("vocabulary")
    name = section.get("text_model") if isinstance(section, dict) else None
    if section and isinstance(name, str) and os.path.isdir(anchored(name)):  # else, a hub's name
        section["text_model"] = anchored(name)


def change_paths(given: dict[str, Any], change: Callable[[str], str]) -> None:
    """Apply a function to each local path in a pipeline's keys and values, in place."""
    for dotted in _PATH_KEYS:
        parent, _, key = dotted.rpartition(".")
        section = given.get(parent) if parent else given
        if isinstance(section, dict) and key in section:
            section[key] = with_paths(section[key], change)
    related = data.get("related") if isinstance(data := given.get("data"), dict) else None
    for name, table in related.items() if isinstance(related, dict) else ():
        if isinstance(table, dict) and "path" in table:  # a YAML alias may share it with another
            related[name] = table | {"path": with_paths(table["path"], change)}  # type: ignore[index]


def with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Return one key's value with a function applied to each local path in it."""
    if isinstance(value, list):
        return [with_paths(item, change) for item in value]
    if isinstance(value, dict) and (uri := str(value.get("uri"))).startswith(SQLITE):
        return value | {"uri": SQLITE + change(uri.removeprefix(SQLITE))}
    return change(value) if isinstance(value, str) and not _URI.match(value) else value


def _explain(error: ValidationError) -> str:
    """Put pydantic's first complaint in the pipeline file's own terms."""
    problems = error.errors()
    for problem in problems:
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            key = ".".join(map(str, problem["loc"]))
            known = [each for each in known_keys() if ".NAME" not in each]
            if table := re.match(r"data\.related\.[^.]+\.", key):
                known = [table[0] + own for own in Related.model_fields]
            misplaced = [k for k in known if k.endswith(f".{problem['loc'][-1]}")]
            hint = suggestion(key, known) if len(misplaced) != 1 else ""
            hint = hint or (f" Did you mean {misplaced[0]!r}?" if misplaced else "")
            return f"unknown key {key!r}.{hint}"
    problem = problems[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"the key {key!r} is required."
    if problem["type"] == "value_error":
        return f"{key}: {str(problem['ctx']['error']).removesuffix('.')}.".removeprefix(": ")
    if "://" in repr(problem["input"]):  # which may hold a password
        return f"{key} cannot take this URI."
    if problem["type"] in ("model_type", "dataclass_type", "dict_type"):
        return f"{key} must hold keys and values, not {problem['input']!r}."
    if problem["type"] == "string_type" and problem["input"] is None:
        return f"{key} is null. If the word is meant, put quotes around it."
    if problem["type"] == "string_pattern_mismatch":
        return f"{key} may hold only letters, digits, '-', '_' and '.', not {problem['input']!r}."
    return f"{key}: {problem['msg'].replace('Input should', 'should')}, not {problem['input']!r}."
