"""Which modules do not learn, and whether the recipe means that."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from safetrain.policy.alarms import Alarm
from safetrain.text import some

LONGEST_WATCH = 128  # After this many steps, a module that only one batch in twenty needs has had such a batch.
# These are shares of the trainable weights.
_LARGE = 1 / 3
_NEGLIGIBLE = 0.001
# These match the names of a recipe's settings.
_FREEZES = re.compile(r"freez|frozen")
_WARMS_UP = re.compile(r"warm.*(step|batch)")

_TO_FREEZE = "To freeze it on purpose, set requires_grad=False."

Shares = dict[str, float]  # each module's share of the trainable weights, by its name. The model's own name is empty.


@dataclass
class Watched:
    """What has been seen of a model's trainable parameters, by their names."""

    sizes: dict[str, int]
    unreached: set[str]  # These have had no gradient.
    zero: set[str]  # These have had none, or only zeros.
    unchanged: set[str]
    unlisted: set[str]  # These are in no optimizer.
    steps: int
    whole_epoch: bool  # Those steps include a whole epoch.
    rate_is_zero: bool


def _modules(names: Collection[str], sizes: Mapping[str, int]) -> Shares:
    """Return the outermost modules all of whose parameters are among `names`, except for negligible ones."""
    weights: Counter[str] = Counter()
    named_weights: Counter[str] = Counter()
    for name, size in sizes.items():
        for module in _modules_around(name):
            weights[module] += size
            if name in names:
                named_weights[module] += size

    complete = {module for module in weights if named_weights[module] == weights[module]}
    shares = {}
    for module, size in weights.items():
        parent = module.rpartition(".")[0]
        is_outermost = not module or parent not in complete
        if module in complete and is_outermost and size > _NEGLIGIBLE * weights[""]:
            shares[module] = size / weights[""]
    return shares


def _modules_around(parameter: str) -> list[str]:
    """Return the modules that hold a parameter. For "a.b.weight" they are "", "a" and "a.b"."""
    parts = parameter.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def _is_in_force(params: Mapping[str, object], pattern: re.Pattern[str], step: int) -> bool:
    """Whether a setting with such a name is on. A number other than 1 is taken for the step at which it ends."""
    for key, value in params.items():
        if not pattern.search(str(key)):
            continue
        if isinstance(value, (int, float)) and (value == 1 or value > step):
            return True
        if isinstance(value, (str, list, tuple)) and value:
            return True
    return False


def _proven(seen: Watched, names: Collection[str], but_for: Collection[str] = ()) -> Shares:
    """Return the modules made up of the parameters in `names` that have been watched for long enough.

    Layers are dropped at random and some heads are seldom used, so a smaller module needs more steps. Modules that lie
    within those of the parameters in `but_for` are left out.
    """
    excluded = _modules(but_for, seen.sizes)
    modules = {
        name: share
        for name, share in _modules(names, seen.sizes).items()
        if not any(_is_within(name, outer) for outer in excluded)
    }
    steps_for_any = 30 if seen.whole_epoch else LONGEST_WATCH
    steps_for_large = 6 if seen.whole_epoch else 16
    if seen.steps >= steps_for_any:
        return modules
    if seen.steps >= steps_for_large:
        return {name: share for name, share in modules.items() if share >= _LARGE}
    return {}


def _is_within(module: str, outer: str) -> bool:
    return not outer or f"{module}.".startswith(f"{outer}.")


def _alarm(cause: str, modules: Shares, what_happened: str, advice: str) -> Alarm:
    largest_first = sorted(modules, key=lambda name: modules[name], reverse=True)
    names = [name or "the whole model" for name in largest_first]
    seen = f"{some(names)} ({sum(modules.values()):.1%} of the trainable weights) {what_happened}"
    return Alarm(cause, seen, advice, {"modules": names})


def _why_unchanged(seen: Watched) -> str:
    unlisted = (seen.unlisted & seen.unchanged) - seen.zero
    if unlisted:
        return f"Such parameters are in no optimizer, as {min(unlisted)}. Add them. {_TO_FREEZE}"
    if seen.rate_is_zero:
        return "The learning rate is 0. Check its flag and the scheduler."
    return "Check that its optimizer steps, and that the learning rate is not too small for the weights' precision."


def judge(seen: Watched, params: Mapping[str, object], step: int, *, adversarial: bool) -> Iterator[Alarm]:
    """Yield the alarms about modules that get no gradient or do not change, unless the recipe's settings explain it."""
    if _is_in_force(params, _FREEZES, step):
        return

    # Some recipes give a part of their loss the weight 0 at first: a joiner's, or a discriminator's.
    is_warming_up = _is_in_force(params, _WARMS_UP, step) and sum(_modules(seen.zero, seen.sizes).values()) < _LARGE
    without_gradient = seen.unreached if adversarial or is_warming_up else seen.zero
    if modules := _proven(seen, without_gradient):
        advice = f"The forward pass seems to bypass it, or the loss to leave out its output. {_TO_FREEZE}"
        yield _alarm("no_gradient", modules, f"got no gradient in {seen.steps} steps", advice)

    has_stepped = len(seen.unchanged) < len(seen.sizes) or seen.rate_is_zero or seen.steps >= LONGEST_WATCH
    if not has_stepped:
        return
    if modules := _proven(seen, seen.unchanged, but_for=seen.zero):
        what_happened = f"got gradients, and did not change in {seen.steps} steps"
        yield _alarm("unchanged", modules, what_happened, _why_unchanged(seen))
