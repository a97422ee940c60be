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

_PATIENCE = datetime.timedelta(hours=24)


class VoteGroup:
    """One rank's connection to all the others, for ballots and small values.

    Every rank must make the same calls in the same order, starting with this constructor.
    """

    def __init__(self, heartbeat: Heartbeat, *, alone: bool = False) -> None:
        self._heartbeat = heartbeat
        self.waited = 0.0  # the seconds that this rank has waited for the others so far
        together = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if together else 0
        self.world_size = dist.get_world_size() if together else 1
        self._group: Any = groups.new_cpu_group() if self.world_size > 1 else None
        self._others = [rank for rank in range(self.world_size) if rank != self.rank]
        self._timeout: tuple[datetime.timedelta, ...] = ()  # If it is empty, a wait has the group's timeout.
        self._spare: list[_Round] = []  # finished rounds, whose memory is used again
        self._unread: list[_Round] = []  # announcements, oldest first

    def announce(self, ballot: Ballot) -> None:
        """Send a ballot without waiting. The next vote checks that all ranks' announcements belonged together."""
        if self.world_size > 1:
            self._unread.append(self._send(ballot))

    def vote(self, ballot: Ballot) -> Ballot:
        """Send a ballot, wait for those of all other ranks, and return the tally."""
        return ballot if self.world_size == 1 else count(self._collect(ballot))

    def _collect(self, ballot: Ballot) -> list[Ballot]:
        own = self._send(ballot)
        while self._unread:
            count(self._read(self._unread.pop(0)))  # It raises if the announcements did not belong together.
        return self._read(own)

    def _send(self, ballot: Ballot) -> "_Round":
        """Begin to send the ballot to every other rank, in one hop, and to receive theirs.

        Gloo's all-reduce goes twice round a ring and through a worker thread, which takes several times as long.
        """
        round = self._spare.pop() if self._spare else _Round(self.world_size)
        round.ballots[self.rank] = ballot
        round.transfers = self._start(round.rows)
        return round

    def _read(self, round: "_Round") -> list[Ballot]:
        self._wait(round.transfers)
        round.transfers = []
        self._spare.append(round)
        return list(map(Ballot._make, round.ballots.tolist()))

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order.

        It keeps off Gloo's worker threads too. In some torch versions `leave` would deadlock with one that is still
        freeing a collective's tensors.
        """
        if self.world_size == 1:
            return [value]
        data = pickle.dumps(value)
        ballots = self._collect(Ballot(VotePhase.GATHER, size=len(data)))
        count(ballots)  # It raises unless every rank is in a gather
        buffers = [
            bytearray(data) if rank == self.rank else bytearray(int(ballot.size)) for rank, ballot in enumerate(ballots)
        ]
        self._wait(self._start([torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]))
        return [pickle.loads(buffer) for buffer in buffers]

    def gather_patiently(self, value: T) -> list[T]:
        """Like `gather`, for when another rank may be at work for longer than the recipe's timeout."""
        self._timeout = (_PATIENCE,)
        try:
            return self.gather(value)
        finally:
            self._timeout = ()

    def _start(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Begin to send this rank's entry to every other rank, and to fill in theirs."""
        with self._naming_lost_peers():
            receives = [self._group.recv([tensors[other]], other, 0) for other in self._others]
            sends = [self._group.send([tensors[self.rank]], other, 0) for other in self._others]
            return receives + sends

    def _wait(self, transfers: list[Any]) -> None:
        self._heartbeat.beat(waiting=True)
        began = time.monotonic()
        with self._naming_lost_peers():
            for transfer in transfers:
                transfer.wait(*self._timeout)
        self.waited += time.monotonic() - began
        self._heartbeat.beat()

    def linger(self) -> None:
        """Wait a moment for the others, which are about to stop too. Rank 0 may have a notification to send."""
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                dist.monitored_barrier(self._group, timeout=datetime.timedelta(seconds=40))

    def leave(self) -> None:
        """Close this rank's connections, so that the others' votes fail at once instead of waiting for it."""
        if self._group is not None:
            group = self._group
            self._group = None
            self._unread.clear()
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(group)

    @contextlib.contextmanager
    def _naming_lost_peers(self) -> Iterator[None]:
        """Turn Gloo's errors into `PeerLost`."""
        try:
            yield
        except RuntimeError as error:
            if errors.kind_of(error) in (Kind.LOADER_WORKER, Kind.SHARED_MEMORY, Kind.DEAD_CONTEXT):
                raise  # torch reports a dead loader worker from a signal handler, wherever the process is
            raise PeerLost(f"rank {self.rank} lost contact with another rank: {classify.describe(error)}") from None


class _Round:
    """The memory for one ballot from each rank, and the transfers that fill it."""

    def __init__(self, world_size: int) -> None:
        table = torch.zeros(world_size, len(Ballot._fields), dtype=torch.float64, device="cpu")
        self.ballots = table.numpy()
        self.rows = list(table)
        self.transfers: list[Any] = []


def own_rank() -> int:
    """Return this process's rank, for code that runs before there is a `VoteGroup`."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
