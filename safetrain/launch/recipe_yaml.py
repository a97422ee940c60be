"""Reading the YAML of a recipe into dicts, lists, text and None.

PyYAML parses the text, builds the values and applies `<<` merges. Between its parser and its constructor, `Reader` does
what `yaml.safe_load` does not:

- It refuses a repeated key, of which PyYAML would silently keep the last value.
- It notes the line of each key, which the finished values no longer show.
- It limits the size, since aliases can make a small file expand without end.
"""

import re
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from safetrain.config import KeyPath, shown_key
from safetrain.errors import UsageError
from safetrain.text import one_line

_MAX_VALUES = 20_000
_MAX_DEPTH = 8
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:\w+")
_TEXT_TAG = "tag:yaml.org,2002:str"
_LIST_TAG = "tag:yaml.org,2002:seq"
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NO_BREAK_SPACE = "\u00a0"
_NO_BREAK_HINT = "The file has no-break spaces, as text pasted from a web page does. Retype them."


class _TextConstructor(SafeConstructor):
    """Leaves every scalar but null as the text that the user typed.

    YAML's own typing would turn `007` into 7, `no` into False and `1:30` into 90 before the script's parser, which
    knows each type, had seen them.
    """

    yaml_constructors = {_NULL_TAG: SafeConstructor.construct_yaml_null}


class Reader:
    """Reads one file, or the value of one `--set`. Its errors are `UsageError`s that begin with `name`."""

    def __init__(self, name: str, *, is_file: bool) -> None:
        self.locations: dict[KeyPath, str] = {}  # where each key stands, as in "recipe.yaml, line 3"
        self._name = name
        self._is_file = is_file
        self._values = 0

    def read(self, source: bytes | str, path: KeyPath = ()) -> Any:
        """Return the value that `source` holds. `path` is the place of that value in the recipe."""
        try:
            root = yaml.compose(source, Loader=yaml.SafeLoader)
            if root is None:
                return None
            return _TextConstructor().construct_document(self._checked(root, path, len(path)))
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hints = "".join(f" {hint}" for hint in _syntax_hints(error, source))
            raise UsageError(f"{self._name}{line}: not valid YAML: {one_line(error.problem)}.{hints}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise UsageError(f"{self._name}: not YAML text in UTF-8 or UTF-16: {one_line(error, 120)}") from None

    def _checked(self, node: yaml.Node, path: KeyPath, depth: int) -> yaml.Node:
        """Return `node` with its keys in their normal spelling. It stays as it is, since an alias may share it."""
        self._values += 1
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise self._error(node, f"the recipe is nested too deeply or has more than {_MAX_VALUES} values")
        if not _STANDARD_TAG.fullmatch(node.tag):
            raise self._error(node, f"YAML tags such as {one_line(node.tag)} are not supported. Quote the value.")
        if isinstance(node, yaml.MappingNode):
            return self._checked_mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            items = [self._checked(item, path, depth + 1) for item in node.value]
            return yaml.SequenceNode(node.tag, items, node.start_mark)
        if "\0" in node.value:
            raise self._error(node, "a value cannot hold a NUL character")
        return node

    def _checked_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> yaml.MappingNode:
        entries: list[tuple[yaml.Node, yaml.Node]] = []
        merged: list[yaml.Node] = []
        own_keys: dict[str, yaml.Node] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be plain text")
            if key_node.tag == _MERGE_TAG:
                source = self._checked(value_node, path, depth + 1)
                merged += source.value if isinstance(source, yaml.SequenceNode) else [source]
                continue
            key = normal_key(path, key_node.value)
            if _NO_BREAK_SPACE in key:  # YAML takes an indent of these for a part of the key.
                raise self._error(key_node, f"a key cannot hold a no-break space. {_NO_BREAK_HINT}")
            # YAML reads `{dims: 2,2,3}` as `dims: 2`, followed by the keys 2 and 3 with no values.
            if node.flow_style and key.lstrip("-")[:1].isdigit() and value_node.value == "":
                raise self._error(key_node, 'inside {...} a comma ends the value, so quote it: "2,2,3"')
            if key in own_keys:
                repeated = f"{shown_key(key_node.value)} is repeated; it is also on line {_line(own_keys[key])}"
                raise self._error(key_node, f"{repeated}. Keep one of the two.")
            own_keys[key] = key_node
            if not _is_blank_setting(path, value_node):
                value = self._checked(value_node, (*path, key), depth + 1)
                entries.append((yaml.ScalarNode(_TEXT_TAG, key), value))
        if merged:  # They go under one `<<`, since some releases of PyYAML drop all but the last of several.
            entries.append((yaml.ScalarNode(_MERGE_TAG, "<<"), yaml.SequenceNode(_LIST_TAG, merged)))
        # The mapping's own keys win over merged ones, so their lines are noted last.
        for key, key_node in own_keys.items():
            self.locations[(*path, key)] = self._location(key_node)
        return yaml.MappingNode(node.tag, entries, node.start_mark)

    def _location(self, node: yaml.Node) -> str:
        return f"{self._name}, line {_line(node)}" if self._is_file else self._name

    def _error(self, node: yaml.Node, problem: str) -> UsageError:
        return UsageError(f"{self._location(node)}: {problem}")


def normal_key(parent: KeyPath, key: str) -> str:
    """Return a key's one spelling: dashes for script flags, underscores for ours, and environment names untouched."""
    if parent[:1] == ("env",):
        return key
    if parent[:1] == ("args",):
        return key.lstrip("-").replace("_", "-")
    return key.replace("-", "_")


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _is_blank_setting(parent: KeyPath, value: yaml.Node) -> bool:
    """A setting that is left blank keeps its default, and only `null` switches it off. PyYAML gives None for both."""
    return parent[:1] not in (("args",), ("env",)) and value.tag == _NULL_TAG and not value.value


def _syntax_hints(error: yaml.MarkedYAMLError, source: bytes | str) -> list[str]:
    """Name the everyday causes of a syntax error, where PyYAML's own words do not."""
    hints = []
    if "\\t" in str(error.problem):
        hints.append("Indent with spaces, not tabs.")
    if isinstance(source, bytes):
        if _NO_BREAK_SPACE.encode() in source:
            hints.append(_NO_BREAK_HINT)
        if "'`'" in str(error.problem) and b"```" in source:
            hints.append("Delete the lines with ```, which are Markdown's and came along with the pasted text.")
    return hints
