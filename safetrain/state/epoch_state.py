"""What the script's epoch loop carries from one epoch to the next, as the lines at the top of an epoch find it.

A resume runs those lines again before it restores the point, so they must find the same. The registry has the rest.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from safetrain.state import entries, objects, rng
from safetrain.state.changes import Changes, size_of
from safetrain.state.entries import Description, Entries
from safetrain.state.loading import Merger
from safetrain.state.namespaces import ReadOnly
from safetrain.state.reach import Kind, Reach
from safetrain.state.switches import Switches
from safetrain.state.training import is_optimizer, is_scaler, is_scheduler

EPOCHS = "epochs"  # the scope of the epoch loop's own variables
_MOST_BYTES = 1 << 20  # in all the tensors that the lines at the top find restored
_CANNOT_BE_MADE = (Kind.OTHER, Kind.CODE, Kind.STATEFUL, Kind.MODULE, Kind.RUNNING)


class EpochState:
    """`variables` are those that the loop uses, and `temporary` the ones among them that each epoch sets anew."""

    def __init__(
        self,
        variables: MutableMapping[str, Any],
        temporary: Collection[str] = (),
        global_variables: MutableMapping[str, Any] | None = None,
        ignored: Iterable[object] = (),
    ) -> None:
        self.variables = variables
        self.start: dict[str, Any] = {}  # of the epoch in hand, for its resume points
        self._temporary = set(temporary)
        self._reach = Reach(())
        self._ignored = {id(each): each for each in ignored}
        self.scopes = {EPOCHS: variables, entries.OF_EPOCHS + "globals": global_variables or {}}
        named = self._reach.named_scopes(self.scopes.values(), self._ignored)
        self.scopes |= {entries.OF_EPOCHS + name: scope for name, scope in named.items()}
        self._changes = Changes(self._reach, 0)
        self._changes.begin(self.scopes, self._describe)
        self._switches = Switches()
        self._switches.pause(self._owners())
        self._rebuilt_earlier: set[str] = set()
        self._at_entry = self._at_top = self._identities()
        self._generators = rng.Generators(torch.device("cpu"))

    def _describe(self) -> Description:
        own = {name: value for name, value in self.variables.items() if name not in self._temporary}
        # A resume loads these by their names, and notes which of the script's settings that undoes.
        found = (
            each for each, kind in self._reach.walk(self.scopes.values(), ()) if kind in (Kind.OBJECT, Kind.STATEFUL)
        )
        apart = {id(each): each for each in found if is_optimizer(each) or is_scheduler(each) or is_scaler(each)}
        return Description(
            {**self.scopes, EPOCHS: own},
            self._reach,
            {**apart, **self._ignored},
            lambda module: entries.fingerprint(module.state_dict()),
            lambda *_: False,
            lambda path: 0 if self.is_home(path) else 1,
        )

    def is_home(self, path: entries.Path) -> bool:
        """Whether an object had that path when the loop was entered. That is the same in every process."""
        return self._changes.is_home(path)

    def _owners(self) -> dict[str, Any]:
        live = Description(self.scopes, self._reach, self._ignored, lambda _: None, lambda *_: False).live
        found: dict[int, tuple[str, Any]] = {}
        for path, value in live.items():
            is_temporary = path[0] == EPOCHS and path[1] in self._temporary
            members = dict(enumerate(value)) if isinstance(value, (list, tuple)) else {None: value}
            for index, each in members.items():
                if isinstance(each, (torch.nn.Module, DataLoader)) and not is_temporary:
                    name = entries.describe_path(path if index is None else (*path, index))
                    found.setdefault(id(each), (name, each))
        return {name: each for name, each in found.values() if id(each) not in self._ignored}

    def _identities(self) -> dict[str, Callable[[Any], bool]]:
        """For each variable, a test of whether it still has its value. No object is kept alive for that."""
        return {name: _test_for(value) for name, value in self.variables.items()}

    def begin_epoch(self, saved: dict[str, Any] | None = None) -> None:
        """Before the lines at its top. `saved` is the `start` of that epoch in an earlier process."""
        if saved is not None:
            self._load(saved)
        kept = _smallest(self._changes.changed(self._describe()))
        self.start = {
            "changed": copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.cpu, kept)),
            "switches": self._switches.read(self._owners()),
            "rng": rng.portable(self._generators.capture()),
        }
        self._rebuilt_earlier = set(self._switches.rebuilt)
        self._at_top = self._identities()

    def _load(self, saved: dict[str, Any]) -> None:
        """What fails here is named when the point is restored."""
        Merger(saved["changed"], self._describe(), self._reach, self._device(), lambda *_: None).merge(self.scopes)
        self._changes.note_restored(saved["changed"])
        self._switches.write(self._owners(), saved["switches"])
        self._generators.restore(saved["rng"])

    def _device(self) -> torch.device:
        modules = (each for each in self._owners().values() if isinstance(each, torch.nn.Module))
        return next((parameter.device for module in modules for parameter in module.parameters()), torch.device("cpu"))

    def before_training(self) -> None:
        """The lines above a call of the training loop have run."""
        self._switches.read(self._owners())

    def after_training(self) -> None:
        self._switches.pause(self._owners())

    def changed_weights(self) -> list[Any]:
        """The tensors and modules that have changed since the loop was entered. `start` may have no room for them."""
        now = self._describe()
        return [
            now.live[path] for path, entry in self._changes.changed(now).items() if entry[0] in entries.WITH_TENSORS
        ]

    def remade(self) -> set[str]:
        """The variables that this epoch's lines have assigned, and so will assign again after a resume."""
        is_same = self._at_top
        return self._temporary | {name for name, value in self.variables.items() if not is_same.get(name, _no)(value)}

    def not_kept(self) -> Iterator[str]:
        """A sentence for each thing that earlier epochs have done, and that a resume cannot do again."""
        remade = self.remade()
        for name, value in self.variables.items():
            if name in self._temporary or self._at_entry.get(name, _no)(value):
                continue
            if isinstance(self.variables, ReadOnly):
                yield f"{name}: it is a local variable that the loop assigns. Keep its value in a dict"
            elif name not in remade and self._is_made_once(value):
                yield f"{name}: an earlier epoch has made its {type(value).__name__}, which a resume cannot do"
        for name in sorted(self._rebuilt_earlier):
            yield f"{name}: an earlier epoch has changed its layers, hooks or functions, and a resume would not"

    def _is_made_once(self, value: Any) -> bool:
        """The registry can load a module into the one that a new process begins with, and names it if there is none."""
        return self._reach.kind(value) in _CANNOT_BE_MADE and not isinstance(value, torch.nn.Module)


def _no(value: Any) -> bool:
    return False


def _test_for(value: Any) -> Callable[[Any], bool]:
    if isinstance(value, objects.SCALARS):
        return lambda other: other is value or (type(other) is type(value) and other == value)
    ids = objects.ids_of([value])
    return lambda other: id(other) in ids


def _smallest(changed: Entries) -> Entries:
    """Those that can be set again, up to a size."""
    sizes = {path: size_of(entry) for path, entry in changed.items() if entry[0] in entries.WITH_TENSORS}
    left_out = {path for path in sizes if changed[path][0] == "module"}
    total = 0
    for path in sorted(sizes, key=sizes.__getitem__):
        total += sizes[path]
        if total > _MOST_BYTES:
            left_out.add(path)
    return {path: entry for path, entry in changed.items() if path not in left_out}
