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
from safetrain.checkpoint.point import AtFetch, Facts, Point, Position, RankState
from safetrain.conventions.names import BPE_MODEL, MODEL_AVERAGE, SEED, WORLD_SIZE
from safetrain.errors import UsageError
from safetrain.recipe import rates, tokens
from safetrain.recipe.checkpoints import MODEL
from safetrain.records import ledger
from safetrain.state import health, snapshot
from safetrain.state.entries import Entries
from safetrain.state.registry import Registry
from safetrain.state.training import Training, is_stateful
from safetrain.text import one_line


class Stateful(Protocol):
    """A part of safetrain whose state a point holds.

    All parts share one dict, in which each has keys of its own. Those keys are missing in icefall's files.
    """

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class TrainingState:
    """Makes points of one rank's live state, and loads them into it."""

    rank: int
    registry: Registry
    replica: Replica
    facts: Facts
    parts: list[Stateful]  # Their state is the same on every rank.
    lost: list[str] = field(default_factory=list)  # the names of what the last load could not restore

    def gather(self, training: Training, own: RankState, votes: VoteGroup) -> list[RankState]:
        """Add to `own` all else that differs by rank. All ranks call it together, and rank 0 gets the parts of all."""
        own.model = self.registry.model_state.export()
        own.counters = training.counters()
        own.other_gradients = {
            name: each.grad for name, each in self.registry.named_tensors() if each.is_leaf and each.grad is not None
        }
        if self.replica.has_unreduced:
            own.unreduced = True if self.rank == 0 else [parameter.grad for parameter in training.parameters]
        if self.rank != 0:
            own.optimizers = {name: training.optimizers[name].state_dict() for name in _with_own_weights(training)}
        return sharing.gather(own, votes)

    def point(self, training: Training, position: Position, ranks: list[RankState]) -> Point:
        """Return a point that refers to the live tensors. It must be copied or written before training goes on."""
        gradients = [parameter.grad for parameter in training.parameters]
        objects = {MODEL: training.module, **training.stateful()}
        return Point(
            position,
            objects={name: value.state_dict() for name, value in objects.items()},
            counters=training.counters(),
            facts=self.facts,
            ranks=ranks,
            gradients=gradients if any(each is not None for each in gradients) else None,
            parts={key: value for part in self.parts for key, value in part.state_dict().items()},
            code=training.code_checksum,
        )

    def restore(self, training: Training, point: Point, path: Path, *, rolling_back: bool = False) -> list[str]:
        """Load all but the data position and the generators. Return notes on what was lacking or has changed."""
        self._require_same_tokens(training, point, path)
        for part in self.parts:
            part.load_state_dict(point.parts)
        notes = self.load(training, point, path, rolling_back=rolling_back)
        if self._has_new_seed(point):
            notes.append(f"--seed is now {self.facts.flags[SEED]}, so the saved random states are not used")
        return notes

    def _require_same_tokens(self, training: Training, point: Point, path: Path) -> None:
        source = point.objects.get(BPE_MODEL)
        saved = point.facts.tokens
        if not saved and source:
            saved = tokens.token_set_in(source, training.arguments)
        live = self.facts.tokens
        if saved and live and saved != live:
            difference = mismatches.differing_tokens(saved, live, source, training)
            raise UsageError(f"{path} {difference}. {mismatches.same_tokens(training.params)}")

    def load(self, training: Training, point: Point, path: Path, *, rolling_back: bool = False) -> list[str]:
        """Load the user's objects, but for the loop's local variables, and return notes. It can be done again."""
        own = self.own_part(point)
        notes = self._load_objects(training, point, own, path)
        if own.at_fetch is None:
            self.lost = self.registry.load(own.changed, rolling_back=rolling_back)
        training.params.update(point.counters | own.counters)
        if training.scaling and training.step:  # A scaler makes its tensors when it is first used.
            training.scaler.scale(torch.zeros((), device=training.device))
        if own.model is not None:
            self.registry.model_state.load(own.model, training.device)
        self._load_gradients(training, point, own)
        rates.set_factor(training, rates.factor(training))
        if any(point.objects.get(name) for name in training.optimizers):
            rates.follow_changed_flag(training, point.facts.flags, self.facts.flags)
        return notes

    def _load_objects(self, training: Training, point: Point, own: RankState, path: Path) -> list[str]:
        """Load the model, and the other objects that the point holds by name."""
        checkpoint = point.objects
        objects = _held_by_name(training, point)
        notes = []
        name = MODEL
        try:
            training.module.load_state_dict(icefall_files.weights_of(checkpoint))
            for name, live in objects.items():
                state = own.optimizers.get(name, checkpoint.get(name))
                if name == MODEL_AVERAGE and state is None:
                    state = icefall_files.weights_of(checkpoint)
                    notes.append("repaired: model_avg was missing, and starts again from the model")
                elif name == MODEL_AVERAGE and not point.is_icefalls:
                    # The recipe's first save turns it from float64 into float32 for good.
                    live.to(next(tensor.dtype for _, tensor in health.float_tensors(state)))
                if state:
                    live.load_state_dict(copy.deepcopy(state) if name in training.schedulers else state)
                elif name in training.optimizers:
                    notes.append(f"the file has no {name} state, so that starts afresh")
        except (RuntimeError, ValueError, KeyError) as error:
            words = mismatches.other_tokens(str(error), training.params)
            words = words or mismatches.other_flags(error, point.facts.args, self.facts.args)
            if words:
                raise UsageError(f"{path} {words}") from None
            raise UsageError(
                f"the {name} in {path} does not fit this script's: {one_line(error, 400)} "
                "Use the code and the flags that it was trained with, or another experiment folder."
            ) from None
        return notes

    def _load_gradients(self, training: Training, point: Point, own: RankState) -> None:
        unreduced = own.unreduced
        snapshot.set_gradients(training.parameters, unreduced if isinstance(unreduced, list) else point.gradients)
        others = {name: each for name, each in self.registry.named_tensors() if each.is_leaf and each.requires_grad}
        snapshot.set_gradients(list(others.values()), [own.other_gradients.get(name) for name in others])
        self.replica.has_unreduced = unreduced is not None
        self.replica.note_restored_gradients()

    def own_part(self, point: Point) -> RankState:
        """Return this rank's part. A rank that the saved run did not have takes rank 0's, without its generators."""
        if self.rank < len(point.ranks):
            own = sharing.resolve(point.ranks, self.rank)
        else:
            own = replace(point.ranks[0], rng=None)
        return _without_random_states(own) if self._has_new_seed(point) else own

    def own_page(self, point: Point) -> ledger.Page:
        """Return this rank's page of the ledger. With another number of ranks, rank 0 takes over all the pages."""
        pages = [ledger.Page.of(own.ledger) for own in point.ranks]
        if len(pages) == self.facts.setup[WORLD_SIZE]:
            return pages[self.rank]
        return ledger.total(pages if self.rank == 0 else [])

    def has_same_settings(self, training: Training, point: Point) -> bool:
        """Return whether the flags, the number of ranks and the loop's source are as they were."""
        saved = point.facts
        return (
            self.facts.args == saved.args and self.facts.setup == saved.setup and training.code_checksum == point.code
        )

    def _has_new_seed(self, point: Point) -> bool:
        saved = point.facts.flags.get(SEED)
        live = self.facts.flags.get(SEED)
        return saved is not None and live is not None and saved != live


def _held_by_name(training: Training, point: Point) -> dict[str, Any]:
    """Return the live objects, other than the model, whose state the point should hold under their names."""
    objects = training.stateful()
    if point.holds_arguments:
        for name, value in training.arguments.items():
            if name != MODEL and is_stateful(value) and isinstance(point.objects.get(name), Mapping):
                objects[name] = value
    return objects


def _with_own_weights(training: Training) -> list[str]:
    """Return the optimizers that also train something outside the model, which DDP does not keep equal on all ranks."""
    in_model = set(map(id, training.parameters))
    found = []
    for name, optimizer in training.optimizers.items():
        trained = {id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]}
        if not trained <= in_model:
            found.append(name)
    return found


def _without_random_states(own: RankState) -> RankState:
    at_fetch = own.at_fetch
    if at_fetch is not None:
        at_fetch = AtFetch(at_fetch.totals, {}, at_fetch.next_feed)
    return replace(
        own,
        rng=None,
        at_fetch=at_fetch,
        feeds={name: _feed_without_generators(feed) for name, feed in own.feeds.items()},
        validation_feeds={name: _feed_without_generators(feed) for name, feed in own.validation_feeds.items()},
        changed=_entries_without_generators(own.changed),
        above=_entries_without_generators(own.above),
    )


def _entries_without_generators(saved: Entries) -> Entries:
    return {path: entry for path, entry in saved.items() if entry[0] != "random"}


def _feed_without_generators(feed: dict[str, Any]) -> dict[str, Any]:
    """A stream's workers keep their counts of batches."""
    kept = {**feed, "rng": None, "owned": None, "shared": None}
    if "workers" in feed:
        kept["workers"] = {worker: {"drawn": each.get("drawn", 0)} for worker, each in feed["workers"].items()}
    return kept
