"""All that training changes, wherever it lives. The skip, the rollback, the resume and the check for NaN read it."""

import weakref
from collections.abc import Collection, Container, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from safetrain.backend import internals
from safetrain.backend.ddp import unwrap
from safetrain.patching import Patches
from safetrain.state import entries, health, reach, rewind, snapshot
from safetrain.state.changes import Changes
from safetrain.state.entries import Description, Entries
from safetrain.state.epoch_state import EPOCHS
from safetrain.state.loading import Merger
from safetrain.state.numbers import Numbers
from safetrain.state.reach import Kind, Reach
from safetrain.state.snapshot import ModelState
from safetrain.state.training import Training

VARIABLES = "variables"  # the scope of the loop's local variables
POSITIONS = "iterators"  # and that of its counting iterators, such as `enumerate`
ARGUMENTS = "arguments"
RESULTS = "results"  # what each of the epoch's calls has returned


class Export(NamedTuple):
    changed: Entries
    above: Entries  # what was computed before the step loop, by lines that a resume runs again with later state
    problems: list[str]  # a sentence on each thing that is newly found not to be kept


@dataclass
class Snapshot:
    objects: rewind.Snapshot
    modules: list[tuple[ModelState, snapshot.Snapshot]]

    def from_now(self) -> "Snapshot":
        """The same, but it leaves the modules' attributes as they have been assigned so far."""
        return Snapshot(self.objects, [(state, replace(own, start=len(own.journal))) for state, own in self.modules])


class Registry:
    """It lasts from one epoch to the next. `model_state` has the buffers and attributes of the model itself."""

    def __init__(self, training: Training, model_state: ModelState) -> None:
        self.model_state = model_state
        self.positions: dict[str, int] = {}
        self.results: dict[int, Any] = {}
        self._reach = Reach(str(each.__module__).partition(".")[0] for each in training.functions)
        self._model_bytes = sum(each.numel() * each.element_size() for each in training.parameters)
        self._changes = Changes(self._reach, self._model_bytes)
        self._rewinder = rewind.Rewinder(self._reach)
        self._module_states = weakref.WeakKeyDictionary[torch.nn.Module, ModelState]()
        self._named: set[entries.Path] = set()
        self._scopes: dict[str, MutableMapping[Any, Any]] = {}  # that a step can change
        self._outer_scopes: dict[str, MutableMapping[Any, Any]] = {}  # that only the epoch loop can reach
        self._remade: set[entries.Path] = set()
        self._training = training

    def see(self, training: Training) -> None:
        """At each epoch's start, find what can be reached."""
        self._training = training
        module = training.module
        apart = [training.model, training.model_avg, *training.ignored, *module.modules(), *module.buffers()]
        apart += [*training.train_loaders.values(), *training.valid_loaders.values(), *training.parameters]
        self._stops = {id(each): each for each in apart if each is not None}
        code = [*dict.fromkeys(map(type, module.modules())), *internals.forward_hooks(module)]
        named = self._reach.named_scopes(
            [*training.functions, *code, training.arguments, *training.scopes.values()], self._stops
        )
        self._scopes = {**training.scopes, **named, ARGUMENTS: dict(training.arguments)}
        outer = training.epoch_state
        self._outer_scopes = {**(outer.scopes if outer else {}), RESULTS: self.results}
        self._remade = {(EPOCHS, name) for name in outer.remade()} if outer else set()
        self._remade |= {(ARGUMENTS, name) for name in training.arguments}  # the call's line makes them
        self.positions.clear()
        is_first = not self._changes.knows(ARGUMENTS)
        self._begin([name for name in self._all_scopes if not self._changes.knows(name)])
        if is_first and outer and (weights := set(map(id, outer.changed_weights()))):
            now = self._describe(with_payloads=False)
            kept = (path for path, (kind, _) in now.entries.items() if kind in entries.WITH_TENSORS)
            self._changes.note_restored(path for path in kept if id(now.live[path]) in weights)

    @property
    def _all_scopes(self) -> dict[str, MutableMapping[Any, Any]]:
        return {**self._outer_scopes, **self._scopes}

    @property
    def variables(self) -> MutableMapping[str, Any]:
        return self._scopes[VARIABLES]

    def forget_first_values(self) -> None:
        """Count changes from the next call of `see`."""
        self._changes = Changes(self._reach, self._model_bytes)

    def install(self, patches: Patches) -> None:
        self._patches = patches
        self._installed: dict[ModelState, list[torch.Tensor]] = {self.model_state: list(self._training.parameters)}
        self.model_state.install(patches)
        self._rewinder.install(patches)
        patches.callback(self._rewinder.stop_recording)
        patches.callback(lambda: self._scopes.pop(VARIABLES, None))  # they may hold memory on a GPU

    def enter_loop(self, variables: MutableMapping[str, Any]) -> None:
        self._scopes.update({VARIABLES: variables, POSITIONS: self.positions})
        self._begin([VARIABLES])

    def _begin(self, scopes: list[str]) -> None:
        if scopes:
            self._changes.begin(scopes, self._describe)

    # A skip

    def take(self) -> Snapshot:
        objects = self._rewinder.take(self._scopes.values(), self._stops, self._weights)
        states = dict.fromkeys([self.model_state, *map(self._state_of, objects.modules)])
        return Snapshot(objects, [(state, state.take()) for state in states])

    def _weights(self, objects: rewind.Snapshot) -> list[torch.Tensor]:
        weights = list(self._installed[self.model_state])
        for module in objects.modules:
            if (state := self._state_of(module)) not in self._installed:
                self._installed[state] = [each for each in module.parameters() if id(each) not in self._stops]
                state.install(self._patches)
            weights += self._installed[state]
        return weights

    def _state_of(self, module: torch.nn.Module) -> ModelState:
        module = unwrap(module)
        if module not in self._module_states:
            self._module_states[module] = ModelState(module, self._stops.values())
        return self._module_states[module]

    def trainable(self, taken: Snapshot) -> list[torch.Tensor]:
        """Every tensor that a backward pass may give a gradient to."""
        own = self._training.parameters
        others = taken.objects.watched[len(own) :]
        for optimizer in taken.objects.optimizers:
            listed = [each for group in optimizer.param_groups for each in group["params"]]
            if not all(map(self._stops.__contains__, map(id, listed))):
                others += [each for each in listed if id(each) not in self._stops]
        return [*own, *{id(each): each for each in others if each.requires_grad and each.is_leaf}.values()]

    def missed(self, taken: Snapshot, stepped: Collection[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that have changed since `taken` and have no copy. Later steps will copy them."""
        return self._rewinder.missed(taken.objects, stepped)

    def restore(self, taken: Snapshot) -> None:
        self._rewinder.restore(taken.objects)
        for state, own in reversed(taken.modules):
            state.restore(own)

    def release(self, taken: Snapshot) -> None:
        """The step can no longer be rewound."""
        self.stop_recording()
        for state, _ in taken.modules:
            state.release()

    def stop_recording(self) -> None:
        self._rewinder.stop_recording()

    def numbers(self) -> Numbers:
        """The loop's own variables are left out. They reach a loss function only as its arguments."""
        roots = [scope for name, scope in self._scopes.items() if name not in (VARIABLES, POSITIONS)]
        found = [*self._reach.walk(roots, self._stops), (self._training.module, reach.Kind.MODULE)]
        modules = [each for value, kind in found if kind is reach.Kind.MODULE for each in value.modules()]
        plain = (
            reach.contents_of(value, kind) for value, kind in found if kind in (reach.Kind.DICT, reach.Kind.OBJECT)
        )
        return Numbers([*(each for each in plain if len(each) <= reach.MOST_ITEMS), *map(vars, modules)])

    # Names and health

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The weights outside the model: those of other modules, and single tensors that are trained."""
        seen = set()
        for path, value in self._describe(with_payloads=False).live.items():
            name = entries.describe_path(path)
            if id(value) in self._stops or id(value) in seen:
                continue
            seen.add(id(value))
            if self._reach.kind(value) is Kind.MODULE:
                yield from ((f"{name}.{key}", each) for key, each in value.named_parameters())
            elif self._reach.kind(value) is Kind.TENSOR:
                yield name, value

    def names_of(self, tensors: Collection[torch.Tensor]) -> list[str]:
        named = (*self.named_tensors(), *self._training.module.named_parameters())
        names = {id(tensor): name for name, tensor in named}
        return [names.get(id(tensor), f"a tensor of shape {list(tensor.shape)}") for tensor in tensors]

    def poisoned(self) -> list[str]:
        """Other tensors may hold infinities by design."""
        weights = {
            name: tensor
            for name, tensor in self.named_tensors()
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        }
        return health.poisoned(weights)

    # A resume point

    def _describe(self, *, with_payloads: bool = True) -> Description:
        def of_module(module: torch.nn.Module) -> Any:
            if not with_payloads:
                return None
            return {"weights": dict(unwrap(module).state_dict()), "state": self._state_of(module).export()}

        by_name = {id(each): each for each in self._training.stateful().values()}
        elsewhere = {**self._stops, **by_name}
        return Description(self._all_scopes, self._reach, elsewhere, of_module, self._changes.is_leak, self._turn)

    def _turn(self, path: entries.Path) -> int:
        """An object keeps the path that it was first seen under, whatever variables come to hold it later."""
        outer = self._training.epoch_state
        if path[0] == VARIABLES:  # they are gone when the loop's function has returned
            return 4
        if outer is not None and path[0] in outer.scopes:
            return 0 if outer.is_home(path) else 3
        return 1 if self._changes.is_home(path) else 2

    def export(self) -> Export:
        now = self._describe()
        changed = self._changes.changed(now)
        above = self._changes.unchanged(VARIABLES, now, changed)
        for path, entry in self._changes.unchanged(ARGUMENTS, now, changed).items():
            if len(path) == 2 and entry[0] == "value":
                above[path] = entry
        problems = []
        for path, reason in self._changes.not_kept(changed, now, self._remade):
            if not any(path[:length] in self._named for length in range(2, len(path) + 1)):
                self._named.add(path)
                problems.append(f"{entries.describe_path(path)}: {reason}")
        return Export(changed, above, problems)

    def load(self, saved: Entries, *, only: Container[str] | None = None, rolling_back: bool = False) -> list[str]:
        """Load those scopes, or else all but the loop's own. Returns the names of what could not be restored."""
        every = self._all_scopes
        gone = []
        if only is None:
            only = every.keys() - {VARIABLES, POSITIONS}
            gone = [path[:2] for path in saved if path[0] not in (*only, VARIABLES, POSITIONS)]
        scopes = {name: scope for name, scope in every.items() if name in only}
        saved = {path: entry for path, entry in saved.items() if path[0] in scopes}
        now = self._describe()
        wanted, lost = self._changes.wanted(saved, now, drop_new=rolling_back)
        merger = Merger(wanted, now, self._reach, self._training.device, self._load_module)
        merger.merge(scopes)
        self._changes.note_restored(saved)
        failed = [path for path in (*merger.failed, *lost) if path[0] in scopes]
        return list(dict.fromkeys(map(entries.describe_path, (*failed, *gone))))

    def load_outer(self, saved: Entries) -> None:
        """What the lines between two calls of the loop can see."""
        self.load(saved, only=self._all_scopes.keys() - {ARGUMENTS, VARIABLES, POSITIONS})

    def plain_arguments(self, saved: Entries) -> dict[str, Any]:
        """The numbers and texts that the loop was called with."""
        return {
            path[1]: value for path, (kind, value) in saved.items() if path[:-1] == (ARGUMENTS,) and kind == "value"
        }

    def _load_module(self, module: torch.nn.Module, payload: dict[str, Any]) -> None:
        unwrap(module).load_state_dict(payload["weights"])
        device = next((each.device for each in module.parameters()), self._training.device)
        self._state_of(module).load(payload["state"], device)
