"""Saving a failed step as an incident, with all that `safetrain replay` needs to run it again."""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetrain.backend import devices, internals
from safetrain.backend.versions import versions
from safetrain.checkpoint.incidents import BATCH, STATE, Incidents
from safetrain.checkpoint.points import Entry
from safetrain.config import GuardConfig
from safetrain.conventions import names
from safetrain.policy.faults import Fault
from safetrain.recipe import checkpoints
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng
from safetrain.state.training import Training
from safetrain.step.call import Call
from safetrain.step.hooks import Failure

# These fields of a `Fault` only steer the response to it, and are left out of the incident.
_NOT_FACTS = [
    "original",
    "incident",
    "severity",
    "storage",
    "emptied",
    "drawn",
    "place",
    "unreadable",
    "outage",
    "reloads",
    "is_examined",
]


@dataclass
class IncidentWriter:
    """Writes the incidents of one rank in one epoch."""

    training: Training
    epoch: int
    world_size: int
    config: GuardConfig
    incidents: Incidents
    heartbeat: Heartbeat
    points: Callable[[], list[Entry]]  # It gives the resume points on disk, oldest first.

    def save(self, failure: Failure, fault: Fault) -> Path | None:
        """Return the incident's folder, or None if it could not be saved."""
        fetched = failure.fetched
        facts = self._facts(failure, fault)
        state = failure.state()
        contents = {STATE: {**state, "rng_before_fetch": rng.portable(fetched.rng_before or state["rng"])}}
        if fetched.batch is not None:
            contents[BATCH] = fetched.batch
        weights = {
            checkpoints.MODEL: self.training.module.state_dict(),
            names.EPOCH: self.epoch,
            names.STEP: failure.number,
        }
        name = f"step-{failure.number}-rank-{fault.rank}"
        self.incidents.budget = self.config.max_incident_mb * 1e6
        with self.heartbeat.during("saving"):
            return self.incidents.save(name, facts, contents, weights, fetched.cuts)

    def _facts(self, failure: Failure, fault: Fault) -> dict[str, Any]:
        points = self.points()
        scale = internals.scale_tensor(self.training.scaler)
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        call = failure.call
        return {
            "time": round(time.time(), 3),
            "epoch": self.epoch,
            "step": failure.number,
            "world_size": self.world_size,
            **{key: value for key, value in asdict(fault).items() if key not in _NOT_FACTS},
            "device_name": devices.model_name(self.training.device),
            "versions": versions(),
            "resume_point": str(points[-1].path) if points else None,
            "grad_scale": None if scale is None else float(scale),
            "autocast": None if call is None else [[kind, str(dtype)] for kind, dtype in call.autocast],
            "call": None if call is None else _describe_call(call, self.training.arguments),
            "guard": self.config.model_dump(mode="json", include={"contiguous", "sanitize", "loss"}),
            "recipe": {
                "script": os.path.abspath(main or sys.argv[0]),
                "argv": sys.argv[1:],
                "workdir": os.getcwd(),
                "pythonpath": os.environ.get("PYTHONPATH", ""),
            },
        }


def _describe_call(call: Call, loop_arguments: dict[str, Any]) -> list[list[Any]] | None:
    """Return where each argument of the loss function came from, or None if a replay could not make the same call."""
    if not call.repeatable:
        return None
    described: list[list[Any]] = []
    for name, value in call.arguments.items():
        passed_on = [key for key, argument in loop_arguments.items() if argument is value]
        if name in call.from_batch:
            described.append([name, "batch", list(call.from_batch[name])])
        elif isinstance(value, (type(None), bool, int, str)) or (isinstance(value, float) and math.isfinite(value)):
            described.append([name, "value", value])
        elif passed_on:
            described.append([name, "argument", passed_on[0]])
        else:
            return None
    return described
