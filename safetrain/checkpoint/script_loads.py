"""Watching the checkpoints that the script itself loads, to explain one that does not fit."""

import contextlib
import os
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from safetrain.checkpoint import changes
from safetrain.checkpoint.mismatches import (
    BY_TOKEN,
    differing_tokens,
    other_flags,
    other_tokens,
    same_tokens,
    truncated,
)
from safetrain.conventions.names import BPE_MODEL
from safetrain.errors import BadSetUp
from safetrain.patching import Patches
from safetrain.policy.alarms import Alarm
from safetrain.recipe import tokens
from safetrain.state.training import Training


class ScriptLoads:
    """What the script itself has asked of `torch.load`."""

    def __init__(self) -> None:
        self.path: Path | None = None  # the last file that it has tried to load
        self.bpe_model: object = None  # the tokenizer's file that the last checkpoint was trained with
        self._sums: dict[str, float] = {}  # the fingerprints of that checkpoint's token layers
        self._settings: dict[str, object] = {}  # the plain entries of the last checkpoint

    def install(self, patches: Patches) -> None:
        def wrap(load: Callable[..., Any]) -> Callable[..., Any]:
            def noting_load(*args: Any, **kwargs: Any) -> Any:  # `explain` looks for this name in a traceback.
                file = args[0] if args else kwargs.get("f")
                if not isinstance(file, (str, os.PathLike)):
                    return load(*args, **kwargs)
                self.path = Path(file)
                loaded = load(*args, **kwargs)
                if isinstance(loaded, Mapping):
                    self._note(loaded)
                return loaded

            return noting_load

        patches.wrap(torch, "load", wrap)

    def _note(self, checkpoint: Mapping[str, Any]) -> None:
        self._settings = changes.flags_of(checkpoint)
        if checkpoint.get(BPE_MODEL):
            with contextlib.suppress(Exception):  # The file may hold anything.
                self._sums = _token_layer_sums(checkpoint["model"])
                self.bpe_model = checkpoint[BPE_MODEL]

    def mismatches(self, loop: Training) -> list[Alarm]:
        """Look for token layers that were loaded from a checkpoint of another token set. Call it before any step.

        Going on from such a run raises `BadSetUp`. Fine-tuning from one gives an alarm.
        """
        theirs = tokens.token_set_in(self.bpe_model, loop.arguments)
        ours = tokens.token_set(loop.arguments)
        if not theirs or not ours or theirs == ours:
            return []
        loaded_layers = self._sums.items() & _token_layer_sums(loop.module.state_dict()).items()
        if not loaded_layers:
            return []
        seen = f"{self.path} {differing_tokens(theirs, ours, self.bpe_model, loop)}"
        if loop.step:
            raise BadSetUp(f"gave up: {seen}. {same_tokens(loop.params)}")
        return [Alarm("other_tokens", f"{seen}. Its output layers were loaded", same_tokens(loop.params))]

    def explain(self, error: BaseException, flags: Mapping[str, object]) -> str | None:
        """Say why the script could not load its checkpoint, if `error` is about that. `flags` are the script's."""
        functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if self.path is not None and "noting_load" in functions:
            return truncated(self.path)
        if "load_state_dict" not in functions:
            return None
        words = other_tokens(str(error), flags) or other_flags(error, self._settings, flags)
        if words is None:
            return None
        return f"{self.path or 'the checkpoint'} {words}"


def _token_layer_sums(state: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Return a fingerprint of each matrix that has a row for each token. It is the sum of the last row."""
    matrices = {name.removeprefix("module."): tensor for name, tensor in state.items() if tensor.ndim == 2}
    return {
        name: float(matrix[-1].cpu().double().sum())
        for name, matrix in matrices.items()
        if BY_TOKEN.search(name) and not name.startswith("encoder")
    }
