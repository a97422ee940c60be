"""How ranks agree. Votes travel over a Gloo group of their own, so they cost no GPU sync and cannot cross DDP's."""

import contextlib
import datetime
import pickle
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safetrain.backend import classify, errors, groups
from safetrain.backend.errors import Kind
from safetrain.errors import PeerLost
from safetrain.protocol.ballots import Ballot, VotePhase, count
from safetrain.records.heartbeat import Heartbeat

T = TypeVar("T")


class VoteGroup:
    """All ranks. Every rank must make the same calls in the same order, starting with this constructor."""

    def __init__(self, heartbeat: Heartbeat, *, alone: bool = False) -> None:
        self._heartbeat = heartbeat
        self.waited = 0.0  # seconds, in all
        together = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if together else 0
        self.world_size = dist.get_world_size() if together else 1
        self._group: Any = groups.new_cpu_group() if self.world_size > 1 else None
        ballots = torch.zeros(self.world_size, len(Ballot._fields), dtype=torch.float64, device="cpu")
        self._ballots = ballots.numpy()
        self._rows = list(ballots)
        self._others = [rank for rank in range(self.world_size) if rank != self.rank]

    def vote(self, ballot: Ballot) -> Ballot:
        """The tally of all ranks' ballots."""
        return ballot if self.world_size == 1 else count(self._collect(ballot))

    def _collect(self, ballot: Ballot) -> list[Ballot]:
        """Each rank sends its ballot to every other, in one hop.

        Gloo's all-reduce goes twice round a ring and through a worker thread, which takes several times as long.
        """
        self._ballots[self.rank] = ballot
        self._swap(self._rows)
        return list(map(Ballot._make, self._ballots.tolist()))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order.

        It keeps off Gloo's worker threads too. In some torch versions `leave` would deadlock with one that is still
        freeing a collective's tensors.
        """
        if self.world_size == 1:
            return [value]
        data = pickle.dumps(value)
        ballots = self._collect(Ballot(VotePhase.GATHER, size=len(data)))
        count(ballots)  # which raises unless every rank is in a gather
        buffers = [bytearray(data if rank == self.rank else int(each.size)) for rank, each in enumerate(ballots)]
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
        """Wait a moment for the others, which are about to stop too. Rank 0 may have a notification to send."""
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                dist.monitored_barrier(self._group, timeout=datetime.timedelta(seconds=40))

    def leave(self) -> None:
        """Close this rank's connections, so that the others' votes fail at once instead of waiting for it."""
        if self._group is not None:
            group, self._group = self._group, None
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(group)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._heartbeat.beat(waiting=True)
        began = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if errors.kind_of(error) in (Kind.LOADER_WORKER, Kind.SHARED_MEMORY, Kind.DEAD_CONTEXT):
                raise  # torch reports a dead loader worker from a signal handler, wherever the process is
            raise PeerLost(f"rank {self.rank} lost contact with another rank: {classify.describe(error)}") from None
        self.waited += time.monotonic() - began
        self._heartbeat.beat()
