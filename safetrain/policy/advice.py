"""Remedies in the words of the user's own script. They name a flag only if its settings have that flag."""

from collections.abc import Mapping

from safetrain.conventions.names import BATCH_SIZES, USE_BF16, USE_FP16

Flags = Mapping[str, object]


def smaller_batches(flags: Flags) -> str:
    """Return a clause that says how to make this script's batches smaller."""
    for name in BATCH_SIZES:
        if flags.get(name):
            return f"lower --{name.replace('_', '-')}"
    return "make the batches smaller"


def wider_floats(flags: Flags) -> str:
    """Return a clause that says how to leave fp16, for a run that overflows. Few scripts offer bf16."""
    if USE_BF16 in flags:
        return "use --use-bf16 1 in place of --use-fp16"
    if USE_FP16 in flags:
        return "train in fp32, with --use-fp16 0"
    return "train in fp32"


def sentence(clause: str) -> str:
    """Return `clause` with a capital first letter."""
    return clause[:1].upper() + clause[1:]
