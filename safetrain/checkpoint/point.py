"""A resume point: all that a run needs to go on. checkpoint/formats.py turns it into a file's contents, and back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safetrain.state import rng
from safetrain.state.entries import Entries

VERSION = 2


@dataclass(frozen=True)
class Position:
    """Where in training a point was taken."""

    epoch: int
    step: int
    done: bool  # the call of the loop has returned
    index: int = 0  # the steps that the step loop has made
    call: int = 0  # the earlier calls of the loop in this epoch
    loop: int = 0  # the earlier step loops in this call
    turn: int | None = None  # the value of the epoch loop's variable, where that is known


@dataclass
class Facts:
    """What a point records of the run that saved it. None of it changes within a process."""

    setup: dict[str, Any] = field(default_factory=dict)  # the world size and --max-duration
    origin: dict[str, Any] = field(default_factory=dict)  # how the line of training began
    flags: dict[str, float] = field(default_factory=dict)  # the seed and the learning rate
    args: dict[str, Any] = field(default_factory=dict)  # all of the script's flags
    params: dict[str, Any] = field(default_factory=dict)  # the other plain entries of `params`, before training
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # the user's modules: each file and its checksum
    exempt: list[str] = field(default_factory=list)  # buffers that hold infinities by design
    tokens: Any = None  # identifies the tokenizer's set of tokens


class AtFetch(NamedTuple):
    """What is known of the loop in a point that was taken at its fetch, and not at the top of its body."""

    totals: dict[str, Any]  # the loop's running totals, by the names of its variables
    loop_rng: dict[str, Any]  # the state of each `random.Random` among its arguments
    next_feed: str  # the loader that it had chosen, if it has several


@dataclass
class RankState:
    """The part of a point that differs from rank to rank."""

    feeds: dict[str, dict[str, Any]]
    rng: "rng.RngState | None" = None
    gpu_memory: int | None = None  # bytes in use at the next step's start
    model: dict[str, Any] | None = None  # its buffers, attributes and switches
    counters: dict[str, Any] = field(default_factory=dict)  # its own values of `Point.counters`
    changed: Entries = field(default_factory=dict)  # the registry's entries that training has changed
    above: Entries = field(default_factory=dict)  # what was computed before the step loop, and has not changed since
    epoch_start: dict[str, Any] | None = None  # what the lines at the top of the epoch found
    not_exact: list[str] = field(default_factory=list)  # the reasons that the run had given
    ledger: dict[str, Any] | None = None  # its page for this epoch
    other_gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # of weights outside the model
    unreduced: list[torch.Tensor | None] | bool | None = None  # gradients from under `no_sync`. Rank 0 has True.
    optimizers: dict[str, Any] = field(default_factory=dict)  # those that train weights outside the model
    unfinished: dict[str, Any] | None = None  # the `limits` that ended the loop, and fields for when they are raised
    at_fetch: AtFetch | None = None  # A point that has this has nothing in `changed`.
    validation_feeds: dict[str, dict[str, Any]] = field(default_factory=dict)  # what their next passes begin with
    feeds_without_workers: list[str] = field(default_factory=list)  # those whose workers' states were not saved


@dataclass
class Point:
    """A resume point, with the parts of all ranks."""

    position: Position
    objects: dict[str, Any]  # as in icefall's checkpoints: `model`, `optimizer` and so on
    counters: dict[str, Any]  # the entries of `params` that icefall's checkpoints hold
    facts: Facts
    ranks: list[RankState]
    gradients: list[torch.Tensor | None] | None = None  # those accumulated since the optimizer's last step
    parts: dict[str, Any] = field(default_factory=dict)  # the state of safetrain's own watchers
    code: int | None = None  # a checksum of the loop's source
    version: int | None = VERSION  # that of the file which it was read from. icefall's own files have none.
    holds_arguments: bool = False  # `objects` has every argument of the loop that has a `state_dict`, by its name

    @property
    def is_icefalls(self) -> bool:
        """Whether it was made from a checkpoint that the recipe itself has saved."""
        return self.version is None
