"""Describing what has changed in a resumed script: its flags and their effects, its `params` and its source files."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from safetrain.checkpoint.point import Facts
from safetrain.conventions.names import COUNTERS, PLACE_KEYS, RATES
from safetrain.state import health
from safetrain.state.training import Training
from safetrain.text import one_line, some

_FIRST_WEIGHTS = re.compile(r"finetune|init_modules|(^|_)(ckpt|checkpoint|pretrained)")
# These entries of an optimizer's state change as training goes on.
_MOVES = re.compile(r"lr|rate|step|epoch|batch|count|factor")
# These flags take effect, whatever else the resume point restores.
_ALWAYS_EFFECTIVE = re.compile(r"epochs|workers|duration|world|seed")


def flags_of(params: Mapping[str, Any], names: Collection[str] = ()) -> dict[str, Any]:
    """Return the script's flags that have plain values. Without the parser's `names`, all of `params` count."""
    flags: dict[str, Any] = {}
    for key, value in params.items():
        if not isinstance(key, str) or key in PLACE_KEYS or COUNTERS.fullmatch(key):
            continue
        if names and key not in names:
            continue
        if isinstance(value, os.PathLike):
            flags[key] = os.fspath(value)
        elif value is None or type(value) in (bool, int, float, str):
            flags[key] = value
    return flags


def settings_of(training: Training) -> dict[str, float]:
    """Return the numbers in the optimizers and the schedulers that loading a checkpoint overwrites."""
    states = {name: each.state_dict() for name, each in training.schedulers.items() if hasattr(each, "state_dict")}
    for name, optimizer in training.optimizers.items():
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in getattr(optimizer, "param_groups", ())
        ]
        states[name] = {**getattr(optimizer, "__dict__", {}), "state": None, "defaults": None, "param_groups": groups}
    # Floats count at any depth, and integers only at the top.
    settings = {key: value for key, value in health.leaves(states) if type(value) is float}
    for name, state in states.items():
        settings.update({f"{name}.{key}": value for key, value in state.items() if type(value) is int})
    return settings


def describe(
    began: Mapping[str, Any], now: Mapping[str, Any], built: Mapping[str, float], loaded: Mapping[str, float]
) -> list[str]:
    """Return a line for each flag that differs between `began` and `now`, which says whether that takes effect.

    `built` and `loaded` are the `settings_of` the training before and after the checkpoint was loaded. A flag is taken
    to have no effect if the checkpoint has turned some setting from the flag's new value back to its old one.
    """
    undone = {key: (loaded[key], value) for key, value in built.items() if loaded.get(key, value) != value}
    changed = _differences(began, now)
    unexplained = [
        setting
        for setting, values in undone.items()
        if values not in changed.values() and not _MOVES.search(setting.rpartition(".")[2])
    ]
    lines = []
    for flag, (old, new) in changed.items():
        restored = [key for key, values in undone.items() if values == (old, new)]
        if flag in RATES:  # The restored rates are scaled to the new value.
            effect = "takes effect"
        elif _chooses_first_weights(flag, new):
            effect = "no effect on the weights, which come from the resume point"
        elif restored:
            effect = f"no effect, since {restored[0]} is restored from the resume point"
        elif unexplained and not _ALWAYS_EFFECTIVE.search(flag):
            effect = f"takes effect, unless it sets {some(unexplained, 2)}, which is restored"
        else:
            effect = "takes effect"
        lines.append(f"--{flag.replace('_', '-')} {_was_and_is(old, new)}: {effect}")
    return lines


def describe_others(before: Facts, now: Facts) -> list[str]:
    """Return lines on the changes in the entries of `params` that are no flags, and in the user's source files."""
    changed = _differences(before.params, now.params)
    lines = [f"params.{key} {_was_and_is(old, new)}" for key, (old, new) in changed.items()]
    old_checksums = {name: checksum for name, (_, checksum) in before.sources.items()}
    files = [file for name, (file, checksum) in now.sources.items() if old_checksums.get(name, checksum) != checksum]
    if files:
        lines.append(f"the source has changed in {some(files, 10)}")
    return lines


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, tuple[object, object]]:
    """Return the old and the new value of each key that is in both and has changed."""
    return {key: (old[key], value) for key, value in new.items() if key in old and repr(old[key]) != repr(value)}


def _chooses_first_weights(flag: str, value: object) -> bool:
    if flag == "do_finetune":
        return True
    return bool(_FIRST_WEIGHTS.search(flag)) and not isinstance(value, (int, float))


def _was_and_is(old: object, new: object) -> str:
    return f"was {one_line(old, 100) or 'empty'} and is {one_line(new, 100) or 'empty'}"
