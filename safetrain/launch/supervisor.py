"""What the launcher does after each attempt, and at the end of the run."""

import contextlib
import os
import shlex
import signal
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from safetrain import files
from safetrain.backend import driver, network
from safetrain.backend.classify import describe
from safetrain.config import RestartConfig
from safetrain.errors import GaveUp, Preempted, SafetrainError, UsageError
from safetrain.launch import mailbox as mail
from safetrain.launch.control import RunControl
from safetrain.launch.mailbox import Mailbox
from safetrain.launch.terminal import say
from safetrain.patching import Patches
from safetrain.policy import crashes, restarts, spares
from safetrain.policy.restarts import AttemptResult, RankReport
from safetrain.records import events, locks
from safetrain.records.folder import Folder


class Supervisor:
    """Every machine has one, and all come to the same decisions. Only the first machine's writes the run's records."""

    def __init__(
        self, config: RestartConfig, slots: list[str], machines: int, control: RunControl, patches: Patches
    ) -> None:
        self.stop_requested = False
        self.hang_timeout = config.hang_timeout
        self.result = AttemptResult("finished")  # This is the result of the last attempt.
        self.spares = list(config.spare_gpus)  # A spare GPU leaves this list when it is put to use.
        self._control = control
        self._restarts = restarts.Restarts(config)
        self._max_restarts = config.max_restarts
        self._slots = slots
        self._machines = machines
        self._patches = patches
        self._began_at = time.time()
        self._folder: Folder | None = None
        # A crash is recorded with these fields, so that only the same run takes it for its own.
        self._run_identity: dict[str, Any] = {}
        self._crashes: list[events.Event] = []  # Every machine keeps its own list, since a shared disk may lag.
        self._workers_have_started = False
        self._ranks_have_met = False
        self._final_message = ""

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """Handle a stop signal. Before the first workers, and at a second Ctrl-C, it raises `KeyboardInterrupt`."""
        is_ctrl_c = number == signal.SIGINT
        if not self._workers_have_started or (self.stop_requested and is_ctrl_c):
            raise KeyboardInterrupt
        if not self.stop_requested:
            again = ". Press Ctrl-C again to quit at once" if is_ctrl_c else ""
            with contextlib.suppress(OSError):
                os.write(2, f"safetrain: {signal.Signals(number).name}: saving after this step{again}\n".encode())
        self.stop_requested = True
        if is_ctrl_c:
            self._control.was_interrupted = True

    @property
    def wants_fresh(self) -> bool:
        return self._control.wants_fresh

    def prepare(self, *, is_first_machine: bool) -> None:
        """Call it once the machines have met, before the first workers start."""
        self._control.is_first_machine = is_first_machine
        if is_first_machine:
            self._control.start_over_in_named_folder()

    def started(self) -> None:
        """Note that workers now run, so that a signal asks them to stop instead of ending this process."""
        self._workers_have_started = True

    def poll(self, mailbox: Mailbox) -> None:
        """Take in what the first worker has posted, and look for a request to stop. Call it twice a second."""
        # The workers name the experiment folder, since some scripts hard-code it.
        if posted := mail.collect(mailbox.path(0, "folder")):
            self._run_identity.update(posted["run"])
            if self._folder is None:
                self._folder = Folder(posted["exp_dir"], Path(posted["root"]))
                self._crashes = [*crashes.crashes(events.read(self._folder)), *self._crashes]
                if posted["rank"] == 0:
                    self._patches.enter_context(locks.claim(self._folder, locks.LAUNCHER))
                    self._control.open(self._folder)
        if progress := mail.collect(mailbox.path(0, "progress")):
            self._control.publish(progress)
        if self._control.was_asked_to_stop and not self.stop_requested:
            say("asked by `safetrain stop`: saving after this step")
            self.stop_requested = True

    def try_again(self, reports: list[RankReport], own_ranks: list[int]) -> bool:
        """Judge an attempt by the reports of every machine's ranks, and return whether to start another."""
        result = restarts.judge(reports)
        self.result = result
        first = result.first
        assert first is not None
        own = reports[own_ranks[0]]
        if result.ending == own.ending and own.ending in ("gave_up", "usage") and not self._control.is_first_machine:
            result.message = own.message  # The commands in that message have this machine's options.
        if result.ending == "fresh":
            if self._control.is_first_machine:
                self._control.start_over(Folder(first.details["exp_dir"]), first.details["inputs"])
            return True
        # Once the ranks have met under this launcher, a later hang at the start may well pass.
        if any(report.batch_info for report in reports):
            self._ranks_have_met = True
        if not self._ranks_have_met and restarts.never_met(reports):
            self._give_up_on_the_network(reports, first)
            return False
        if result.ending in restarts.CURABLE:
            return self._restart_if_allowed(reports, first, own_ranks)
        is_unrecorded = result.ending == "gave_up" and not first.details["recorded"]
        if result.ending == "bug" or is_unrecorded:
            self._record("stop")
        return False

    def _restart_if_allowed(self, reports: list[RankReport], first: RankReport, own_ranks: list[int]) -> bool:
        """Explain and record a failure that a restart may cure, and return whether there will be one."""
        result = self.result
        refusal = self._restarts.refusal(reports, result)
        if path := self._save_stacks(reports, first):
            result.message += f"\n  stacks and tracebacks are in {path}"
            result.fields["incident"] = str(path)
        if result.ending != "exhausted":
            self._weigh_evidence(first, own_ranks, restarting=refusal is None)
        if refusal is not None:
            result.message = f"gave up, because {refusal}. Last, {result.message}"
            self._record("stop")
            return False
        say(f"{result.message}\n  restarting all ranks ({self._restarts.used} of {self._max_restarts})")
        self._record("restart")
        if self._machines > 1:  # The other machines cannot read this one's memory.
            self.save_from_memory(forget=True)
        return True

    def _give_up_on_the_network(self, reports: list[RankReport], first: RankReport) -> None:
        lines = [
            f"gave up before the first step: all {len(reports)} ranks wait in a collective that never ends, so they "
            "cannot reach each other, or do not make the same calls. No restart cures that"
        ]
        for report in reports[:2]:
            if callers := restarts.callers(report):
                lines.append(f"rank {report.rank} is in {callers[0]}")
        is_on_gpus = any(report.gpu != "none" for report in reports)
        remedy = network.NCCL_REMEDY if is_on_gpus else network.GLOO_REMEDY
        lines.append(f"{remedy} `safetrain doctor` tries an all-reduce on this machine.")
        if path := self._save_stacks(reports, first):
            lines.append(f"stacks and tracebacks are in {path}")
        self.result.message = "\n  ".join(lines)
        self.result.fields = {"rank": None, "cause": "setup"}
        self._record("stop")

    def _weigh_evidence(self, first: RankReport, own_ranks: list[int], *, restarting: bool) -> None:
        """Add to the message what the crashes have in common. If that is this crash's GPU, a spare takes its place."""
        result = self.result
        crash = {"kind": "restart", **result.fields, **self._run_identity}
        self._crashes.append(crash)
        lines = crashes.findings(self._crashes)
        if first.gpus and crashes.blames_its_device(self._crashes):
            gpus = spares.Gpus(**first.gpus)
            spare = gpus.spare() if restarting else None
            if spare:
                crash["spare"] = spare
                result.fields["spare"] = spare
                lines.append(f"the spare GPU {spare} takes the place of GPU {gpus.own}, with {gpus.setting(spare)}")
                if first.rank in own_ranks:
                    self.spares.remove(spare)
                    self._patches.put(os.environ, driver.VISIBLE, ",".join(gpus.with_spare(spare)))
            else:
                lines.append(gpus.advice(len(result.fields["in_flight"]), self._machines))
        result.message += "".join(f"\n  {line}" for line in lines)

    def save_from_memory(self, *, forget: bool = False) -> None:
        """Write the point in memory to the disk, if it is the newest. No worker may be running."""
        if self._folder is None or not self._slots:
            return
        from safetrain.checkpoint.memory import Memory

        memory = Memory(self._folder, self._slots)
        notes: list[str] = []
        try:
            if path := memory.write_out(notes):
                notes.append(f"saved the newest state from memory to {path}")
        except OSError as error:
            notes.append(
                f"could not save the newest state from memory; the points on disk are intact: {describe(error)}"
            )
        for note in notes:
            say(note)
        if forget:
            memory.forget()

    def _record(self, kind: str) -> None:
        """Write the last attempt's result as an event, if this is the first machine."""
        result = self.result
        if not self._control.is_first_machine or self._folder is None or result.first is None:
            return
        batch_info = result.first.batch_info
        fields = {**result.fields, "message": result.message, **self._run_identity}
        events.record(self._folder, kind, epoch=batch_info.get("epoch"), step=batch_info.get("step"), **fields)

    def _save_stacks(self, reports: list[RankReport], first: RankReport) -> Path | None:
        """On the first machine, write all ranks' stacks and tracebacks to a new file. Return it, if there is one."""
        text = ""
        for report in reports:
            stacks = report.stacks + report.details.get("traceback", "")
            if stacks:
                text += f"==== rank {report.rank}\n{stacks}\n"
        if not self._control.is_first_machine or self._folder is None or not text:
            return None
        path = files.unused_name(self._folder.crashes / f"step-{first.batch_info.get('step', 0)}.txt")
        try:
            files.append(path, text)
        except OSError:
            return None
        return path

    @contextlib.contextmanager
    def announcing_the_end(self) -> Iterator[None]:
        """Tell the status file and the notifiers how the block has ended."""
        try:
            yield
        except Preempted as error:
            self._control.close("stopped", str(error))
            raise
        except Exception as error:
            message = str(error) if isinstance(error, SafetrainError) else describe(error)
            self._control.close("gave_up", message, cause=self.result.fields.get("cause"))
            raise
        self._control.close("finished", self._final_message)

    def conclude(self) -> None:
        """Say that the run has finished, or raise the `SafetrainError` that says why it has not."""
        result = self.result
        if result.ending == "usage":
            raise UsageError(result.message)
        if result.ending == "preempted":
            message = result.message or "stopped by a signal. The same command goes on from the last resume point."
            if self._control.was_asked_to_stop:
                message = message.replace("by a signal", "by `safetrain stop`")
            raise Preempted(message)
        tally = self._tally_events()
        summary = events.summarize(tally)
        folder = self._folder
        if folder is not None and tally and folder.root.parent == folder.exp_dir:  # A scratch folder has no report.
            summary += f". More: safetrain report {shlex.quote(str(folder.exp_dir))}"
        if result.ending != "finished":
            raise GaveUp(f"{result.message}\nsafetrain: stopped after {summary}")
        details = result.first.details if result.first else {}
        if details.get("resumed") and not details["epochs"] and "restart" not in tally:
            say("this experiment is already finished. Give it more epochs to go on, or start over with --fresh.")
        elif folder is None:
            say("the script ended without calling train_one_epoch, so nothing was guarded")
        else:
            self._final_message = f"finished with {summary}"
            say(self._final_message)

    def _tally_events(self) -> Counter[str]:
        """Count the events since this launch by their kind."""
        if self._folder is None:
            return Counter()
        return Counter(event["kind"] for event in events.read(self._folder) if event.get("time", 0) >= self._began_at)
