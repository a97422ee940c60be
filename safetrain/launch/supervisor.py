"""What the launcher does after each attempt, and at the end of the run."""

import contextlib
import os
import shlex
import signal
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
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
    def __init__(
        self, config: RestartConfig, slots: list[str], machines: int, control: RunControl, patches: Patches
    ) -> None:
        self._control, self._ending = control, ""
        self.stop_requested = False
        self.hang_timeout = config.hang_timeout
        self.result = AttemptResult("finished")
        self.spares = list(config.spare_gpus)  # that are still unused
        self._restarts, self._max_restarts = restarts.Restarts(config), config.max_restarts
        self._slots, self._machines, self._patches = slots, machines, patches
        self._began = time.time()
        self._folder: Folder | None = None
        self._run: dict[str, Any] = {}  # what a crash is recorded with, so that only the same run takes it for its own
        self._crashes: list[events.Event] = []  # every machine keeps its own, since a shared disk may lag
        self._attempted = False
        self._has_met = False

    def on_signal(self, number: int, frame: Any) -> None:
        if not self._attempted or (self.stop_requested and number == signal.SIGINT):
            raise KeyboardInterrupt
        if not self.stop_requested:
            again = ". Press Ctrl-C again to quit at once" if number == signal.SIGINT else ""
            with contextlib.suppress(OSError):
                os.write(2, f"safetrain: {signal.Signals(number).name}: saving after this step{again}\n".encode())
        self.stop_requested = True
        self._control.on_purpose |= number == signal.SIGINT

    @property
    def wants_fresh(self) -> bool:
        return self._control.wants_fresh

    def prepare(self, *, speaks: bool) -> None:
        """Before the first workers start. Only the first machine's launcher `speaks` for the run."""
        self._control.speaks = speaks
        if speaks:
            self._control.start_over_in_named_folder()

    def started(self) -> None:
        """Workers now run, so a signal asks them to stop instead of ending this process."""
        self._attempted = True

    def look(self, mailbox: Mailbox) -> None:
        """Called twice a second. The workers name the experiment folder, since some scripts hard-code it."""
        if posted := mail.collect(mailbox.path(0, "folder")):
            self._run.update(posted["run"])
            if self._folder is None:
                self._folder = Folder(posted["exp_dir"], Path(posted["root"]))
                self._crashes[:0] = crashes.crashes(events.read(self._folder))
                if posted["rank"] == 0:
                    self._patches.enter_context(locks.claim(self._folder, locks.LAUNCHER))
                    self._control.open(self._folder)
        if self._control.look(mail.collect(mailbox.path(0, "progress"))) and not self.stop_requested:
            say("asked by `safetrain stop`: saving after this step")
            self.stop_requested = True

    def try_again(self, reports: list[RankReport], own_ranks: list[int]) -> bool:
        """Judge an attempt, given every machine's ranks."""
        self.result = result = restarts.judge(reports)
        first = result.first
        assert first is not None
        speaks, own = own_ranks[0] == 0, reports[own_ranks[0]]
        if result.ending == own.ending and own.ending in ("gave_up", "usage") and not speaks:
            result.message = own.message  # its commands have this machine's options
        if result.ending == "fresh":
            if speaks:
                self._control.start_over(Folder(first.details["exp_dir"]), first.details["inputs"])
            return True
        # Once the ranks have met under this launcher, a later hang at the start may well pass.
        self._has_met = self._has_met or any(each.batch_info for each in reports)
        if not self._has_met and restarts.never_met(reports):
            self._give_up_on_the_network(reports, speaks)
            return False
        if result.ending in restarts.CURABLE:
            refusal = self._restarts.refusal(reports, result)
            if speaks and (path := self._keep_stacks(reports, first)):
                result.message += f"\n  stacks and tracebacks are in {path}"
                result.fields["incident"] = str(path)
            if result.ending != "exhausted":
                self._weigh_evidence(result, own_ranks, restarting=refusal is None)
            if refusal is None:
                say(f"{result.message}\n  restarting all ranks ({self._restarts.used} of {self._max_restarts})")
                self._record("restart", result, speaks)
                if self._machines > 1:  # the others cannot read this one's memory
                    self.save_from_memory(forget=True)
                return True
            result.message = f"gave up, because {refusal}. Last, {result.message}"
        unrecorded = result.ending == "gave_up" and not first.details["recorded"]
        if result.ending in (*restarts.CURABLE, "bug") or unrecorded:
            self._record("stop", result, speaks)
        return False

    def _give_up_on_the_network(self, reports: list[RankReport], speaks: bool) -> None:
        result = self.result
        assert result.first is not None
        is_on_gpus = any(each.gpu != "none" for each in reports)
        remedy = network.NCCL_REMEDY if is_on_gpus else network.GLOO_REMEDY
        lines = [
            f"gave up before the first step: all {len(reports)} ranks wait in a collective that never ends, so they "
            "cannot reach each other, or do not make the same calls. No restart cures that",
            *(f"rank {each.rank} is in {frame}" for each in reports[:2] for frame in restarts.callers(each)[:1]),
            f"{remedy} `safetrain doctor` tries an all-reduce on this machine.",
        ]
        if speaks and (path := self._keep_stacks(reports, result.first)):
            lines.append(f"stacks and tracebacks are in {path}")
        result.message = "\n  ".join(lines)
        result.fields = {"rank": None, "cause": "setup"}
        self._record("stop", result, speaks)

    def _weigh_evidence(self, result: AttemptResult, own_ranks: list[int], *, restarting: bool) -> None:
        """Say what the crashes have in common. If that is this one's GPU, a spare takes its place."""
        first, crash = result.first, {"kind": "restart", **result.fields, **self._run}
        assert first is not None
        self._crashes.append(crash)
        lines = crashes.findings(self._crashes)
        if first.gpus and crashes.blames_its_device(self._crashes):
            gpus = spares.Gpus(**first.gpus)
            if spare := gpus.spare() if restarting else None:
                crash["spare"] = result.fields["spare"] = spare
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

        memory, notes = Memory(self._folder, self._slots), list[str]()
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

    def _record(self, kind: str, result: AttemptResult, speaks: bool) -> None:
        if speaks and self._folder is not None and result.first is not None:
            epoch, step = result.first.batch_info.get("epoch"), result.first.batch_info.get("step")
            fields = {**result.fields, "message": result.message, **self._run}
            events.record(self._folder, kind, epoch=epoch, step=step, **fields)

    def _keep_stacks(self, reports: list[RankReport], first: RankReport) -> Path | None:
        texts = {each.rank: each.stacks + each.details.get("traceback", "") for each in reports}
        if self._folder is None or not any(texts.values()):
            return None
        path = files.unused_name(self._folder.crashes / f"step-{first.batch_info.get('step', 0)}.txt")
        with contextlib.suppress(OSError):
            files.append(path, "".join(f"==== rank {rank}\n{text}\n" for rank, text in texts.items() if text))
            return path
        return None

    @contextlib.contextmanager
    def announcing_the_end(self) -> Iterator[None]:
        """However the block ends, the status file and the notifiers get to know."""
        try:
            yield
        except Preempted as error:
            self._control.close("stopped", str(error))
            raise
        except Exception as error:
            message = str(error) if isinstance(error, SafetrainError) else describe(error)
            self._control.close("gave_up", message, cause=self.result.fields.get("cause"))
            raise
        self._control.close("finished", self._ending)

    def conclude(self) -> None:
        result, folder = self.result, self._folder
        if result.ending == "usage":
            raise UsageError(result.message)
        kinds = Counter(
            each["kind"] for each in (events.read(folder) if folder else ()) if each.get("time", 0) >= self._began
        )
        summary = events.summarize(kinds)
        if folder is not None and kinds and folder.root.parent == folder.exp_dir:
            summary += f". More: safetrain report {shlex.quote(str(folder.exp_dir))}"
        if result.ending == "preempted":
            message = result.message or "stopped by a signal. The same command goes on from the last resume point."
            raise Preempted(
                message.replace("by a signal", "by `safetrain stop`") if self._control.was_asked else message
            )
        if result.ending != "finished":
            raise GaveUp(f"{result.message}\nsafetrain: stopped after {summary}")
        details = result.first.details if result.first else {}
        if details.get("resumed") and not details["epochs"] and "restart" not in kinds:
            say("this experiment is already finished. Give it more epochs to go on, or start over with --fresh.")
        elif folder is None:
            say("the script ended without calling train_one_epoch, so nothing was guarded")
        else:
            say(ending := f"finished with {summary}")
            self._ending = ending
