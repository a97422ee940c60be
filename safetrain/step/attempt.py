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
from safetrain.step.call import Call
from safetrain.step.hooks import Measures
from safetrain.step.splitting import SplitPass


@dataclass
class AtForward:
    """The state and the random generators, as the step's first forward pass found them."""

    state: registry.StepSnapshot
    rng: rng.RngState


@dataclass(eq=False)
class Attempt:
    """The record of one attempt at a step. Creating it takes the snapshot that `rewind` returns to."""

    training: Training
    registry: Registry
    generators: rng.Generators
    replica: Replica
    fetches: list[tuple[Feed, Fetched]] = field(default_factory=list)
    ended: list[Feed] = field(default_factory=list)  # the feeds whose data came to its end in this step
    started: list[Feed] = field(default_factory=list)  # the feeds that began a new pass in this step
    calls: list[Call] = field(default_factory=list)  # the calls of the loss function
    at_forward: AtForward | None = None
    edits_batch: bool = False  # the loop has changed its batch before the forward pass
    checked: list[object] = field(default_factory=list)  # the autograd nodes of the losses that are known to be finite
    ballot: Ballot = Ballot()  # this rank's next vote, which carries the last loss
    split: SplitPass | None = None
    backwards: int = 0  # the number of backward passes that have passed a vote
    has_gradients: bool = False
    updates: list[Update] = field(default_factory=list)  # optimizers' steps that can be taken back
    has_stepped: bool = False  # an optimizer has stepped, and no copy was kept to take that back
    measures: Measures = field(default_factory=Measures)
    # These fields describe a failure.
    fault: Fault | None = None
    bad_gradient: Fault | None = None  # DDP may have brought it here from any rank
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
        self._replay_state: dict[str, Any] | None = None

    @property
    def last_fetch(self) -> tuple[Feed | None, Fetched]:
        return self.fetches[-1] if self.fetches else (None, Fetched())

    @property
    def last_fetched(self) -> Fetched:
        """The result of the last fetch, or an empty one if the attempt has fetched nothing."""
        return self.fetches[-1][1] if self.fetches else Fetched()

    @functools.cached_property
    def named_trainable(self) -> dict[str, torch.Tensor]:
        tensors = [each for each in self.trainable if each.requires_grad]
        return dict(zip(self.registry.names_of(tensors), tensors, strict=True))

    def missed(self) -> list[torch.Tensor]:
        """Return the tensors that the attempt has changed with no copy. From now on, the registry copies them."""
        stepped = [tensor for update in self.updates for tensor in update.stepped]
        return self.registry.missed(self.state, stepped)

    def free(self, temporaries: MutableMapping[str, Any]) -> None:
        """Let go of the failed passes' graphs, or an OOM would repeat."""
        temporaries.clear()
        self.checked.clear()
        self.split = None
        if self.owes_reduction:
            self.earlier.free_later_ones()  # finishing the reduction needs as much memory

    def replay_state(self) -> dict[str, Any]:
        """Return the state that a replay needs, as the forward pass found it. The first call must precede `rewind`."""
        if self._replay_state is None:
            counters = self.training.counters()
            if self.at_forward is not None:
                self.registry.restore(self.at_forward.state)
                generators = self.at_forward.rng
            else:
                generators = self.last_fetched.rng_after or self.rng
            model = self.registry.model_state.export(copy=True)
            self._replay_state = {"rng": rng.portable(generators), "model": model, "counters": counters}
        return self._replay_state

    def forget_failure(self) -> None:
        """Clear the fault of a failed fetch, so that the attempt can go on with the next batch."""
        self.fault = None
        self._replay_state = None

    def rewind(self) -> None:
        """Take back all that the attempt has done, including its gradients and its optimizers' steps."""
        self.registry.stop_recording()
        self.is_rewound = True
        self.earlier.restore()
        if self.updates:
            internals.abandon_scaler_step(self.training.scaler)
        while self.updates:
            self.updates.pop().take_back()
        self.restore()

    def restore(self) -> None:
        """Take back what a forward pass changes, and leave the gradients and the optimizers alone."""
        self.registry.restore(self.state)
        self.generators.restore(self.rng)
        self.replica.buffers_due = self.buffers_due
        torch.clear_autocast_cache()
