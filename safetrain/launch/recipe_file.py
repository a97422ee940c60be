"""Making a `Recipe` from recipe.yaml or a script's name, and from `--set`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from safetrain.commands import holds_secret
from safetrain.config import KEYS, KeyPath, Settings, parse_settings, shown_key, unknown_key_hint
from safetrain.errors import UsageError
from safetrain.launch.arguments import Argument, Value, flag_value, render
from safetrain.launch.recipe_yaml import Reader, normal_key
from safetrain.text import suggest

MAX_BYTES = 1 << 20

_Name = Annotated[str, Field(pattern="^[^=]+$")]


class _ScriptKeys(BaseModel):
    """The keys of a recipe that say what to run. The others are the sections of `Settings`."""

    model_config = ConfigDict(extra="forbid")

    script: str
    workdir: str = "."
    env: dict[_Name, Value] = {}
    args: dict[_Name, Value] = {}


_TOP_LEVEL = (*_ScriptKeys.model_fields, *KEYS)
_EXAMPLES = {
    "script": "zipformer/train.py",
    "workdir": "egs/librispeech/ASR",
    "env": "{PYTHONPATH: ../../..}",
    "args": "{world-size: 4, encoder-dim: [192, 256]}",
}


@dataclass(frozen=True)
class Recipe:
    """What to run. `args` come from the file and from `--set`. `extra` are script arguments as typed, which win."""

    script: Path
    workdir: Path
    env: dict[str, str]
    args: list[Argument]
    extra: list[str]
    settings: Settings

    def argv(self) -> list[str]:
        return render(self.args) + self.extra

    def flag(self, name: str) -> str | None:
        """Return the last value given for a script flag, such as `exp-dir`."""
        return flag_value(self.argv(), name)

    def environment(self) -> dict[str, str]:
        """Return the script's environment. The recipe's PYTHONPATH goes before the inherited one."""
        env = {**os.environ, **self.env}
        inherited = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
        own = [str(self.workdir / part) for part in self.env.get("PYTHONPATH", "").split(os.pathsep) if part]
        if own or inherited:
            env["PYTHONPATH"] = os.pathsep.join(own + inherited)
        return env


class _Draft:
    """A recipe's values before they are validated, and where the user gave each of them."""

    def __init__(self, values: dict[str, Any], locations: dict[KeyPath, str]) -> None:
        self.values = values
        self._locations = locations

    def where(self, path: KeyPath) -> str:
        """Return the prefix for a message about a key. A key that was not given has the location of its parent."""
        while path and path not in self._locations:
            path = path[:-1]
        return f"{self._locations[path]}: " if path in self._locations else ""

    def override(self, assignment: str) -> None:
        """Apply the KEY=VALUE of one `--set`."""
        key, _, text = assignment.partition("=")
        location = f"--set {key}"  # The value is left out, since it may be a secret even under a mistyped key.
        section, _, name = key.partition(".")
        path: KeyPath = (normal_key((), section),)
        parent = self.values
        if name:
            if parent.get(path[0]) is None:
                parent[path[0]] = {}
            parent = parent[path[0]]
            if not isinstance(parent, dict):
                raise UsageError(f"{location}: {section} is not a mapping")
            path = (*path, normal_key(path, name))
        is_yaml = text.startswith(("[", "{", "'", '"')) or text in ("", "~", "null")
        reader = Reader(location, is_file=False)
        parent[path[-1]] = reader.read(text, path) if is_yaml else text
        self._locations.update(reader.locations)
        self._locations.setdefault(path[:1], location)
        self._locations[path] = location


def load_recipe(target: Path, overrides: Sequence[str] = (), extra: Sequence[str] = ()) -> Recipe:
    """Return the recipe in a YAML file, or the one that runs the script `target` in the current folder.

    Any mistake raises a `UsageError` that says where it is.
    """
    _check_command_line(target, overrides, extra)
    if target.suffix.lower() == ".py":
        draft = _Draft({"script": str(target)}, {})
        base = Path.cwd()
    else:
        draft = _read_file(target)
        base = target.absolute().parent
    for override in overrides:
        draft.override(override)
    return _build(draft, base, list(extra))


def _check_command_line(target: Path, overrides: Sequence[str], extra: Sequence[str]) -> None:
    """Refuse a word that is out of its place. It is not quoted, since it may be a notifier's secret."""
    for override in overrides:
        if not re.match(r"[\w.-]+=", override):
            key = re.split(r"[^\w.-]", override)[0]
            raise UsageError(f"--set {key}: write KEY=VALUE, for example --set guard.strict=true")
    if any(map(holds_secret, overrides)) and not os.path.isfile(target):
        raise UsageError("the word after the options is no recipe or script. Put a value that has spaces in quotes.")
    for previous, word in zip(["", *extra], extra, strict=False):
        if word.startswith(("--set=notify.", "--notify.")) or (previous == "--set" and holds_secret(word)):
            raise UsageError("--set notify... is an option of safetrain's own, and those go before the recipe.")


def _read_file(path: Path) -> _Draft:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.{_suggest_file(path)}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, so it is no recipe. Give a RECIPE.yaml or a SCRIPT.py.")
    reader = Reader(str(path), is_file=True)
    values = reader.read(data)
    if not isinstance(values, dict):
        raise UsageError(f"{path}: a recipe is a mapping with at least `script: path/to/train.py`")
    return _Draft(values, {(): str(path), **reader.locations})


def _build(draft: _Draft, base: Path, extra: list[str]) -> Recipe:
    """Validate a draft. A relative workdir starts at `base`."""
    where = draft.where
    given = {key: value for key, value in draft.values.items() if value is not None or key not in _TOP_LEVEL}
    sections = {key: given.pop(key) for key in KEYS if key in given}
    keys = _validate(given, draft)

    workdir = Path(os.path.abspath(base / os.path.expanduser(keys.workdir)))
    if not os.path.isdir(workdir):
        raise UsageError(f"{where(('workdir',))}workdir {workdir} is not a folder.{_suggest_file(workdir)}")
    script = workdir / os.path.expanduser(keys.script)
    if not os.path.isfile(script):
        hint = _suggest_file(script) or f" A relative path starts at the workdir, {workdir}."
        raise UsageError(f"{where(('script',))}the script {script} does not exist.{hint}")
    env = {name: _environment_value(value) for name, value in keys.env.items()}
    args = [Argument(name, _expand_home(value), where(("args", name))) for name, value in keys.args.items()]
    return Recipe(script, workdir, env, args, extra, parse_settings(sections, where))


def _validate(values: Mapping[str, Any], draft: _Draft) -> _ScriptKeys:
    """Let pydantic find the mistakes. The words are ours, since its own speak of Python's types and show no example."""
    try:
        return _ScriptKeys.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    # An unknown key is named first, since a mistyped `script` is a missing one too.
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    path = tuple(str(part) for part in (unknown or problems)[0]["loc"][:2])
    key = path[0]
    if unknown:
        raise UsageError(f"{draft.where(path)}unknown key {shown_key(key)}.{unknown_key_hint(path, _TOP_LEVEL)}")
    example = _EXAMPLES[key]
    if len(path) == 1:
        raise UsageError(f"{draft.where(path)}{key} should look like `{key}: {example}`")
    raise UsageError(f"{draft.where(path)}write {key} like `{key}: {example}`")


def _suggest_file(path: Path) -> str:
    return suggest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else ""


def _expand_home(value: Value) -> Value:
    if value is None:
        return None
    if isinstance(value, list):
        return [os.path.expanduser(item) for item in value]
    return os.path.expanduser(value)


def _environment_value(value: Value) -> str:
    """Join a list as PATH is joined. Each part of the result may begin with `~`."""
    parts = value if isinstance(value, list) else (value or "").split(os.pathsep)
    return os.pathsep.join(map(os.path.expanduser, parts))
