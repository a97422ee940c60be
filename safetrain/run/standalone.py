"""The host of a script that uses `guard` or `Run` with no launcher. The process does everything by itself."""

import contextlib
import logging
import multiprocessing.util
import sys
import uuid
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from safetrain.backend.classify import describe
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import planning
from safetrain.checkpoint.planning import Plan, Start
from safetrain.checkpoint.saving import SafeSaves
from safetrain.commands import Decorated, Invocation
from safetrain.config import Settings
from safetrain.conventions import names
from safetrain.errors import Preempted, SafetrainError, UsageError
from safetrain.records import locks
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.records.notify import Notifier
from safetrain.records.status_file import StatusWriter
from safetrain.resources import Reserve
from safetrain.run.host import Host, Provisions, folder_of
from safetrain.state.training import Training


@dataclass
class Standalone:
    """The script itself as a `Host`. Its sessions share nothing."""

    requested_start: Start | None = None  # Without one, the run begins where the script says, and never resumes.

    restarts = False
    reports_ending = False
    guards_all_saves = False
    stop_request_name = "`safetrain stop`"

    @property
    def start(self) -> Start:
        return self.requested_start or Start()

    @property
    def resumes(self) -> bool:
        return self.requested_start is not None

    def adopt(self, start: Start | None) -> Host:
        return Standalone(start or self.requested_start)

    def settings_for(self, own: Settings) -> Settings:
        return own

    def plan(self, params: MutableMapping[str, Any]) -> Plan:
        """The plan is kept for the next session in that folder."""
        if not self.resumes or names.is_diagnostic(params):
            return Plan({})
        folder = Folder(params[names.EXP_DIR])
        plan = planning.decide_without_launcher(self.start, folder, params)
        self.start.plans[folder.exp_dir] = plan
        return plan

    def provide(self, training: Training) -> Provisions:
        heartbeat = Heartbeat()
        votes = VoteGroup(heartbeat, alone=training.is_alone)
        start = replace(self.start, id=votes.gather(uuid.uuid4().hex)[0])
        if self.resumes and not training.is_diagnostic:
            plan = _plan_of_line(start, training)
        else:
            plan = Plan({"line": start.id})
        folder, scratch = folder_of(training, None)
        status = _FileChannel(folder, start, votes.rank)
        saves = SafeSaves(heartbeat)
        return Provisions(start, plan, folder, votes, heartbeat, saves, Reserve(), status, scratch=scratch)

    def claim_folder(self, folder: Folder, votes: VoteGroup, held: contextlib.ExitStack, *, is_first: bool) -> None:
        """Rank 0 takes the lock. If it cannot, all ranks raise its error."""
        own_refusal = None
        if votes.rank == 0:
            try:
                if is_first:
                    locks.require_writable(folder)
                held.enter_context(locks.claim_for_training(folder))
            except UsageError as error:
                own_refusal = error
        if refusal := votes.gather(own_refusal)[0]:
            raise refusal

    def invocation_of_trainer(self) -> Invocation:
        """The launcher could not build the trainer, so messages must not suggest its command."""
        return Decorated(resumes=self.resumes)

    def epoch_trained(self) -> None:
        """Do nothing, since nobody waits for the count."""


def _plan_of_line(start: Start, training: Training) -> Plan:
    """Return the session's plan.

    The epoch loop may have made it already, before the ranks had agreed on an id for a new line of training.
    """
    folder = Folder(training.params[names.EXP_DIR])
    plan = start.plans.pop(folder.exp_dir, None) or planning.decide_without_launcher(start, folder, training.params)
    if not plan.continues:
        plan.origin["line"] = start.id
    return plan


class _FileChannel:
    """A `StatusChannel` in which rank 0 itself writes the status file and sends the notifications."""

    def __init__(self, folder: Folder, start: Start, rank: int) -> None:
        self._folder = folder
        self._start = start
        self._rank = rank
        self._writer: StatusWriter | None = None

    @property
    def stop_requested(self) -> bool:
        return self._writer is not None and self._writer.stop_requested

    def begin_epoch(self, settings: Settings) -> None:
        if self._rank == 0 and (self._writer is None or self._writer.has_ended):
            notifier = Notifier(settings.notify.command, settings.notify.urls, self._folder.exp_dir, _warn)
            self._writer = StatusWriter(self._folder, notifier, command=self._start.invocation.run())
            # Unlike atexit, this also runs in a forked rank.
            multiprocessing.util.Finalize(self, _end_at_exit, (self._writer,), exitpriority=0)

    def update(self, facts: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.update(**facts)

    def failed(self, error: BaseException) -> None:
        if self._writer is not None:
            _end(self._writer, error)


def _warn(message: str) -> None:
    logging.getLogger("safetrain").warning("safetrain: %s", message)


def _end_at_exit(writer: StatusWriter) -> None:
    """Write the last status, because the process ends or the model is gone."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    _end(writer, error if multiprocessing.util.is_exiting() else None)


def _end(writer: StatusWriter, error: BaseException | None) -> None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        writer.end("finished", "finished")
    elif isinstance(error, (Preempted, KeyboardInterrupt)):
        writer.end("stopped", str(error) or "stopped by Ctrl-C", on_purpose=True)
    else:
        message = str(error) if isinstance(error, SafetrainError) else describe(error)
        writer.end("gave_up", message, cause=getattr(error, "cause", None))
