"""Which protections attach to each training script of the checkout at ICEFALL_ROOT. No script is run.

It asks the same code that speaks at the start of a run, so this is "recognised", as opposed to "ran".
"""

import ast
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

from safetrain.recipe import loop, protections


def top_level_names(tree):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names)


def examine(path):
    text = path.read_text(encoding="utf-8")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            module = compile(tree, str(path), "exec")
    except SyntaxError as error:
        return f"does not run: SyntaxError on line {error.lineno}"
    code = next(each for each in module.co_consts if getattr(each, "co_name", None) == loop.EPOCH_FUNCTION)
    source = loop.Source(code, dict.fromkeys(top_level_names(tree)))
    if missing := loop.missing_arguments(source.arguments):
        return f"refused: no {missing[0]}"
    loaders = [
        name
        for name in source.arguments
        if "dl" in name.split("_") or "dls" in name.split("_") or name.startswith("iter")
    ]
    if unknown := [
        name for name in loaders if not (loop.TRAIN_LOADER.fullmatch(name) or loop.VALID_LOADER.fullmatch(name))
    ]:
        return f"unguarded loader: {unknown[0]}"
    # convert_sync_batchnorm changes nothing in a model that has no batch norm.
    converts = "SyncBatchNorm" in text and any(
        b"nn.BatchNorm" in each.read_bytes() for each in path.parent.rglob("*.py")
    )
    gaps = protections.gaps(
        source, engine="model.backward(" in text, backward_gap="SyncBatchNorm" if converts else None
    )
    optional = " (with DeepSpeed on)" if "model.backward(" in text else ""
    return f"all but {', '.join(name for name in protections.ALL if name in gaps)}{optional}" if gaps else "all"


def survey(root):
    paths = sorted(path for path in root.rglob("*.py") if path.is_file() and not path.is_symlink())
    marker = f"\ndef {loop.EPOCH_FUNCTION}(".encode()
    return {str(path.relative_to(root)): examine(path) for path in paths if marker in path.read_bytes()}


if __name__ == "__main__":
    found = survey(Path(os.environ.get("ICEFALL_ROOT") or sys.exit("set ICEFALL_ROOT to an icefall checkout")))
    for name, outcome in found.items():
        print(f"{name:85} {outcome}")
    print(f"\n{len(found)} scripts. The protections are: {', '.join(protections.ALL)}.")
    for outcome, number in Counter(found.values()).most_common():
        print(f"{number:4}  {outcome}")
