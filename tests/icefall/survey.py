"""Whether the loop of each training script at ICEFALL_ROOT is found and can be rewritten. No script is run.

So this is "recognised", as opposed to "ran".
"""

import ast
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

from safetrain.adapt import epoch_shape, rewrite, shape, variables
from safetrain.adapt.source import FunctionSource
from safetrain.conventions.names import EPOCH_FUNCTION


def rewritten(path):
    """The step loop's kept variables. Without a run there are no types, so the loaders are told by their names."""
    text = path.read_text(encoding="utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = ast.parse(text)
    function = next(node for node in module.body if getattr(node, "name", None) == EPOCH_FUNCTION)
    source = FunctionSource(text, str(path), function.name, function.lineno)
    names = [each.arg for each in function.args.args]
    loaders = frozenset(name for name in names if {"dl", "dls", "iter"} & set(name.split("_")))
    found = shape.find_shape(source.function, loaders, frozenset(name for name in names if "dls" in name), frozenset())
    rewrite.rewrite_loop(source, found)
    (loop,) = found.loops
    assert "train_dl" in found.loaders and not any("valid" in name for name in found.loaders), found.loaders
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    (epochs,) = [each for node in functions for each in epoch_shape.shapes_in(node, [EPOCH_FUNCTION])]
    assert epochs.calls and epoch_shape.range_call(epochs.loop)
    return variables.sort_variables(source.function, loop).kept


def examine(path):
    try:
        rewritten(path)
    except SyntaxError as error:
        return f"does not run: SyntaxError on line {error.lineno}"
    except shape.CannotRewrite as reason:
        return f"refused: {reason}"
    text = path.read_text(encoding="utf-8")
    if "model.backward(" in text:
        return "rewritten; with DeepSpeed on, guarded up to backward"
    # convert_sync_batchnorm changes nothing in a model that has no batch norm.
    if "SyncBatchNorm" in text and any(b"nn.BatchNorm" in each.read_bytes() for each in path.parent.rglob("*.py")):
        return "rewritten; SyncBatchNorm leaves backward unguarded"
    return "rewritten"


def survey(root):
    paths = sorted(path for path in root.rglob("*.py") if path.is_file() and not path.is_symlink())
    marker = f"\ndef {EPOCH_FUNCTION}(".encode()
    return {str(path.relative_to(root)): examine(path) for path in paths if marker in path.read_bytes()}


if __name__ == "__main__":
    found = survey(Path(os.environ.get("ICEFALL_ROOT") or sys.exit("set ICEFALL_ROOT to an icefall checkout")))
    for name, outcome in found.items():
        print(f"{name:85} {outcome}")
    print(f"\n{len(found)} scripts")
    for outcome, number in Counter(found.values()).most_common():
        print(f"{number:4}  {outcome}")
