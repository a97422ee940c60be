"""What a resume point holds, and putting it back into a live run."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from safetrain.backend.ddp import Replica
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import icefall_files, mismatches, sharing
from safetrain.checkpoint.point import Facts, Point, Position, RankState
from safetrain.errors import UsageError
from safetrain.recipe import rates, tokens
from safetrain.records import ledger
from safetrain.state import health, snapshot
from safetrain.state.entries import Entries
from safetrain.state.registry import Registry
from safetrain.state.training import Training, is_stateful
from safetrain.text import one_line


class Stateful(Protocol):
    """All parts share one dict, in which each has keys of its own. They are missing in icefall's files."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class TrainingState:
    rank: int
    registry: Registry
    replica: Replica
    facts: Facts
    parts: list[Stateful]  # that are the same on every rank
    lost: list[str] = field(default_factory=list)  # the names of what the last load could not restore

    def gather(self, loop: Training, own: RankState, votes: VoteGroup) -> list[RankState]:
        """A collective call. On rank 0 it gives each rank's own part, which is `own` and all that differs by rank."""
        own.model = self.registry.model_state.export()
        own.counters = loop.counters()
        own.other_gradients = {
            name: each.grad for name, each in self.registry.named_tensors() if each.is_leaf and each.grad is not None
        }
        if self.replica.has_unreduced:
            own.unreduced = [parameter.grad for parameter in loop.parameters] if self.rank else True
        if self.rank:
            own.optimizers = {name: loop.optimizers[name].state_dict() for name in _with_own_weights(loop)}
        return sharing.gather(own, votes)

    def point(self, loop: Training, position: Position, ranks: list[RankState]) -> Point:
        gradients = [parameter.grad for parameter in loop.parameters]
        return Point(
            position,
            objects={name: value.state_dict() for name, value in {"model": loop.module, **loop.stateful()}.items()},
            counters=loop.counters(),
            facts=self.facts,
            ranks=ranks,
            gradients=gradients if any(each is not None for each in gradients) else None,
            parts={key: value for part in self.parts for key, value in part.state_dict().items()},
            code=loop.code_checksum,
        )

    def restore(self, loop: Training, point: Point, path: Path, *, rolling_back: bool = False) -> list[str]:
        """Load all but the data position and the generators. Returns notes on what was lacking or has changed."""
        source, ours = point.objects.get("bpe_model"), self.facts.tokens
        theirs = point.facts.tokens or (source and tokens.token_set_in(source, loop.arguments))
        if theirs and ours and theirs != ours:
            difference = mismatches.differing_tokens(theirs, ours, source, loop)
            raise UsageError(f"{path} {difference}. {mismatches.same_tokens(loop.params)}")
        for part in self.parts:
            part.load_state_dict(point.parts)
        notes = self.load(loop, point, path, rolling_back=rolling_back)
        if self._has_new_seed(point):
            notes.append(f"--seed is now {self.facts.flags['seed']}, so the saved random states are not used")
        return notes

    def load(self, loop: Training, point: Point, path: Path, *, rolling_back: bool = False) -> list[str]:
        """Load the user's objects, but for the loop's local variables. It can be done again."""
        checkpoint, own, notes, name = point.objects, self.own_part(point), [], "model"
        stateful = loop.stateful()
        if point.version in (None, 1):  # these files hold every argument that has a `state_dict` by its name
            others = {key: value for key, value in loop.arguments.items() if key != "model" and is_stateful(value)}
            stateful |= {key: value for key, value in others.items() if isinstance(checkpoint.get(key), Mapping)}
        try:
            loop.module.load_state_dict(icefall_files.weights_of(checkpoint))
            for name, live in stateful.items():
                state = own.optimizers.get(name, checkpoint.get(name))
                if name == "model_avg" and state is None:
                    state = icefall_files.weights_of(checkpoint)
                    notes.append("repaired: model_avg was missing, and starts again from the model")
                elif name == "model_avg" and not point.is_icefalls:
                    # The recipe's first save turns it from float64 into float32 for good.
                    live.to(next(tensor.dtype for _, tensor in health.float_tensors(state)))
                if state:
                    live.load_state_dict(copy.deepcopy(state) if name in loop.schedulers else state)
                elif name in loop.optimizers:
                    notes.append(f"the file has no {name} state, so that starts afresh")
        except (RuntimeError, ValueError, KeyError) as error:
            saved, live = point.facts.args, self.facts.args
            if words := mismatches.other_tokens(str(error), loop.params) or mismatches.other_flags(saved, live):
                raise UsageError(f"{path} {words}") from None
            raise UsageError(
                f"the {name} in {path} does not fit this script's: {one_line(error, 400)} "
                "Use the code and the flags that it was trained with, or another experiment folder."
            ) from None
        if own.changed is not None:
            self.lost = self.registry.load(own.changed, rolling_back=rolling_back)
        loop.params.update(point.counters | own.counters)
        if loop.scaling and loop.step:  # a scaler makes its tensors when it is first used
            loop.scaler.scale(torch.zeros((), device=loop.device))
        if own.model is not None:
            self.registry.model_state.load(own.model, loop.device)
        self._load_gradients(loop, point, own)
        rates.set_factor(loop, rates.factor(loop))
        if any(checkpoint.get(name) for name in loop.optimizers):
            notes += rates.follow_changed_flag(loop, point.facts.flags, self.facts.flags)
        return notes

    def _load_gradients(self, loop: Training, point: Point, own: RankState) -> None:
        unreduced = own.unreduced
        snapshot.set_gradients(loop.parameters, unreduced if isinstance(unreduced, list) else point.gradients)
        others = {name: each for name, each in self.registry.named_tensors() if each.is_leaf and each.requires_grad}
        snapshot.set_gradients(list(others.values()), [own.other_gradients.get(name) for name in others])
        self.replica.has_unreduced = unreduced is not None
        self.replica.note_restored_gradients()

    def own_part(self, point: Point) -> RankState:
        """This rank's part. A rank that the saved run did not have takes rank 0's, without its generators."""
        ranks = point.ranks
        own = sharing.resolve(ranks, self.rank) if self.rank < len(ranks) else replace(ranks[0], rng=None)
        if not self._has_new_seed(point):
            return own
        return replace(
            own,
            rng=None,
            loop_rng={},
            feeds={name: _without_generators(feed) for name, feed in own.feeds.items()},
            changed=None if own.changed is None else _without_random(own.changed),
            above=_without_random(own.above),
        )

    def own_page(self, point: Point) -> ledger.Page:
        """Of the ledger. With another number of ranks, rank 0 takes over all of them."""
        pages = [ledger.Page.of(own.ledger) for own in point.ranks]
        if len(pages) == self.facts.setup["world_size"]:
            return pages[self.rank]
        return ledger.total([] if self.rank else pages)

    def has_same_settings(self, loop: Training, point: Point) -> bool:
        """Whether the flags, the number of ranks and the loop's source are as they were."""
        ours, theirs = self.facts, point.facts
        return (ours.args, ours.setup, loop.code_checksum) == (theirs.args, theirs.setup, point.code)

    def _has_new_seed(self, point: Point) -> bool:
        seeds = point.facts.flags.get("seed"), self.facts.flags.get("seed")
        return None not in seeds and seeds[0] != seeds[1]


def _with_own_weights(loop: Training) -> list[str]:
    """The optimizers that also train something outside the model, which DDP does not keep equal on all ranks."""
    shared = set(map(id, loop.parameters))
    groups = {name: getattr(optimizer, "param_groups", ()) for name, optimizer in loop.optimizers.items()}
    return [
        name for name in groups if any(id(each) not in shared for group in groups[name] for each in group["params"])
    ]


def _without_random(saved: Entries) -> Entries:
    return {path: entry for path, entry in saved.items() if entry[0] != "random"}


def _without_generators(feed: dict[str, Any]) -> dict[str, Any]:
    """A stream's workers keep their counts of batches."""
    workers = {worker: {"drawn": each.get("drawn", 0)} for worker, each in feed.get("workers", {}).items()}
    return {**feed, "rng": None, "owned": None, **({"workers": workers} if "workers" in feed else {})}
