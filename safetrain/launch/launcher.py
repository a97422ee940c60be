"""`safetrain run`: from a recipe to an exit code."""

import os
import signal
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from safetrain import processes
from safetrain.backend import driver, network
from safetrain.commands import Invocation
from safetrain.conventions.names import (
    EXP_DIR_FLAG,
    NUM_WORKERS_FLAG,
    START_BATCH_FLAG,
    START_EPOCH_FLAG,
    WORLD_SIZE_FLAG,
)
from safetrain.errors import Preempted, UsageError
from safetrain.launch import arguments, machine, signals, threads
from safetrain.launch import mailbox as mail
from safetrain.launch.cluster import Cluster
from safetrain.launch.control import RunControl
from safetrain.launch.mailbox import Mailbox, WorkerConfig
from safetrain.launch.recipe_file import Recipe
from safetrain.launch.supervisor import Supervisor
from safetrain.launch.terminal import say
from safetrain.patching import Lifetime, Patches
from safetrain.policy import spares
from safetrain.records import notify
from safetrain.records.folder import Folder

_LOADER_WORKERS = 2  # This is icefall's default for --num-workers.


@dataclass(frozen=True)
class Options:
    """What `safetrain run` was given besides the recipe."""

    invocation: Invocation
    resume_from: Path | None = None
    trust: bool = False
    cluster: Cluster = Cluster()
    fresh: bool = False
    worker: str = "safetrain.launch.worker"  # Each rank runs this module's `main`.


def launch(recipe: Recipe, options: Options) -> None:
    """Train to the end, or raise the `SafetrainError` that says why not. It must be called on the main thread."""
    if options.resume_from is not None:
        _check_resume_from(recipe, options.resume_from)
    workers = options.cluster.workers(_whole_number(recipe, WORLD_SIZE_FLAG))
    config = _worker_config(recipe, options)
    if options.fresh and (
        int(config.start_flags.get(START_EPOCH_FLAG, 0)) > 1 or START_BATCH_FLAG in config.start_flags
    ):
        raise UsageError("--fresh would move the file that --start-epoch or --start-batch goes on from. Drop one.")
    notify.check_urls(recipe.settings.notify.urls)
    _warn_of_job_setup(recipe, workers)
    with Patches(Lifetime.LAUNCHER) as patches:
        config.slots = patches.enter_context(machine.memory_slots())
        if not config.slots:
            say("this system has no anonymous files in memory, so a crash goes back to the last resume point on disk")
        control = RunControl(recipe, options.invocation, options.resume_from, fresh=options.fresh)
        patches.enter_context(control.starting())
        supervisor = Supervisor(recipe.settings.restart, config.slots, options.cluster.nnodes, control, patches)
        for number in signals.stop_signals():
            previous_handler = signal.signal(number, supervisor.on_signal)
            patches.callback(signal.signal, number, previous_handler)
        mailbox = Mailbox(Path(patches.enter_context(mail.temporary_folder())))
        with supervisor.announcing_the_end():
            try:
                _attempt_until_done(recipe, options, workers, mailbox, config, supervisor)
            except KeyboardInterrupt:
                control.was_interrupted = True
                raise Preempted("quit at once. The same command goes on from the last resume point.") from None
            supervisor.conclude()


def _check_resume_from(recipe: Recipe, path: Path) -> None:
    """Refuse a missing file, unless the run may have begun already.

    A requeued job no longer needs the file that it began from, and the user may have deleted it.
    """
    exp_dir = recipe.flag(EXP_DIR_FLAG)
    may_have_begun = not exp_dir or Folder(recipe.workdir / exp_dir).root.exists()
    if not path.is_file() and not may_have_begun:
        raise UsageError(f"--resume-from: {path} is not a file")


def _warn_of_job_setup(recipe: Recipe, workers: int) -> None:
    given = recipe.flag(NUM_WORKERS_FLAG) or ""
    loader_workers = int(given) if given.isdecimal() else _LOADER_WORKERS
    for warning in (machine.check_cores(workers, loader_workers), signals.check_slurm()):
        if warning:
            say(warning)


def _attempt_until_done(
    recipe: Recipe, options: Options, workers: int, mailbox: Mailbox, config: WorkerConfig, supervisor: Supervisor
) -> None:
    """Run the agent. If the script turns out to start another number of ranks, run it again with that number."""
    try:
        while True:
            _supervise(recipe, options, workers, mailbox, config, supervisor)
            result = supervisor.result
            if result.ending != "resize" or result.first is None:
                return
            workers = result.first.details["workers"]
            if config.fixed_size:
                raise UsageError(f"the script starts {workers} ranks, not the number given")
            config.fixed_size = True
    finally:
        supervisor.save_from_memory()


def _whole_number(recipe: Recipe, name: str) -> int | None:
    text = recipe.flag(name)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit()):
        where = arguments.location_of(recipe.args, name)
        raise UsageError(f"{where}--{name} is {text!r}, and must be a whole number")
    return int(text)


def _start_flags(recipe: Recipe) -> dict[str, str]:
    """Return the script's own flags that say where to start. `--start-batch 0` means the same as none."""
    flags = {}
    epoch = _whole_number(recipe, START_EPOCH_FLAG)
    if epoch is not None:
        flags[START_EPOCH_FLAG] = str(epoch)
    batch = _whole_number(recipe, START_BATCH_FLAG)
    if batch:
        flags[START_BATCH_FLAG] = str(batch)
    return flags


def _worker_config(recipe: Recipe, options: Options) -> WorkerConfig:
    return WorkerConfig(
        script=str(recipe.script),
        workdir=str(recipe.workdir),
        args=list(recipe.args),
        extra=recipe.extra,
        settings={**recipe.settings.chosen(), "notify": {}},  # Only the launcher notifies.
        resume_from=str(options.resume_from.absolute()) if options.resume_from else None,
        trust=options.trust,
        start_flags=_start_flags(recipe),
        invocation=asdict(options.invocation),
        launch_id=uuid.uuid4().hex,
        launcher_pid=os.getpid(),
        fixed_size=options.cluster.nproc_per_node is not None or options.cluster.nnodes > 1,
    )


def _supervise(
    recipe: Recipe, options: Options, workers: int, mailbox: Mailbox, config: WorkerConfig, supervisor: Supervisor
) -> None:
    spares.check(supervisor.spares, driver.visible(recipe.environment(), workers)[:workers])
    threads.load_standard_modules()
    with processes.importing():
        from safetrain.launch.agent import Agent

    environment = {**recipe.environment(), mail.VARIABLE: str(mailbox.root)}
    if workers > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    if options.cluster.on_loopback:
        environment.setdefault(network.GLOO_INTERFACE, network.LOOPBACK_INTERFACE)
        environment.setdefault(network.NCCL_INTERFACE, network.LOOPBACK_INTERFACE)
    with Patches(Lifetime.LAUNCHER) as patches:
        for name, value in environment.items():
            patches.put(os.environ, name, value)
        Agent(options.worker, options.cluster, workers, mailbox, config, supervisor).supervise()
