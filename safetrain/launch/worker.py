"""One rank of `safetrain run`: it runs the script with the guard applied, and reports how that ended."""

import contextlib
import faulthandler
import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetrain import processes
from safetrain.backend import classify, errors, network
from safetrain.backend.errors import Kind
from safetrain.commands import Invocation
from safetrain.conventions import names
from safetrain.errors import BadSetUp, Exhausted, GaveUp, HoldsARun, PeerLost, Preempted, SafetrainError, UsageError
from safetrain.launch import machine, signals, terminal, threads
from safetrain.launch import mailbox as mail
from safetrain.launch.arguments import Argument
from safetrain.launch.mailbox import Mailbox, WorkerConfig, WorkerExit
from safetrain.patching import Lifetime, Patches
from safetrain.policy.restarts import Ending
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.resources import Reserve

# What needs torch is imported in the functions, once the worker can report an error in doing so.
if TYPE_CHECKING:
    from safetrain.launch.script import Namespace
    from safetrain.run.launched import Launch

_WRAPPED = "_safetrain_wrapped"
_ENDINGS: dict[type, Ending] = {UsageError: "usage", Preempted: "preempted", GaveUp: "gave_up", PeerLost: "peer"}
# Within a step, errors of these kinds lead to a skip. Outside one they lead to a restart.
_OUTSIDE_A_STEP = {
    Kind.OUT_OF_MEMORY: "it ran out of memory outside a step",
    Kind.EXHAUSTED: "it ran out of open files, threads or processes; see ulimit -n and -u",
    Kind.GPU_BUSY: "another process holds the GPU",
    Kind.GPU_CALL: "a CUDA call failed outside a step",
}


class _Resize(BaseException):
    """The script wants another number of ranks than was started."""


class Guarding:
    """How a worker treats the script. `safetrain verify` has other ways."""

    def __init__(self, patches: Patches, launch: "Launch") -> None:
        self.patches = patches
        self.launch = launch

    def install(self) -> None:
        """It is called before the script's first line."""
        self.launch.saves.install(self.patches)
        self.launch.loads.install(self.patches)

    def attach(self, namespace: "Namespace") -> None:
        """It is called before each line that might call the loop, which is in `namespace`."""
        guard_functions(self.patches, namespace, self.launch)


Treatment = Callable[[Patches, "Launch"], Guarding]


def main(treatment: Treatment = Guarding) -> None:
    """Be the worker whose mailbox and rank the environment names."""
    mailbox = Mailbox(Path(os.environ.pop(mail.VARIABLE)))
    config = WorkerConfig(**(mail.collect(mailbox.config) or {}))
    local_rank = int(os.environ["LOCAL_RANK"])
    processes.die_with_parent(config.launcher_pid)
    with contextlib.suppress(PermissionError):  # A newer elastic has done it already.
        os.setsid()
    os.dup2(os.open(mailbox.path(local_rank, "stderr"), os.O_WRONLY), 2)
    terminal.ignore_failed_writes()
    heartbeat = Heartbeat(mailbox.path(local_rank, "heartbeat"))
    stacks = os.open(mailbox.path(local_rank, "stacks"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(signals.STACK_SIGNAL, stacks)
    mail.reserve(mailbox.path(local_rank, "outcome"))
    os.environ.update(
        MASTER_ADDR=config.store_host, MASTER_PORT=str(config.store_port), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    worker_pid = os.getpid()
    reserve = Reserve()
    try:
        outcome = _run(config, mailbox, local_rank, heartbeat, reserve, treatment)
    except BaseException as error:
        reserve.release()
        if os.getpid() != worker_pid:
            raise  # This is a child that the script has forked.
        outcome = _explain(error)
    reserve.release()
    with contextlib.suppress(OSError):  # The launcher then has only the exit code to go by.
        mail.post(mailbox.path(local_rank, "outcome"), outcome)
    if outcome.ending != "finished":
        # Python's clean-up is left out, since a process group's destructor can wait for ever on a collective.
        logging.shutdown()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(1)


def _run(
    config: WorkerConfig,
    mailbox: Mailbox,
    local_rank: int,
    heartbeat: Heartbeat,
    reserve: Reserve,
    treatment: Treatment,
) -> WorkerExit:
    """Run the script to its end, or raise the error that it ends with."""
    threads.make_repeats_harmless()
    with processes.importing():
        import torch

        from safetrain.backend import placement
        from safetrain.launch import pulse, script, script_errors
        from safetrain.run import launched

    pulse.start(mailbox, local_rank, heartbeat)
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    launch = _make_launch(config, mailbox, rank, local_rank, heartbeat, reserve)
    launched.serve(launch)
    signals.handle_in_this_process(lambda: setattr(launch, "stop_requested", True))
    os.chdir(config.workdir)

    # These patches are never undone, since the script's atexit handlers and threads run until the process ends.
    patches = Patches(Lifetime.SCRIPT)
    _check_devices(config, mailbox, local_rank, patches)
    gpu = None
    if rank != local_rank:
        gpu = placement.LocalGpu(rank, local_rank)
        gpu.install(patches)

    def spawn(fn: Callable[..., object], args: tuple[object, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs != world_size:
            raise _Resize(nprocs)
        fn(rank, *args)

    patches.set(torch.multiprocessing, "spawn", spawn)
    guarding = treatment(patches, launch)
    guarding.install()

    def attach(namespace: "Namespace") -> None:
        guarding.attach(namespace)
        if gpu is not None:
            gpu.attach(patches, namespace)

    path = Path(config.script)
    arguments = [Argument(*arg) for arg in config.args]
    forced = {names.WORLD_SIZE: world_size} if config.fixed_size else {}
    launch.start.parsed_flags = script.supply_arguments(patches, path, arguments, config.extra, forced)
    try:
        with launch.locks:
            script.run_script(path, attach)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise
    except SafetrainError:
        raise
    except Exception as error:
        if words := script_errors.explain(error, path, launch.start.parsed_flags, launch.loads):
            raise BadSetUp(f"gave up: {words}\n  {classify.describe(error)}") from None
        raise
    return WorkerExit("finished", details={"resumed": launch.has_resumed, "epochs": launch.epochs_trained})


def _make_launch(
    config: WorkerConfig, mailbox: Mailbox, rank: int, local_rank: int, heartbeat: Heartbeat, reserve: Reserve
) -> "Launch":
    from safetrain.checkpoint.planning import Start
    from safetrain.run.launched import Launch

    def announce(folder: Folder, run: dict[str, Any]) -> None:
        message = {"exp_dir": str(folder.exp_dir), "root": str(folder.root), "run": run, "rank": rank}
        mail.post(mailbox.path(local_rank, "folder"), message)

    def tell(facts: dict[str, Any]) -> None:
        mail.post(mailbox.path(local_rank, "progress"), facts)

    start = Start(
        id=config.launch_id,
        invocation=Invocation(**config.invocation),
        resume_from=Path(config.resume_from) if config.resume_from else None,
        trust=config.trust,
        start_flags=config.start_flags,
        slots=config.slots,
    )
    return Launch(
        start,
        settings=config.settings,
        rank=rank,
        scratch=mailbox.root / "scratch",
        heartbeat=heartbeat,
        reserve=reserve,
        announce=announce,
        tell=tell,
        fresh=config.fresh,
    )


def _check_devices(config: WorkerConfig, mailbox: Mailbox, local_rank: int, patches: Patches) -> None:
    """Tell the launcher how many GPUs there are. If there is none, let the script run on the CPU."""
    from safetrain.backend import devices, placement

    mail.post(mailbox.path(local_rank, "gpus"), {"count": devices.gpu_count()})
    warning = machine.check_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), config.had_gpus)
    if warning and local_rank == 0:
        print(f"safetrain: {warning}", file=sys.stderr)
    if not devices.gpu_count():
        placement.use_cpu(patches)
        # Gloo takes the place of NCCL, and has to find the other machines too.
        interface = network.nccl_interface() if network.nccl_setting() else network.interface_towards(config.store_host)
        if interface is not None:
            os.environ.setdefault(network.GLOO_INTERFACE, interface)


def guard_functions(patches: Patches, namespace: "Namespace", launch: "Launch") -> None:
    """Guard the script's loop and its OOM scan, and keep it from loading a checkpoint when the run resumes.

    It can be called again for the same globals, and then wraps only what has been defined since.
    """
    from safetrain.adapt import decorator, scan
    from safetrain.adapt.roles import as_mapping

    def unless_resuming(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_unless_resuming(*args: Any, **kwargs: Any) -> Any:
            params = as_mapping(kwargs[names.PARAMS] if names.PARAMS in kwargs else args[0])
            return load(*args, **kwargs) if launch.plan(params).point is None else None

        return load_unless_resuming

    def own_guard() -> decorator.Guard:
        guard = decorator.Guard.of(namespace[names.EPOCH_FUNCTION])
        assert guard is not None
        return guard

    loop = namespace[names.EPOCH_FUNCTION]
    if decorator.Guard.of(loop) is None:
        patches.put(namespace, names.EPOCH_FUNCTION, decorator.guard(loop))
    for value in list(namespace.values()):
        if guard := decorator.Guard.of(value):
            guard.host = launch.adopt(guard.start)
    wrappers: dict[str, Callable[[Any], Any]] = {
        names.LOAD_FUNCTION: unless_resuming,
        names.SCAN_FUNCTION: functools.partial(scan.guard_scan, guard=own_guard),
    }
    for name, wrap in wrappers.items():
        if callable(namespace.get(name)) and not hasattr(namespace[name], _WRAPPED):
            patches.put(namespace, name, wrap(namespace[name]))
            setattr(namespace[name], _WRAPPED, True)


def _explain(error: BaseException) -> WorkerExit:
    """Return what the launcher is told of the error that has ended the script."""
    if isinstance(error, _Resize):
        return WorkerExit("resize", details={"workers": error.args[0]})
    if isinstance(error, HoldsARun):
        return WorkerExit("fresh", details={"exp_dir": error.args[0], "inputs": error.args[1]})
    if isinstance(error, Exhausted):
        return WorkerExit("exhausted", str(error), error.details)
    for kind, ending in _ENDINGS.items():
        if isinstance(error, kind):
            details = {
                "recorded": getattr(error, "recorded", False),
                "cause": getattr(error, "cause", None),
                "timed_out": errors.is_timeout(error),
            }
            return WorkerExit(ending, str(error), details)
    return _explain_foreign(error)


def _explain_foreign(error: BaseException) -> WorkerExit:
    """Tell, for an error that is not safetrain's own, a lost peer from a crash and from a bug in the script."""
    text = _script_traceback(error)
    kind = errors.kind_of(error)
    message = classify.describe(error)
    if kind is Kind.PEER:
        return WorkerExit("peer", message, {"timed_out": errors.is_timeout(error)})
    if kind is Kind.NETWORK:
        # NCCL may report another rank's death as a failure of its own, so any other kind of ending comes first.
        return WorkerExit("peer", message, {"own": True, "traceback": text})
    hint = classify.restart_hint(error, kind) or _OUTSIDE_A_STEP.get(kind)
    if not hint:
        return WorkerExit("bug", message, {"traceback": text})
    hardware = False
    if kind is Kind.DEAD_CONTEXT:
        hardware = errors.is_hardware_error(error)
        proof = classify.describe(errors.dead_context(error) or error)
        if proof != message:
            hint += f": {proof}"
    # The batch in flight is not to blame for these. A loader worker, for one, was busy with a later batch.
    innocent = kind in (Kind.LOADER_WORKER, Kind.SHARED_MEMORY, Kind.EXHAUSTED) or hardware
    return WorkerExit("crash", f"{message} ({hint})", {"traceback": text, "innocent": innocent, "hardware": hardware})


def _script_traceback(error: BaseException) -> str:
    """Return the traceback from where that of `python train.py` would start."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
