"""Taking back what a failed step has changed, in all that the loop can reach.

Nothing after a failed backward pass runs, so only what changes before it needs a copy. Containers and small tensors
are copied in every step. Weights are too many for that, and are copied once they are known to change that early.
"""

import operator
from collections import deque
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
_MOST_SMALL = 64  # tensors that are copied in every step, whether or not they change

_requires_grad = operator.attrgetter("requires_grad")


@dataclass
class Snapshot:
    containers: list[tuple[Any, Any]] = field(default_factory=list)  # each live one, and a copy
    lengths: list[tuple[Any, int]] = field(default_factory=list)  # of those that are too large to copy
    others: list[tuple[objects.Access, Any, Any]] = field(default_factory=list)  # arrays and random generators
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # by the live tensor's id
    watched: list[torch.Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    requires_grad: list[bool] = field(default_factory=list)
    modules: list[torch.nn.Module] = field(default_factory=list)  # whose attributes and buffers the caller sees to
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    loose: list[torch.Tensor] = field(default_factory=list)  # tensors that lie in no module


class Rewinder:
    def __init__(self, reachable: Reach) -> None:
        self._reach = reachable
        self._early = WeakIdKeyDictionary()  # the tensors that have been seen to change before a backward pass
        self._recording: Snapshot | None = None

    def install(self, patches: Patches) -> None:
        """A write through `.data` leaves no mark on a tensor, so a weight is copied when that is asked for."""
        inherited: Any = torch.nn.Parameter.data

        def read(parameter: torch.Tensor) -> torch.Tensor:
            self._copy(self._recording, parameter)
            return inherited.__get__(parameter)

        def write(parameter: torch.Tensor, value: torch.Tensor) -> None:
            self._copy(self._recording, parameter)
            inherited.__set__(parameter, value)

        patches.set(torch.nn.Parameter, "data", property(read, write))

    def take(
        self, roots: Iterable[Any], stops: Container[int], weights_of: Callable[[Snapshot], list[torch.Tensor]]
    ) -> Snapshot:
        snapshot = Snapshot()
        for value, kind in self._reach.walk(roots, stops):
            self._note(snapshot, value, kind)
        small = [each for each in snapshot.loose if each.numel() * each.element_size() <= _SMALL_BYTES]
        for tensor in (*small[:_MOST_SMALL], *self._early.keys()):
            self._copy(snapshot, tensor)
        snapshot.watched = weights_of(snapshot) + snapshot.loose
        snapshot.versions = list(map(internals.version, snapshot.watched))
        snapshot.requires_grad = list(map(_requires_grad, snapshot.watched))
        self._recording = snapshot
        return snapshot

    def _note(self, snapshot: Snapshot, value: Any, kind: Kind) -> None:
        if kind in (Kind.DICT, Kind.LIST, Kind.SET, Kind.OBJECT):
            self._note_container(snapshot, reach.contents_of(value, kind))
        elif kind is Kind.TENSOR and value.is_leaf and value.layout is torch.strided and not value.is_inference():
            snapshot.loose.append(value)
        elif kind is Kind.RANDOM or (kind is Kind.ARRAY and value.nbytes <= _SMALL_BYTES):
            way = objects.access(value)
            assert way is not None
            snapshot.others.append((way, value, way.read(value)))
        elif kind is Kind.MODULE:
            snapshot.modules.append(value)
        elif isinstance(value, torch.optim.Optimizer):
            snapshot.optimizers.append(value)
            for settings in value.param_groups:
                self._note_container(snapshot, settings)
        elif kind is Kind.STATEFUL and not hasattr(value, "unscale_"):  # a scaler changes only when it is updated
            self._note_container(snapshot, getattr(value, "__dict__", {}))

    def _note_container(self, snapshot: Snapshot, contents: Any) -> None:
        if isinstance(contents, Namespace) or len(contents) <= reach.MOST_ITEMS:
            snapshot.containers.append((contents, reach.copy_of(contents)))
        else:
            snapshot.lengths.append((contents, len(contents)))

    def _copy(self, snapshot: Snapshot | None, tensor: torch.Tensor) -> None:
        if snapshot is not None and id(tensor) not in snapshot.copies:
            snapshot.copies[id(tensor)] = tensor, devices.stash(tensor)

    def stop_recording(self) -> None:
        """The step can no longer fail."""
        self._recording = None

    def missed(self, snapshot: Snapshot, stepped: Collection[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that have changed with no copy, apart from those `stepped`. Later steps copy them."""
        versions = list(map(internals.version, snapshot.watched))
        if versions == snapshot.versions:
            return []
        covered = {*snapshot.copies, *map(id, stepped)}
        pairs = zip(snapshot.watched, versions, snapshot.versions, strict=True)
        changed = [tensor for tensor, now, before in pairs if now != before and id(tensor) not in covered]
        self._early.update(dict.fromkeys(changed))
        return changed

    def restore(self, snapshot: Snapshot) -> None:
        """It may be called again, as after each trial."""
        for live, saved in snapshot.containers:
            _put_back(live, saved)
        for live, length in snapshot.lengths:
            while len(live) > length and not isinstance(live, set):
                live.popitem() if isinstance(live, dict) else live.pop()
        for way, live, saved in snapshot.others:
            way.write(live, saved)
        for tensor, saved in snapshot.copies.values():
            write_tensor(tensor, saved)
        for tensor, required in zip(snapshot.watched, snapshot.requires_grad, strict=True):
            if tensor.is_leaf and tensor.requires_grad != required:
                tensor.requires_grad_(required)


def write_tensor(live: torch.Tensor, saved: torch.Tensor) -> None:
    """In place where that can be done, so that the tensor's views follow."""
    if live.shape == saved.shape and live.dtype == saved.dtype and 0 not in live.stride():
        live.data.copy_(saved)
    else:
        live.data = saved.to(live.device, copy=True)


def _put_back(live: Any, saved: Any) -> None:
    if isinstance(live, Namespace):
        for name in live.keys() - saved.keys():
            del live[name]
        live.update(saved)
    else:
        objects.ACCESS[next(base for base in (dict, list, set, deque) if isinstance(live, base))].write(live, saved)
