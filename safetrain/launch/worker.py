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
from safetrain.errors import BadSetUp, Exhausted, GaveUp, HoldsARun, PeerLost, Preempted, SafetrainError, UsageError
from safetrain.launch import machine, signals, terminal, threads
from safetrain.launch import mailbox as mail
from safetrain.launch.arguments import Argument
from safetrain.launch.mailbox import Mailbox, WorkerConfig, WorkerExit
from safetrain.patching import Lifetime, Patches
from safetrain.policy.restarts import Ending
from safetrain.records.heartbeat import Heartbeat
from safetrain.resources import Reserve

if TYPE_CHECKING:
    from safetrain.run.launched import Launch

_WRAPPED = "_safetrain_wrapped"
# Within a step these are skipped.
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
        """Before the script's first line."""
        self.launch.saves.install(self.patches)
        self.launch.loads.install(self.patches)

    def attach(self, namespace: Any) -> None:
        """Before each line that might call the loop, which is in `namespace`."""
        guard_functions(self.patches, namespace, self.launch)


Treatment = Callable[[Patches, "Launch"], Guarding]


def main(treatment: Treatment = Guarding) -> None:
    mailbox = Mailbox(Path(os.environ.pop(mail.VARIABLE)))
    config = WorkerConfig(**(mail.collect(mailbox.config) or {}))
    local_rank = int(os.environ["LOCAL_RANK"])
    processes.die_with_parent(config.launcher_pid)
    with contextlib.suppress(PermissionError):  # a newer elastic has done it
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
    worker, reserve = os.getpid(), Reserve()
    try:
        outcome = _run(config, mailbox, local_rank, heartbeat, reserve, treatment)
    except BaseException as error:
        reserve.release()
        if os.getpid() != worker:
            raise  # in a child that the script forked
        outcome = _explain(error)
    reserve.release()
    with contextlib.suppress(OSError):  # the exit code then has to do
        mail.post(mailbox.path(local_rank, "outcome"), outcome)
    if outcome.ending != "finished":
        # No clean-up: a process group's destructor can wait for ever on a collective that will not come.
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
    threads.make_repeats_harmless()
    with processes.importing():
        import torch

        from safetrain.backend import devices, placement
        from safetrain.launch import pulse, script, script_errors
        from safetrain.run import launched

    pulse.start(mailbox, local_rank, heartbeat)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    launch = launched.Launch(
        settings=config.settings,
        resume_from=Path(config.resume_from) if config.resume_from else None,
        trust=config.trust,
        start_flags=config.start_flags,
        slots=config.slots,
        fresh=config.fresh,
        tell=lambda facts: mail.post(mailbox.path(local_rank, "progress"), facts),
        rank=rank,
        heartbeat=heartbeat,
        reserve=reserve,
        id=config.launch_id,
        invocation=Invocation(**config.invocation),
        scratch=mailbox.root / "scratch",
        announce=lambda folder, run: mail.post(
            mailbox.path(local_rank, "folder"),
            {"exp_dir": str(folder.exp_dir), "root": str(folder.root), "run": run, "rank": rank},
        ),
    )
    launched.serve(launch)
    signals.handle_in_this_process(lambda: setattr(launch, "stop_requested", True))
    os.chdir(config.workdir)

    def spawn(fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs != world_size:
            raise _Resize(nprocs)
        fn(rank, *args)

    gpu = placement.LocalGpu(rank, local_rank) if rank != local_rank else None

    def attach(namespace: Any) -> None:
        guarding.attach(namespace)
        if gpu is not None:
            gpu.attach(patches, namespace)

    # Never undone: the script's atexit handlers and threads run until the process ends.
    patches = Patches(Lifetime.SCRIPT)
    mail.post(mailbox.path(local_rank, "gpus"), {"count": devices.gpu_count()})
    if (warning := machine.check_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), config.had_gpus)) and local_rank == 0:
        print(f"safetrain: {warning}", file=sys.stderr)
    if not devices.gpu_count():
        placement.use_cpu(patches)
        # Gloo takes the place of NCCL, and has to find the other machines too.
        interface = network.nccl_interface() if network.nccl_setting() else network.interface_towards(config.store_host)
        if interface is not None:
            os.environ.setdefault(network.GLOO_INTERFACE, interface)
    if gpu is not None:
        gpu.install(patches)
    patches.set(torch.multiprocessing, "spawn", spawn)
    guarding = treatment(patches, launch)
    guarding.install()
    forced = {"world_size": world_size} if config.fixed_size else {}
    path = Path(config.script)
    launch.parsed_flags = script.supply_arguments(
        patches, path, [Argument(*arg) for arg in config.args], config.extra, forced
    )
    try:
        with launch.locks:
            script.run_script(path, attach)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise
    except Exception as error:
        if isinstance(error, SafetrainError):
            raise
        if words := script_errors.explain(error, path, launch.parsed_flags, launch.loads):
            raise BadSetUp(f"gave up: {words}\n  {classify.describe(error)}") from None
        raise
    return WorkerExit("finished", details={"resumed": launch.resumed, "epochs": launch.epochs_trained})


def guard_functions(patches: Patches, namespace: Any, launch: Any) -> None:
    from safetrain.adapt import decorator, scan
    from safetrain.adapt.roles import as_mapping
    from safetrain.recipe.names import EPOCH_FUNCTION, LOAD_FUNCTION, SCAN_FUNCTION

    def unless_resuming(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_unless_resuming(*args: Any, **kwargs: Any) -> Any:
            params = as_mapping(kwargs["params"] if "params" in kwargs else args[0])
            return load(*args, **kwargs) if launch.plan(params).point is None else None

        return load_unless_resuming

    def own_guard() -> Any:
        return decorator.Guard.of(namespace[EPOCH_FUNCTION])

    if own_guard() is None:
        patches.put(namespace, EPOCH_FUNCTION, decorator.guard(namespace[EPOCH_FUNCTION]))
    for guard in filter(None, map(decorator.Guard.of, list(namespace.values()))):
        guard.launch = launch
        launch.adopt(guard.own_settings, guard.start)
    wrappers = {LOAD_FUNCTION: unless_resuming, SCAN_FUNCTION: lambda function: scan.guard_scan(function, own_guard)}
    for name, wrap in wrappers.items():
        if callable(namespace.get(name)) and not hasattr(namespace[name], _WRAPPED):
            patches.put(namespace, name, wrap(namespace[name]))
            setattr(namespace[name], _WRAPPED, True)


def _explain(error: BaseException) -> WorkerExit:
    if isinstance(error, _Resize):
        return WorkerExit("resize", details={"workers": error.args[0]})
    if isinstance(error, HoldsARun):
        return WorkerExit("fresh", details={"exp_dir": error.args[0], "inputs": error.args[1]})
    if isinstance(error, Exhausted):
        return WorkerExit("exhausted", str(error), error.details)
    endings: dict[type, Ending] = {
        UsageError: "usage",
        Preempted: "preempted",
        GaveUp: "gave_up",
        PeerLost: "peer",
    }
    for kind, ending in endings.items():
        if isinstance(error, kind):
            details = {"recorded": getattr(error, "recorded", False), "cause": getattr(error, "cause", None)}
            details["timed_out"] = errors.is_timeout(error)
            return WorkerExit(ending, str(error), details)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next  # the traceback starts where that of `python train.py` would
    text = "".join(traceback.format_exception(type(error), error, frames))
    found, message = errors.kind_of(error), classify.describe(error)
    if found in (Kind.PEER, Kind.NETWORK):
        waited = {"timed_out": errors.is_timeout(error)}
        # NCCL may report another rank's death as a failure of its own, so any other kind of ending comes first.
        return WorkerExit("peer", message, {"own": True, "traceback": text} if found is Kind.NETWORK else waited)
    if hint := classify.restart_hint(error, found) or _OUTSIDE_A_STEP.get(found):
        if found is Kind.DEAD_CONTEXT and (proof := classify.describe(errors.dead_context(error) or error)) != message:
            hint += f": {proof}"
        hardware = found is Kind.DEAD_CONTEXT and errors.is_hardware_error(error)
        # A loader worker was busy with a later batch.
        innocent = found in (Kind.LOADER_WORKER, Kind.SHARED_MEMORY, Kind.EXHAUSTED) or hardware
        return WorkerExit(
            "crash", f"{message} ({hint})", {"traceback": text, "innocent": innocent, "hardware": hardware}
        )
    return WorkerExit("bug", message, {"traceback": text})
