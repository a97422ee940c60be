"""What differs in a resumed script: its flags, with what comes of each, its `params` and its source files."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from safetrain.checkpoint.point import Facts
from safetrain.recipe.names import COUNTERS
from safetrain.state import health
from safetrain.state.training import Training
from safetrain.text import one_line, some

_NO_FLAGS = ("exp_dir", "start_epoch", "start_batch", "cur_epoch", "master_port")
_FIRST_WEIGHTS = re.compile(r"finetune|init_modules|(^|_)(ckpt|checkpoint|pretrained)")
_MOVES = re.compile(r"lr|rate|step|epoch|batch|count|factor")  # in an optimizer's state, as training goes on


def flags_of(params: Mapping[str, Any], names: Collection[str] = ()) -> dict[str, Any]:
    """In plain values. Without the parser's `names`, all of `params` count."""
    chosen = {key: value for key, value in params.items() if isinstance(key, str) and (not names or key in names)}
    return {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in chosen.items()
        if key not in _NO_FLAGS and not COUNTERS.fullmatch(key)
        if isinstance(value, os.PathLike) or type(value) in (type(None), bool, int, float, str)
    }


def settings_of(loop: Training) -> dict[str, Any]:
    """The numbers in the optimizers and the schedulers that loading a checkpoint overwrites."""
    found = {name: each.state_dict() for name, each in loop.schedulers.items() if hasattr(each, "state_dict")}
    for name, each in loop.optimizers.items():
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in getattr(each, "param_groups", ())
        ]
        found[name] = {**getattr(each, "__dict__", {}), "state": None, "defaults": None, "param_groups": groups}
    flat = {name: {key: value for key, value in state.items() if type(value) is int} for name, state in found.items()}
    numbers = {key: value for key, value in health.leaves(found) if type(value) is float}
    return numbers | {f"{name}.{key}": value for name, state in flat.items() for key, value in state.items()}


def describe(
    began: Mapping[str, Any], now: Mapping[str, Any], built: Mapping[str, Any], loaded: Mapping[str, Any]
) -> list[str]:
    """`built` and `loaded` are the `settings_of` the loop before and after the checkpoint was loaded."""
    undone = {key: (loaded[key], value) for key, value in built.items() if loaded.get(key, value) != value}
    changed = {
        key: (began[key], value) for key, value in now.items() if key in began and repr(began[key]) != repr(value)
    }
    unmatched = [
        key
        for key, pair in undone.items()
        if pair not in changed.values() and not _MOVES.search(key.rpartition(".")[2])
    ]
    lines = []
    for key, (old, new) in changed.items():
        places = [place for place, pair in undone.items() if pair == (old, new) and not re.search(r"lr|factor", place)]
        if _FIRST_WEIGHTS.search(key) and not isinstance(new, (int, float)) or key == "do_finetune":
            effect = "no effect on the weights, which come from the resume point"
        elif places:
            effect = f"no effect, since {places[0]} is restored from the resume point"
        else:
            effect = "takes effect" + f", unless it sets {some(unmatched, 2)}, which is restored" * bool(
                unmatched and not re.search(r"epochs|workers|duration|world|seed|^(base_|initial_)?lr$", key)
            )
        lines.append(
            f"--{key.replace('_', '-')} was {one_line(old, 100) or 'empty'} and is "
            f"{one_line(new, 100) or 'empty'}: {effect}"
        )
    return lines


def describe_others(before: Facts, now: Facts) -> list[str]:
    """The entries of `params` that are no flags, and the user's source files."""
    lines = [
        f"params.{key} was {one_line(before.params[key], 100) or 'empty'} and is {one_line(value, 100) or 'empty'}"
        for key, value in now.params.items()
        if key in before.params and repr(before.params[key]) != repr(value)
    ]
    files = [
        file
        for name, (file, checksum) in now.sources.items()
        if before.sources.get(name, ("", checksum))[1] != checksum
    ]
    return lines + ([f"the source has changed in {some(files, 10)}"] if files else [])
