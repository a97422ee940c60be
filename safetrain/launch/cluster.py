"""Which machines take part in a run, and how they find each other. The names are torchrun's."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from safetrain.backend import network
from safetrain.errors import UsageError

if TYPE_CHECKING:
    from safetrain.backend.elastic import RendezvousHandler

MAX_WORKERS = 256
_LOOPBACK_NAMES = ("localhost", "127.", "[::1]")


@dataclass(frozen=True)
class Cluster:
    nnodes: int = 1
    nproc_per_node: int | None = None
    node_rank: int | None = None
    rdzv_endpoint: str | None = None
    rdzv_backend: str | None = None
    rdzv_id: str = "safetrain"
    local_addr: str | None = None

    def __post_init__(self) -> None:
        if self.nnodes == 1:
            return
        if not self.rdzv_endpoint:
            raise UsageError("--nnodes needs --rdzv-endpoint HOST:PORT, the same on every machine")
        if self._backend == "static" and (self.node_rank is None or self.node_rank >= self.nnodes):
            raise UsageError(f"the static rendezvous needs a --node-rank from 0 to {self.nnodes - 1} on each machine")

    def options(self) -> list[str]:
        """Return the options that differ from their defaults, as words of a command line."""
        words = []
        for option in fields(self):
            value = getattr(self, option.name)
            if value != option.default:
                words += [f"--{option.name.replace('_', '-')}", str(value)]
        return words

    @property
    def _backend(self) -> str:
        return self.rdzv_backend or ("c10d" if self.node_rank is None else "static")

    @property
    def on_loopback(self) -> bool:
        return self.nnodes == 1 or str(self.rdzv_endpoint).startswith(_LOOPBACK_NAMES)

    @property
    def _host(self) -> str:
        endpoint = str(self.rdzv_endpoint)
        host, _, _ = endpoint.rpartition(":")
        return host.strip("[]") or endpoint

    @property
    def address(self) -> str | None:
        """Where the others can reach this machine. Elastic would give them its name, which may not resolve."""
        if self.on_loopback:
            return "127.0.0.1"
        if self.local_addr:
            return self.local_addr
        if network.is_this_machine(self._host):
            return self._host
        return network.address_towards(self._host)

    def workers(self, world_size: int | None) -> int:
        """Return the number of ranks on this machine. The script's `--world-size` counts those of all machines."""
        if self.nproc_per_node:
            workers = self.nproc_per_node
        elif world_size is None:
            workers = 1
        else:
            workers = world_size // self.nnodes
        if world_size is not None and workers * self.nnodes != world_size:
            each = f"--nproc-per-node {workers}" if self.nproc_per_node else "an equal number of ranks"
            raise UsageError(
                f"--world-size {world_size} counts all ranks, so it must be --nnodes {self.nnodes} times {each}"
            )
        if not 1 <= workers <= MAX_WORKERS:
            raise UsageError(f"--world-size gives {workers} ranks on this machine, and must give 1 to {MAX_WORKERS}")
        return workers

    def rendezvous(self) -> "RendezvousHandler":
        from safetrain.backend import elastic

        if self.nnodes == 1:
            return elastic.lone_rendezvous()
        try:
            return elastic.rendezvous(
                self._backend,
                str(self.rdzv_endpoint),
                self.rdzv_id,
                nodes=self.nnodes,
                node_rank=self.node_rank,
                address=self.address,
                hosts=network.is_this_machine(self._host),
            )
        except Exception as error:
            raise UsageError(f"no rendezvous at {self.rdzv_endpoint}: {error}") from None
