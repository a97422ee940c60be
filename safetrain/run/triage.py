"""What the faulty rank finds out about its failed step, and keeps of it."""

import contextlib
import logging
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
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import incidents
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.points import Entry
from safetrain.config import GuardConfig
from safetrain.data import layouts
from safetrain.data.blame import Blame
from safetrain.policy.faults import Fault
from safetrain.recipe import tokens
from safetrain.records.heartbeat import Heartbeat
from safetrain.run import setup
from safetrain.state import health, rng
from safetrain.state.training import Training
from safetrain.step.hooks import Failure
from safetrain.step.passes import Call

_FRUITLESS = 2  # after this many failures in a row with no culprit, bisecting is a waste
_NOT_FACTS = ("original", "incident", "severity", "storage", "emptied", "drawn", "place")


@dataclass
class Triage:
    loop: Training
    epoch: int
    config: GuardConfig
    device: str
    incidents: incidents.Incidents
    votes: VoteGroup
    heartbeat: Heartbeat
    state: TrainingState
    points: Callable[[], list[Entry]]

    def poisoned(self) -> list[str]:
        own = health.poisoned(self.loop.module.state_dict(), "model", self.state.facts.exempt)
        return own + self.state.registry.poisoned()

    def examine(self, failure: Failure, fault: Fault, *, fruitless: int, has_trained: bool) -> None:
        """Fill in `fault`, and save the incident. `fruitless` failures just before it have had no culprit."""
        loop, fetched = self.loop, failure.fetched
        self.locate(failure, fault)
        if fault.cause == "crash":
            return
        if tokenize := tokens.tokenizer_of(loop.arguments):
            with contextlib.suppress(Exception):
                fault.size["tokens"] = sum(len(tokenize(text)) for text in layouts.texts(fetched.batch))
        if fault.phase != "fetch" and fault.cause not in ("oom", "dropped"):
            fault.poisoned = self.poisoned()
        if not fault.poisoned and not fault.culprits:
            setup.examine(loop, failure, fault, has_trained=has_trained)
        is_explained = fault.poisoned or fault.shared or fault.remedy or fault.cause == "oom"
        if not is_explained and failure.feed and (parts := failure.feed.parts(fetched)) is not None:
            rules = tokens.rules_of(loop.arguments, loop.params)
            Blame(fault, parts, rules, failure.trial, self.heartbeat.beat).examine(search=fruitless < _FRUITLESS)
            named = {culprit.id for culprit in fault.culprits}
            fault.salvageable = bool(named) and not named.issuperset(parts.ids)
            if "lhotse" in sys.modules:  # loader workers that are forked later must not share this process's handles
                sys.modules["lhotse"].close_cached_file_handles()
        path = self._save(failure, fault)
        fault.incident = str(path) if path else None

    def save_suspect(self, failure: Failure, fault: Fault) -> None:
        """Save a step that has not failed in this process."""
        self.locate(failure, fault)
        if path := self._save(failure, fault):
            text = (
                "safetrain: step %s was in flight at a crash; saved to %s for `safetrain replay`, and trying it again"
            )
            logging.getLogger("safetrain").warning(text, failure.number, path)

    def locate(self, failure: Failure, fault: Fault) -> None:
        fault.rank, fault.device = self.votes.rank, self.device
        fault.cut_ids, fault.size = failure.fetched.cut_ids(), layouts.size(failure.fetched.batch)

    def _save(self, failure: Failure, fault: Fault) -> Path | None:
        loop, entries, epoch = self.loop, self.points(), self.epoch
        scale = internals.scale_tensor(loop.scaler)
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        facts = {
            "time": round(time.time(), 3),
            "epoch": epoch,
            "step": failure.number,
            "world_size": self.votes.world_size,
            **{key: value for key, value in asdict(fault).items() if key not in _NOT_FACTS},
            "device_name": devices.model_name(loop.device),
            "versions": versions(),
            "resume_point": str(entries[-1].path) if entries else None,
            "grad_scale": None if scale is None else float(scale),
            "autocast": failure.call and [[kind, str(dtype)] for kind, dtype in failure.call.autocast],
            "call": failure.call and _describe_call(failure.call, loop),
            "guard": self.config.model_dump(mode="json", include={"contiguous", "sanitize", "loss"}),
            "recipe": {
                "script": os.path.abspath(main or sys.argv[0]),
                "argv": sys.argv[1:],
                "workdir": os.getcwd(),
                "pythonpath": os.environ.get("PYTHONPATH", ""),
            },
        }
        state = {
            **failure.state(),
            "rng_before_fetch": rng.portable(failure.fetched.rng_before or failure.state()["rng"]),
        }
        contents = {incidents.STATE: state}
        if failure.fetched.batch is not None:
            contents[incidents.BATCH] = failure.fetched.batch
        weights = {"model": loop.module.state_dict(), "cur_epoch": epoch, "batch_idx_train": failure.number}
        name = f"step-{failure.number}-rank-{fault.rank}"
        self.incidents.budget = self.config.max_incident_mb * 1e6
        with self.heartbeat.during("saving"):
            return self.incidents.save(name, facts, contents, weights, failure.fetched.cuts)


def _describe_call(call: Call, loop: Training) -> list[list[Any]] | None:
    """Where each argument of the loss function came from, so that replay can make the same call."""
    if not call.repeatable:
        return None
    described: list[list[Any]] = []
    for name, value in call.arguments.items():
        passed_on = [key for key, argument in loop.arguments.items() if argument is value]
        if name in call.from_batch:
            described.append([name, "batch", list(call.from_batch[name])])
        elif isinstance(value, (type(None), bool, int, str)) or (isinstance(value, float) and math.isfinite(value)):
            described.append([name, "value", value])
        elif passed_on:
            described.append([name, "argument", passed_on[0]])
        else:
            return None
    return described
