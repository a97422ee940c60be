"""Finding out, on the faulty rank, whether the model, the set-up, a cut or the storage has made a step fail."""

import contextlib
import logging
import sys
from dataclasses import dataclass, replace

from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint.contents import TrainingState
from safetrain.config import GuardConfig
from safetrain.data import layouts
from safetrain.data.blame import Blame
from safetrain.data.feed import Feed, Fetched
from safetrain.data.quarantine import UNREADABLE
from safetrain.data.storage import Storage, is_readable
from safetrain.policy.faults import NUMERIC, Fault
from safetrain.recipe import checkpoints, tokens
from safetrain.records.heartbeat import Heartbeat
from safetrain.run import setup
from safetrain.run.incident_writer import IncidentWriter
from safetrain.state import health
from safetrain.state.training import Training
from safetrain.step.hooks import Failure

_MOST_FRUITLESS = 2  # After this many failures in a row with no culprit, bisecting is a waste.
_MOST_RELOADS = 3  # One batch is loaded again at most this often.
_WHOLE_BATCH = 4  # If a batch has at least this many cuts and none of them loads, the storage is the likelier fault.


@dataclass
class Triage:
    """Examines this rank's faults. None of its methods is a collective call."""

    training: Training
    config: GuardConfig
    device: str  # the name that events give to this rank's device
    votes: VoteGroup
    heartbeat: Heartbeat
    state: TrainingState
    storage: Storage
    writer: IncidentWriter

    def poisoned(self) -> list[str]:
        """Return the names of the model's and the registry's tensors that hold NaN or inf."""
        in_model = health.poisoned(self.training.module.state_dict(), checkpoints.MODEL, self.state.facts.exempt)
        return in_model + self.state.registry.poisoned()

    def locate(self, failure: Failure, fault: Fault) -> None:
        """Note in `fault` where it happened, and on which batch."""
        fault.rank = self.votes.rank
        fault.device = self.device
        fault.cut_ids = failure.fetched.cut_ids()
        fault.size = layouts.size(failure.fetched.batch)

    def examine(self, failure: Failure, fault: Fault, *, fruitless: int, has_trained: bool) -> None:
        """Fill in `fault`, and save the incident. `fruitless` failures just before it have had no culprit."""
        self.locate(failure, fault)
        fault.is_examined = True
        if fault.cause == "crash":
            return
        if tokenize := tokens.tokenizer_of(self.training.arguments):
            with contextlib.suppress(Exception):
                fault.size["tokens"] = sum(len(tokenize(text)) for text in layouts.texts(failure.fetched.batch))
        if fault.phase != "fetch" and fault.cause not in ("oom", "dropped"):
            fault.poisoned = self.poisoned()
        if not fault.poisoned:
            setup.examine(self.training, failure, fault, has_trained=has_trained)
        is_explained = fault.poisoned or fault.shared or fault.remedy or fault.cause == "oom"
        if not is_explained and failure.feed and not self._fails_on_good_data(failure, failure.feed, fault):
            self._blame(failure, failure.feed, fault, search=fruitless < _MOST_FRUITLESS)
        if fault.unreadable and not fault.set_up:
            self._doubt_the_storage(failure, fault)
        fault.reloads = _is_worth_reloading(failure.fetched, fault)
        _close_lhotse_files()  # Loader workers that are forked later must not share this process's handles.
        if self._wants_incident(fault):
            path = self.writer.save(failure, fault)
            fault.incident = str(path) if path else None

    def _wants_incident(self, fault: Fault) -> bool:
        if fault.outage or (fault.reloads and fault.unreadable):
            return False
        is_routine = self.config.on_bad_batch == "salvage" and fault.routine is not None
        return not is_routine or self.writer.incidents.wants_example(fault.remedy)

    def _fails_on_good_data(self, failure: Failure, feed: Feed, fault: Fault) -> bool:
        """A model that has diverged fails on any cut, so it must first pass the batch that it trained last."""
        if failure.trial is None or feed.last_trained is None or not (fault.cause in NUMERIC or fault.in_model):
            return False
        batch, load_fault = feed.reader.load(feed.last_trained)
        again = None if load_fault else failure.trial(batch).fault
        if again is None or not again.is_like(fault):
            return False
        fault.message += ". The last batch that was trained now fails too, so no cut is to blame"
        return True

    def _blame(self, failure: Failure, feed: Feed, fault: Fault, *, search: bool) -> None:
        """Look for culprits, and decide whether the batch can be trained without them."""
        parts = feed.parts(failure.fetched)
        if parts is None:
            return
        rules = tokens.rules_of(self.training.arguments, self.training.params)
        Blame(fault, parts, rules, failure.trial, self.heartbeat.beat).examine(search=search)
        blamed = {culprit.part for culprit in fault.culprits} - {None}
        # A rank that has nothing left gets a cut from another.
        can_be_filled = (
            self.votes.world_size > 1
            and failure.fetched.cuts is not None
            and len(blamed) < _WHOLE_BATCH
            and all(culprit.in_itself for culprit in fault.culprits)
        )
        fault.salvageable = bool(blamed) and (len(blamed) < len(parts.ids) or can_be_filled)

    def _doubt_the_storage(self, failure: Failure, fault: Fault) -> None:
        """A cut counts as unreadable only if it still is after something else has been read beside it."""
        cuts = list(failure.fetched.cuts or ())
        fault.outage = failure.fetched.choice is not None and not self.has_storage(failure)
        if fault.outage:
            fault.culprits = []
            fault.remedy = ""
            fault.salvageable = False
            return
        are_back = []
        for culprit in fault.culprits:
            if culprit.fingerprint == UNREADABLE:
                is_back = culprit.part is not None and is_readable(cuts[culprit.part])
            else:  # It may have failed to load, and then have been read for its fingerprint.
                is_back = "[Errno" in culprit.reason
            if is_back:
                are_back.append(culprit)
        if are_back:
            fault.culprits = [each for each in fault.culprits if each not in are_back]
            fault.salvageable = 0 < len(fault.culprits) < len(cuts)
            if not fault.culprits:
                fault.remedy = ""
        if len(fault.culprits) == len(cuts) >= _WHOLE_BATCH:
            fault.culprits = [replace(each, in_itself=False) for each in fault.culprits]

    def has_storage(self, failure: Failure) -> bool:
        """Return whether what was read before, near the batch's unreadable cuts, can be read now."""
        feed = failure.feed
        assert feed is not None
        cuts = list(failure.fetched.cuts or ())
        _close_lhotse_files()  # A handle that is open may outlast its mount.
        if not cuts:
            if feed.last_trained is None:
                return True
            _, load_fault = feed.reader.load(feed.last_trained)
            return load_fault is None or not load_fault.unreadable
        unreadable = [cut for cut in cuts if not is_readable(cut)]
        known_good = {id(each): each for each in map(self.storage.known_good_near, unreadable) if each is not None}
        if not known_good:  # A process that has just resumed has read nothing yet.
            return not (len(unreadable) == len(cuts) >= _WHOLE_BATCH and failure.number > 1)
        return all(map(is_readable, known_good.values()))

    def save_suspect(self, failure: Failure, fault: Fault) -> None:
        """Save a step that has not failed in this process, but was in flight when an earlier one crashed."""
        self.locate(failure, fault)
        if path := self.writer.save(failure, fault):
            logging.getLogger("safetrain").warning(
                "safetrain: step %s was in flight at a crash; saved to %s for `safetrain replay`, and trying it again",
                failure.number,
                path,
            )


def _is_worth_reloading(fetched: Fetched, fault: Fault) -> bool:
    """Return whether the same cuts may pass if they are loaded once more."""
    may_pass = fault.drawn or (fault.phase == "fetch" and (fault.unreadable or fetched.cuts is not None))
    is_blameless = all(culprit.part is None for culprit in fault.culprits) and not fault.emptied
    return may_pass and is_blameless and fetched.choice is not None and fetched.reloads < _MOST_RELOADS


def _close_lhotse_files() -> None:
    if "lhotse" in sys.modules:
        sys.modules["lhotse"].close_cached_file_handles()
