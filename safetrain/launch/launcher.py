"""`safetrain run`: from a recipe to an exit code."""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetrain import files, processes
from safetrain.backend import network
from safetrain.commands import Invocation
from safetrain.errors import GaveUp, Preempted, UsageError
from safetrain.launch import machine, threads
from safetrain.launch import mailbox as mail
from safetrain.launch.cluster import Cluster
from safetrain.launch.mailbox import Mailbox, WorkerConfig
from safetrain.launch.recipe_file import Recipe
from safetrain.launch.worker import stop_signals
from safetrain.patching import Lifetime, Patches
from safetrain.policy import crashes, restarts
from safetrain.policy.restarts import RankReport
from safetrain.records import events, locks
from safetrain.records.folder import Folder
from safetrain.text import printable

_LOADER_WORKERS = 2  # icefall's default


@dataclass(frozen=True)
class Options:
    invocation: Invocation
    resume_from: Path | None = None
    trust: bool = False
    cluster: Cluster = Cluster()


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"safetrain: {printable(message)}", file=sys.stderr, flush=True)


def launch(recipe: Recipe, options: Options) -> None:
    """Train to the end, or raise the `SafetrainError` that says why not. It must be called on the main thread."""
    # A requeued job no longer needs the file that it began from, and the user may have deleted it.
    may_go_on = Folder(recipe.workdir / (recipe.flag("exp-dir") or ".")).root.exists() or not recipe.flag("exp-dir")
    if options.resume_from is not None and not options.resume_from.is_file() and not may_go_on:
        raise UsageError(f"--resume-from: {options.resume_from} is not a file")
    workers = options.cluster.workers(_whole_number(recipe, "world-size"))
    config = _worker_config(recipe, options)
    loader_workers = recipe.flag("num-workers") or ""
    if warning := machine.check_cores(workers, int(loader_workers) if loader_workers.isdecimal() else _LOADER_WORKERS):
        say(warning)
    with Patches(Lifetime.LAUNCHER) as patches:
        supervisor = _Supervisor(recipe, patches)
        for number in stop_signals():
            patches.callback(signal.signal, number, signal.signal(number, supervisor.on_signal))
        mailbox = Mailbox(Path(patches.enter_context(tempfile.TemporaryDirectory(prefix="safetrain-"))))
        try:
            while True:
                _supervise(recipe, options.cluster, workers, mailbox, config, supervisor)
                result = supervisor.result
                if result.ending != "resize" or result.first is None:
                    break
                if config.fixed_size:
                    raise UsageError(f"the script starts {result.first.details['workers']} ranks, not the number given")
                workers, config.fixed_size = result.first.details["workers"], True
        except KeyboardInterrupt:
            raise Preempted("quit at once. The same command goes on from the last resume point.") from None
        supervisor.conclude()


def _whole_number(recipe: Recipe, name: str) -> int | None:
    text = recipe.flag(name)
    if text is not None and not (text.isascii() and text.isdigit()):
        where = next((arg.where for arg in recipe.args if arg.name == name), "")
        raise UsageError(f"{where}--{name} is {text!r}, and must be a whole number")
    return None if text is None else int(text)


def _worker_config(recipe: Recipe, options: Options) -> WorkerConfig:
    starts = {name: _whole_number(recipe, name) for name in ("start-epoch", "start-batch")}
    return WorkerConfig(
        script=str(recipe.script),
        workdir=str(recipe.workdir),
        args=list(recipe.args),
        extra=recipe.extra,
        settings=recipe.settings.chosen(),
        resume_from=str(options.resume_from.absolute()) if options.resume_from else None,
        trust=options.trust,
        start_flags={name: str(value) for name, value in starts.items() if value or (value == 0 and "epoch" in name)},
        invocation=asdict(options.invocation),
        launch_id=uuid.uuid4().hex,
        launcher_pid=os.getpid(),
        fixed_size=options.cluster.nproc_per_node is not None or options.cluster.nnodes > 1,
    )


def _supervise(
    recipe: Recipe, cluster: Cluster, workers: int, mailbox: Mailbox, config: WorkerConfig, supervisor: "_Supervisor"
) -> None:
    threads.load_standard_modules()
    with processes.importing():
        from safetrain.launch.agent import Agent

    environment = {**recipe.environment(), mail.VARIABLE: str(mailbox.root)}
    if workers > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    if cluster.on_loopback:
        environment.setdefault(network.GLOO_INTERFACE, network.LOOPBACK_INTERFACE)
        environment.setdefault(network.NCCL_INTERFACE, network.LOOPBACK_INTERFACE)
    with Patches(Lifetime.LAUNCHER) as patches:
        for name, value in environment.items():
            patches.put(os.environ, name, value)
        Agent(cluster, workers, mailbox, config, supervisor).supervise()


class _Supervisor:
    def __init__(self, recipe: Recipe, patches: Patches) -> None:
        self.stop_requested = False
        self.hang_timeout = recipe.settings.restart.hang_timeout
        self.result = restarts.AttemptResult("finished")
        self._restarts = restarts.Restarts(recipe.settings.restart)
        self._max_restarts = recipe.settings.restart.max_restarts
        self._patches = patches
        self._began = time.time()
        self._folder: Folder | None = None
        self._run: dict[str, Any] = {}  # what a crash is recorded with, so that only the same run takes it for its own
        self._attempted = False

    def on_signal(self, number: int, frame: Any) -> None:
        if not self._attempted or (self.stop_requested and number == signal.SIGINT):
            raise KeyboardInterrupt
        if not self.stop_requested:
            again = ". Press Ctrl-C again to quit at once" if number == signal.SIGINT else ""
            with contextlib.suppress(OSError):
                os.write(2, f"safetrain: {signal.Signals(number).name}: saving after this step{again}\n".encode())
        self.stop_requested = True

    def started(self) -> None:
        self._attempted = True

    def look(self, mailbox: Mailbox) -> None:
        """The workers name the experiment folder, since some scripts hard-code it."""
        if posted := mail.collect(mailbox.path(0, "folder")):
            self._run.update(posted["run"])
            if self._folder is None:
                self._folder = Folder(posted["exp_dir"], Path(posted["root"]))
                if posted["rank"] == 0:
                    self._patches.enter_context(locks.claim(self._folder, locks.LAUNCHER))

    def try_again(self, reports: list[RankReport], own_rank: int) -> bool:
        self.result = result = restarts.judge(reports, self.hang_timeout)
        first = result.first
        assert first is not None
        speaks, own = own_rank == 0, reports[own_rank]
        if result.ending == own.ending and own.ending in ("gave_up", "usage"):
            result.message = own.message if own_rank else result.message  # its commands have this machine's options
        if result.ending in ("crash", "hang"):
            refusal = self._restarts.refusal(reports)
            if speaks and (path := self._keep_stacks(reports, first)):
                result.message += f"\n  stacks and tracebacks are in {path}"
                result.fields["incident"] = str(path)
            result.message += "".join(f"\n  {finding}" for finding in self._findings(result))
            if refusal is None:
                say(f"{result.message}\n  restarting all ranks ({self._restarts.used} of {self._max_restarts})")
                self._record("restart", result, speaks)
                return True
            result.message = f"gave up, because {refusal}. Last, {result.message}"
        if result.ending in ("crash", "hang", "bug") or (result.ending == "gave_up" and not first.details["recorded"]):
            self._record("stop", result, speaks)
        return False

    def _findings(self, result: restarts.AttemptResult) -> list[str]:
        earlier = crashes.crashes(events.read(self._folder)) if self._folder else []
        return crashes.findings([*earlier, {"kind": "restart", **result.fields}])

    def _record(self, kind: str, result: restarts.AttemptResult, speaks: bool) -> None:
        if speaks and self._folder is not None and result.first is not None:
            epoch, step = result.first.batch_info.get("epoch"), result.first.batch_info.get("step")
            fields = {**result.fields, "message": result.message, **self._run}
            events.record(self._folder, kind, epoch=epoch, step=step, **fields)

    def _keep_stacks(self, reports: list[RankReport], first: RankReport) -> Path | None:
        texts = {each.rank: each.stacks + each.details.get("traceback", "") for each in reports}
        if self._folder is None or not any(texts.values()):
            return None
        path = files.unused_name(self._folder.root / "crashes" / f"step-{first.batch_info.get('step', 0)}.txt")
        with contextlib.suppress(OSError):
            files.append(path, "".join(f"==== rank {rank}\n{text}\n" for rank, text in texts.items() if text))
            return path
        return None

    def conclude(self) -> None:
        result, folder = self.result, self._folder
        if result.ending == "usage":
            raise UsageError(result.message)
        kinds = (
            [event["kind"] for event in events.read(folder) if event.get("time", 0) >= self._began] if folder else []
        )
        summary = events.summarize(kinds)
        if folder is not None and kinds and folder.root.parent == folder.exp_dir:
            summary += f". More: safetrain report {shlex.quote(str(folder.exp_dir))}"
        if result.ending == "preempted":
            raise Preempted(
                result.message or "stopped by a signal. The same command goes on from the last resume point."
            )
        if result.ending != "finished":
            raise GaveUp(f"{result.message}\nsafetrain: stopped after {summary}")
        details = result.first.details if result.first else {}
        if details.get("resumed") and not details["epochs"] and "restart" not in kinds:
            say("this experiment is already finished. Raise --num-epochs to go on.")
        elif folder is None:
            say("the script ended without calling train_one_epoch, so nothing was guarded")
        else:
            say(f"finished with {summary}")
