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
from safetrain.state import attributes, objects
from safetrain.state.objects import Access

_ABSENT = object()

Gradients = list[torch.Tensor | None] | None
Contents = list[tuple[Access, list[Any], list[Any]]]  # the objects of each kind, and what each of them held


class _Stashed(NamedTuple):
    copy: torch.Tensor
    device: torch.device
    version: int  # torch's count of the changes made to the tensor in place


@dataclass
class Snapshot:
    journal: list[tuple[dict[str, Any], str, Any]]  # each attribute that has been assigned, with its value before
    start: int  # the length that the journal had
    buffers: list[tuple[torch.Tensor | None, torch.Tensor | None]]  # each buffer, and a copy of its value
    contents: Contents
    tensors: list[tuple["weakref.ref[torch.Tensor]", _Stashed]]


class ModelState:
    """Buffers, attributes such as `Whiten.prob`, and what attributes hold. `foreign` objects are no part of it.

    Assignments to a module are journalled, because copying every module's attributes costs a zipformer 3 ms a step.
    The few objects that can change in place are found once, and again when their attribute is assigned to or one of
    them has gained a new member.
    """

    def __init__(self, module: torch.nn.Module, foreign: Iterable[Any] = (), always_saved: Container[str] = ()) -> None:
        self._always_saved = always_saved  # attributes that may have changed before this saw the model
        self._parts = dict(module.named_modules())
        self._modules = {name: vars(part) for name, part in self._parts.items()}
        # Beside their buffers, torch's own layers have only single values that a loop may set, such as a dropout's `p`.
        self._stock = {name for name, part in self._parts.items() if type(part).__module__.startswith("torch.")}
        self._parameters = dict(module.named_parameters())
        self._trained = {name: each.requires_grad for name, each in self._parameters.items()}
        self._members = {id(part) for part in module.modules()}
        self._slots = internals.buffer_slots(module)
        self._skip = objects.ids_of((*foreign, *module.parameters(), *module.buffers()))
        self._initial = self._describe()
        self._journal: list[tuple[dict[str, Any], str, Any]] | None = None
        self._found: dict[tuple[int, str], list[tuple[Access | None, Any]]] = {}  # in each attribute
        self._assigned: dict[tuple[int, str], dict[str, Any]] = {}  # attributes that have to be searched again
        self._by_kind: dict[Access | None, list[Any]] = {}  # under None, weak references to tensors
        self._attribute_of: dict[int, tuple[dict[str, Any], str]] = {}  # for each object that was found, by its id
        self._members_seen: set[int] = set()
        self._stashes = WeakIdKeyDictionary()

    def _describe(self) -> attributes.Entries:
        return attributes.describe(self._modules, self._skip, self._stock)

    def install(self, patches: Patches) -> None:
        def journalled(change: Callable[..., None]) -> Callable[..., None]:
            def note_and_change(module: torch.nn.Module, name: str, *value: Any) -> None:
                if id(module) in self._members:
                    self._note(module.__dict__, name, value[0] if value else None)
                change(module, name, *value)

            return note_and_change

        patches.wrap(torch.nn.Module, "__setattr__", journalled)
        patches.wrap(torch.nn.Module, "__delattr__", journalled)
        self._search_all()

    def _note(self, holder: dict[str, Any], name: str, value: Any) -> None:
        before = holder.get(name, _ABSENT)
        if before is value or name == "forward":  # that is where a pass puts its own watch
            return
        if not (isinstance(before, objects.SCALARS) and isinstance(value, objects.SCALARS)):
            self._assigned[id(holder), name] = holder
        if self._journal is not None:
            on_gpu = _is_stashable(before) and devices.is_gpu(before.device)
            self._journal.append((holder, name, self._stash(before) if on_gpu else before))

    def _search_all(self) -> None:
        self._found, self._by_kind, self._attribute_of = {}, {}, {}
        self._assigned = {
            (id(holder), name): holder
            for module, holder in self._modules.items()
            if module not in self._stock
            for name, value in internals.own_attributes(holder)
            if not isinstance(value, objects.SCALARS)
        }

    def _search_assigned(self) -> None:
        for key, holder in self._assigned.items():
            for _, item in self._found.get(key, ()):
                self._attribute_of.pop(id(item), None)
            found: list[tuple[Access | None, Any]] = []
            self._found[key] = found
            for item in objects.reachable(holder.get(key[1]), self._skip):
                if _is_stashable(item):
                    found.append((None, weakref.ref(item)))
                own = getattr(item, "__dict__", None) if objects.is_plain_object(item) else None
                found += [(way, each) for each in (item, own) if (way := objects.access(each))]
            self._attribute_of.update({id(item): (holder, key[1]) for _, item in found})
        self._assigned, self._by_kind = {}, defaultdict(list)
        for found in self._found.values():
            for way, item in found:
                self._by_kind[way].append(item)

    def _read_contents(self) -> Contents:
        return [(way, items, list(map(way.read, items))) for way, items in self._by_kind.items() if way is not None]

    def _note_new_members(self, contents: Contents) -> None:
        """Mark the attributes that hold an object which the last search did not see."""
        changed = [each for each in self._by_kind.get(None, ()) if each() is None]
        for way, items, held in contents:
            if not objects.member_ids(way, held) <= self._members_seen:
                pairs = zip(items, held, strict=True)
                changed += [item for item, own in pairs if not objects.member_ids(way, [own]) <= self._members_seen]
        for holder, name in filter(None, map(self._attribute_of.get, map(id, changed))):
            self._assigned[id(holder), name] = holder

    def _stash(self, tensor: torch.Tensor) -> _Stashed:
        """A tensor is copied again only when it has changed."""
        stashed = self._stashes.get(tensor)
        if stashed is None or stashed.version != internals.version(tensor):
            stashed = self._stashes[tensor] = _Stashed(devices.stash(tensor), tensor.device, internals.version(tensor))
        return stashed

    def take(self) -> Snapshot:
        """It can be restored as often as needed until `release`, and only while `install` is in force."""
        contents = self._read_contents()
        self._note_new_members(contents)
        if self._assigned:
            self._search_assigned()
            contents = self._read_contents()
            self._members_seen = set().union(*(objects.member_ids(way, held) for way, _, held in contents))
        if self._journal is None:
            self._journal = []
        buffers = [holder[key] for _, holder, key in self._slots]
        return Snapshot(
            self._journal,
            len(self._journal),
            [(buffer, None if buffer is None else devices.stash(buffer)) for buffer in buffers],
            contents,
            [(each, self._stash(tensor)) for each in self._by_kind.get(None, ()) if (tensor := each()) is not None],
        )

    def release(self) -> None:
        self._journal = None

    def restore(self, snapshot: Snapshot) -> None:
        while len(snapshot.journal) > snapshot.start:
            holder, name, before = snapshot.journal.pop()
            self._assigned[id(holder), name] = holder
            if before is _ABSENT:
                holder.pop(name, None)
            else:
                holder[name] = before.copy.to(before.device) if isinstance(before, _Stashed) else before
        for (_, holder, key), (buffer, value) in zip(self._slots, snapshot.buffers, strict=True):
            holder[key] = buffer
            if buffer is not None and value is not None:
                buffer.data.copy_(value)
        for way, items, contents in snapshot.contents:
            for item, saved in zip(items, contents, strict=True):
                way.write(item, saved)
        for reference, stashed in snapshot.tensors:
            if (tensor := reference()) is not None and internals.version(tensor) != stashed.version:
                tensor.data = stashed.copy.to(stashed.device, copy=True)

    def export(self, *, copy: bool = False) -> dict[str, Any]:
        """The buffers, the modes, and what training has changed in the attributes and in `requires_grad`."""
        live = {name: holder[key] for name, holder, key in self._slots if holder[key] is not None}
        buffers = {name: buffer.detach().to("cpu", copy=copy) for name, buffer in live.items()}
        trained = {name: each.requires_grad for name, each in self._parameters.items()}
        return {
            **attributes.export(self._describe(), self._initial, self._always_saved),
            "buffers": buffers,
            "in_eval": [name for name, part in self._parts.items() if not part.training],
            "requires_grad": dict(sorted(trained.items() - self._trained.items())),
        }

    def load(self, exported: dict[str, Any], device: torch.device) -> None:
        attributes.load(self._modules, exported, self._describe(), self._initial, device)
        if "in_eval" in exported:
            self._load_switches(set(exported["in_eval"]), exported["requires_grad"])
        self._search_all()
        for name, holder, key in self._slots:
            saved = exported["buffers"].get(name)
            if saved is not None and holder[key] is not None and holder[key].shape == saved.shape:
                holder[key].data.copy_(saved)
            elif saved is not None:
                holder[key] = saved.to(device)

    def _load_switches(self, in_eval: set[str], requires_grad: dict[str, bool]) -> None:
        """It does not call `train`, which in a LoRA layer also changes the weights."""
        for name, part in self._parts.items():
            part.training = name not in in_eval
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(requires_grad.get(name, self._trained[name]))


def _is_stashable(value: Any) -> bool:
    """A tensor that is part of a graph is no state, and one that was made in inference mode cannot change."""
    if not isinstance(value, torch.Tensor):
        return False
    return not (value.requires_grad or value.is_inference() or objects.is_too_large(value))


class EarlierGradients:
    """The gradients from before a step's first backward pass. Unless the loop accumulates, there are none to copy."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._copies: Gradients = None
        self._kept = False  # until they are, no backward pass has changed them

    def keep(self, device: torch.device | None = None) -> None:
        """Only the first call counts. The copies stay on `device` if it has room for them."""
        if self._kept:
            return
        gradients = list(map(operator.attrgetter("grad"), self._parameters))
        if not set(map(type, gradients)) <= {type(None)}:
            copies = iter(devices.copies([each for each in gradients if each is not None], device))
            self._copies = [None if gradient is None else next(copies) for gradient in gradients]
        self._kept = True

    def release(self) -> None:
        """An optimizer is about to step, and needs the memory. A later backward pass of the step keeps them anew."""
        self._copies = None
        self._kept = False

    def free_later_ones(self) -> None:
        if self._kept:
            set_gradients(self._parameters, None)

    def restore(self) -> None:
        if self._kept:
            set_gradients(self._parameters, self._copies)


def set_gradients(parameters: Sequence[torch.Tensor], gradients: Gradients) -> None:
    for parameter, gradient in zip(parameters, gradients or [None] * len(parameters), strict=True):
        parameter.grad = None  # so that the device never holds both
        if gradient is not None:
            parameter.grad = gradient.to(parameter.device, copy=True)
