"""What a trial's ranks are told to do, and the files in which they note what they have seen."""

import json
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

VARIABLE = "SAFETRAIN_TRIAL"  # This environment variable names the trial's folder.

Planted = Literal["nan", "oom", "bad_cut", "too_large", "kill", "kill_between", "assert"]
LOSS = "the loss"  # The loss has this name in an observation.


@dataclass
class Orders:
    """What the ranks of one trial are to do."""

    # This takes the place of the script's own folder. It is the same for all trials, since the script may store it.
    exp_dir: Path
    real_exp_dir: Path | None  # This is the script's own folder, if a flag names it.
    batches: int  # An epoch has this many.
    writable: list[str]  # The script may write to these folders, beside the scratch folder.
    guarded: bool = False
    faults: dict[Planted, int] = field(default_factory=dict)  # Each fault has its position in the epoch.
    loader: str = ""  # Those positions count the batches of this loader.
    # The first epoch goes without these batches, which are given by loader and position.
    dropped: set[tuple[str, int]] = field(default_factory=set)
    bad_cuts: set[str] = field(default_factory=set)  # No trial is given these bad cuts of the user's own corpus.


class Sketch(NamedTuple):
    """Enough of one value to tell whether another is the same, and if not, how near it is."""

    checksum: object
    sample: bytes = b""  # If the value holds floats, these are some of them, as doubles.


class Moment(NamedTuple):
    """A time at which a rank is observed: just before an optimizer steps, or at an epoch's end.

    Moments sort from the earliest to the latest.
    """

    epoch: int
    is_end: bool
    step: int = 0
    optimizer: str = ""

    def __str__(self) -> str:
        return f"the end of epoch {self.epoch}" if self.is_end else f"step {self.step}"


class Observation(NamedTuple):
    """A rank's state at one moment, and the last fault that had been planted by then."""

    state: dict[str, Sketch]  # Likely causes come before their effects.
    last_fault: Planted | None


class Notes:
    """One trial's folder. Any process of the trial may add to it, and may be killed at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log.txt"
        self._lines = folder / "notes.jsonl"

    def write_orders(self, orders: Orders) -> None:
        self.folder.mkdir()
        self._lines.touch()
        (self.folder / "orders").write_bytes(pickle.dumps(orders))

    def orders(self) -> Orders:
        return pickle.loads((self.folder / "orders").read_bytes())

    def add(self, kind: str, **fields: object) -> None:
        with open(self._lines, "ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), **fields}).encode() + b"\n")

    def read(self, kind: str) -> list[dict[str, Any]]:
        lines = self._lines.read_text().split("\n")[:-1]  # What follows the last newline is not complete yet.
        return [note for note in map(json.loads, lines) if note["kind"] == kind]

    def fired(self) -> list[Planted]:
        return [note["fault"] for note in self.read("fired")]

    def observe(self, rank: int, moment: Moment, observation: Observation) -> None:
        """Store an observation. A step that is trained again takes the place of its first attempt."""
        draft = self.folder / f"{rank}.draft"
        draft.write_bytes(pickle.dumps(observation))
        draft.replace(self._path(rank, moment))

    def observed(self) -> Iterator[tuple[Moment, int]]:
        """Yield the moments, each with a rank that has been observed there."""
        for path in self.folder.glob("*.state"):
            rank, epoch, is_end, step, optimizer = path.stem.split(",")
            yield Moment(int(epoch), is_end == "True", int(step), optimizer), int(rank)

    def observation(self, moment: Moment, rank: int) -> Observation | None:
        path = self._path(rank, moment)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def _path(self, rank: int, moment: Moment) -> Path:
        return self.folder / f"{rank},{moment.epoch},{moment.is_end},{moment.step},{moment.optimizer}.state"
