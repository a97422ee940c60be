"""The state of a model, other than its weights, that a forward or backward pass changes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from safetrain.adapters import internals
from safetrain.adapters.loop import MODULE_STATE
from safetrain.patching import Patches

_PLAIN = (type(None), bool, int, float, str)
_ABSENT = object()

Gradients = list[torch.Tensor | None] | None


@dataclass
class Snapshot:
    journal: list[tuple[dict[str, Any], str, Any]]  # each attribute assigned since, with its value before
    buffers: list[tuple[torch.Tensor | None, torch.Tensor | None]]  # each buffer, and a copy of its value


class ModelState:
    """Buffers and plain attributes, such as `Whiten.prob`. The modules are walked once, here.

    Assignments are journalled, because copying every module's attributes costs a zipformer 3 ms a step. So an
    attribute is rewound when it was assigned to, and a list or an object that was changed in place is not.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        # torch's own layers keep all their state in buffers.
        own = [(name, part) for name, part in module.named_modules() if not type(part).__module__.startswith("torch.")]
        self._names = [name for name, _ in own]
        self._dicts = [vars(part) for _, part in own]
        self._members = {id(part) for part in module.modules()}
        self._slots = internals.buffer_slots(module)
        self._initial = list(map(dict.copy, self._dicts))
        self._journal: list[tuple[dict[str, Any], str, Any]] | None = None

    def install(self, patches: Patches) -> None:
        def journalled(change: Callable[..., None]) -> Callable[..., None]:
            def note_and_change(module: torch.nn.Module, name: str, *value: Any) -> None:
                if self._journal is not None and id(module) in self._members:
                    self._journal.append((module.__dict__, name, module.__dict__.get(name, _ABSENT)))
                change(module, name, *value)

            return note_and_change

        patches.wrap(torch.nn.Module, "__setattr__", journalled)
        patches.wrap(torch.nn.Module, "__delattr__", journalled)

    def take(self) -> Snapshot:
        """Only the newest snapshot can be restored, as often as needed, and only while `install` is in force."""
        self._journal = []
        buffers = [holder[key] for _, holder, key in self._slots]
        copies = [(buffer, None if buffer is None else buffer.detach().clone()) for buffer in buffers]
        return Snapshot(self._journal, copies)

    def release(self) -> None:
        self._journal = None

    def restore(self, snapshot: Snapshot) -> None:
        while snapshot.journal:
            attributes, name, before = snapshot.journal.pop()
            if before is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = before
        for (_, holder, key), (buffer, value) in zip(self._slots, snapshot.buffers, strict=True):
            holder[key] = buffer
            if buffer is not None and value is not None:
                buffer.data.copy_(value)

    def export(self) -> dict[str, Any]:
        """The buffers, and the attributes that training has changed. The others stay the script's to set."""
        attributes: dict[str, dict[str, Any]] = {}
        for name, live, initial in zip(self._names, self._dicts, self._initial, strict=True):
            for key, value in live.items():
                changed = value is not initial.get(key, _ABSENT) or key in MODULE_STATE
                if changed and key != "training" and isinstance(value, (*_PLAIN, torch.Tensor)):
                    attributes.setdefault(name, {})[key] = _portable(value)
        buffers = {name: _portable(holder[key]) for name, holder, key in self._slots if holder[key] is not None}
        return {"attributes": attributes, "buffers": buffers}

    def load(self, exported: dict[str, Any], device: torch.device) -> None:
        for name, live, initial in zip(self._names, self._dicts, self._initial, strict=True):
            for key, value in list(live.items()):
                if key != "training" and isinstance(value, (*_PLAIN, torch.Tensor)):
                    if key in initial:
                        live[key] = initial[key]
                    else:
                        del live[key]
            for key, value in exported["attributes"].get(name, {}).items():
                live[key] = value.to(device) if isinstance(value, torch.Tensor) else value
        for name, holder, key in self._slots:
            saved = exported["buffers"].get(name)
            if saved is not None and holder[key] is not None and holder[key].shape == saved.shape:
                holder[key].data.copy_(saved)
            elif saved is not None:
                holder[key] = saved.to(device)


def _portable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return float(value) if isinstance(value, float) else value


def copy_gradients(parameters: list[torch.nn.Parameter]) -> Gradients:
    """The gradients accumulated so far. Unless the loop accumulates there are none, and nothing is copied."""
    gradients = list(map(operator.attrgetter("grad"), parameters))
    if set(map(type, gradients)) <= {type(None)}:
        return None
    return [None if gradient is None else gradient.clone() for gradient in gradients]


def set_gradients(parameters: list[torch.nn.Parameter], gradients: Gradients) -> None:
    for parameter, gradient in zip(parameters, gradients or [None] * len(parameters), strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
