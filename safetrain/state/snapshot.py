"""The state of a model, other than its weights, that a forward or backward pass changes."""

from dataclasses import dataclass
from typing import Any

import torch

from safetrain.adapters import internals
from safetrain.adapters.loop import MODULE_STATE

_PLAIN = (type(None), bool, int, float, str)
_ABSENT = object()

Gradients = list[torch.Tensor | None] | None


@dataclass
class Snapshot:
    attributes: list[dict[str, Any]]
    buffers: list[tuple[torch.Tensor | None, torch.Tensor | None]]  # each buffer, and a copy of its value


class ModelState:
    """Buffers and plain attributes, such as `Whiten.prob`. The modules are walked once, here.

    An attribute is rewound when it was assigned to. A list or an object that was changed in place is not.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        # torch's own layers keep all their state in buffers, and they are half of a zipformer's modules.
        own = [(name, part) for name, part in module.named_modules() if not type(part).__module__.startswith("torch.")]
        self._names = [name for name, _ in own]
        self._dicts = [vars(part) for _, part in own]
        self._slots = internals.buffer_slots(module)
        self._initial = list(map(dict.copy, self._dicts))

    def take(self) -> Snapshot:
        buffers = [holder[key] for _, holder, key in self._slots]
        copies = [(buffer, None if buffer is None else buffer.detach().clone()) for buffer in buffers]
        return Snapshot(list(map(dict.copy, self._dicts)), copies)

    def restore(self, snapshot: Snapshot) -> None:
        for live, saved in zip(self._dicts, snapshot.attributes, strict=True):
            for key in live.keys() - saved.keys():
                del live[key]
            live.update(saved)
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
    gradients = [parameter.grad for parameter in parameters]
    if all(gradient is None for gradient in gradients):
        return None
    return [None if gradient is None else gradient.clone() for gradient in gradients]


def set_gradients(parameters: list[torch.nn.Parameter], gradients: Gradients) -> None:
    for parameter, gradient in zip(parameters, gradients or [None] * len(parameters), strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
