"""What the guard keeps from one epoch to the next."""

import contextlib
import socket
import tempfile
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from safetrain import events
from safetrain.adapters import rates
from safetrain.adapters.loop import Loop
from safetrain.backend import devices
from safetrain.backend.ddp import unwrap
from safetrain.budget import SkipBudget
from safetrain.commands import Invocation
from safetrain.config import Settings
from safetrain.data import quarantine
from safetrain.divergence import Watch
from safetrain.epoch import context, resume
from safetrain.epoch.confirmation import KeptBatches
from safetrain.epoch.reporter import Reporter
from safetrain.errors import UsageError
from safetrain.folder import Folder
from safetrain.metrics import MetricsWriter
from safetrain.state import health, lineage, rng, saving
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
        plan = resume.plan(launch, loop.params) if launch else None
        self.voters = Voters(alone=loop.alone)
        self.plan = plan or resume.Plan({"line": self.voters.gather(uuid.uuid4().hex)[0]})
        self.diagnostics = bool(loop.params.get("print_diagnostics"))
        scratch = launch.scratch if launch and self.diagnostics else None
        if self.diagnostics and scratch is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="safetrain-")
            scratch = Path(self._temporary.name)
        self.folder = Folder(loop.params["exp_dir"], scratch)
        self.invocation, self.trust = (launch.invocation, launch.trust) if launch else (Invocation(), False)
        self.saves = launch.saves if launch else saving.SafeSaves()
        self.line = self.saves.line = lineage.Line(self.folder, self.plan.origin)
        self.inputs = lineage.not_from_training(loop.params)
        self.flags = rates.flags(loop.params)
        self.reporter = Reporter(self.folder, self.voters.rank)
        self.metrics = MetricsWriter(self.folder)
        self.incidents = Incidents(self.folder, settings.guard.max_incident_mb)
        self.points = Points(self.folder, lambda: self.saves.source)
        self.saver: Background[Written] = Background()
        self.model_state = ModelState(loop.module, foreign=loop.arguments.values())
        self.generators = rng.Generators(loop.device)
        self.budget = SkipBudget(settings.guard)
        self.watch = Watch()
        self.kept_batches = KeptBatches(self.watch)
        self.device = _device_name(loop.device, self.voters.rank)
        self.setup = {**resume.setup_of(loop.params), "world_size": self.voters.world_size}
        self.exempt = self.saves.exempt = health.non_finite(dict(loop.module.named_buffers()))
        self.iterators: dict[str, Feed] = {}  # loaders that come already started, and outlast an epoch
        self.rollbacks: list[dict[str, Any]] = []
        self.points_are_ours = self.plan.points_are_ours
        self.trained_seconds = 0.0  # in the steps that the weights hold, over the whole line of training
        self.healthy_seconds = 0.0  # since this process began or last rolled back
        self.had_healthy_epoch = False  # in this process
        self.had_gpu = False  # when the point that it was resumed from was saved
        self.calls = self.epochs = self.steps = 0
        self.after_save: Callable[[], object] | None = None
        self.most_cuts = 0  # that this rank has met in one epoch
        self.newly_banned = 0
        self.failed_validations = 0
        self.outline: Any = None
        self._sizes: deque[int] = deque(maxlen=200)

        salvaging, listed = settings.guard.on_bad_batch == "salvage", Folder(self.folder.exp_dir).quarantine
        self.banned = quarantine.read(listed, self.reporter.say) if salvaging else set()
        self.crashes = _crashes_by_batch(self.line, self.setup) if launch else {}
        self.shunned = {place for place, crashes in self.crashes.items() if len(crashes) > 1}
        views = self.voters.gather((str(self.plan.path), self.shunned))
        if any(view != views[0] for view in views):
            raise UsageError(f"the ranks see different files in {self.folder.exp_dir}. It must be on a shared disk.")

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

    def set_aside_after(self, epoch: int, step: int, group: str, *, but_own: bool = False) -> list[Path]:
        spared = self.inputs | set(filter(None, [self.saves.source]))
        if but_own:
            numbered = lineage.numbered(self.folder.exp_dir, "checkpoint").items()
            spared |= {path.resolve() for number, path in numbered if number > step and self.line.wrote(path)}
        return self.line.set_aside_after(epoch, step, group, spared)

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


def _crashes_by_batch(line: lineage.Line, setup: dict[str, Any]) -> dict[tuple[int, str, int], list[events.Event]]:
    """This line's earlier crashes and hangs, by the epoch, loader and position of the batch that was in flight."""
    crashes: dict[tuple[int, str, int], list[events.Event]] = {}
    for event in events.read(line.folder):
        if (batch := event.get("batch")) and (event.get("setup"), event.get("line")) == (
            setup,
            line.origin.get("line"),
        ):
            crashes.setdefault((batch["epoch"], batch["loader"], batch["position"]), []).append(event)
    return crashes
