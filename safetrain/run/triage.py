"""What the faulty rank finds out about its failed step, and keeps of it."""

import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetrain.backend import devices, internals
from safetrain.backend.versions import versions
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import incidents
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.points import Entry
from safetrain.config import GuardConfig
from safetrain.data import layouts, storage
from safetrain.data.blame import Blame
from safetrain.data.feed import Feed
from safetrain.data.quarantine import UNREADABLE
from safetrain.policy.faults import NUMERIC, Fault
from safetrain.recipe import tokens
from safetrain.records.heartbeat import Heartbeat
from safetrain.run import setup
from safetrain.state import health, rng
from safetrain.state.training import Training
from safetrain.step.hooks import Failure
from safetrain.step.passes import Call

_FRUITLESS = 2  # after this many failures in a row with no culprit, bisecting is a waste
_MOST_RELOADS = 3  # of one batch
_WHOLE_BATCH = 4  # when this many cuts are all that a batch has and none loads, the storage is the likelier fault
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
    storage: storage.Storage

    def poisoned(self) -> list[str]:
        own = health.poisoned(self.loop.module.state_dict(), "model", self.state.facts.exempt)
        return own + self.state.registry.poisoned()

    def examine(self, failure: Failure, fault: Fault, *, fruitless: int, has_trained: bool) -> None:
        """Fill in `fault`, and save the incident. `fruitless` failures just before it have had no culprit."""
        loop, fetched = self.loop, failure.fetched
        self.locate(failure, fault)
        fault.is_examined = True
        if fault.cause == "crash":
            return
        if tokenize := tokens.tokenizer_of(loop.arguments):
            with contextlib.suppress(Exception):
                fault.size["tokens"] = sum(len(tokenize(text)) for text in layouts.texts(fetched.batch))
        if fault.phase != "fetch" and fault.cause not in ("oom", "dropped"):
            fault.poisoned = self.poisoned()
        if not fault.poisoned:
            setup.examine(loop, failure, fault, has_trained=has_trained)
        is_explained = fault.poisoned or fault.shared or fault.remedy or fault.cause == "oom"
        if not is_explained and failure.feed and not self._fails_on_good_data(failure, failure.feed, fault):
            self._blame(failure, failure.feed, fault, search=fruitless < _FRUITLESS)
        if fault.unreadable and not fault.set_up:
            self._doubt_the_storage(failure, fault)
        may_pass = fault.drawn or (fault.phase == "fetch" and (fault.unreadable or fetched.cuts is not None))
        is_blameless = all(culprit.part is None for culprit in fault.culprits) and not fault.emptied
        fault.reloads = may_pass and is_blameless and fetched.choice is not None and fetched.reloads < _MOST_RELOADS
        if "lhotse" in sys.modules:  # loader workers that are forked later must not share this process's handles
            sys.modules["lhotse"].close_cached_file_handles()
        if fault.outage or (fault.reloads and fault.unreadable):
            return
        is_routine = self.config.on_bad_batch == "salvage" and fault.routine is not None
        if not is_routine or self.incidents.wants_example(fault.remedy):
            path = self._save(failure, fault)
            fault.incident = str(path) if path else None

    def _fails_on_good_data(self, failure: Failure, feed: Feed, fault: Fault) -> bool:
        """A model that has diverged fails on any cut, so it must first pass the batch that it trained last."""
        if failure.trial is None or feed.last_trained is None or not (fault.cause in NUMERIC or fault.in_model):
            return False
        batch, unloaded = feed.reader.load(feed.last_trained)
        again = None if unloaded else failure.trial(batch).fault
        if again is None or not again.is_like(fault):
            return False
        fault.message += ". The last batch that was trained now fails too, so no cut is to blame"
        return True

    def _blame(self, failure: Failure, feed: Feed, fault: Fault, *, search: bool) -> None:
        if (parts := feed.parts(failure.fetched)) is not None:
            rules = tokens.rules_of(self.loop.arguments, self.loop.params)
            Blame(fault, parts, rules, failure.trial, self.heartbeat.beat).examine(search=search)
            named = {culprit.part for culprit in fault.culprits} - {None}
            # A rank that has nothing left gets a cut from another.
            can_be_filled = self.votes.world_size > 1 and failure.fetched.cuts is not None
            can_be_filled &= len(named) < _WHOLE_BATCH and all(culprit.in_itself for culprit in fault.culprits)
            fault.salvageable = bool(named) and (len(named) < len(parts.ids) or can_be_filled)

    def _doubt_the_storage(self, failure: Failure, fault: Fault) -> None:
        """A cut counts as unreadable only if it still is after something else has been read beside it."""
        cuts = list(failure.fetched.cuts or ())
        unread = [each for each in fault.culprits if each.part is not None and each.fingerprint == UNREADABLE]
        fault.outage = failure.fetched.choice is not None and not self.has_storage(failure)
        if fault.outage:
            fault.culprits, fault.remedy, fault.salvageable = [], "", False
            return
        are_back = [each for each in unread if each.part is not None and storage.is_readable(cuts[each.part])]
        # These failed to load, and could then be read for their fingerprints.
        are_back += [each for each in fault.culprits if "[Errno" in each.reason and each.fingerprint != UNREADABLE]
        if are_back:
            fault.culprits = [each for each in fault.culprits if each not in are_back]
            fault.salvageable = 0 < len(fault.culprits) < len(cuts)
            fault.remedy = fault.remedy if fault.culprits else ""
        if len(fault.culprits) == len(cuts) >= _WHOLE_BATCH:
            fault.culprits = [replace(each, in_itself=False) for each in fault.culprits]

    def has_storage(self, failure: Failure) -> bool:
        """Whether what was read before, near the batch's unreadable cuts, can be read now."""
        feed, cuts = failure.feed, list(failure.fetched.cuts or ())
        assert feed is not None
        if "lhotse" in sys.modules:  # a handle that is open may outlast its mount
            sys.modules["lhotse"].close_cached_file_handles()
        if not cuts:
            unloaded = None if feed.last_trained is None else feed.reader.load(feed.last_trained)[1]
            return unloaded is None or not unloaded.unreadable
        unread = [cut for cut in cuts if not storage.is_readable(cut)]
        known_good = [each for each in map(self.storage.known_good_near, unread) if each is not None]
        if not known_good:  # a process that has just resumed has read nothing yet
            return not (len(unread) == len(cuts) >= _WHOLE_BATCH and failure.number > 1)
        return all(map(storage.is_readable, {id(each): each for each in known_good}.values()))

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
