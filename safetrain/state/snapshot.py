"""The state of a model, other than its weights, that a forward or backward pass changes. Copies go to the host."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.backend import devices, internals
from safetrain.patching import Patches
from safetrain.state import attributes, large_attributes, objects
from safetrain.state.objects import Accessor

_ABSENT = object()  # It stands for the value of an attribute that does not exist.

Gradients = list[torch.Tensor | None] | None
_Holder = dict[str, Any]  # the `__dict__` of a module
_AttributeKey = tuple[int, str]  # the id of a holder, and an attribute's name
_Journal = list[tuple[_Holder, str, object]]  # each attribute that has been assigned, with its value before


class _Stashed(NamedTuple):
    """A copy of a tensor in host memory."""

    copy: torch.Tensor
    device: torch.device
    version: int  # torch's count of the changes made to the tensor in place


class _Contents(NamedTuple):
    """The objects that one accessor reads, and a shallow copy of each."""

    accessor: Accessor
    live: list[object]
    copies: list[object]


@dataclass
class ModuleSnapshot:
    """The buffers and attributes of a module and its parts at the start of a step."""

    journal: _Journal  # It grows while the step runs.
    journal_start: int  # A restore undoes the assignments from this index on.
    buffers: list[tuple[torch.Tensor | None, torch.Tensor | None]]  # each buffer, and a copy of its value
    contents: list[_Contents]
    tensors: list[tuple["weakref.ref[torch.Tensor]", _Stashed]]


class _MutableObjects:
    """An index of the objects inside modules' attributes that can change in place.

    They are few, and searching for them is slow. So an attribute is searched once, and again only when it has been
    assigned to or one of its objects has gained a new member.
    """

    def __init__(self, skip: Container[int]) -> None:
        self._skip = skip
        self._stale: dict[_AttributeKey, _Holder] = {}  # the attributes that have to be searched again
        # Each object is listed with its accessor. A tensor has None for that, and is listed as a weak reference.
        self._by_attribute: dict[_AttributeKey, list[tuple[Accessor | None, Any]]] = {}
        self._by_accessor: dict[Accessor | None, list[Any]] = {}
        self._attribute_of: dict[int, tuple[_Holder, str]] = {}  # by the id of what is listed
        self._known_members: set[int] = set()

    def reset(self, holders: Iterable[_Holder]) -> None:
        """Forget what has been found, and have the next `read` search all attributes of `holders`."""
        self._stale = {}
        self._by_attribute = {}
        self._by_accessor = {}
        self._attribute_of = {}
        for holder in holders:
            for name, value in internals.own_attributes(holder):
                if not isinstance(value, objects.SCALARS):
                    self.mark_stale(holder, name)

    def mark_stale(self, holder: _Holder, name: str) -> None:
        """Have the next `read` search that attribute again."""
        self._stale[id(holder), name] = holder

    def read(self) -> list[_Contents]:
        """Bring the index up to date, and copy the contents of all its objects but the tensors."""
        contents = self._copy_contents()
        self._mark_changed_attributes(contents)
        if self._stale:
            self._search_stale()
            contents = self._copy_contents()
            self._known_members = set()
            for each in contents:
                self._known_members |= each.accessor.member_ids(each.copies)
        return contents

    @property
    def tensors(self) -> Sequence["weakref.ref[torch.Tensor]"]:
        """The tensors that the last `read` has found."""
        return self._by_accessor.get(None, ())

    def _copy_contents(self) -> list[_Contents]:
        return [
            _Contents(accessor, live, list(map(accessor.read, live)))
            for accessor, live in self._by_accessor.items()
            if accessor is not None
        ]

    def _mark_changed_attributes(self, contents: list[_Contents]) -> None:
        """Mark the attributes that have lost a tensor, or that hold an object which the last search did not see."""
        changed: list[object] = [reference for reference in self.tensors if reference() is None]
        for accessor, live, copies in contents:
            if accessor.member_ids(copies) <= self._known_members:
                continue
            for item, copy in zip(live, copies, strict=True):
                if not accessor.member_ids([copy]) <= self._known_members:
                    changed.append(item)
        for item in changed:
            if id(item) in self._attribute_of:
                holder, name = self._attribute_of[id(item)]
                self.mark_stale(holder, name)

    def _search_stale(self) -> None:
        for key, holder in self._stale.items():
            _, name = key
            for _, item in self._by_attribute.get(key, ()):
                self._attribute_of.pop(id(item), None)
            self._by_attribute[key] = self._search(holder.get(name))
            for _, item in self._by_attribute[key]:
                self._attribute_of[id(item)] = holder, name
        self._stale = {}
        self._by_accessor = defaultdict(list)
        for found in self._by_attribute.values():
            for accessor, item in found:
                self._by_accessor[accessor].append(item)

    def _search(self, value: object) -> list[tuple[Accessor | None, Any]]:
        found: list[tuple[Accessor | None, Any]] = []
        for item in objects.reachable(value, self._skip):
            if _is_stashable(item):
                found.append((None, weakref.ref(item)))
            own_dict = getattr(item, "__dict__", None) if objects.is_plain_object(item) else None
            for each in (item, own_dict):
                accessor = objects.accessor_for(each)
                if accessor is not None:
                    found.append((accessor, each))
        return found


class ModelState:
    """A module's buffers, its attributes such as `Whiten.prob`, and what those attributes hold.

    `foreign` objects are no part of it. `always_saved` names attributes that are exported even if they seem unchanged,
    because they may have changed before this saw the model.

    Assignments to a module are journalled, because copying every module's attributes costs a zipformer 3 ms a step.
    Only the few objects that can change in place are copied.
    """

    def __init__(
        self, module: torch.nn.Module, foreign: Iterable[object] = (), always_saved: Container[str] = ()
    ) -> None:
        self._always_saved = always_saved
        self._parts = dict(module.named_modules())
        self._part_ids = {id(part) for part in self._parts.values()}
        self._holders = {name: vars(part) for name, part in self._parts.items()}
        # Beside their buffers, torch's own layers have only scalars that a loop may set, such as a dropout's `p`.
        self._torch_layers = {name for name, part in self._parts.items() if type(part).__module__.startswith("torch.")}
        self._parameters = dict(module.named_parameters())
        self._buffer_slots = internals.buffer_slots(module)
        self._skip = objects.ids_of((*foreign, *module.parameters(), *module.buffers()))
        self._initial_requires_grad = self._requires_grad()
        self._initial_attributes = self._describe()
        self._initial_checksums = self._checksums()
        self._journal: _Journal | None = None  # It exists from `take` until `release`.
        self._mutable = _MutableObjects(self._skip)
        self._stashes = WeakIdKeyDictionary()

    def _describe(self) -> attributes.EncodedValues:
        return attributes.describe(self._holders, self._skip, shallow=self._torch_layers)

    def _checksums(self) -> dict[str, int]:
        own_layers = {name: holder for name, holder in self._holders.items() if name not in self._torch_layers}
        return large_attributes.checksums(own_layers, self._skip)

    def not_kept(self) -> list[str]:
        """Return the names of the attributes that have changed, and are too large for a snapshot or an export."""
        return [name for name, checksum in self._checksums().items() if checksum != self._initial_checksums.get(name)]

    def _requires_grad(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters.items()}

    def _reset_index(self) -> None:
        self._mutable.reset(holder for name, holder in self._holders.items() if name not in self._torch_layers)

    def install(self, patches: Patches) -> None:
        """Watch assignments to the module's attributes and their deletions, until `patches` are undone."""

        def journalled(change: Callable[..., None]) -> Callable[..., None]:
            def note_and_change(module: torch.nn.Module, name: str, *value: object) -> None:
                if id(module) in self._part_ids:
                    self._note_change(module.__dict__, name, *value)
                change(module, name, *value)

            return note_and_change

        patches.wrap(torch.nn.Module, "__setattr__", journalled)
        patches.wrap(torch.nn.Module, "__delattr__", journalled)
        self._reset_index()

    def _note_change(self, holder: _Holder, name: str, value: object = None) -> None:
        """Note that an attribute is about to be set to `value`, or to be deleted."""
        before = holder.get(name, _ABSENT)
        if before is value or name == "forward":  # A guarded pass puts its own wrapper into `forward`.
            return
        if not (isinstance(before, objects.SCALARS) and isinstance(value, objects.SCALARS)):
            self._mutable.mark_stale(holder, name)
        if self._journal is None:
            return
        if _is_stashable(before) and devices.is_gpu(before.device):
            before = self._stash(before)  # The journal must not hold on to the GPU's memory.
        self._journal.append((holder, name, before))

    def _stash(self, tensor: torch.Tensor) -> _Stashed:
        """Return a copy of the tensor. It is copied again only when it has changed."""
        stashed = self._stashes.get(tensor)
        if stashed is None or stashed.version != internals.version(tensor):
            stashed = _Stashed(devices.stash(tensor), tensor.device, internals.version(tensor))
            self._stashes[tensor] = stashed
        return stashed

    def take(self) -> ModuleSnapshot:
        """Take a snapshot. It can be restored as often as needed until `release`, while `install` is in force."""
        contents = self._mutable.read()
        if self._journal is None:
            self._journal = []
        live_buffers = [holder[key] for _, holder, key in self._buffer_slots]
        buffers = [(buffer, None if buffer is None else devices.stash(buffer)) for buffer in live_buffers]
        tensors = []
        for reference in self._mutable.tensors:
            tensor = reference()
            if tensor is not None:
                tensors.append((reference, self._stash(tensor)))
        return ModuleSnapshot(self._journal, len(self._journal), buffers, contents, tensors)

    def release(self) -> None:
        """Stop journalling. The snapshots taken so far can no longer be restored."""
        self._journal = None

    def restore(self, snapshot: ModuleSnapshot) -> None:
        """Take back what has changed since `snapshot` was taken."""
        self._undo_assignments(snapshot)
        for (_, holder, key), (buffer, value) in zip(self._buffer_slots, snapshot.buffers, strict=True):
            holder[key] = buffer
            if buffer is not None and value is not None:
                buffer.data.copy_(value)
        for accessor, live, copies in snapshot.contents:
            for item, saved in zip(live, copies, strict=True):
                accessor.write(item, saved)
        for reference, stashed in snapshot.tensors:
            tensor = reference()
            if tensor is not None and internals.version(tensor) != stashed.version:
                tensor.data = stashed.copy.to(stashed.device, copy=True)

    def _undo_assignments(self, snapshot: ModuleSnapshot) -> None:
        while len(snapshot.journal) > snapshot.journal_start:
            holder, name, before = snapshot.journal.pop()
            self._mutable.mark_stale(holder, name)
            if before is _ABSENT:
                holder.pop(name, None)
            elif isinstance(before, _Stashed):
                holder[name] = before.copy.to(before.device)
            else:
                holder[name] = before

    def export(self, *, copy: bool = False) -> dict[str, Any]:
        """Return the buffers, the modes, and what training has changed in the attributes and in `requires_grad`.

        Unless `copy` is set, a buffer that lies on the CPU shares its memory with the live one.
        """
        buffers = {
            name: holder[key].detach().to("cpu", copy=copy)
            for name, holder, key in self._buffer_slots
            if holder[key] is not None
        }
        changed_requires_grad = self._requires_grad().items() - self._initial_requires_grad.items()
        return {
            **attributes.export(self._describe(), self._initial_attributes, self._always_saved),
            "buffers": buffers,
            "in_eval": [name for name, part in self._parts.items() if not part.training],
            "requires_grad": dict(sorted(changed_requires_grad)),
        }

    def load(self, exported: dict[str, Any], device: torch.device) -> None:
        """Set what `export` gave. Tensors that have to be made anew go to `device`."""
        attributes.load(self._holders, exported, self._describe(), self._initial_attributes, device)
        if "in_eval" in exported:  # Older files have no modes.
            self._load_modes(set(exported["in_eval"]), exported["requires_grad"])
        self._reset_index()
        for name, holder, key in self._buffer_slots:
            saved = exported["buffers"].get(name)
            if saved is None:
                continue
            if holder[key] is not None and holder[key].shape == saved.shape:
                holder[key].data.copy_(saved)
            else:
                holder[key] = saved.to(device)

    def _load_modes(self, in_eval: set[str], requires_grad: dict[str, bool]) -> None:
        # This does not call `train`, which in a LoRA layer also changes the weights.
        for name, part in self._parts.items():
            part.training = name not in in_eval
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(requires_grad.get(name, self._initial_requires_grad[name]))


def _is_stashable(value: object) -> bool:
    """Return whether `value` is a tensor that a snapshot copies.

    A tensor that is part of a graph is no state, and one that was made in inference mode cannot change.
    """
    if not isinstance(value, torch.Tensor):
        return False
    return not (value.requires_grad or value.is_inference() or objects.is_too_large(value))


class EarlierGradients:
    """The gradients from before a step's first backward pass. Unless the loop accumulates, there are none to copy."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._copies: Gradients = None
        self._kept = False  # Until `keep` is called, no backward pass has changed the gradients.

    def keep(self, device: torch.device | None = None) -> None:
        """Copy the gradients before a backward pass. Only the first call counts.

        The copies stay on `device` if it has room for them.
        """
        if self._kept:
            return
        # This runs for every parameter in every step, so the usual case has no loop in Python.
        gradients = list(map(operator.attrgetter("grad"), self._parameters))
        are_all_none = set(map(type, gradients)) <= {type(None)}
        if not are_all_none:
            copies = iter(devices.copies([each for each in gradients if each is not None], device))
            self._copies = [None if gradient is None else next(copies) for gradient in gradients]
        self._kept = True

    def release(self) -> None:
        """Free the copies, since an optimizer is about to step. A later backward pass of the step keeps them anew."""
        self._copies = None
        self._kept = False

    def free_later_ones(self) -> None:
        """Free the gradients that the step's backward passes have changed. `restore` brings the earlier ones back."""
        if self._kept:
            set_gradients(self._parameters, None)

    def restore(self) -> None:
        """Give the parameters the gradients that they had at `keep`."""
        if self._kept:
            set_gradients(self._parameters, self._copies)


def set_gradients(parameters: Sequence[torch.Tensor], gradients: Gradients) -> None:
    """Give each parameter a copy of its gradient. With no gradients, all are cleared."""
    if not gradients:
        gradients = [None] * len(parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None  # The old gradient goes first, so that the device never holds both.
        if gradient is not None:
            parameter.grad = gradient.to(parameter.device, copy=True)
