"""Reading recipe.yaml and `--set`.

Scalars stay the text that the user typed. YAML's own typing would turn `007` into 7, `no` into False and
`1:30` into 90 before the script's parser, which knows each type, had seen them.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from safetrain.commands import holds_secret
from safetrain.config import KEYS, KeyPath, Settings, parse_settings, shown_key, unknown_key_hint
from safetrain.errors import UsageError
from safetrain.launch.arguments import Argument, flag_value, render
from safetrain.text import one_line, suggest

MAX_BYTES = 1 << 20
_MAX_VALUES = 20_000  # aliases can make a small file expand without end
_TOP_LEVEL = ("script", "workdir", "env", "args", *KEYS)


@dataclass(frozen=True)
class Recipe:
    """What to run. `args` come from the file and `--set`; `extra` are script arguments as typed, and win."""

    script: Path
    workdir: Path
    env: dict[str, str]
    args: list[Argument]
    extra: list[str]
    settings: Settings

    def argv(self) -> list[str]:
        return render(self.args) + self.extra

    def flag(self, name: str) -> str | None:
        """The last value given for a script flag, such as `exp-dir`."""
        return flag_value(self.argv(), name)

    def environment(self) -> dict[str, str]:
        """The script's environment. The recipe's PYTHONPATH goes before the inherited one."""
        env = {**os.environ, **self.env}
        inherited = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
        own = [str(self.workdir / part) for part in self.env.get("PYTHONPATH", "").split(os.pathsep) if part]
        if own or inherited:
            env["PYTHONPATH"] = os.pathsep.join(own + inherited)
        return env


def load_recipe(target: Path, overrides: Sequence[str] = (), extra: Sequence[str] = ()) -> Recipe:
    """The recipe in a YAML file, or the one that runs the script `target` in the current folder."""
    _check_command_line(target, overrides, extra)
    reader = _Reader()
    if target.suffix.lower() == ".py":
        values, base = {"script": str(target)}, Path.cwd()
    else:
        values, base = reader.read_file(target), target.absolute().parent
    for override in overrides:
        reader.apply(values, override)
    return _build(values, base, list(extra), reader)


def _check_command_line(target: Path, overrides: Sequence[str], extra: Sequence[str]) -> None:
    """Refuse what is out of its place without quoting it, since it may be a notifier's secret."""
    for override in overrides:
        if not re.match(r"[\w.-]+=", override):
            key = re.split(r"[^\w.-]", override)[0]
            raise UsageError(f"--set {key}: write KEY=VALUE, for example --set guard.strict=true")
    if any(map(holds_secret, overrides)) and not os.path.isfile(target):
        raise UsageError("the word after the options is no recipe or script. Put a value that has spaces in quotes.")
    for flag, word in zip(["", *extra], extra, strict=False):
        if word.startswith(("--set=notify.", "--notify.")) or (flag == "--set" and holds_secret(word)):
            raise UsageError("--set notify... is an option of safetrain's own, and those go before the recipe.")


class _Reader:
    """Turns YAML nodes into dicts, lists, text and None, and remembers where each key stood."""

    def __init__(self) -> None:
        self._places: dict[KeyPath, str] = {}
        self._values = 0

    def where(self, path: KeyPath) -> str:
        while path and path not in self._places:
            path = path[:-1]
        return f"{self._places[path]}: " if path in self._places else ""

    def read_file(self, path: Path) -> dict[str, Any]:
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.{_near_file(path)}") from None
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than 1 MiB, so it is no recipe. Give a RECIPE.yaml or a SCRIPT.py.")
        self._places[()] = str(path)
        values = self._convert(_compose(data, str(path)), (), f"{path}, line {{}}")
        if not isinstance(values, dict):
            raise UsageError(f"{path}: a recipe is a mapping with at least `script: path/to/train.py`")
        return values

    def apply(self, values: dict[str, Any], override: str) -> None:
        key, _, text = override.partition("=")
        place = f"--set {key}"  # the value may be a secret, even under a mistyped key
        section, _, name = key.partition(".")
        path: KeyPath = (_normal((), section), _normal((section,), name)) if name else (_normal((), section),)
        if name:
            if values.get(path[0]) is None:
                values[path[0]] = {}
            values = values[path[0]]
            if not isinstance(values, dict):
                raise UsageError(f"{place}: {section} is not a mapping")
        structured = text.startswith(("[", "{", "'", '"')) or text in ("", "~", "null")
        values[path[-1]] = self._convert(_compose(text, place), path, place) if structured else text
        self._places.setdefault(path[:1], place)
        self._places[path] = place

    def _convert(self, node: yaml.Node | None, path: KeyPath, place: str) -> Any:
        if node is None:
            return None
        here = _at(place, node)
        self._values += 1
        if self._values > _MAX_VALUES or len(path) > 8:
            raise UsageError(f"{here}: the recipe is nested too deeply or has more than {_MAX_VALUES} values")
        if not re.fullmatch(r"tag:yaml\.org,2002:\w+", node.tag):
            raise UsageError(f"{here}: YAML tags such as {one_line(node.tag)} are not supported. Quote the value.")
        if isinstance(node, yaml.ScalarNode):
            if "\0" in node.value:
                raise UsageError(f"{here}: a value cannot hold a NUL character")
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*path, str(i)), place) for i, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise UsageError(f"{_at(place, key_node)}: a key must be plain text")
            if key_node.tag.endswith(":merge"):
                sources = self._convert(value_node, (*path, "<<"), place)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise UsageError(f"{_at(place, key_node)}: << takes a mapping")
                    merged = {**{_normal(path, key): value for key, value in source.items()}, **merged}
                continue
            key = _normal(path, key_node.value)
            if getattr(node, "flow_style", False) and key.lstrip("-")[:1].isdigit() and value_node.value == "":
                raise UsageError(f'{_at(place, key_node)}: inside {{...}} a comma ends the value, so quote it: "2,2,3"')
            if key in lines:
                raise UsageError(
                    f"{_at(place, key_node)}: {shown_key(key_node.value)} is repeated; "
                    f"it is also on line {lines[key]}. Keep one of the two."
                )
            lines[key] = key_node.start_mark.line + 1
            self._places[(*path, key)] = _at(place, key_node)
            if path[:1] not in (("args",), ("env",)) and value_node.tag.endswith(":null") and not value_node.value:
                continue  # a setting left blank keeps its default; only `null` switches one off
            own[key] = self._convert(value_node, (*path, key), place)
        return {**merged, **own}


def _at(place: str, node: yaml.Node) -> str:
    return f"{place[:-2]}{node.start_mark.line + 1}" if place.endswith("line {}") else place


def _compose(source: bytes | str, name: str) -> yaml.Node | None:
    try:
        return yaml.compose(source, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        if isinstance(source, bytes) and "\u00a0".encode() in source:
            hint += " The file has no-break spaces, as text pasted from a web page does. Retype them."
        raise UsageError(f"{name}{line}: not valid YAML: {one_line(error.problem)}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{name}: not YAML text in UTF-8 or UTF-16: {one_line(error, 120)}") from None


def _normal(parent: KeyPath, key: str) -> str:
    """One spelling for each key: dashes for script flags, underscores for ours, and environment names untouched."""
    if parent[:1] == ("env",):
        return key
    return key.lstrip("-").replace("_", "-") if parent[:1] == ("args",) else key.replace("-", "_")


def _near_file(path: Path) -> str:
    return suggest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else ""


def _expand(text: str) -> str:
    return os.path.expanduser(text) if text.startswith("~") else text


def _build(values: dict[str, Any], base: Path, extra: list[str], reader: _Reader) -> Recipe:
    where = reader.where
    for key in values:
        if key not in _TOP_LEVEL:
            raise UsageError(f"{where((key,))}unknown key {shown_key(key)}.{unknown_key_hint((key,), _TOP_LEVEL)}")

    def typed(key: str, kind: type, default: Any, example: str) -> Any:
        value = default if values.get(key) is None else values[key]
        if not isinstance(value, kind):
            raise UsageError(f"{where((key,))}{key} should look like `{key}: {example}`")
        return value

    def flat(section: str, example: str) -> dict[str, str | list[str] | None]:
        result: dict[str, str | list[str] | None] = {}
        for key, value in typed(section, dict, {}, example).items():
            items = [] if value is None else value if isinstance(value, list) else [value]
            if not key or "=" in key or not all(isinstance(item, str) for item in items):
                raise UsageError(f"{where((section, key))}write {section} like `{section}: {example}`")
            expanded = [_expand(item) for item in items]
            result[key] = expanded if isinstance(value, list) else expanded[0] if expanded else None
        return result

    workdir = Path(os.path.abspath(base / _expand(typed("workdir", str, ".", "egs/librispeech/ASR"))))
    if not os.path.isdir(workdir):
        raise UsageError(f"{where(('workdir',))}workdir {workdir} is not a folder.{_near_file(workdir)}")
    script = workdir / _expand(typed("script", str, None, "zipformer/train.py"))
    if not os.path.isfile(script):
        hint = _near_file(script) or f" A relative path starts at the workdir, {workdir}."
        raise UsageError(f"{where(('script',))}the script {script} does not exist.{hint}")
    env = {
        key: os.pathsep.join(value if isinstance(value, list) else map(_expand, (value or "").split(os.pathsep)))
        for key, value in flat("env", "{PYTHONPATH: ../../..}").items()
    }
    args = [
        Argument(name, value, where(("args", name)))
        for name, value in flat("args", "{world-size: 4, encoder-dim: [192, 256]}").items()
    ]
    settings = parse_settings({key: values[key] for key in KEYS if values.get(key) is not None}, where)
    return Recipe(script, workdir, env, args, extra, settings)
