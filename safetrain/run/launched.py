"""What the launcher tells the guard in its worker, and what it wants to know at the end."""

import contextlib
import os
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain.checkpoint import planning
from safetrain.checkpoint.mismatches import ScriptLoads
from safetrain.checkpoint.saving import SafeSaves
from safetrain.config import Settings
from safetrain.errors import HoldsARun
from safetrain.records import locks
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.resources import Reserve


@dataclass
class Launch(planning.Start):
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # these win over the decorator's
    rank: int = 0
    scratch: Path | None = None  # a folder that goes when the launcher ends
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    reserve: Reserve = field(default_factory=Reserve)
    announce: Callable[[Folder, dict[str, Any]], None] = lambda folder, fields: None
    tell: Callable[[dict[str, Any]], None] = lambda facts: None  # how far the run is, for its status
    fresh: bool = False
    stop_requested: bool = False

    def __post_init__(self) -> None:
        self.saves = SafeSaves(self.heartbeat)
        self.loads = ScriptLoads()
        self.locks = contextlib.ExitStack()
        self.resumed, self.epochs_trained = False, 0
        self._slots_owner: int | None = None

    def adopt(self, settings: Settings, start: planning.Start | None) -> Settings:
        """Take on how the script itself asks to start. Returns its settings, under those of the launcher."""
        if start is not None and self.resume_from is None:
            self.resume_from = start.resume_from
            self.trust = self.trust or start.trust
        return settings.overridden_by(self.settings)

    def slots_for(self, model: object) -> list[str]:
        """They serve the first model that the script trains."""
        self._slots_owner = self._slots_owner or id(model)
        return self.slots if self._slots_owner == id(model) else []

    def plan(self, params: MutableMapping[str, Any]) -> planning.Plan:
        """It is made once, at whichever of the script's functions first shows its params."""
        diagnostics = bool(params.get("print_diagnostics"))
        folder = Folder(params["exp_dir"], self.scratch if diagnostics else None)
        if folder.exp_dir not in self.plans:
            if self.fresh and not self.plans and not diagnostics and folder.holds_a_run():
                inputs = [os.path.abspath(each) for each in params.values() if isinstance(each, (str, Path)) and each]
                raise HoldsARun(str(folder.exp_dir), inputs)
            if self.rank == 0:
                locks.require_writable(folder)
                self.locks.enter_context(locks.claim_for_training(folder))
            self.announce(folder, {})
            with self.heartbeat.during("start-up"):
                plan = planning.Plan({"line": self.id}) if diagnostics else planning.decide(self, folder, params)
            self.announce(folder, {"setup": planning.setup_of(params), "line": plan.origin.get("line")})
            self.plans[folder.exp_dir], self.resumed = plan, plan.point is not None
            if plan.point is not None and "start_epoch" in params:
                params["start_epoch"] = min(params["start_epoch"], plan.point.position.epoch)
        return self.plans[folder.exp_dir]


_launches: list[Launch] = []


def serve(launch: Launch) -> None:
    """Make this process the launcher's worker, for each `safetrain.Run` that its script makes."""
    _launches[:] = [launch]


def current() -> Launch | None:
    return next(iter(_launches), None)
