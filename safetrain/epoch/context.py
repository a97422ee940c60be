"""What the launcher tells the guard in its worker. Under the decorator alone, `current` is None."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetrain.folder import Folder

if TYPE_CHECKING:
    from safetrain.epoch.resume import Plan


@dataclass
class Launch:
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # these win over the decorator's
    resume_from: Path | None = None
    trust: bool = False
    start_flags: dict[str, str] = field(default_factory=dict)  # an explicit --start-epoch or --start-batch
    rank: int = 0
    launcher: str | None = None  # as it signs its lock
    command: str = "safetrain run RECIPE.yaml"
    announce: Callable[[Folder, dict[str, Any]], None] = lambda folder, setup: None

    # Set in the worker.
    stop_requested: bool = False
    plan: "Plan | None" = None
    resumed: bool = False
    epochs_trained: int = 0
    locks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


current: Launch | None = None
