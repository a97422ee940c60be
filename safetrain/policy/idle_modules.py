"""Which modules do not learn, and whether the recipe means that."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from safetrain.policy.alarms import Alarm
from safetrain.text import some

LONGEST_WATCH = 128  # steps. A module that only one batch in twenty needs has had one by then.
_LARGE, _NEGLIGIBLE = 1 / 3, 0.001  # shares of the trainable weights
_FREEZES, _WARMS_UP = re.compile(r"freez|frozen"), re.compile(r"warm.*(step|batch)")


@dataclass
class Watched:
    """What has been seen of a model's trainable parameters, by their names."""

    sizes: dict[str, int]
    unreached: set[str]  # they have had no gradient
    zero: set[str]  # they have had none, or one of zeros
    unchanged: set[str]
    unlisted: set[str]  # in no optimizer
    steps: int
    whole_epoch: bool  # is among those steps
    rate_is_zero: bool


def _modules(names: Collection[str], sizes: Mapping[str, int]) -> dict[str, float]:
    """The outermost modules all of whose parameters are among `names`, with their shares of the weights."""
    whole, within = Counter[str](), Counter[str]()
    for name, size in sizes.items():
        for end in [0, *(dot.start() for dot in re.finditer(r"\.", name))]:
            whole[name[:end]] += size
            within[name[:end]] += size * (name in names)
    full = {module for module in whole if within[module] == whole[module]}
    outermost = [module for module in whole if module in full and (not module or module.rpartition(".")[0] not in full)]
    return {module: whole[module] / whole[""] for module in outermost if whole[module] > _NEGLIGIBLE * whole[""]}


def _lasts(params: Mapping[str, Any], pattern: re.Pattern[str], step: int) -> bool:
    """Whether a setting with such a name is on. A number is taken for the step at which it ends."""
    values = [value for key, value in params.items() if pattern.search(str(key))]
    is_on = (value is True or value == 1 or value > step for value in values if isinstance(value, (int, float)))
    return any(is_on) or any(value for value in values if isinstance(value, (str, list, tuple)))


def judge(seen: Watched, params: Mapping[str, Any], step: int, *, adversarial: bool) -> Iterator[Alarm]:
    """Layers are dropped at random and some heads are seldom used, so a smaller share needs more steps."""
    if _lasts(params, _FREEZES, step):
        return

    def proven(names: Collection[str], but_for: Collection[str] = ()) -> tuple[str, dict[str, Any]] | None:
        told = _modules(but_for, seen.sizes)
        modules = {
            name: share
            for name, share in _modules(names, seen.sizes).items()
            if not any(not outer or f"{name}.".startswith(f"{outer}.") for outer in told)
        }
        is_large = max(modules.values(), default=0) >= _LARGE
        needed = ((16, 6) if is_large else (LONGEST_WATCH, 30))[seen.whole_epoch]
        if not modules or seen.steps < needed:
            return None
        modules = (
            modules
            if seen.steps >= (LONGEST_WATCH, 30)[seen.whole_epoch]
            else {name: share for name, share in modules.items() if share >= _LARGE}
        )
        names = [name or "the whole model" for name in sorted(modules, key=modules.__getitem__, reverse=True)]
        return f"{some(names)} ({sum(modules.values()):.1%} of the trainable weights)", {"modules": names}

    # Some recipes give a part of their loss the weight 0 at first: a joiner's, or a discriminator's.
    waits = adversarial or (_lasts(params, _WARMS_UP, step) and sum(_modules(seen.zero, seen.sizes).values()) < _LARGE)
    freeze = "To freeze it on purpose, set requires_grad=False."
    if found := proven(seen.unreached if waits else seen.zero):
        advice = f"The forward pass seems to bypass it, or the loss to leave out its output. {freeze}"
        yield Alarm("no_gradient", f"{found[0]} got no gradient in {seen.steps} steps", advice, found[1])
    has_stepped = len(seen.unchanged) < len(seen.sizes) or seen.rate_is_zero or seen.steps >= LONGEST_WATCH
    if has_stepped and (found := proven(seen.unchanged, but_for=seen.zero)):
        if unlisted := (seen.unlisted & seen.unchanged) - seen.zero:
            advice = f"Such parameters are in no optimizer, as {min(unlisted)}. Add them. {freeze}"
        elif seen.rate_is_zero:
            advice = "The learning rate is 0. Check its flag and the scheduler."
        else:
            advice = (
                "Check that its optimizer steps, "
                "and that the learning rate is not too small for the weights' precision."
            )
        yield Alarm(
            "unchanged", f"{found[0]} got gradients, and did not change in {seen.steps} steps", advice, found[1]
        )
