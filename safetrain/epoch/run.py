"""What the guard keeps from one epoch to the next."""

import contextlib
import socket
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from safetrain import events
from safetrain.adapters.loop import Loop
from safetrain.backend import devices
from safetrain.backend.ddp import unwrap
from safetrain.budget import SkipBudget
from safetrain.config import Settings
from safetrain.data import quarantine
from safetrain.divergence import Watch
from safetrain.epoch import context, resume
from safetrain.epoch.reporter import Reporter
from safetrain.errors import UsageError
from safetrain.folder import Folder
from safetrain.metrics import MetricsWriter
from safetrain.state import health, rng, saving
from safetrain.state.background import Background
from safetrain.state.incidents import Incidents
from safetrain.state.points import Points, Written
from safetrain.state.snapshot import ModelState
from safetrain.step.feed import Feed
from safetrain.step.vote import Voters

_runs: "weakref.WeakKeyDictionary[torch.nn.Module, Run]" = weakref.WeakKeyDictionary()


class Run:
    """One model's training. Its making is a collective call."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.launch = launch = context.current
        self.settings = settings = settings.overridden_by(launch.settings) if launch else settings
        self.plan = resume.plan(launch, loop.params) if launch else resume.Plan()
        self.folder = Folder(loop.params["exp_dir"])
        self.voters = Voters(alone=loop.alone)
        self.reporter = Reporter(self.folder, self.voters.rank)
        self.metrics = MetricsWriter(self.folder)
        self.incidents = Incidents(self.folder, settings.guard.max_incident_mb)
        self.points = Points(self.folder)
        self.saver: Background[Written] = Background()
        self.model_state = ModelState(loop.module, foreign=loop.arguments.values())
        self.generators = rng.Generators(loop.device)
        self.budget = SkipBudget(settings.guard)
        self.watch = Watch()
        self.device = _device_name(loop.device, self.voters.rank)
        self.setup = {**resume.setup_of(loop.params), "world_size": self.voters.world_size}
        self.exempt = saving.state.exempt = health.non_finite(dict(loop.module.named_buffers()))
        self.iterators: dict[str, Feed] = {}  # loaders that come already started, and outlast an epoch
        self.rollbacks: list[dict[str, Any]] = []
        self.line_is_ours = self.plan.continues  # the resume points on disk belong to this run
        self.had_gpu = False  # when the point that it was resumed from was saved
        self.calls = self.epochs = self.steps = 0
        self.after_save: Callable[[], object] | None = None
        self.most_cuts = 0  # that this rank has met in one epoch
        self.newly_banned = 0
        self.failed_validations = 0
        self.outline: Any = None
        self._sizes: deque[int] = deque(maxlen=200)

        self.banned = quarantine.read(self.folder.quarantine) if settings.guard.on_bad_batch == "salvage" else set()
        self.crashes = _crashes_by_batch(self.folder, self.setup) if launch else {}
        self.shunned = {place for place, crashes in self.crashes.items() if len(crashes) > 1}
        views = self.voters.gather((str(self.plan.path), self.shunned))
        if any(view != views[0] for view in views):
            raise UsageError(f"the ranks see different files in {self.folder.root}. It must be on a shared disk.")

    @classmethod
    def of(cls, loop: Loop, settings: Settings) -> "Run":
        run = _runs.get(loop.model)
        if run is None or run.folder.exp_dir != Folder(loop.params["exp_dir"]).exp_dir:
            run = _runs[loop.model] = cls(loop, settings)
        run.reporter.tb_writer = loop.tb_writer
        return run

    @staticmethod
    def guarding(value: object) -> "Run | None":
        """The run of `value`, if that is a guarded model or the module inside one."""
        return next((run for model, run in _runs.items() if value is model or value is unwrap(model)), None)

    def abandon(self, loop: Loop) -> None:
        """After an error, free the ranks that wait for this one."""
        if self.launch is None:  # a launcher must hear of the error before the other ranks' echoes time out
            with contextlib.suppress(Exception):
                self.saver.collect()
        self.voters.leave()
        _runs.pop(loop.model, None)

    def rank_size(self, frames: int) -> float | None:
        """The share of recent batches that had fewer frames."""
        sizes = self._sizes
        share = sum(earlier < frames for earlier in sizes) / len(sizes) if len(sizes) > 2 else None
        sizes.append(frames)
        return share

    def poisoned(self, loop: Loop) -> list[str]:
        return health.poisoned(loop.module.state_dict(), "model", self.exempt)


def _device_name(device: torch.device, rank: int) -> str:
    return f"{socket.gethostname()}/{device if devices.is_gpu(device) else f'cpu:{rank}'}"


def _crashes_by_batch(folder: Folder, setup: dict[str, Any]) -> dict[tuple[int, str, int], list[events.Event]]:
    """Earlier crashes and hangs, by the epoch, loader and position of the batch that was in flight."""
    crashes: dict[tuple[int, str, int], list[events.Event]] = {}
    for event in events.read(folder):
        if (batch := event.get("batch")) and event.get("setup") == setup:
            crashes.setdefault((batch["epoch"], batch["loader"], batch["position"]), []).append(event)
    return crashes
