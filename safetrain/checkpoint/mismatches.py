"""Checkpoints that do not fit the run that loads them, in plain words."""

import contextlib
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from safetrain.errors import BadSetUp
from safetrain.patching import Patches
from safetrain.policy.alarms import Alarm
from safetrain.recipe import tokens
from safetrain.state.training import Training
from safetrain.text import in_bytes, some

_MISMATCH = re.compile(
    r"size mismatch for (\S+): copying a param with shape torch.Size\(\[(.*?)\]\).*?torch.Size\(\[(.*?)\]\)"
)
_BY_TOKEN = re.compile(r"embed|output|ctc|simple_(am|lm)|lm_head|classifier")  # layers with a row for each token
SAME_TOKENS = (
    "Use the --bpe-model or the token file that it was made with. To fine-tune for new tokens, load only the encoder, "
    "as with --init-modules encoder."
)


def other_tokens(message: str, tokens: int | None = None) -> str | None:
    """If the error of `load_state_dict` shows that only the number of tokens differs, the words for that."""
    found = [(name, saved.split(", "), live.split(", ")) for name, saved, live in _MISMATCH.findall(message)]
    pairs = {pair for _, saved, live in found for pair in zip(saved, live, strict=False) if pair[0] != pair[1]}
    if len(pairs) != 1:
        return None
    ((saved, live),), names = pairs, [name for name, *_ in found]
    if int(live) != tokens and not all(_BY_TOKEN.search(name) and "encoder_embed" not in name for name in names):
        return None
    return (
        f"was made with another token set: it has {saved} tokens, and this run has {live} ({some(names, 2)}). "
        f"{SAME_TOKENS}"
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

    def install(self, patches: Patches) -> None:
        def wrap(load: Callable[..., Any]) -> Callable[..., Any]:
            def noting_load(*args: Any, **kwargs: Any) -> Any:
                file = args[0] if args else kwargs.get("f")
                is_path = isinstance(file, (str, os.PathLike))
                self.path = Path(file) if is_path else self.path  # type: ignore[arg-type]
                loaded = load(*args, **kwargs)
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
            raise BadSetUp(f"gave up: {seen}. {SAME_TOKENS}")
        return [Alarm("other_tokens", f"{seen}. Its output layers were loaded", SAME_TOKENS)]

    def explain(self, error: BaseException, trace: str) -> str | None:
        if self.path is not None and "in noting_load" in trace:
            return truncated(self.path)
        words = other_tokens(str(error))
        return words and f"{self.path or 'the checkpoint'} {words}"


def _sums(state: Mapping[str, torch.Tensor]) -> dict[str, float]:
    chosen = {name.removeprefix("module."): each for name, each in state.items() if each.ndim == 2}
    by_token = (name for name in chosen if _BY_TOKEN.search(name) and not name.startswith("encoder"))
    return {name: float(chosen[name][-1].cpu().double().sum()) for name in by_token}
