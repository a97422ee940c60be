"""One rank of `safetrain run`: it runs the script with the guard applied, and reports how that ended."""

import contextlib
import faulthandler
import functools
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetrain import faults, flight, processes, terminal
from safetrain.backend import errors, network
from safetrain.backend.errors import Kind
from safetrain.commands import Invocation
from safetrain.errors import GaveUp, PeerLost, Preempted, UsageError
from safetrain.launch import machine, threads
from safetrain.launch import orders as mail
from safetrain.launch.arguments import Argument
from safetrain.launch.orders import Mailbox, Orders, Outcome
from safetrain.patching import Patches

STACK_SIGNAL = signal.SIGUSR2

_WRAPPED = "_safetrain_wrapped"
# Within a step these are skipped.
_OUTSIDE_A_STEP = {
    Kind.OUT_OF_MEMORY: "it ran out of memory outside a step",
    Kind.GPU_BUSY: "another process holds the GPU",
    Kind.GPU_CALL: "a CUDA call failed outside a step",
}


class _Resize(BaseException):
    """The script wants another number of ranks than was started."""


def stop_signals() -> list[int]:
    """Under nohup, SIGHUP is ignored and stays so."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hangup]


def main() -> None:
    mailbox = Mailbox(Path(os.environ.pop(mail.VARIABLE)))
    orders = Orders(**(mail.collect(mailbox.orders) or {}))
    local_rank = int(os.environ["LOCAL_RANK"])
    processes.die_with_parent(orders.launcher_pid)
    with contextlib.suppress(PermissionError):  # a newer elastic has done it
        os.setsid()
    os.dup2(os.open(mailbox.path(local_rank, "stderr"), os.O_WRONLY), 2)
    terminal.ignore_failed_writes()
    flight.start(mailbox.path(local_rank, "flight"))
    stacks = os.open(mailbox.path(local_rank, "stacks"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)
    os.environ.update(
        MASTER_ADDR=orders.store_host, MASTER_PORT=str(orders.store_port), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    worker = os.getpid()
    try:
        outcome = _run(orders, mailbox, local_rank)
    except BaseException as error:
        if os.getpid() != worker:
            raise  # in a child that the script forked
        outcome = _explain(error)
    mail.post(mailbox.path(local_rank, "outcome"), outcome)
    if outcome.ending != "finished":
        # No clean-up: a process group's destructor can wait for ever on a collective that will not come.
        logging.shutdown()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(1)


def _run(orders: Orders, mailbox: Mailbox, local_rank: int) -> Outcome:
    threads.make_repeats_harmless()
    with processes.importing():
        import torch

        from safetrain.backend import devices, placement
        from safetrain.epoch import context
        from safetrain.launch import pulse, script

    pulse.start(mailbox, local_rank)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    context.current = launch = context.Launch(
        settings=orders.settings,
        resume_from=Path(orders.resume_from) if orders.resume_from else None,
        trust=orders.trust,
        start_flags=orders.start_flags,
        rank=rank,
        launcher=orders.launcher,
        id=orders.launch_id,
        invocation=Invocation(**orders.invocation),
        scratch=mailbox.root / "scratch",
        announce=lambda folder, run: mail.post(
            mailbox.path(local_rank, "folder"),
            {"exp_dir": str(folder.exp_dir), "root": str(folder.root), "run": run, "rank": rank},
        ),
    )
    for number in stop_signals():
        signal.signal(number, lambda *_: setattr(launch, "stop_requested", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())  # the launcher started this process with them blocked
    os.chdir(orders.workdir)

    def spawn(fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs != world_size:
            raise _Resize(nprocs)
        fn(rank, *args)

    gpu = placement.LocalGpu(rank, local_rank) if rank != local_rank else None

    def attach(namespace: Any) -> None:
        _guard_functions(namespace, launch)
        if gpu is not None:
            gpu.attach(namespace)

    # Never undone: the script's atexit handlers and threads run until the process ends.
    patches = Patches()
    mail.post(mailbox.path(local_rank, "gpus"), {"count": devices.gpu_count()})
    if (warning := machine.check_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), orders.had_gpus)) and local_rank == 0:
        print(f"safetrain: {warning}", file=sys.stderr)
    if not devices.gpu_count():
        placement.use_cpu(patches)
        # Gloo takes the place of NCCL, and has to find the other machines too.
        interface = network.nccl_interface() if network.nccl_setting() else network.interface_towards(orders.store_host)
        if interface is not None:
            os.environ.setdefault(network.GLOO_INTERFACE, interface)
    if gpu is not None:
        gpu.install(patches)
    patches.set(torch.multiprocessing, "spawn", spawn)
    launch.saves.install(patches)
    forced = {"world_size": world_size} if orders.fixed_size else {}
    path = Path(orders.script)
    script.supply_arguments(patches, path, [Argument(*arg) for arg in orders.args], orders.extra, forced)
    try:
        script.run_script(path, attach)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise
    return Outcome("finished", details={"resumed": launch.resumed, "epochs": launch.epochs_trained})


def _guard_functions(namespace: Any, launch: Any) -> None:
    from safetrain.adapters.loop import EPOCH_FUNCTION, LOAD_FUNCTION, SCAN_FUNCTION, as_mapping
    from safetrain.config import Settings
    from safetrain.epoch import decorator, resume, scan

    def unless_resuming(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_unless_resuming(*args: Any, **kwargs: Any) -> Any:
            params = as_mapping(kwargs["params"] if "params" in kwargs else args[0])
            return load(*args, **kwargs) if resume.plan(launch, params).checkpoint is None else None

        return load_unless_resuming

    def settings() -> Settings:
        return decorator.settings_of(namespace[EPOCH_FUNCTION]) or Settings()

    namespace[EPOCH_FUNCTION] = decorator.guard(namespace[EPOCH_FUNCTION])
    wrappers = {LOAD_FUNCTION: unless_resuming, SCAN_FUNCTION: lambda function: scan.guard_scan(function, settings)}
    for name, wrap in wrappers.items():
        if callable(namespace.get(name)) and not hasattr(namespace[name], _WRAPPED):
            namespace[name] = wrap(namespace[name])
            setattr(namespace[name], _WRAPPED, True)


def _explain(error: BaseException) -> Outcome:
    if isinstance(error, _Resize):
        return Outcome("resize", details={"workers": error.args[0]})
    endings: dict[type, mail.Ending] = {
        UsageError: "usage",
        Preempted: "preempted",
        GaveUp: "gave_up",
        PeerLost: "peer",
    }
    for kind, ending in endings.items():
        if isinstance(error, kind):
            details = {"recorded": getattr(error, "recorded", False), "cause": getattr(error, "cause", None)}
            details["timed_out"] = errors.is_timeout(error)
            return Outcome(ending, str(error), details)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next  # the traceback starts where that of `python train.py` would
    text = "".join(traceback.format_exception(type(error), error, frames))
    found, message = errors.kind_of(error), faults.describe(error)
    if found in (Kind.PEER, Kind.NETWORK):
        waited = {"timed_out": errors.is_timeout(error)}
        # NCCL may report another rank's death as a failure of its own, so any other kind of ending comes first.
        return Outcome("peer", message, {"own": True, "traceback": text} if found is Kind.NETWORK else waited)
    if hint := faults.restart_hint(error, found) or _OUTSIDE_A_STEP.get(found):
        if found is Kind.DEAD_CONTEXT and (proof := faults.describe(errors.dead_context(error) or error)) != message:
            hint += f": {proof}"
        in_loader = found in (Kind.LOADER_WORKER, Kind.SHARED_MEMORY)  # which was busy with a later batch
        return Outcome("crash", f"{message} ({hint})", {"traceback": text, "innocent": in_loader})
    return Outcome("bug", message, {"traceback": text})
