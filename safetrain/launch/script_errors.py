"""The cause of an error in a script's own lines, where there is evidence for one."""

import os
import re
import traceback
from collections.abc import Mapping
from pathlib import Path

from safetrain.backend.classify import describe
from safetrain.checkpoint.script_loads import ScriptLoads
from safetrain.recipe import libraries

_NOT_FOUND = re.compile(r"No such file|not found|does not exist", re.IGNORECASE)
_NO_SAMPLER = (
    "the loader has no sampler of its own, since its dataset is iterable, as for Shar, and the script uses "
    "`train_dl.sampler`. Take out the OOM scan, and call `train_dl.dataset.set_epoch` for each epoch."
)


def explain(error: Exception, script: Path, flags: Mapping[str, object], loads: ScriptLoads) -> str | None:
    """Return the cause of `error` and its remedy, or None. `flags` are the script's, as it has parsed them."""
    frames = traceback.extract_tb(error.__traceback__)
    if mistake := libraries.explain(describe(error)):
        cause = f"{mistake.seen}. {mistake.remedy}"
    elif _has_no_sampler(error, frames):
        cause = _NO_SAMPLER
    elif path := _missing_file(error, flags):
        cause = _where_it_is(path, script)
    else:
        return loads.explain(error, flags)
    own = [frame for frame in frames if Path(frame.filename).parent == script.parent] or frames
    return f"{cause}\n  in {own[-1].filename}, line {own[-1].lineno}"


def _has_no_sampler(error: Exception, frames: traceback.StackSummary) -> bool:
    """For an iterable dataset, torch gives the loader a sampler that yields None for ever."""
    if "_InfiniteConstantSampler" in str(error):
        return True
    is_in_the_scan = any(frame.name == "find_pessimistic_batches" for frame in frames)
    return is_in_the_scan and "'NoneType' object is not iter" in str(error)


def _missing_file(error: Exception, flags: Mapping[str, object]) -> Path | None:
    """Return the file that `error` is about, if that does not exist."""
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, (str, os.PathLike)):
        names = [os.fspath(error.filename)]
    elif _NOT_FOUND.search(str(error)):
        # Libraries such as SentencePiece raise errors of their own, which quote a flag's value.
        values = [os.fspath(value) for value in flags.values() if isinstance(value, (str, os.PathLike))]
        names = [value for value in values if _quotes(str(error), value)]
    else:
        return None
    for name in names:
        if Path(name).suffix and not os.path.lexists(name):
            return Path(name)
    return None


def _quotes(message: str, value: str) -> bool:
    return re.search(rf"""(^|["' ]){re.escape(value)}($|["' :])""", message) is not None


def _where_it_is(path: Path, script: Path) -> str:
    """Say that `path` is missing, and where such a file is found instead."""
    missing = f"{path} does not exist."
    if not path.is_absolute():
        missing += f" That path is relative, and the working folder is {os.getcwd()}."
        for folder in (*script.parents, *Path.cwd().parents):
            if os.path.exists(folder / path):
                return f"{missing} Run from {folder}, where it is found. In a recipe, name that as `workdir`."
    for sibling_folder in path.absolute().parent.parent.glob("*"):
        found = sibling_folder / path.name
        if os.path.isfile(found):
            return f"{missing} There is a file of that name at {found}. If it is the right one, copy it or link to it."
    return missing
