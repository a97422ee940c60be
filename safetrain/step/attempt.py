"""One attempt at a step: what it has done so far, and how all of that is taken back."""

import functools
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from safetrain.backend import devices, internals
from safetrain.backend.ddp import Replica
from safetrain.data.feed import Feed, Fetched
from safetrain.policy.faults import Fault
from safetrain.protocol.ballots import Ballot
from safetrain.state import registry, rng, snapshot
from safetrain.state.registry import Registry
from safetrain.state.training import Training
from safetrain.state.updates import Update
from safetrain.step.hooks import Measures
from safetrain.step.passes import Call
from safetrain.step.splitting import SplitPass


@dataclass
class AtForward:
    """What the step's first forward pass found."""

    state: registry.Snapshot
    rng: rng.RngState


@dataclass(eq=False)
class Attempt:
    """Making one takes the snapshot."""

    training: Training
    registry: Registry
    generators: rng.Generators
    replica: Replica
    fetches: list[tuple[Feed, Fetched]] = field(default_factory=list)
    ended: list[Feed] = field(default_factory=list)  # whose data came to its end in this step
    started: list[Feed] = field(default_factory=list)  # that began a new pass in it
    calls: list[Call] = field(default_factory=list)  # of the loss function
    at_forward: AtForward | None = None
    edits_batch: bool = False  # the loop has changed its batch before the forward pass
    checked: list[object] = field(default_factory=list)  # the autograd nodes of the losses that are known to be finite
    ballot: Ballot = Ballot()  # with the last loss
    split: SplitPass | None = None
    backwards: int = 0  # that have passed a vote
    has_gradients: bool = False
    updates: list[Update] = field(default_factory=list)  # optimizers' steps that can be taken back
    has_stepped: bool = False  # some optimizer has, with no copy
    measures: Measures = field(default_factory=Measures)
    # Why it has failed.
    fault: Fault | None = None
    bad_gradient: Fault | None = None  # which may have come from any rank
    owes_reduction: bool = False  # it has failed in a backward pass that the other ranks reduce
    is_rewound: bool = False

    def __post_init__(self) -> None:
        self.number = self.training.step + 1
        self.state = self.registry.take()
        self.rng = self.generators.capture()
        self.buffers_due = self.replica.buffers_due
        self.memory = devices.memory_in_use(self.training.device)
        self.trainable = self.registry.trainable(self.state)
        self.earlier = snapshot.EarlierGradients(self.trainable)
        self._found: dict[str, Any] | None = None

    @property
    def last_fetch(self) -> tuple[Feed | None, Fetched]:
        return self.fetches[-1] if self.fetches else (None, Fetched())

    @functools.cached_property
    def named_trainable(self) -> dict[str, torch.Tensor]:
        tensors = [each for each in self.trainable if each.requires_grad]
        return dict(zip(self.registry.names_of(tensors), tensors, strict=True))

    def missed(self) -> list[torch.Tensor]:
        """The tensors that it has changed with no copy."""
        return self.registry.missed(self.state, [each for update in self.updates for each in update.stepped])

    def free(self, temporaries: MutableMapping[str, Any]) -> None:
        """Let go of the failed passes' graphs, or an OOM would repeat."""
        temporaries.clear()
        self.checked.clear()
        self.split = None
        if self.owes_reduction:
            self.earlier.free_later_ones()  # finishing the reduction needs as much memory

    def found(self) -> dict[str, Any]:
        """The state that a replay needs, as the forward pass found it. The first call must precede the rewind."""
        if self._found is None:
            counters = self.training.counters()
            if self.at_forward is not None:
                self.registry.restore(self.at_forward.state)
            generators = self.at_forward.rng if self.at_forward else self.last_fetch[1].rng_after or self.rng
            model = self.registry.model_state.export(copy=True)
            self._found = {"rng": rng.portable(generators), "model": model, "counters": counters}
        return self._found

    def forget_failure(self) -> None:
        """A fetch has failed, and the attempt goes on with the next batch."""
        self.fault = None
        self._found = None

    def rewind(self) -> None:
        self.registry.stop_recording()
        self.is_rewound = True
        self.earlier.restore()
        if self.updates:
            internals.abandon_scaler_step(self.training.scaler)
        while self.updates:
            self.updates.pop().take_back()
        self.restore()

    def restore(self) -> None:
        """What a forward pass changes."""
        self.registry.restore(self.state)
        self.generators.restore(self.rng)
        self.replica.buffers_due = self.buffers_due
        torch.clear_autocast_cache()
