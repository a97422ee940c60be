"""Watching the weights: whether they get gradients, change, and stay the same on all ranks.

Each reading is copied to the host without a wait, and read after the next step's sync.
"""

from collections.abc import Iterator, Sequence

import torch

from safetrain.backend import devices, internals
from safetrain.backend.ddp import Replica
from safetrain.policy import idle_modules
from safetrain.policy.alarms import Alarm
from safetrain.state.training import Training
from safetrain.text import some

Digests = dict[str, int]

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightWatch:
    def __init__(self) -> None:
        self.steps, self.was_reduced = 0, False
        self._live: dict[str, torch.nn.Parameter] = {}
        self._unreached: set[str] = set()
        self._zero: set[str] = set()
        self._unchanged: Digests | None = None
        self._norms: tuple[list[str], torch.Tensor] | None = None
        self._digests: list[tuple[list[str], torch.Tensor]] = []

    def begin(self, loop: Training) -> None:
        """At each epoch's start. An engine's or FSDP's parameters may be shards, or empty."""
        is_sharded = loop.has_engine or "FullySharded" in type(loop.model).__name__
        named = () if is_sharded else loop.module.named_parameters()
        live = {
            name: each
            for name, each in named
            if each.requires_grad and each.numel() and type(each) is torch.nn.Parameter
        }
        if live.keys() != self._live.keys():
            self.steps, self._unreached, self._zero, self._unchanged = 0, set(live), set(live), None
            self._live, self._norms, self._digests = live, None, []
            self.take_digests()
        self._live = live

    def see_gradients(self, *, reduced: bool) -> None:
        """After a backward pass. Once every parameter has had a gradient, it costs nothing."""
        self.was_reduced |= reduced
        self._read_norms()
        found = {name: grad for name in self._zero if (grad := self._live[name].grad) is not None}
        self._unreached -= found.keys()
        if found and (self.steps < idle_modules.LONGEST_WATCH or not self.steps % 50):
            with devices.unless_memory_is_short():
                self._norms = list(found), devices.stash(internals.norms(list(found.values()), 1))

    def _read_norms(self) -> None:
        if self._norms is not None:
            self._zero -= {name for name, norm in zip(self._norms[0], self._norms[1].tolist(), strict=True) if norm}
            self._norms = None

    def take_digests(self) -> None:
        """The sum of each parameter's bits as integers, which any change is all but sure to alter."""
        groups: dict[tuple[torch.dtype, torch.device], list[str]] = {}
        for name, each in self._live.items():
            if each.element_size() in _INTEGERS:
                groups.setdefault((_INTEGERS[each.element_size()], each.device), []).append(name)
        with devices.unless_memory_is_short():
            self._digests = [
                (
                    names,
                    devices.stash(
                        torch.stack([self._live[name].detach().view(kind).sum(dtype=kind) for name in names])
                    ),
                )
                for (kind, _), names in groups.items()
            ]

    def read_digests(self) -> Digests:
        """There must have been a sync since they were taken."""
        digests = {
            name: value for names, values in self._digests for name, value in zip(names, values.tolist(), strict=True)
        }
        before, self._digests = digests if self._unchanged is None else self._unchanged, []
        if digests:
            self._unchanged = {name: value for name, value in before.items() if digests[name] == value}
        return digests

    def alarms(self, loop: Training, *, whole_epoch: bool) -> Iterator[Alarm]:
        """Call it after `read_digests`."""
        if whole_epoch:
            self._read_norms()
        groups = [group for each in loop.optimizers.values() for group in getattr(each, "param_groups", ())]
        rates = {id(each): float(group.get("lr", 1)) for group in groups for each in group["params"]}
        rate_is_zero = bool(rates) and not any(rates.values())
        # A module in eval mode, or with a rate of 0 beside others that train, is frozen on purpose.
        resting = {id(each) for part in loop.module.modules() if not part.training for each in part.parameters(False)}
        resting = (resting if loop.module.training else set()) | {
            key for key, rate in rates.items() if not rate and not rate_is_zero
        }
        live = {name: each for name, each in self._live.items() if each.requires_grad and id(each) not in resting}
        unlisted = {name for name, each in live.items() if rates and id(each) not in rates}
        sizes, unchanged = {name: each.numel() for name, each in live.items()}, live.keys() & (self._unchanged or {})
        seen = idle_modules.Watched(
            sizes, self._unreached, self._zero, unchanged, unlisted, self.steps, whole_epoch, rate_is_zero
        )
        if sizes:
            yield from idle_modules.judge(seen, loop.params, loop.step, adversarial=len(loop.optimizers) > 1)

    def drift(self, ranks: Sequence[Digests], replica: Replica) -> Alarm | None:
        shared = [name for name in ranks[0] if all(name in own for own in ranks) and name not in replica.ignored]
        differing = [name for name in shared if len({own[name] for own in ranks}) > 1]
        if not differing:
            return None
        prints = [tuple(own[name] for name in differing) for own in ranks]
        odd = [rank for rank, each in enumerate(prints) if each != max(prints, key=prints.count)]
        who = f"rank {some(map(str, odd))} and the others" if 2 * len(odd) < len(ranks) else "the ranks"
        seen = (
            f"the weights of {who} have drifted apart, in {len(differing)} of {len(shared)} tensors: "
            f"{some(differing, 3)}"
        )
        advice = (
            "Something changes them on some ranks only, such as a learning rate that differs, "
            "a skipped optimizer step, "
            "or an update in the forward pass. Do the same on every rank."
            if self.was_reduced
            else "No step has gone through DDP's forward, "
            "so the gradients are never averaged and each rank trains a model "
            "of its own. Call the DDP model itself, and not its `.module`."
        )
        return Alarm("drift", seen, advice, {"rank": odd[0] if 2 == 2 * len(odd) < len(ranks) else None})
