"""Running a training script as `python train.py` would, with a chance to wrap its functions before it calls them."""

import argparse
import ast
import linecache
import re
import sys
import traceback
import types
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from safetrain.conventions.names import EPOCH_FUNCTION
from safetrain.errors import UsageError
from safetrain.launch import arguments
from safetrain.launch.arguments import Argument
from safetrain.patching import Lifetime, Patches
from safetrain.recipe import libraries
from safetrain.text import one_line, suggest

Namespace = MutableMapping[str, Any]

_HOOK = "__safetrain_attach__"
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_OWN_OPTIONS = ("set", "resume-from", "trust", "nnodes", "fresh")


def run_script(script: Path, attach: Callable[[Namespace], None], name: str = "__main__") -> Namespace:
    """Run a script as the module `name`, and return its globals.

    `attach` gets the globals that hold `train_one_epoch`, before each top-level statement that might call it, so it
    must be idempotent. The file is not changed, and line numbers in tracebacks are the file's own.
    """
    module = types.ModuleType(name)
    namespace = vars(module)
    imported_before = set(sys.modules)

    def hook(is_last_chance: bool) -> None:
        if "safetrain.run.api" in sys.modules or mentions_run:  # The script guards its loop by itself.
            return
        if callable(namespace.get(EPOCH_FUNCTION)):
            attach(namespace)
            return
        if not is_last_chance:
            return
        holders = _imported_holders(imported_before)
        for holder in holders:
            attach(holder)
        if not holders:
            raise UsageError(
                f"{script} has no {EPOCH_FUNCTION} function, and makes no safetrain.Run, so there is nothing to guard"
            )

    namespace.update({"__file__": str(script), _HOOK: hook})
    sys.modules[name] = module
    sys.path.insert(0, str(script.resolve().parent))
    try:
        tree = ast.parse(script.read_bytes(), str(script))
        linecache.getlines(str(script))  # The loop is rewritten from this text, even if the user then edits the file.
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{script}, line {getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
    mentions_run = _mentions_run(tree)
    try:
        exec(compile(_with_hooks(tree), str(script), "exec", dont_inherit=True), namespace)
    except ImportError as error:
        raise _missing_import(error) from None
    return namespace


def _with_hooks(tree: ast.Module) -> ast.Module:
    """Insert a call of the hook before each top-level statement that does work, and one at the end."""
    entry_point = _entry_point(tree)
    body: list[ast.stmt] = []
    for node in tree.body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not isinstance(node, _DEFINITIONS) and not is_docstring:
            body.append(_hook_call(node, is_last_chance=node is entry_point))
        body.append(node)
    body.append(_hook_call(entry_point, is_last_chance=True))
    return ast.fix_missing_locations(ast.Module(body, []))


def _entry_point(tree: ast.Module) -> ast.stmt | None:
    """Return the statement that starts the training: the last `if __name__ == ...`, or else the very last one."""
    for node in reversed(tree.body):
        if isinstance(node, ast.If) and "__name__" in ast.dump(node.test):
            return node
    return tree.body[-1] if tree.body else None


def _mentions_run(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.Attribute) and ast.unparse(node) == "safetrain.Run" for node in ast.walk(tree))


def _hook_call(near: ast.stmt | None, *, is_last_chance: bool) -> ast.stmt:
    call = ast.Expr(ast.Call(ast.Name(_HOOK, ast.Load()), [ast.Constant(is_last_chance)], []))
    return call if near is None else ast.copy_location(call, near)


def _imported_holders(imported_before: set[str]) -> list[Namespace]:
    """Return the globals of each module that the script has imported and that has a `train_one_epoch`.

    A thin script may import the real one and call its `main`. That one may import a sibling with a loop too.
    """
    modules = [module for name, module in list(sys.modules.items()) if name not in imported_before]
    namespaces = [getattr(module, "__dict__", {}) for module in modules]
    return [namespace for namespace in namespaces if isinstance(namespace.get(EPOCH_FUNCTION), types.FunctionType)]


def _missing_import(error: ImportError) -> UsageError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    importer = frames[-1]
    remedy = libraries.remedy_for_import(error, Path(importer.filename))
    return UsageError(f"{importer.filename}, line {importer.lineno}: {one_line(error)}. {remedy}".rstrip())


def supply_arguments(
    patches: Patches, script: Path, args: Sequence[Argument], extra: Sequence[str], forced: dict[str, Any]
) -> dict[str, Any]:
    """Hand the recipe's `args` to the script's parser in the form it declares. `forced` overrides what it parsed.

    The dict that is returned gets the script's flags and their values, once it has parsed them.
    """
    flags: dict[str, Any] = {}
    patches.set(sys, "argv", [str(script), *arguments.render(args), *extra])

    def wrap(parse_args: Callable[..., argparse.Namespace]) -> Callable[..., argparse.Namespace]:
        def parse(
            parser: argparse.ArgumentParser, words: Sequence[str] | None = None, namespace: object = None, **named: Any
        ) -> argparse.Namespace:
            words = named.get("args", words)
            if words is not None and list(words) != sys.argv[1:]:  # This call does not parse the command line.
                return parse_args(parser, words, namespace)
            sys.argv[1:] = [*arguments.render_for(args, parser), *extra]
            with Patches(Lifetime.CALL) as refusing:
                refusing.set(parser, "error", lambda message: _refuse(message, parser, script, args))
                parsed = parse_args(parser, None, namespace)
            for key, value in forced.items():
                if hasattr(parsed, key):  # A script may build on a path that it expects as text.
                    setattr(parsed, key, str(value) if isinstance(getattr(parsed, key), str) else value)
            flags.update(vars(parsed))
            return parsed

        return parse

    patches.wrap(argparse.ArgumentParser, "parse_args", wrap)
    return flags


def _refuse(message: str, parser: argparse.ArgumentParser, script: Path, args: Sequence[Argument]) -> NoReturn:
    """Raise argparse's complaint as a `UsageError`, with the recipe's line for the flag that it names."""
    flag = re.search(r"--([\w-]+)", message)
    name = flag[1].replace("_", "-") if flag else ""
    where = arguments.location_of(args, name)
    hint = ""
    if message.startswith("unrecognized"):
        if name in _OWN_OPTIONS:
            hint = " safetrain's own options go before the recipe."
        else:
            known = [option for action in parser._actions for option in action.option_strings]
            hint = suggest(f"--{name}", known)
        if flag:  # The values are left out, since they may be a notifier's secrets.
            message = "unrecognized arguments: " + " ".join(re.findall(r"(?<!\S)--[\w.-]+", message))
    raise UsageError(f"{where}{script.name}: {one_line(message).rstrip('.')}.{hint}")
