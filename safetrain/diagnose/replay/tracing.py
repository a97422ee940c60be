"""Finding the first module whose output or gradient is not finite. Too slow for training, so only replay does it."""

import functools
import math
from collections import deque

import torch

from safetrain.diagnose.replay.verdict import Magnitude
from safetrain.patching import Patches
from safetrain.state import health

_LEAD_UP = 6


class Tracer:
    """Hooks on every module of a model, which last as long as `patches`. `module` names the first bad one."""

    def __init__(self, model: torch.nn.Module, patches: Patches) -> None:
        self.module: str | None = None
        self.what: str | None = None  # This is "output" or "gradient".
        self._recent: deque[Magnitude] = deque(maxlen=_LEAD_UP)
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hook = functools.partial(self._after_forward, name or "<model>")
                patches.callback(module.register_forward_hook(hook).remove)

    @property
    def lead_up(self) -> list[Magnitude]:
        """The largest magnitudes in the last modules that ran, ending with the bad one."""
        return list(self._recent)

    def _after_forward(self, name: str, module: torch.nn.Module, args: object, output: object) -> None:
        for _, tensor in health.float_tensors(output):
            # -inf is a legal log-probability or mask.
            largest = float(tensor.detach().max())
            self._note(name, "output", tensor, bad=math.isnan(largest) or largest == math.inf)
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(self._on_gradient, name))

    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        """Note a gradient on its way into the module `name`. If it is bad, whatever ran backward before made it."""
        if gradient is not None:
            self._note(name, "gradient", gradient, bad=not health.is_finite(gradient))

    def _note(self, name: str, what: str, tensor: torch.Tensor, *, bad: bool) -> None:
        if self.module is None:
            peak = float(tensor.detach().float().nan_to_num(0, 0, 0).abs().max())
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._recent.append({"module": name, "what": what, "max_abs": peak, "dtype": dtype, "finite": not bad})
            if bad:
                self.module = name
                self.what = what
