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

from safetrain.errors import UsageError
from safetrain.launch import arguments
from safetrain.launch.arguments import Argument
from safetrain.patching import Lifetime, Patches
from safetrain.recipe import libraries
from safetrain.recipe.names import EPOCH_FUNCTION
from safetrain.text import one_line, suggest

Namespace = MutableMapping[str, Any]

_HOOK = "__safetrain_attach__"
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def run_script(script: Path, attach: Callable[[Namespace], None], name: str = "__main__") -> Namespace:
    """`attach` gets the globals that hold `train_one_epoch`, before each top-level statement that might call it.

    It must be idempotent. The file is not changed, and line numbers in tracebacks are the file's own.
    """
    module = types.ModuleType(name)
    namespace = vars(module)

    imported_before = set(sys.modules)

    def hook(last: bool) -> None:
        if "safetrain.run.api" in sys.modules or names_run:  # it guards its loop by hand
            return
        own = callable(namespace.get(EPOCH_FUNCTION))
        holders = [namespace] if own else _imported_holders(imported_before) if last else []
        for holder in holders:
            attach(holder)
        if last and not holders:
            raise UsageError(
                f"{script} has no {EPOCH_FUNCTION} function, and makes no safetrain.Run, so there is nothing to guard"
            )

    namespace.update({"__file__": str(script), _HOOK: hook})
    sys.modules[name] = module
    sys.path.insert(0, str(script.resolve().parent))
    try:
        tree = ast.parse(script.read_bytes(), str(script))
        linecache.getlines(str(script))  # its loop is rewritten from this text, even if the user then edits the file
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{script}, line {getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
    names_run = _names_run(tree)
    try:
        exec(compile(_with_hooks(tree), str(script), "exec", dont_inherit=True), namespace)
    except ImportError as error:
        raise _missing_import(error) from None
    return namespace


def _with_hooks(tree: ast.Module) -> ast.Module:
    guards = [node for node in tree.body if isinstance(node, ast.If) and "__name__" in ast.dump(node.test)]
    last = (guards or tree.body or [None])[-1]
    body: list[ast.stmt] = []
    for node in tree.body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not isinstance(node, _DEFINITIONS) and not is_docstring:
            body.append(_hook_call(node is last, node))
        body.append(node)
    return ast.fix_missing_locations(ast.Module([*body, _hook_call(True, last)], []))


def _names_run(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.Attribute) and ast.unparse(node) == "safetrain.Run" for node in ast.walk(tree))


def _hook_call(last: bool, near: ast.stmt | None) -> ast.stmt:
    call = ast.Expr(ast.Call(ast.Name(_HOOK, ast.Load()), [ast.Constant(last)], []))
    return call if near is None else ast.copy_location(call, near)


def _imported_holders(imported_before: set[str]) -> list[Namespace]:
    """A thin script may import the real one and call its `main`. That one may import a sibling with a loop too."""
    modules = [module for name, module in list(sys.modules.items()) if name not in imported_before]
    spaces = (getattr(module, "__dict__", {}) for module in modules)
    return [space for space in spaces if isinstance(space.get(EPOCH_FUNCTION), types.FunctionType)]


def _missing_import(error: ImportError) -> UsageError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    remedy = libraries.remedy_for_import(error, Path(frames[-1].filename))
    return UsageError(f"{frames[-1].filename}, line {frames[-1].lineno}: {one_line(error)}. {remedy}".rstrip())


def supply_arguments(
    patches: Patches, script: Path, args: Sequence[Argument], extra: Sequence[str], forced: dict[str, Any]
) -> dict[str, Any]:
    """Hand the recipe's `args` to the script's parser in the form it declares. `forced` overrides what it parsed.

    The dict that is returned gets the script's flags and their values, once it has parsed them.
    """
    flags: dict[str, Any] = {}
    patches.set(sys, "argv", [str(script), *arguments.render(args), *extra])

    def wrap(parse_args: Callable[..., Any]) -> Callable[..., Any]:
        def parse(parser: argparse.ArgumentParser, words: Any = None, namespace: Any = None, **named: Any) -> Any:
            words = named.get("args", words)
            if words is not None and list(words) != sys.argv[1:]:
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
    flag = re.search(r"--([\w-]+)", message)
    name = flag[1].replace("_", "-") if flag else ""
    where = next((arg.where for arg in args if arg.name == name), "")
    known = [option for action in parser._actions for option in action.option_strings]
    hint = suggest(f"--{name}", known) if message.startswith("unrecognized") else ""
    if message.startswith("unrecognized") and flag:  # without the values, which may be a notifier's secrets
        message = "unrecognized arguments: " + " ".join(re.findall(r"(?<!\S)--[\w.-]+", message))
    if name in ("set", "resume-from", "trust", "nnodes", "fresh") and message.startswith("unrecognized"):
        hint = " safetrain's own options go before the recipe."
    raise UsageError(f"{where}{script.name}: {one_line(message).rstrip('.')}.{hint}")
