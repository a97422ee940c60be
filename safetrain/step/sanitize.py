"""`guard.sanitize`: the named modules' non-finite outputs become zeros, and are counted."""

import fnmatch
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from safetrain.errors import UsageError
from safetrain.patching import Patches
from safetrain.state import health
from safetrain.step import results
from safetrain.text import suggest


class Sanitizer:
    """Replaces NaN and inf by zeros in the outputs of the modules that match `patterns`.

    Each call of such a module costs one host-device sync. A finite output is passed on untouched.
    """

    def __init__(self, module: torch.nn.Module, patterns: Sequence[str]) -> None:
        self.counts: Counter[str] = Counter()
        self._gradient_hooks = ExitStack()
        self._modules: dict[str, torch.nn.Module] = {}
        known = dict(module.named_modules()) if patterns else {}
        for pattern in patterns:
            names = fnmatch.filter(known, pattern) or fnmatch.filter(known, pattern.removeprefix("module."))
            if not names:
                raise UsageError(f"guard.sanitize: the model has no module {pattern}.{suggest(pattern, known)}")
            self._modules.update({name: known[name] for name in names})

    def install(self, patches: Patches, active: Callable[[], bool]) -> None:
        """Hook the modules. The hooks act only while `active` returns True."""
        for name, module in self._modules.items():
            hook = functools.partial(self._after_forward, name, active)
            patches.callback(module.register_forward_hook(hook, with_kwargs=True).remove)
        patches.callback(self.reset)

    def reset(self) -> Counter[str]:
        """End an attempt, and return how many values each module had replaced in it."""
        self._gradient_hooks.close()
        counts, self.counts = self.counts, Counter()
        return counts

    def _after_forward(
        self,
        name: str,
        active: Callable[[], bool],
        module: torch.nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        output: object,
    ) -> object:
        """Return the cleaned output, or None to keep the module's own. It is the module's forward hook."""
        if not active() or not health.non_finite(output):
            return None
        # A zero gradient times the NaN that the module saved is still NaN, so what leaves it backwards is cleaned too.
        for tensor in (*module.parameters(), *results.tensors((args, kwargs))):
            if tensor.requires_grad:
                self._gradient_hooks.callback(tensor.register_hook(_zeroed).remove)

        def clean(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            self.counts[name] += int((~tensor.isfinite()).sum())
            return _zeroed(tensor)

        return results.map_tensors(output, clean)


def _zeroed(tensor: torch.Tensor) -> torch.Tensor:
    """Replace NaN and inf by zeros. As a gradient hook, it gets None for a gradient that is undefined."""
    return tensor if tensor is None else torch.nan_to_num(tensor, nan=0.0, posinf=0.0, neginf=0.0)
