"""The host of a script under `safetrain run`: what the launcher tells its worker, and what it wants to hear back."""

import contextlib
import os
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import planning
from safetrain.checkpoint.planning import Plan, Start
from safetrain.checkpoint.saving import SafeSaves
from safetrain.checkpoint.script_loads import ScriptLoads
from safetrain.commands import Invocation
from safetrain.config import Settings
from safetrain.conventions import names
from safetrain.errors import HoldsARun
from safetrain.records import locks
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.resources import Reserve
from safetrain.run.host import Host, Provisions, folder_of
from safetrain.run.standalone import Standalone
from safetrain.state.training import Training


@dataclass
class Launch:
    """The launcher as a `Host`. Each worker has one, which all its sessions share."""

    start: Start = field(default_factory=Start)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # These win over the script's own.
    rank: int = 0
    scratch: Path | None = None  # a folder that is deleted when the launcher ends
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    reserve: Reserve = field(default_factory=Reserve)
    # These two send the launcher the experiment's folder with facts of the run, and the run's progress.
    announce: Callable[[Folder, dict[str, Any]], None] = lambda folder, fields: None
    tell: Callable[[dict[str, Any]], None] = lambda facts: None
    fresh: bool = False  # The user has given --fresh.
    stop_requested: bool = False

    resumes = True
    restarts = True
    reports_ending = True
    guards_all_saves = True
    stop_request_name = "a signal"

    def __post_init__(self) -> None:
        self.saves = SafeSaves(self.heartbeat)
        self.loads = ScriptLoads()
        self.locks = contextlib.ExitStack()
        self.has_resumed = False
        self.epochs_trained = 0
        self._slots_owner: int | None = None

    def adopt(self, start: Start | None) -> Host:
        """A file that the launcher was told to resume from wins over the script's."""
        if start is not None and self.start.resume_from is None:
            self.start.resume_from = start.resume_from
            self.start.trust = self.start.trust or start.trust
        return self

    def settings_for(self, own: Settings) -> Settings:
        return own.overridden_by(self.settings)

    def plan(self, params: MutableMapping[str, Any]) -> Plan:
        """The plan is made once, at whichever of the script's functions is first given the params."""
        folder = Folder(params[names.EXP_DIR], self.scratch if names.is_diagnostic(params) else None)
        plans = self.start.plans
        if folder.exp_dir not in plans:
            self._take_over(folder, params)
            plans[folder.exp_dir] = self._decide(folder, params)
        return plans[folder.exp_dir]

    def _take_over(self, folder: Folder, params: MutableMapping[str, Any]) -> None:
        """Lock the folder for as long as the script runs. Under --fresh, the launcher has to clear it first."""
        is_first_folder = not self.start.plans
        if self.fresh and is_first_folder and not names.is_diagnostic(params) and folder.holds_a_run():
            inputs = [os.path.abspath(each) for each in params.values() if isinstance(each, (str, Path)) and each]
            raise HoldsARun(str(folder.exp_dir), inputs)
        if self.rank == 0:
            locks.require_writable(folder)
            self.locks.enter_context(locks.claim_for_training(folder))
        self.announce(folder, {})

    def _decide(self, folder: Folder, params: MutableMapping[str, Any]) -> Plan:
        with self.heartbeat.during("start-up"):
            if names.is_diagnostic(params):
                plan = Plan({"line": self.start.id})
            else:
                plan = planning.decide(self.start, folder, params)
        self.announce(folder, {"setup": planning.setup_of(params), "line": plan.origin.get("line")})
        self.has_resumed = plan.point is not None
        if plan.point is not None and names.START_EPOCH in params:
            params[names.START_EPOCH] = min(params[names.START_EPOCH], plan.point.position.epoch)
        return plan

    def provide(self, training: Training) -> Provisions:
        plan = self.plan(training.params)
        votes = VoteGroup(self.heartbeat, alone=training.is_alone)
        folder, scratch = folder_of(training, self.scratch)
        return Provisions(
            self.start,
            plan,
            folder,
            votes,
            self.heartbeat,
            self.saves,
            self.reserve,
            _LauncherChannel(self),
            slots=self._slots_for(training.module),
            alarms=self.loads.mismatches(training),
            scratch=scratch,
        )

    def _slots_for(self, model: object) -> list[str]:
        """The launcher's memory serves only the first model that the script trains."""
        if self._slots_owner is None:
            self._slots_owner = id(model)
        return self.start.slots if self._slots_owner == id(model) else []

    def claim_folder(self, folder: Folder, votes: VoteGroup, held: contextlib.ExitStack, *, is_first: bool) -> None:
        """Do nothing, since the folder was locked when its plan was made."""

    def invocation_of_trainer(self) -> Invocation:
        return self.start.invocation

    def epoch_trained(self) -> None:
        self.epochs_trained += 1


class _LauncherChannel:
    """A `StatusChannel` to the launcher, which writes the status file and sends the notifications."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._notify: dict[str, Any] = {}

    @property
    def stop_requested(self) -> bool:
        return self._launch.stop_requested

    def begin_epoch(self, settings: Settings) -> None:
        self._notify = {"notify": settings.notify.model_dump()}

    def update(self, facts: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            self._launch.tell({**facts, **self._notify})

    def failed(self, error: BaseException) -> None:
        """Do nothing, since the worker reports how it has ended."""


_launches: list[Launch] = []


def serve(launch: Launch) -> None:
    """Make the launcher the host of each `safetrain.Run` that this process makes."""
    _launches[:] = [launch]


def current() -> Host:
    """Return the launcher if this process is its worker, and else the host of a script that runs by itself."""
    return _launches[0] if _launches else Standalone()
