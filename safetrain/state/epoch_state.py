"""What the script's epoch loop carries from one epoch to the next, as the lines at the top of an epoch find it.

A resume runs those lines again before it restores the point, so they must find the same. The registry has the rest.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from safetrain.backend import internals, pytree
from safetrain.state import entries, objects, rng
from safetrain.state.changes import ChangeTracker, size_of
from safetrain.state.code_scopes import scopes_named_by
from safetrain.state.entries import EPOCH_SCOPE_PREFIX, Description, Entries
from safetrain.state.loading import Merger
from safetrain.state.namespaces import ReadOnly
from safetrain.state.reach import Kind, Reach
from safetrain.state.switches import Owner, Switches
from safetrain.state.training import is_optimizer, is_scaler, is_scheduler

EPOCHS = "epochs"  # the scope of the epoch loop's own variables

_MAX_TENSOR_BYTES = 1 << 20  # Tensors are restored for the lines at the top of an epoch up to this total size.
_CANNOT_BE_MADE = (Kind.OTHER, Kind.CODE, Kind.STATEFUL, Kind.MODULE, Kind.RUNNING)


class EpochState:
    """The state of an epoch loop, which is noted at the top of each epoch and can be set again in a new process.

    `variables` are those that the loop uses, and `temporary` names the ones among them that each epoch sets anew.
    `start` is the state at the top of the current epoch, which that epoch's resume points hold.
    """

    def __init__(
        self,
        variables: MutableMapping[str, Any],
        temporary: Collection[str] = (),
        global_variables: MutableMapping[str, Any] | None = None,
        ignored: Iterable[object] = (),
    ) -> None:
        self.variables = variables
        self.start: dict[str, Any] = {}
        self._temporary = set(temporary)
        self._reach = Reach()
        self._ignored = {id(each): each for each in ignored}

        self.scopes = {EPOCHS: variables, EPOCH_SCOPE_PREFIX + "globals": global_variables or {}}
        named = scopes_named_by(self.scopes.values(), self._reach, self._ignored)
        for name, scope in named.items():
            self.scopes[EPOCH_SCOPE_PREFIX + name] = scope

        self._changes = ChangeTracker(self._reach, model_bytes=0)
        self._changes.begin(self.scopes, self._describe)
        self._switches = Switches()
        self._switches.before_lines(self._switch_owners())
        self._rebuilt_earlier: set[str] = set()
        self._at_loop_entry = _Bindings(variables)
        self._at_epoch_top = self._at_loop_entry
        self._generators = rng.Generators(torch.device("cpu"))

    def _describe(self) -> Description:
        lasting = {name: value for name, value in self.variables.items() if name not in self._temporary}
        return Description(
            {**self.scopes, EPOCHS: lasting},
            self._reach,
            {**self._loaded_by_name(), **self._ignored},
            module_payload=lambda module: entries.fingerprint(module.state_dict()),
            precedence=lambda path: 0 if self.is_first_path(path) else 1,
        )

    def _loaded_by_name(self) -> dict[int, object]:
        """Return the optimizers, schedulers and scalers, by id.

        A resume loads these by their names, and notes which of the script's settings that undoes.
        """
        found = {}
        for value, kind in self._reach.walk(self.scopes.values(), ()):
            if kind not in (Kind.OBJECT, Kind.STATEFUL):
                continue
            if is_optimizer(value) or is_scheduler(value) or is_scaler(value):
                found[id(value)] = value
        return found

    def is_first_path(self, path: entries.Path) -> bool:
        """Return whether an object had that path when the loop was entered. That is the same in every process."""
        return self._changes.is_first_path(path)

    def _switch_owners(self) -> dict[str, Owner]:
        """Return the modules and loaders that the loop can reach, each under the first of its names."""
        owners: dict[str, Owner] = {}
        seen = set(self._ignored)
        for path, value in Description(self.scopes, self._reach, self._ignored).live.items():
            scope, variable = path[:2]
            if scope == EPOCHS and variable in self._temporary:
                continue
            # A list of loaders has a single entry, so its members have no paths of their own yet.
            if isinstance(value, (list, tuple)):
                candidates = [((*path, index), each) for index, each in enumerate(value)]
            else:
                candidates = [(path, value)]
            for own_path, each in candidates:
                if isinstance(each, (torch.nn.Module, DataLoader)) and id(each) not in seen:
                    seen.add(id(each))
                    owners[entries.describe_path(own_path)] = each
        return owners

    def begin_epoch(self, saved: dict[str, Any] | None = None) -> None:
        """Call this before the lines at the top of each epoch.

        To resume, pass as `saved` what `for_point` gave in this epoch in an earlier process.
        """
        if saved is not None:
            self._load(saved)
        kept = _without_large_tensors(self._changes.changed(self._describe()))
        self.start = {
            "changed": copy.deepcopy(pytree.to_cpu(kept)),
            "switches": self._switches.after_lines(self._switch_owners()),
            "rng": rng.portable(self._generators.capture()),
        }
        self._rebuilt_earlier = set(self._switches.rebuilt)
        self._at_epoch_top = _Bindings(self.variables)

    def for_point(self, train_loaders: Collection[object]) -> dict[str, Any]:
        """Return `start`, with the names of the loaders whose persistent workers the script itself has started."""
        warm_loaders = []
        for name, owner in self._switch_owners().items():
            is_plain_loader = getattr(type(owner), "__iter__", None) is DataLoader.__iter__
            is_for_training = any(owner is each for each in train_loaders)
            if is_plain_loader and not is_for_training and internals.keeps_workers(owner):
                warm_loaders.append(name)
        return {**self.start, "warm_loaders": warm_loaders}

    def _start_workers(self, names: Collection[str]) -> None:
        """Persistent workers draw a seed when they start. That must happen before the generators are restored."""
        for name, owner in self._switch_owners().items():
            if name in names and isinstance(owner, DataLoader) and owner.persistent_workers:
                iter(owner)

    def _load(self, saved: dict[str, Any]) -> None:
        self._start_workers(saved.get("warm_loaders", ()))
        # Failures are ignored here. They are reported later, when the point is restored.
        merger = Merger(saved["changed"], self._describe(), self._reach, self._device(), load_module=lambda *_: None)
        merger.merge(self.scopes)
        del merger  # It holds the objects that have just been replaced.
        self._changes.note_restored(saved["changed"])
        self._switches.write(self._switch_owners(), saved["switches"])
        self._generators.restore(saved["rng"])

    def _device(self) -> torch.device:
        """Return the device of the first parameter that the loop can reach."""
        for owner in self._switch_owners().values():
            if isinstance(owner, torch.nn.Module):
                parameter = next(owner.parameters(), None)
                if parameter is not None:
                    return parameter.device
        return torch.device("cpu")

    def before_training(self) -> None:
        """Call this before each call of the training loop, when the lines above that call have run."""
        self._switches.after_lines(self._switch_owners())

    def after_training(self) -> None:
        """Call this when the training loop has returned, before the lines below its call."""
        self._switches.before_lines(self._switch_owners())

    def changed_weights(self) -> list[object]:
        """Return the tensors and modules that have changed since the loop was entered, even if `start` lacks them."""
        now = self._describe()
        changed = self._changes.changed(now)
        return [now.live[path] for path, (kind, _) in changed.items() if kind in entries.WITH_TENSORS]

    def remade(self) -> set[str]:
        """Return the variables that this epoch's lines have assigned, and so will assign again after a resume."""
        assigned = {name for name, value in self.variables.items() if not self._at_epoch_top.had(name, value)}
        return self._temporary | assigned

    def not_kept(self) -> Iterator[str]:
        """Yield a sentence for each thing that earlier epochs have done, and that a resume cannot do again."""
        remade = self.remade()
        for name, value in self.variables.items():
            if name in self._temporary or self._at_loop_entry.had(name, value):
                continue
            if isinstance(self.variables, ReadOnly):
                yield f"{name}: it is a local variable that the loop assigns. Keep its value in a dict"
            elif name not in remade and self._cannot_be_made(value):
                yield f"{name}: an earlier epoch has made its {type(value).__name__}, which a resume cannot do"
        for name in sorted(self._rebuilt_earlier):
            yield f"{name}: an earlier epoch has changed its layers, hooks or functions, and a resume would not"

    def _cannot_be_made(self, value: object) -> bool:
        # The registry can load a module into the one that a new process begins with, and reports it if there is none.
        return self._reach.kind(value) in _CANNOT_BE_MADE and not isinstance(value, torch.nn.Module)


class _Bindings:
    """Remembers which value each variable had at one moment. It refers to objects weakly wherever Python allows it."""

    def __init__(self, variables: MutableMapping[str, Any]) -> None:
        self._tests = {name: _test_for(value) for name, value in variables.items()}

    def had(self, name: str, value: object) -> bool:
        """Return whether the variable had this very object, or an equal scalar."""
        return name in self._tests and self._tests[name](value)


def _test_for(value: object) -> Callable[[object], bool]:
    if isinstance(value, objects.SCALARS):
        return lambda other: other is value or (type(other) is type(value) and other == value)
    ids = objects.ids_of([value])
    return lambda other: id(other) in ids


def _without_large_tensors(changed: Entries) -> Entries:
    """Leave out the modules, and of the other entries with tensors keep the smallest, up to a total size."""
    sizes = {path: size_of(entry) for path, entry in changed.items() if entry[0] in entries.WITH_TENSORS}
    left_out = {path for path, (kind, _) in changed.items() if kind == "module"}
    total = 0
    for path in sorted(sizes, key=lambda path: sizes[path]):
        total += sizes[path]
        if total > _MAX_TENSOR_BYTES:
            left_out.add(path)
    return {path: entry for path, entry in changed.items() if path not in left_out}
