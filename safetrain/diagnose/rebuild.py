"""Running a recipe in this process up to its first epoch, to get its model and tokenizer without training."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetrain.adapt.loop import Loop
from safetrain.adapt.roles import as_mapping
from safetrain.backend import devices, driver, placement
from safetrain.backend.classify import describe
from safetrain.conventions.names import (
    EPOCH_FUNCTION,
    EXP_DIR,
    LOAD_FUNCTION,
    PARAMS_FUNCTION,
    SCAN_FUNCTION,
    TENSORBOARD,
    WORLD_SIZE,
)
from safetrain.data import filters
from safetrain.errors import UsageError
from safetrain.launch import script, threads
from safetrain.launch.recipe_file import Recipe
from safetrain.patching import Lifetime, Patches, do_nothing

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


class _Reached(BaseException):
    """The script has come to its first epoch. The exception carries that call, as a `Loop`."""


@contextlib.contextmanager
def rebuilt(recipe: Recipe) -> Iterator[Loop]:
    """Run the script up to its first epoch, and yield that call. A process may do this only once.

    The script runs as one rank, loads no checkpoint, and has a scratch folder in place of the experiment's.
    """
    with Patches(Lifetime.SCRIPT) as patches:
        scratch = Path(patches.enter_context(tempfile.TemporaryDirectory(prefix="safetrain-")))
        _enter(recipe, patches)
        forced = {WORLD_SIZE: 1, EXP_DIR: scratch, TENSORBOARD: False}
        script.supply_arguments(patches, recipe.script, recipe.args, recipe.extra, forced)
        try:
            script.run_script(recipe.script, lambda namespace: _attach(patches, namespace, scratch))
        except _Reached as reached:
            loop = reached.args[0]
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"{recipe.script} failed before its first epoch: {describe(error)}") from None
        else:
            raise UsageError(f"{recipe.script} ended without calling {EPOCH_FUNCTION}")
        yield loop


def _enter(recipe: Recipe, patches: Patches) -> None:
    """Give this process the recipe's environment and working directory, and keep the script's logs out of the way."""
    threads.make_repeats_harmless()
    environment = recipe.environment()
    for name, value in environment.items():
        if name != driver.VISIBLE:  # The caller has chosen the device.
            patches.put(os.environ, name, value)
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    patches.callback(os.chdir, os.getcwd())
    os.chdir(recipe.workdir)
    patches.callback(logging.disable, logging.NOTSET)
    logging.disable(logging.CRITICAL)
    patches.enter_context(contextlib.redirect_stdout(sys.stderr))
    if not devices.gpu_count():
        placement.use_cpu(patches)


def _attach(patches: Patches, namespace: script.Namespace, scratch: Path) -> None:
    """Patch the script's functions, as far as it has defined them. This is called again as it defines more."""

    def reach(function: Callable[..., Any]) -> Callable[..., Any]:
        def reached(*args: Any, **kwargs: Any) -> None:
            raise _Reached(Loop(function, args, kwargs))

        return reached

    def in_scratch(get_params: Callable[..., Any]) -> Callable[..., Any]:
        def get_params_in_scratch(*args: Any, **kwargs: Any) -> Any:
            params = get_params(*args, **kwargs)
            settings = as_mapping(params)
            if EXP_DIR in settings:  # Some recipes hard-code it.
                settings[EXP_DIR] = str(scratch) if isinstance(settings[EXP_DIR], str) else scratch
            return params

        return get_params_in_scratch

    filters.install()
    for name, wrap in {EPOCH_FUNCTION: reach, PARAMS_FUNCTION: in_scratch}.items():
        is_wrapped = getattr(namespace.get(name), "__module__", None) == __name__
        if name in namespace and not is_wrapped:
            patches.put(namespace, name, wrap(namespace[name]))
    for name in namespace.keys() & {LOAD_FUNCTION, SCAN_FUNCTION}:
        patches.put(namespace, name, do_nothing)
