"""All that training changes, wherever it lives. The skip, the rollback, the resume and the check for NaN read it."""

import enum
import weakref
from collections.abc import Collection, Container, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from safetrain.backend.ddp import unwrap
from safetrain.patching import Patches
from safetrain.state import code_scopes, entries, health, reach, sources
from safetrain.state.changes import ChangeTracker
from safetrain.state.entries import Description, Entries
from safetrain.state.epoch_state import EPOCHS, EpochState
from safetrain.state.loading import Merger
from safetrain.state.numbers import Numbers
from safetrain.state.reach import Kind, Reach
from safetrain.state.rewind import ObjectSnapshot, Rewinder
from safetrain.state.snapshot import ModelState, ModuleSnapshot
from safetrain.state.training import Training

# These are the names of scopes. A scope is a mapping of variables, and its name begins the paths of their entries.
VARIABLES = "variables"  # the loop's local variables
POSITIONS = "iterators"  # the counts of its counting iterators, such as `enumerate`
ARGUMENTS = "arguments"  # what the loop was called with
RESULTS = "results"  # what each of the epoch's calls has returned
_LOOP_SCOPES = (VARIABLES, POSITIONS)  # These exist only while the step loop runs.

Scopes = dict[str, MutableMapping[Any, Any]]


class _Precedence(enum.IntEnum):
    """Decides under which of its paths an object is stored. The lowest wins.

    An object keeps the path that it was first seen under, whatever variables come to hold it later.
    """

    FIRST_SEEN_BY_EPOCH_LOOP = 0
    FIRST_SEEN_BY_REGISTRY = 1
    NEW_IN_REGISTRY = 2
    NEW_IN_EPOCH_LOOP = 3
    LOCAL_VARIABLE = 4  # It is gone when the loop's function has returned.


class Export(NamedTuple):
    """The registry's part of a resume point."""

    changed: Entries
    above: Entries  # what the lines above the step loop have computed. A resume runs them again, with later state.
    problems: list[str]  # a sentence on each thing that is newly found not to be kept


@dataclass
class StepSnapshot:
    """The state at the start of a step, to which a skip returns."""

    objects: ObjectSnapshot
    modules: list[tuple[ModelState, ModuleSnapshot]]

    def from_now(self) -> "StepSnapshot":
        """Return the same snapshot, except that it leaves the modules' attributes as they have been assigned so far."""
        modules = [(state, replace(own, journal_start=len(own.journal))) for state, own in self.modules]
        return StepSnapshot(self.objects, modules)


class Registry:
    """Finds the state of one model's training, and rewinds, exports and loads it. It lasts from epoch to epoch.

    `model_state` has the buffers and attributes of the model itself. In each epoch, call `see`, then `install`, and
    then `enter_loop`. In each step, call `take`, then `restore` as often as needed, and at last `release`.
    """

    def __init__(self, training: Training, model_state: ModelState) -> None:
        self.model_state = model_state
        self.positions: dict[str, int] = {}
        self.results: dict[int, Any] = {}
        self._training = training
        for function in training.functions:
            sources.note_training_function(function)
        self._reach = Reach()
        self._model_bytes = sum(each.numel() * each.element_size() for each in training.parameters)
        self._changes = ChangeTracker(self._reach, self._model_bytes)
        self._rewinder = Rewinder(self._reach)
        self._module_states = weakref.WeakKeyDictionary[torch.nn.Module, ModelState]()
        self._reported: set[entries.Path] = set()  # the paths that an export has listed among its problems

        # `see` sets these.
        self._excluded: dict[int, object] = {}  # the objects that are kept in another way, or not at all, by id
        self._step_scopes: Scopes = {}  # those that a step can change
        self._outer_scopes: Scopes = {}  # those that only the epoch loop can reach
        self._remade: set[entries.Path] = set()  # the variables that a resume assigns by running their lines again

        # `install` sets these.
        self._patches: Patches
        self._installed: dict[ModelState, list[torch.Tensor]] = {}  # the weights of each module that is being watched

    def begin_epoch(self, training: Training) -> None:
        """Find what the loop can reach. Call this at the start of each epoch."""
        self._training = training
        self._excluded = _excluded_from(training)
        code = code_scopes.code_of(training.module)
        roots = [*training.functions, *code, training.arguments, *training.scopes.values()]
        named = code_scopes.scopes_named_by(roots, self._reach, self._excluded)
        self._step_scopes = {**training.scopes, **named, ARGUMENTS: dict(training.arguments)}

        self._outer_scopes = {}
        self._remade = {(ARGUMENTS, name) for name in training.arguments}  # The line of the call makes them.
        epoch_state = training.epoch_state
        if epoch_state is not None:
            self._outer_scopes.update(epoch_state.scopes)
            self._remade.update((EPOCHS, name) for name in epoch_state.remade())
        self._outer_scopes[RESULTS] = self.results
        self.positions.clear()

        is_first_sight = not self._changes.knows(ARGUMENTS)
        new_scopes = [name for name in self._all_scopes if not self._changes.knows(name)]
        if new_scopes:
            self._changes.begin(new_scopes, self._describe)
        if is_first_sight and epoch_state is not None:
            self._note_earlier_changes(epoch_state)

    def _note_earlier_changes(self, epoch_state: EpochState) -> None:
        """Count as state the tensors and modules that the epoch loop had changed before the registry first saw them."""
        changed_ids = {id(each) for each in epoch_state.changed_weights()}
        if not changed_ids:
            return
        now = self._describe(module_payloads=False)
        with_tensors = [path for path, (kind, _) in now.entries.items() if kind in entries.WITH_TENSORS]
        self._changes.note_restored(path for path in with_tensors if id(now.live[path]) in changed_ids)

    @property
    def _all_scopes(self) -> Scopes:
        return {**self._outer_scopes, **self._step_scopes}

    @property
    def variables(self) -> MutableMapping[str, Any]:
        """The local variables that the loop has passed to `enter_loop`."""
        return self._step_scopes[VARIABLES]

    def forget_first_values(self) -> None:
        """Count changes from the next call of `see`."""
        self._changes = ChangeTracker(self._reach, self._model_bytes)

    def install(self, patches: Patches) -> None:
        """Watch for changes to attributes and weights, until `patches` are undone."""
        self._patches = patches
        self._installed = {self.model_state: list(self._training.parameters)}
        self.model_state.install(patches)
        self._rewinder.install(patches)
        patches.callback(self._rewinder.stop_recording)
        patches.callback(self._drop_variables)

    def _drop_variables(self) -> None:
        """Let go of the loop's variables, which may hold memory on a GPU."""
        self._step_scopes.pop(VARIABLES, None)

    def enter_loop(self, variables: MutableMapping[str, Any]) -> None:
        """Add the loop's local variables. Call this when the lines above the step loop have run."""
        self._step_scopes[VARIABLES] = variables
        self._step_scopes[POSITIONS] = self.positions
        self._changes.begin([VARIABLES], self._describe)

    # A skip

    def take(self) -> StepSnapshot:
        """Take the snapshot that `restore` returns to."""
        found = self._rewinder.take(self._step_scopes.values(), self._excluded, self._watch_modules)
        states = dict.fromkeys([self.model_state, *map(self._state_of, found.modules)])
        return StepSnapshot(found, [(state, state.take()) for state in states])

    def _watch_modules(self, modules: list[torch.nn.Module]) -> list[torch.Tensor]:
        """Begin to watch those of `modules` that are new. Return the model's weights, followed by all of theirs."""
        weights = list(self._installed[self.model_state])
        for module in modules:
            state = self._state_of(module)
            if state not in self._installed:
                self._installed[state] = [each for each in module.parameters() if id(each) not in self._excluded]
                state.install(self._patches)
            weights += self._installed[state]
        return weights

    def _state_of(self, module: torch.nn.Module) -> ModelState:
        module = unwrap(module)
        if module not in self._module_states:
            self._module_states[module] = ModelState(module, foreign=self._excluded.values())
        return self._module_states[module]

    def trainable(self, taken: StepSnapshot) -> list[torch.Tensor]:
        """Return every tensor that a backward pass may give a gradient to. The model's parameters come first."""
        of_model = self._training.parameters
        others = taken.objects.watched[len(of_model) :]
        for optimizer in taken.objects.optimizers:
            listed = [each for group in optimizer.param_groups for each in group["params"]]
            # This runs in every step, and most optimizers have only the model's parameters. So that is tested quickly.
            if not all(map(self._excluded.__contains__, map(id, listed))):
                others += [each for each in listed if id(each) not in self._excluded]
        distinct = {id(each): each for each in others if each.requires_grad and each.is_leaf}
        return [*of_model, *distinct.values()]

    def missed(self, taken: StepSnapshot, stepped: Collection[torch.Tensor]) -> list[torch.Tensor]:
        """Return the tensors that have changed since `taken` and have no copy. Later steps will copy them."""
        return self._rewinder.missed(taken.objects, stepped)

    def restore(self, taken: StepSnapshot) -> None:
        """Take back what has changed since `taken`."""
        taken.objects.restore()
        for state, own in reversed(taken.modules):
            state.restore(own)

    def release(self, taken: StepSnapshot) -> None:
        """Stop keeping track for `taken`. Call this when the step will not be rewound any more."""
        self.stop_recording()
        for state, _ in taken.modules:
            state.release()

    def stop_recording(self) -> None:
        """Stop copying the weights whose `.data` is used. Call this when the step can no longer fail."""
        self._rewinder.stop_recording()

    def numbers(self) -> Numbers:
        """Copy the scalars that a loss function may read.

        The loop's own variables are left out, since they reach a loss function only as its arguments.
        """
        roots = [scope for name, scope in self._step_scopes.items() if name not in _LOOP_SCOPES]
        mappings = []
        modules: list[torch.nn.Module] = []
        for value, kind in self._reach.walk(roots, self._excluded):
            if kind is Kind.MODULE:
                modules += value.modules()
            elif kind in (Kind.DICT, Kind.OBJECT):
                contents = reach.contents_of(value, kind)
                if len(contents) <= reach.MAX_COPIED_ITEMS:
                    mappings.append(contents)
        modules += self._training.module.modules()
        return Numbers([*mappings, *map(vars, modules)])

    # Names and health

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors outside the model with their names: the weights of other modules, and single tensors."""
        seen = set()
        for path, value in self._describe(module_payloads=False).live.items():
            if id(value) in self._excluded or id(value) in seen:
                continue
            seen.add(id(value))
            kind = self._reach.kind(value)
            if kind is Kind.MODULE:
                module_name = entries.describe_path(path)
                for name, parameter in value.named_parameters():
                    yield f"{module_name}.{name}", parameter
            elif kind is Kind.TENSOR:
                yield entries.describe_path(path), value

    def names_of(self, tensors: Collection[torch.Tensor]) -> list[str]:
        """Return a name for each tensor, as the user would know it."""
        named = (*self.named_tensors(), *self._training.module.named_parameters())
        names = {id(tensor): name for name, tensor in named}
        return [names.get(id(tensor), f"a tensor of shape {list(tensor.shape)}") for tensor in tensors]

    def poisoned(self) -> list[str]:
        """Return the names of the weights outside the model that are not finite.

        Tensors that are no weights are not checked, since they may hold infinities by design.
        """
        weights = {
            name: tensor
            for name, tensor in self.named_tensors()
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        }
        return health.poisoned(weights)

    # A resume point

    def _describe(self, *, module_payloads: bool = True) -> Description:
        """Describe all scopes. Without `module_payloads` that is cheaper, and the entries of modules are empty."""

        def module_payload(module: torch.nn.Module) -> dict[str, Any] | None:
            if not module_payloads:
                return None
            return {"weights": dict(unwrap(module).state_dict()), "state": self._state_of(module).export()}

        held_by_name = {id(each): each for each in self._training.stateful().values()}
        return Description(
            self._all_scopes,
            self._reach,
            {**self._excluded, **held_by_name},
            module_payload=module_payload,
            is_leak=self._changes.is_leak,
            precedence=self._precedence,
        )

    def _precedence(self, path: entries.Path) -> _Precedence:
        scope = path[0]
        if scope == VARIABLES:
            return _Precedence.LOCAL_VARIABLE
        epoch_state = self._training.epoch_state
        if epoch_state is not None and scope in epoch_state.scopes:
            if epoch_state.is_first_path(path):
                return _Precedence.FIRST_SEEN_BY_EPOCH_LOOP
            return _Precedence.NEW_IN_EPOCH_LOOP
        if self._changes.is_first_path(path):
            return _Precedence.FIRST_SEEN_BY_REGISTRY
        return _Precedence.NEW_IN_REGISTRY

    def export(self) -> Export:
        """Return the state for a resume point. Its tensors are the live ones."""
        now = self._describe()
        changed = self._changes.changed(now)
        above = self._changes.unchanged(VARIABLES, now, changed)
        for path, entry in self._changes.unchanged(ARGUMENTS, now, changed).items():
            if _is_scalar_argument(path, entry):
                above[path] = entry
        problems = []
        for path, reason in self._changes.not_kept(changed, now, self._remade):
            if not self._has_reported(path):
                self._reported.add(path)
                problems.append(f"{entries.describe_path(path)}: {reason}")
        for state in dict.fromkeys([self.model_state, *self._module_states.values()]):
            for name in state.not_kept():
                problems.append(f"the module attribute {name} has changed, and is too large to keep. Make it a buffer")
        return Export(changed, above, problems)

    def _has_reported(self, path: entries.Path) -> bool:
        """Return whether an export has listed a problem with that path, or with something that holds it."""
        return any(path[:length] in self._reported for length in range(2, len(path) + 1))

    def load(self, saved: Entries, *, only: Container[str] | None = None, rolling_back: bool = False) -> list[str]:
        """Load the scopes in `only`, or else all but the loop's own. Return the names of what could not be restored."""
        all_scopes = self._all_scopes
        gone = []  # the variables of scopes that the script no longer has
        if only is None:
            only = all_scopes.keys() - _LOOP_SCOPES
            gone = [path[:2] for path in saved if path[0] not in all_scopes and path[0] not in _LOOP_SCOPES]
        scopes = {name: scope for name, scope in all_scopes.items() if name in only}
        saved = {path: entry for path, entry in saved.items() if path[0] in scopes}

        now = self._describe()
        wanted, lost = self._changes.wanted(saved, now, drop_new=rolling_back)
        merger = Merger(wanted, now, self._reach, self._training.device, self._load_module)
        merger.merge(scopes)
        self._changes.note_restored(saved)

        failed = [path for path in (*merger.failed, *lost) if path[0] in scopes]
        names = [entries.describe_path(path) for path in (*failed, *gone)]
        return list(dict.fromkeys(names))

    def load_outer(self, saved: Entries) -> None:
        """Load only what the lines between two calls of the loop can see."""
        self.load(saved, only=self._all_scopes.keys() - {ARGUMENTS, *_LOOP_SCOPES})

    def plain_arguments(self, saved: Entries) -> dict[str, Any]:
        """Return the scalars that the loop was called with when `saved` was exported, by name."""
        arguments = {}
        for path, entry in saved.items():
            if _is_scalar_argument(path, entry):
                _, name = path
                _, value = entry
                arguments[name] = value
        return arguments

    def _load_module(self, module: torch.nn.Module, payload: dict[str, Any]) -> None:
        unwrap(module).load_state_dict(payload["weights"])
        device = next((each.device for each in module.parameters()), self._training.device)
        self._state_of(module).load(payload["state"], device)


def _excluded_from(training: Training) -> dict[int, object]:
    """Return, by id, the objects that the registry does not go into: the model, the loaders and what is ignored."""
    excluded = [
        training.model,
        training.model_avg,
        *training.ignored,
        *training.module.modules(),
        *training.module.buffers(),
        *training.train_loaders.values(),
        *training.valid_loaders.values(),
        *training.parameters,
    ]
    return {id(each): each for each in excluded if each is not None}


def _is_scalar_argument(path: entries.Path, entry: entries.Entry) -> bool:
    kind, _ = entry
    return path[:-1] == (ARGUMENTS,) and kind == "value"
