"""Checkpoints that do not fit the run that loads them, in plain words."""

import contextlib
import os
import re
import shlex
import traceback
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from safetrain.checkpoint import changes
from safetrain.conventions.files import checkpoints_in
from safetrain.conventions.names import BPE_MODEL, COUNTERS, INIT_MODULES, LANG_DIR, VOCAB_SIZE
from safetrain.errors import BadSetUp
from safetrain.patching import Patches
from safetrain.policy.alarms import Alarm
from safetrain.recipe import tokens
from safetrain.state.training import Training
from safetrain.text import in_bytes, one_line, some

_MISMATCH = re.compile(
    r"size mismatch for (\S+): copying a param with shape torch.Size\(\[(.*?)\]\).*?torch.Size\(\[(.*?)\]\)"
)
_BY_TOKEN = re.compile(r"embed|output|ctc|simple_(am|lm)|lm_head|classifier")  # These have a row for each token.
_SHAPES_THE_MODEL = re.compile(
    r"(^|_)(dims?|layers?|heads?|nhead|kernels?|channels|width|hidden|depth|bins|causal|attention|lora|adapters?)($|_)"
    r"|sampling_factor|context_size|^use_(ctc|transducer)|^model(_name|_size)?$"
)
_ABOUT_THE_RUN = re.compile(
    r"dir$|ckpt|finetune|^(start|num)_|lr|seed|world|port|duration|workers|interval|tensorboard"
)
_ZIP_MAGIC = b"PK\x03\x04"
_SAME_FLAGS = "Give it the flags that the checkpoint was trained with"


def same_tokens(flags: Mapping[str, object]) -> str:
    """Return the remedy for a checkpoint of another token set."""
    tokenizer = "--bpe-model" if BPE_MODEL in flags else "token file"
    how = ", with --init-modules encoder" if INIT_MODULES in flags else ""
    return f"Use the {tokenizer} that it was made with. To fine-tune for new tokens, load only the encoder{how}."


def other_flags(error: BaseException, saved: Mapping[str, object], live: Mapping[str, object]) -> str | None:
    """Say which settings in a checkpoint that does not fit differ from this run's. The words follow the file's name."""
    plain = (bool, int, float, str)
    differing = [
        name
        for name, value in live.items()
        if isinstance(value, plain) and isinstance(saved.get(name), plain) and saved[name] != value
    ]
    of_the_model = [name for name in differing if _SHAPES_THE_MODEL.search(name) and not name.endswith("_scale")]
    others = [name for name in differing if not _ABOUT_THE_RUN.search(name) and not COUNTERS.fullmatch(name)]

    def spelled(names: list[str], values: Mapping[str, object]) -> str:
        return shlex.join(word for name in names for word in (f"--{name.replace('_', '-')}", str(values[name])))

    if of_the_model:
        return (
            f"was trained with other model flags: {spelled(of_the_model, saved)}. This run has "
            f"{spelled(of_the_model, live)}. {_SAME_FLAGS}."
        )
    if others:
        return (
            f"does not fit this model: {one_line(error, 400)} "
            f"It was trained with other flags, which may be why: {spelled(others, saved)}"
        )
    return None


def other_tokens(message: str, flags: Mapping[str, object]) -> str | None:
    """Say so if the error of `load_state_dict` shows that only the number of tokens differs."""
    names = []
    differences = set()
    for name, saved_shape, live_shape in _MISMATCH.findall(message):
        names.append(name)
        sizes = zip(saved_shape.split(", "), live_shape.split(", "), strict=False)
        differences |= {(saved, live) for saved, live in sizes if saved != live}
    if len(differences) != 1:
        return None
    saved, live = differences.pop()
    are_token_layers = all(_BY_TOKEN.search(name) and "encoder_embed" not in name for name in names)
    if int(live) != flags.get(VOCAB_SIZE) and not are_token_layers:
        return None
    return (
        f"was made with another token set: it has {saved} tokens, and this run has {live} ({some(names, 2)}). "
        f"{same_tokens(flags)}"
    )


def differing_tokens(theirs: Sequence[int], ours: Sequence[int], source: object, loop: Training) -> str:
    """Describe two results of `tokens.token_set`. `source` is the file that the checkpoint's came from, if known."""
    their_count, their_checksum = theirs
    our_count, our_checksum = ours
    their_source = f" from {source}" if source else ""
    our_source = loop.params.get(BPE_MODEL) or loop.params.get(LANG_DIR) or "its tokenizer"
    return (
        f"was made with another token set: {their_count} tokens{their_source} (checksum {their_checksum:x}), "
        f"and this run has {our_count} from {our_source} (checksum {our_checksum:x})"
    )


def truncated(path: Path) -> str | None:
    """Say so if a file begins as torch's files do but has no end, and name a whole checkpoint beside it."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if not _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC))) or zipfile.is_zipfile(file):
            return None
        size = in_bytes(path.stat().st_size)
        text = f"{path} is truncated, as by a kill or a full disk while it was written: it has {size}"
        whole = _newest_whole_checkpoint(path.parent)
        if whole is None:
            return f"{text}, and lacks the index at its end. Use a whole copy, or an earlier checkpoint."
        return (
            f"{text}, and {whole.name} has {in_bytes(whole.stat().st_size)}. Go on from that one, "
            f"with --resume-from {whole}"
        )
    return None


def _newest_whole_checkpoint(folder: Path) -> Path | None:
    checkpoints = checkpoints_in(folder)
    return max(filter(zipfile.is_zipfile, checkpoints), key=os.path.getmtime, default=None)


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
        if _BY_TOKEN.search(name) and not name.startswith("encoder")
    }
