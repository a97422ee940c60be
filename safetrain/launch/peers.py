"""How the launchers of a run's machines talk to each other, through the store of their rendezvous."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from safetrain.errors import GaveUp

SILENCE = 90.0  # A launcher that gives no sign of life for this many seconds is taken to be gone.
_POLL_SECONDS = 0.05


class Store(Protocol):
    """The part of torch's key-value store that the launchers use."""

    def add(self, key: str, amount: int, /) -> int: ...

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...


class Peers:
    """One launcher's contact with all of them, itself included. Its methods raise `GaveUp` once that is lost."""

    def __init__(self, store: Store, node_rank: int, nodes: int, clock: Callable[[], float]) -> None:
        self.nodes = nodes
        self._store = store
        self._node_rank = node_rank
        self._clock = clock
        self._attempt = 0

    def begin_attempt(self) -> None:
        """Leave behind all counters and values of the earlier attempts."""
        self._attempt += 1

    def count(self, name: str, *, add: bool = False) -> int:
        """Return a counter that all machines share. With `add`, raise it by one first."""
        with _giving_up_without_contact():
            return int(self._store.add(self._key(name), 1 if add else 0))

    def show_life(self) -> None:
        """Call it regularly, or a launcher that waits in `exchange` takes this one to be gone."""
        self.count(f"alive/{self._node_rank}", add=True)

    def exchange(self, name: str, value: Any) -> list[Any]:
        """Return every machine's `value`, in the order of their ranks. All must call it, once for a name and attempt.

        It waits for as long as the others live. One machine's workers may run on long after another's have finished,
        as when rank 0 averages and decodes.
        """
        with _giving_up_without_contact():
            self._store.set(self._key(f"{name}/{self._node_rank}"), json.dumps(value))
            # torch 2.1's store cannot be asked whether it has a key, so a counter says that.
            self.count(f"has/{name}/{self._node_rank}", add=True)
            for node in range(self.nodes):
                self._wait_for(name, node)
            return [json.loads(self._store.get(self._key(f"{name}/{node}"))) for node in range(self.nodes)]

    def _wait_for(self, name: str, node: int) -> None:
        last_signs = -1
        heard_at = self._clock()
        while not self.count(f"has/{name}/{node}"):
            self.show_life()
            signs = self.count(f"alive/{node}")
            if signs != last_signs:
                last_signs = signs
                heard_at = self._clock()
            if self._clock() - heard_at > SILENCE:
                raise RuntimeError(f"machine {node} has been silent for {SILENCE:g} s")
            time.sleep(_POLL_SECONDS)

    def _key(self, name: str) -> str:
        return f"safetrain/{self._attempt}/{name}"


@contextlib.contextmanager
def _giving_up_without_contact() -> Iterator[None]:
    try:
        yield
    except GaveUp:
        raise
    except RuntimeError as error:
        raise GaveUp(
            f"lost contact with the launcher of another machine ({str(error).splitlines()[0]}). "
            "The same command on every machine resumes the run."
        ) from None
