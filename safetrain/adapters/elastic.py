"""torch.distributed.elastic's private and version-dependent side."""

import contextlib
import datetime
import inspect
import socket
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore
from torch.distributed.elastic import multiprocessing
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousParameters,
    registry,
)

from safetrain.errors import UsageError

LOOPBACK = "127.0.0.1"
_HOOKS = ("_rendezvous", "_start_workers", "_initialize_workers", "_restart_workers", "_shutdown")


def agent_options(log_dir: Path) -> dict[str, Any]:
    missing = [name for name in _HOOKS if not hasattr(LocalElasticAgent, name)]
    if missing:
        raise UsageError(
            f"torch {torch.__version__} has no LocalElasticAgent.{missing[0]}, which `safetrain run` needs. "
            "Upgrade safetrain, or use the decorator."
        )
    if "logs_specs" in inspect.signature(LocalElasticAgent).parameters:
        return {"logs_specs": multiprocessing.DefaultLogsSpecs(log_dir=str(log_dir))}
    return {"log_dir": str(log_dir)}


def processes_of(agent: Any) -> list[subprocess.Popen[bytes]]:
    """The workers, by local rank. Polling them through the agent would send SIGTERM to a failed one's peers."""
    handlers = agent._pcontext.subprocess_handlers if agent._pcontext else {}
    return [handlers[local_rank].proc for local_rank in sorted(handlers)]


def master_address(agent: Any) -> str:
    """The address of the machine that has rank 0."""
    group = agent._worker_group
    return getattr(group, "master_addr", None) or agent._get_master_addr_port(group.store)[0]


def open_store(*, loopback: bool) -> TCPStore:
    """A store on a port that the kernel chose. Left to itself, a TCPStore listens on every interface."""
    timeout = datetime.timedelta(minutes=30)
    if not loopback:
        return TCPStore(LOOPBACK, 0, None, True, timeout, wait_for_workers=False)
    listener = socket.socket()
    listener.bind((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(LOOPBACK, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def lone_rendezvous() -> RendezvousHandler:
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
    """`hosts` says that the endpoint is on this machine. Elastic sees that only if it is what the host's name gives."""

    def meet(**extra: Any) -> RendezvousHandler:
        parameters = RendezvousParameters(backend, endpoint, run_id, nodes, nodes, local_addr=address, **extra)
        return registry.get_rendezvous_handler(parameters)

    if backend == "static":
        return meet(rank=node_rank)
    if hosts:
        with contextlib.suppress(RendezvousConnectionError):  # another launcher on this machine may have come first
            return meet(is_host=True)
    return meet()
