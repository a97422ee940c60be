"""Keeps icefall speech training runs alive and correct.

The public names are `guard`, `Run`, `epochs`, `setup_threads` and `SafetrainError`. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safetrain.errors import SafetrainError

if TYPE_CHECKING:
    from safetrain.adapt.decorator import guard
    from safetrain.adapt.epochs import epochs
    from safetrain.launch.threads import setup_threads
    from safetrain.run.api import Run

__version__ = "0.2.0"
__all__ = ["Run", "SafetrainError", "epochs", "guard", "setup_threads"]

# Loaded on first use, so that the command line starts without torch.
_LAZY = {
    "Run": "safetrain.run.api",
    "guard": "safetrain.adapt.decorator",
    "epochs": "safetrain.adapt.epochs",
    "setup_threads": "safetrain.launch.threads",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'safetrain' has no attribute {name!r}")
