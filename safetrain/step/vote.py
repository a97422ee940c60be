"""How ranks agree. Votes travel over a Gloo group of their own, so they cost no GPU sync and cannot cross DDP's."""

import contextlib
import datetime
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from safetrain import faults, flight
from safetrain.backend import errors, groups
from safetrain.backend.errors import Kind
from safetrain.errors import PeerLost

T = TypeVar("T")


class Ballot(NamedTuple):
    """One rank's vote, or the sum of all. Every vote has this shape, so ranks at different points still meet."""

    faults: float = 0
    fatal: float = 0
    bad_gradients: float = 0  # which, after DDP's reduction, says nothing of their source
    dropped: float = 0  # the loop went past its batch
    left_loop: float = 0  # an exception took this rank out of the loop
    diverged: float = 0  # the recipe itself raised one of its errors for divergence
    passed: float = 0  # the batch held only quarantined cuts
    ended: float = 0
    overshot: float = 0  # the data ended before the position that the run resumed at
    closed: float = 0
    news: float = 0
    save: float = 0
    stop: float = 0
    loss: float = 0
    frames: float = 0
    scale: float = 0

    @property
    def bad(self) -> bool:
        return bool(self.faults or self.bad_gradients or self.dropped or self.closed)


class Voters:
    """All ranks. Every rank must make the same calls in the same order, starting with this constructor."""

    def __init__(self, *, alone: bool = False) -> None:
        together = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if together else 0
        self.world_size = dist.get_world_size() if together else 1
        self._group: Any = groups.new_cpu_group() if self.world_size > 1 else None
        ballots = torch.zeros(self.world_size, len(Ballot._fields), dtype=torch.float64, device="cpu")
        self._ballots = ballots.numpy()
        self._rows = list(ballots)
        self._others = [rank for rank in range(self.world_size) if rank != self.rank]

    def vote(self, ballot: Ballot) -> Ballot:
        """The sum of all ranks' ballots.

        It is an all-reduce in one hop: each rank sends its ballot to every other. Gloo's own goes twice round a ring
        and through a worker thread, which takes several times as long for so few numbers.
        """
        if self.world_size == 1:
            return ballot
        self._ballots[self.rank] = ballot
        self._swap(self._rows)
        return Ballot(*self._ballots.sum(0).tolist())

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order.

        It keeps off Gloo's worker threads too. In some torch versions `leave` would deadlock with one that is still
        freeing a collective's tensors.
        """
        if self.world_size == 1:
            return [value]
        data = pickle.dumps(value)
        sizes = [torch.tensor([len(data)], device="cpu") for _ in range(self.world_size)]
        self._swap(sizes)
        buffers = [bytearray(data) if rank == self.rank else bytearray(int(size)) for rank, size in enumerate(sizes)]
        self._swap([torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers])
        return [pickle.loads(buffer) for buffer in buffers]

    def _swap(self, tensors: list[torch.Tensor]) -> None:
        """Send this rank's entry to every other rank, and fill in theirs."""
        with self._waiting():
            pending = [self._group.recv([tensors[other]], other, 0) for other in self._others]
            pending += [self._group.send([tensors[self.rank]], other, 0) for other in self._others]
            for work in pending:
                work.wait()

    def linger(self) -> None:
        """Wait a moment for the others, which are about to stop too."""
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                dist.monitored_barrier(self._group, timeout=datetime.timedelta(seconds=5))

    def leave(self) -> None:
        """Close this rank's connections, so that the others' votes fail at once instead of waiting for it."""
        if self._group is not None:
            group, self._group = self._group, None
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(group)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        flight.beat(waiting=True)
        try:
            yield
        except RuntimeError as error:
            if errors.kind_of(error) in (Kind.LOADER_WORKER, Kind.SHARED_MEMORY, Kind.DEAD_CONTEXT):
                raise  # torch reports a dead loader worker from a signal handler, wherever the process is
            raise PeerLost(f"rank {self.rank} lost contact with another rank: {faults.describe(error)}") from None
        flight.beat()
