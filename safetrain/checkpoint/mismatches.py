"""Checkpoints that do not fit the run that loads them, in plain words."""

import contextlib
import os
import re
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetrain.conventions.files import checkpoints_in
from safetrain.conventions.names import BPE_MODEL, COUNTERS, INIT_MODULES, LANG_DIR, VOCAB_SIZE
from safetrain.state.training import Training
from safetrain.text import in_bytes, one_line, some

_MISMATCH = re.compile(
    r"size mismatch for (\S+): copying a param with shape torch.Size\(\[(.*?)\]\).*?torch.Size\(\[(.*?)\]\)"
)
BY_TOKEN = re.compile(r"embed|output|ctc|simple_(am|lm)|lm_head|classifier")  # These have a row for each token.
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
    are_token_layers = all(BY_TOKEN.search(name) and "encoder_embed" not in name for name in names)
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
