"""torch.distributed.elastic's private and version-dependent side."""

import contextlib
import datetime
import inspect
import logging
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore
from torch.distributed.elastic import multiprocessing
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousParameters,
    registry,
)

from safetrain.backend.internals import TORCH
from safetrain.errors import UsageError
from safetrain.patching import Lifetime, Patches, do_nothing

LOOPBACK = "127.0.0.1"
_HOOKS = ("_rendezvous", "_start_workers", "_shutdown")


class LocalAgent(LocalElasticAgent):
    """Elastic's agent, which meets the other machines, assigns ranks and starts the workers.

    A subclass watches the workers.
    """

    def __init__(
        self, arguments: tuple[str, ...], workers: int, handler: RendezvousHandler, address: str | None, log_dir: Path
    ) -> None:
        if missing := [name for name in _HOOKS if not hasattr(LocalElasticAgent, name)]:
            raise UsageError(
                f"torch {torch.__version__} has no LocalElasticAgent.{missing[0]}, which `safetrain run` needs. "
                "Upgrade safetrain, or use the decorator."
            )
        logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
        options: dict[str, Any] = {"log_dir": str(log_dir)}
        if "logs_specs" in inspect.signature(LocalElasticAgent).parameters:
            options = {"logs_specs": multiprocessing.DefaultLogsSpecs(**options)}
        spec = WorkerSpec("safetrain", workers, handler, entrypoint=sys.executable, args=arguments, local_addr=address)
        super().__init__(spec, **options)
        self.group: Any = self._worker_group

    def meet(self) -> None:
        """Meet the other machines. Call it only once, since an exact resume needs their ranks to stay the same."""
        self._rendezvous(self.group)

    def master_address(self) -> str:
        """Return the address of the machine that has rank 0."""
        return getattr(self.group, "master_addr", None) or self._get_master_addr_port(self.group.store)[0]  # type: ignore[attr-defined]

    def start_workers(self) -> list[subprocess.Popen[bytes]]:
        """Start the workers, and return their processes in the order of their local ranks.

        The caller polls them itself, since polling through elastic would send SIGTERM to a failed one's peers.
        """
        with Patches(Lifetime.CALL) as patches:
            patches.set(signal, "signal", do_nothing)  # elastic's handlers would raise in place of ours
            self._start_workers(self.group)
        handlers = self._pcontext.subprocess_handlers  # type: ignore[union-attr]
        return [handlers[local_rank].proc for local_rank in sorted(handlers)]

    def clean_up(self) -> None:
        self._shutdown()


def open_store(*, loopback: bool) -> TCPStore:
    """Open a store on a port that the kernel chooses. Without `loopback`, it listens on every interface."""
    timeout = datetime.timedelta(minutes=30)
    if not loopback:
        return TCPStore(LOOPBACK, 0, None, True, timeout, wait_for_workers=False)
    listener = socket.socket()
    listener.bind((LOOPBACK, 0))
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    if (2, 4) <= TORCH < (2, 10):
        options["use_libuv"] = False  # their default server may refuse a socket that it is given
    return TCPStore(LOOPBACK, port, None, True, timeout, **options)


def lone_rendezvous() -> RendezvousHandler:
    """Return the rendezvous of a run on one machine, which listens only on loopback."""
    store = open_store(loopback=True)
    handler: Any = rendezvous("static", f"{LOOPBACK}:{store.port}", "safetrain", nodes=1, node_rank=0, address=LOOPBACK)
    handler._store = store
    return handler


def rendezvous(
    backend: str,
    endpoint: str,
    run_id: str,
    *,
    nodes: int,
    node_rank: int | None,
    address: str | None,
    hosts: bool = False,
) -> RendezvousHandler:
    """Return the rendezvous at which `nodes` machines meet.

    `hosts` says that the endpoint is on this machine. Elastic sees that by itself only if the endpoint is what the
    host's name resolves to.
    """

    def meet(**extra: Any) -> RendezvousHandler:
        parameters = RendezvousParameters(backend, endpoint, run_id, nodes, nodes, local_addr=address, **extra)
        return registry.get_rendezvous_handler(parameters)

    if backend == "static":
        return meet(rank=node_rank)
    if hosts:
        with contextlib.suppress(RendezvousConnectionError):  # another launcher on this machine may have come first
            return meet(is_host=True)
    return meet()
