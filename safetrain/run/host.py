"""What differs between a run under `safetrain run` and a script that runs by itself.

`launched.Launch` is the first kind of host, and `standalone.Standalone` the second.
"""

import contextlib
import tempfile
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint.planning import Plan, Start
from safetrain.checkpoint.saving import SafeSaves
from safetrain.commands import Invocation
from safetrain.config import Settings
from safetrain.conventions.names import EXP_DIR
from safetrain.policy.alarms import Alarm
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.resources import Reserve
from safetrain.state.training import Training


class StatusChannel(Protocol):
    """Carries a run's progress to `safetrain status`, and a request to stop back to the run."""

    @property
    def stop_requested(self) -> bool: ...

    def begin_epoch(self, settings: Settings) -> None:
        """Every rank calls it at the start of an epoch, once the folder is locked."""

    def update(self, facts: dict[str, Any]) -> None:
        """Rank 0 calls it with what is known of the run's progress."""

    def failed(self, error: BaseException) -> None:
        """The run ends with this error."""


@dataclass
class Provisions:
    """What a host gives to a new session."""

    start: Start  # Its id is the same on all ranks.
    plan: Plan
    folder: Folder
    votes: VoteGroup
    heartbeat: Heartbeat
    saves: SafeSaves
    reserve: Reserve
    status: StatusChannel
    slots: Sequence[str] = ()  # memory for resume points that outlives this process
    alarms: Sequence[Alarm] = ()  # warnings of what the script did before it came to its loop
    scratch: "tempfile.TemporaryDirectory[str] | None" = None  # It is deleted when the session drops it.


class Host(Protocol):
    """Whatever has started this process, and looks after it outside the training loop."""

    # Whether a process that cannot go on is followed by a new one, with no help from the user.
    restarts: bool
    # Whether the host tells the user how the run has ended, and chooses the exit code.
    reports_ending: bool
    # Whether every `torch.save` of the process is safe already, and not just those within an epoch.
    guards_all_saves: bool
    # What messages call the user's request to stop.
    stop_request_name: str

    @property
    def start(self) -> Start:
        """How the user has asked for the run to start."""

    @property
    def resumes(self) -> bool:
        """Whether the same command, given again, goes on from the newest resume point."""

    def adopt(self, start: Start | None) -> "Host":
        """Return the host for a script that asks, through `guard` or `Run`, to start in that way."""

    def settings_for(self, own: Settings) -> Settings:
        """Return the settings that hold for a script which has given `own` to `guard` or `Run`."""

    def plan(self, params: MutableMapping[str, Any]) -> Plan:
        """Return where the experiment goes on from. It may be called before the ranks have met."""

    def provide(self, training: Training) -> Provisions:
        """Meet the other ranks, and return what a new session needs. All ranks must call it together."""

    def claim_folder(self, folder: Folder, votes: VoteGroup, held: contextlib.ExitStack, *, is_first: bool) -> None:
        """See to it that no other run trains in the folder. All ranks must call it together, before each epoch.

        A lock that it takes lasts as long as `held`. `is_first` says that the session has not trained an epoch yet.
        """

    def invocation_of_trainer(self) -> Invocation:
        """Return the source of the commands that messages suggest, for a loop that is a method of a trainer."""

    def epoch_trained(self) -> None:
        """A call of the loop has trained to its end."""


def folder_of(training: Training, scratch: Path | None) -> "tuple[Folder, tempfile.TemporaryDirectory[str] | None]":
    """Return the folder for a training's records, and the temporary directory that it lies in, if one was made.

    A diagnostic run must leave the experiment's records alone. It uses `scratch`, or else a temporary directory.
    """
    exp_dir = training.params[EXP_DIR]
    if not training.is_diagnostic:
        return Folder(exp_dir), None
    if scratch is not None:
        return Folder(exp_dir, scratch), None
    temporary = tempfile.TemporaryDirectory(prefix="safetrain-")
    return Folder(exp_dir, Path(temporary.name)), temporary
