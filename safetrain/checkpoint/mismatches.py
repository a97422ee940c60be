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
from safetrain.errors import BadSetUp
from safetrain.patching import Patches
from safetrain.policy.alarms import Alarm
from safetrain.recipe import tokens
from safetrain.recipe.names import COUNTERS
from safetrain.state.training import Training
from safetrain.text import in_bytes, some

_MISMATCH = re.compile(
    r"size mismatch for (\S+): copying a param with shape torch.Size\(\[(.*?)\]\).*?torch.Size\(\[(.*?)\]\)"
)
_BY_TOKEN = re.compile(r"embed|output|ctc|simple_(am|lm)|lm_head|classifier")  # layers with a row for each token
_SHAPES_THE_MODEL = re.compile(
    r"(^|_)(dims?|layers?|heads?|nhead|kernels?|channels|width|hidden|depth|bins|causal|attention|lora|adapters?)($|_)"
    r"|sampling_factor|context_size|^use_(ctc|transducer)|^model(_name|_size)?$"
)
_ABOUT_THE_RUN = re.compile(
    r"dir$|ckpt|finetune|^(start|num)_|lr|seed|world|port|duration|workers|interval|tensorboard"
)
_SAME_FLAGS = "Give it the flags that the checkpoint was trained with"


def same_tokens(flags: Mapping[str, object]) -> str:
    """The remedy for a checkpoint of another token set."""
    tokenizer = "--bpe-model" if "bpe_model" in flags else "token file"
    how = ", with --init-modules encoder" if "init_modules" in flags else ""
    return f"Use the {tokenizer} that it was made with. To fine-tune for new tokens, load only the encoder{how}."


def other_flags(saved: Mapping[str, object], live: Mapping[str, object]) -> str | None:
    """For a checkpoint that does not fit: the words for the settings in it that differ from this run's."""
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
        return f"does not fit this model. It was trained with other flags, which may be why: {spelled(others, saved)}"
    return None


def other_tokens(message: str, flags: Mapping[str, object]) -> str | None:
    """If the error of `load_state_dict` shows that only the number of tokens differs, the words for that."""
    found = [(name, saved.split(", "), live.split(", ")) for name, saved, live in _MISMATCH.findall(message)]
    pairs = {pair for _, saved, live in found for pair in zip(saved, live, strict=False) if pair[0] != pair[1]}
    if len(pairs) != 1:
        return None
    ((saved, live),), names = pairs, [name for name, *_ in found]
    if int(live) != flags.get("vocab_size") and not all(
        _BY_TOKEN.search(name) and "encoder_embed" not in name for name in names
    ):
        return None
    return (
        f"was made with another token set: it has {saved} tokens, and this run has {live} ({some(names, 2)}). "
        f"{same_tokens(flags)}"
    )


def differing_tokens(theirs: Sequence[int], ours: Sequence[int], source: object, loop: Training) -> str:
    own = loop.params.get("bpe_model") or loop.params.get("lang_dir") or "its tokenizer"
    return (
        "was made with another token set: "
        f"{theirs[0]} tokens{f' from {source}' * bool(source)} (checksum {theirs[1]:x}), "
        f"and this run has {ours[0]} from {own} (checksum {ours[1]:x})"
    )


def truncated(path: Path) -> str | None:
    """The words for a file that begins as torch's do, and has no end."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if b"PK\x03\x04".startswith(file.read(4)) and not zipfile.is_zipfile(file):
            others = [each for each in path.parent.glob("*.pt") if each.name.startswith(("epoch-", "checkpoint-"))]
            whole = max(filter(zipfile.is_zipfile, others), key=os.path.getmtime, default=None)
            text = (
                f"{path} is truncated, as by a kill or a full disk while it was written: "
                f"it has {in_bytes(path.stat().st_size)}"
            )
            if whole is None:
                return f"{text}, and lacks the index at its end. Use a whole copy, or an earlier checkpoint."
            return (
                f"{text}, and {whole.name} has {in_bytes(whole.stat().st_size)}. Go on from that one, "
                f"with --resume-from {whole}"
            )
    return None


class ScriptLoads:
    """What the script itself has asked of `torch.load`."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.bpe_model: object = None  # that the last checkpoint was trained with
        self._sums: dict[str, float] = {}
        self._settings: dict[str, object] = {}  # the plain entries of the last checkpoint

    def install(self, patches: Patches) -> None:
        def wrap(load: Callable[..., Any]) -> Callable[..., Any]:
            def noting_load(*args: Any, **kwargs: Any) -> Any:
                file = args[0] if args else kwargs.get("f")
                is_path = isinstance(file, (str, os.PathLike))
                self.path = Path(file) if is_path else self.path  # type: ignore[arg-type]
                loaded = load(*args, **kwargs)
                if is_path and isinstance(loaded, Mapping):
                    self._settings = changes.flags_of(loaded)
                if is_path and isinstance(loaded, Mapping) and loaded.get("bpe_model"):
                    with contextlib.suppress(Exception):
                        self._sums, self.bpe_model = _sums(loaded["model"]), loaded["bpe_model"]
                return loaded

            return noting_load

        patches.wrap(torch, "load", wrap)

    def mismatches(self, loop: Training) -> list[Alarm]:
        """Call it before any step. Going on from another token set's run is refused, and fine-tuning is warned of."""
        theirs, ours = tokens.token_set_in(self.bpe_model, loop.arguments), tokens.token_set(loop.arguments)
        if not (theirs and ours and theirs != ours and self._sums.items() & _sums(loop.module.state_dict()).items()):
            return []
        seen = f"{self.path} {differing_tokens(theirs, ours, self.bpe_model, loop)}"
        if loop.step:
            raise BadSetUp(f"gave up: {seen}. {same_tokens(loop.params)}")
        return [Alarm("other_tokens", f"{seen}. Its output layers were loaded", same_tokens(loop.params))]

    def explain(self, error: BaseException, flags: Mapping[str, object]) -> str | None:
        """Why the script could not load its checkpoint, if `error` is about that. `flags` are the script's."""
        functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if self.path is not None and "noting_load" in functions:
            return truncated(self.path)
        if "load_state_dict" not in functions:
            return None
        words = other_tokens(str(error), flags) or other_flags(self._settings, flags)
        return words and f"{self.path or 'the checkpoint'} {words}"


def _sums(state: Mapping[str, torch.Tensor]) -> dict[str, float]:
    chosen = {name.removeprefix("module."): each for name, each in state.items() if each.ndim == 2}
    by_token = (name for name in chosen if _BY_TOKEN.search(name) and not name.startswith("encoder"))
    return {name: float(chosen[name][-1].cpu().double().sum()) for name in by_token}
