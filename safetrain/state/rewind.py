"""Taking back what a failed step has changed, in all that the loop can reach.

Nothing after a failed backward pass runs, so only what changes before it needs a copy. Containers and small tensors
are copied in every step. Weights are too many for that, and are copied once they are known to change that early.
"""

import operator
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.backend import devices, internals
from safetrain.patching import Patches
from safetrain.state import objects, reach
from safetrain.state.namespaces import Namespace
from safetrain.state.reach import Kind, Reach

_SMALL_BYTES = 1 << 20
_MAX_SMALL_TENSORS = 64  # So many small tensors are copied in every step, whether or not they change.

_requires_grad = operator.attrgetter("requires_grad")


@dataclass
class ObjectSnapshot:
    """What the objects that the loop can reach held at the start of a step."""

    # Each of these pairs a live object with what is kept of it.
    containers: list[tuple[Any, Any]] = field(default_factory=list)
    lengths: list[tuple[Any, int]] = field(default_factory=list)  # for the containers that are too long to copy
    arrays_and_generators: list[tuple[Any, Any]] = field(default_factory=list)
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # by the live tensor's id

    # The watched tensors are the weights and the loose tensors. The two lists after them run in the same order.
    watched: list[torch.Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    requires_grad: list[bool] = field(default_factory=list)

    # These were found on the way. The caller sees to the attributes and buffers of the modules.
    modules: list[torch.nn.Module] = field(default_factory=list)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    loose_tensors: list[torch.Tensor] = field(default_factory=list)  # those that lie in no module

    def add(self, value: Any, kind: Kind) -> None:
        """Keep what is needed to restore one object, apart from its members."""
        if kind in (Kind.DICT, Kind.LIST, Kind.SET, Kind.OBJECT):
            self._add_container(reach.contents_of(value, kind))
        elif kind is Kind.TENSOR and value.is_leaf and value.layout is torch.strided and not value.is_inference():
            self.loose_tensors.append(value)
        elif kind is Kind.RANDOM or (kind is Kind.ARRAY and value.nbytes <= _SMALL_BYTES):
            self.arrays_and_generators.append((value, _accessor(value).read(value)))
        elif kind is Kind.MODULE:
            self.modules.append(value)
        elif isinstance(value, torch.optim.Optimizer):
            self.optimizers.append(value)
            for group in value.param_groups:
                self._add_container(group)
        elif kind is Kind.STATEFUL and not hasattr(value, "unscale_"):  # A scaler changes only when it is updated.
            self._add_container(getattr(value, "__dict__", {}))

    def _add_container(self, contents: Collection[object]) -> None:
        if isinstance(contents, Namespace) or len(contents) <= reach.MAX_COPIED_ITEMS:
            self.containers.append((contents, reach.copy_of(contents)))
        else:
            self.lengths.append((contents, len(contents)))

    def copy_tensor(self, tensor: torch.Tensor) -> None:
        """Keep the tensor's present values, unless it has been copied already."""
        if id(tensor) not in self.copies:
            self.copies[id(tensor)] = tensor, devices.stash(tensor)

    def restore(self) -> None:
        """Put everything back. This can be done more than once, as after each trial."""
        for live, saved in self.containers:
            _put_back(live, saved)
        for live, length in self.lengths:
            _truncate(live, length)
        for live, saved in self.arrays_and_generators:
            _accessor(live).write(live, saved)
        for tensor, saved in self.copies.values():
            write_tensor(tensor, saved)
        for tensor, required in zip(self.watched, self.requires_grad, strict=True):
            if tensor.is_leaf and tensor.requires_grad != required:
                tensor.requires_grad_(required)


class Rewinder:
    """Takes the snapshot of each step, and learns from step to step which tensors that snapshot has to copy."""

    def __init__(self, reachable: Reach) -> None:
        self._reach = reachable
        self._early_changers = WeakIdKeyDictionary()  # the tensors that have been seen to change before backward
        self._recording: ObjectSnapshot | None = None  # the snapshot of the current step, while that can still fail

    def install(self, patches: Patches) -> None:
        """Copy a weight when its `.data` is used, because a write through `.data` leaves no mark on the tensor."""
        inherited: Any = torch.nn.Parameter.data

        def read(parameter: torch.Tensor) -> torch.Tensor:
            self._record(parameter)
            return inherited.__get__(parameter)

        def write(parameter: torch.Tensor, value: torch.Tensor) -> None:
            self._record(parameter)
            inherited.__set__(parameter, value)

        patches.set(torch.nn.Parameter, "data", property(read, write))

    def _record(self, parameter: torch.Tensor) -> None:
        snapshot = self._recording
        if snapshot is not None:
            snapshot.copy_tensor(parameter)

    def take(
        self,
        roots: Iterable[object],
        excluded: Container[int],
        weights_of: Callable[[list[torch.nn.Module]], list[torch.Tensor]],
    ) -> ObjectSnapshot:
        """Take a snapshot of all that `roots` lead to, and record into it until `stop_recording`.

        `weights_of` is given the modules that were found, and returns the weights to watch.
        """
        snapshot = ObjectSnapshot()
        for value, kind in self._reach.walk(roots, excluded):
            snapshot.add(value, kind)
        small = [each for each in snapshot.loose_tensors if each.numel() * each.element_size() <= _SMALL_BYTES]
        for tensor in (*small[:_MAX_SMALL_TENSORS], *self._early_changers.keys()):
            snapshot.copy_tensor(tensor)
        snapshot.watched = weights_of(snapshot.modules) + snapshot.loose_tensors
        snapshot.versions = list(map(internals.version, snapshot.watched))
        snapshot.requires_grad = list(map(_requires_grad, snapshot.watched))
        self._recording = snapshot
        return snapshot

    def stop_recording(self) -> None:
        """Stop copying weights. Call this when the step can no longer fail."""
        self._recording = None

    def missed(self, snapshot: ObjectSnapshot, stepped: Collection[torch.Tensor]) -> list[torch.Tensor]:
        """Return the tensors that have changed and have no copy, apart from those `stepped`. Later steps copy them."""
        versions = list(map(internals.version, snapshot.watched))
        if versions == snapshot.versions:
            return []
        covered = {*snapshot.copies, *map(id, stepped)}
        missed = []
        for tensor, now, before in zip(snapshot.watched, versions, snapshot.versions, strict=True):
            if now != before and id(tensor) not in covered:
                missed.append(tensor)
                self._early_changers[tensor] = None
        return missed


def write_tensor(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Give `live` the saved values. That is done in place where it can be, so that the tensor's views follow."""
    # A stride of 0 marks an expanded tensor, whose elements share their memory.
    if live.shape == saved.shape and live.dtype == saved.dtype and 0 not in live.stride():
        live.data.copy_(saved)
    else:
        live.data = saved.to(live.device, copy=True)


def _accessor(value: object) -> objects.Accessor:
    accessor = objects.accessor_for(value)
    assert accessor is not None
    return accessor


def _put_back(live: object, saved: Any) -> None:
    if isinstance(live, Namespace):
        for name in live.keys() - saved.keys():
            del live[name]
        live.update(saved)
    else:
        _accessor(live).write(live, saved)


def _truncate(live: Any, length: int) -> None:
    """Remove what has been added at the end of a container. A set has no end, and is left as it is."""
    if isinstance(live, set):
        return
    while len(live) > length:
        if isinstance(live, dict):
            live.popitem()
        else:
            live.pop()
