"""What the launcher tells the guard in its worker. Under the decorator alone, `current` is None."""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetrain.commands import Invocation
from safetrain.folder import Folder
from safetrain.state.saving import SafeSaves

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
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # the same on all machines, and through restarts
    invocation: Invocation = field(default_factory=Invocation)
    scratch: Path | None = None  # a folder that goes when the launcher ends
    announce: Callable[[Folder, dict[str, Any]], None] = lambda folder, fields: None

    # Set in the worker.
    stop_requested: bool = False
    saves: SafeSaves = field(default_factory=SafeSaves)
    plan: "Plan | None" = None
    resumed: bool = False
    epochs_trained: int = 0
    locks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


current: Launch | None = None
