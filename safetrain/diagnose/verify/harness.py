"""What a trial puts around the script: the scratch folder, short epochs, the observer, and the guard or none."""

import argparse
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import safetrain
from safetrain.adapt import roles
from safetrain.adapt.decorator import Guard
from safetrain.adapt.loop import Loop
from safetrain.backend import devices, groups
from safetrain.backend.versions import versions
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.conventions.names import EPOCH_FUNCTION, EXP_DIR, PARAMS_FUNCTION, SCAN_FUNCTION
from safetrain.data import filters
from safetrain.diagnose.verify.batches import Batches
from safetrain.diagnose.verify.epochs import ShortEpochs, without
from safetrain.diagnose.verify.faults import Faults
from safetrain.diagnose.verify.fence import Fence
from safetrain.diagnose.verify.observer import Observer
from safetrain.diagnose.verify.orders import Notes
from safetrain.diagnose.verify.sandbox import Sandbox
from safetrain.errors import UsageError
from safetrain.launch.script import Namespace
from safetrain.launch.worker import Guarding
from safetrain.patching import Patches
from safetrain.run import launched, protections
from safetrain.run.launched import Launch
from safetrain.state.training import Training

_HARNESSED = "_safetrain_harnessed"
_MOST_STEPS = 20  # An epoch is taken to be endless once it has this many steps for each batch that it should have.


class Harness(Guarding):
    """What plain and guarded trials have in common. A trial's worker uses it in place of the usual `Guarding`."""

    def __init__(self, patches: Patches, launch: Launch, notes: Notes, temporary: Path) -> None:
        super().__init__(patches, launch)
        self.notes = notes
        orders = notes.orders()
        self.orders = orders
        self.epochs = ShortEpochs(patches, orders.batches, orders.bad_cuts)
        self.observer = Observer(notes, launch.rank, patches)
        self.observer.after_step = self.after_step
        self._steps = 0  # This counts the steps in the current call of the loop.
        fence = Fence(notes, [orders.exp_dir.parent, temporary], orders.writable)
        fence.install(patches)
        self._sandbox = Sandbox(orders.exp_dir, fence, orders.real_exp_dir)
        patches.wrap(argparse.ArgumentParser, "parse_known_args", self._sandbox.redirecting)
        patches.set(launched, "current", _refuse_own_loop)
        devices.use_repeatable_kernels(patches)

    def attach(self, namespace: Namespace) -> None:
        self.wrap_once(namespace, PARAMS_FUNCTION, self._sandbox.redirecting)
        self.wrap_once(namespace, SCAN_FUNCTION, self._shortening)

    def wrap_once(self, namespace: Namespace, name: str, wrap: Callable[[Any], Any]) -> None:
        if callable(namespace.get(name)) and not hasattr(namespace[name], _HARNESSED):
            self.patches.put(namespace, name, wrap(namespace[name]))
            setattr(namespace[name], _HARNESSED, True)

    def _shortening(self, scan: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(scan)
        def shortened(*args: Any, **kwargs: Any) -> Any:
            for loader in filter(roles.is_loader, (*args, *kwargs.values())):
                self.epochs.shorten(loader)
            return scan(*args, **kwargs)

        return shortened

    def run_epoch(self, loop: Loop, train: Callable[[bool], Any]) -> Any:
        """Observe one short epoch. `train` runs it, and is told whether it is the first.

        The process ends after the second epoch.
        """
        self._require_fit(loop)
        assert loop.epoch is not None
        self.notes.add(
            "epoch",
            number=loop.epoch,
            versions=versions(),
            has_loss=loop.has_loss_function,
            device=devices.model_name(loop.device),
            on_gpu=devices.is_gpu(loop.device),
        )
        is_first = loop.epoch == self.notes.read("epoch")[0]["number"]
        for loader in (*loop.train_loaders.values(), *loop.valid_loaders.values()):
            self.epochs.shorten(loader)
        self._steps = 0
        epoch = loop.epoch
        with self.observer.watching(loop):
            result = train(is_first)
        if self._steps:
            self.observer.epoch_ended(loop, epoch)
        if not is_first:
            groups.leave()
            raise SystemExit
        return result

    def _require_fit(self, loop: Loop) -> None:
        if Path(loop.params[EXP_DIR]).resolve() != self.orders.exp_dir:
            raise UsageError(
                f"verify cannot move this script from {loop.params[EXP_DIR]} to a scratch folder. "
                "Let it take its `exp_dir` from the flag --exp-dir, or from `get_params`."
            )
        if loop.epoch is None:
            raise UsageError(f"verify needs the epoch's number, in params.cur_epoch or {loop.name}'s argument `epoch`")

    def after_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS * self.orders.batches:
            raise UsageError("verify cannot make this loop's epochs short, because it is given no loader that ends")


class Plain(Harness):
    """The harness of an unguarded trial. A script that names `safetrain.guard` itself runs as if it did not."""

    def install(self) -> None:
        self.patches.set(safetrain, "guard", lambda function=None, **_: self._observed(function))
        self.patches.set(safetrain, "epochs", lambda numbers: numbers)
        if self.orders.bad_cuts:
            filters.install()

    def attach(self, namespace: Namespace) -> None:
        super().attach(namespace)
        self.wrap_once(namespace, EPOCH_FUNCTION, self._observed)

    def _observed(self, function: Callable[..., Any] | None) -> Callable[..., Any]:
        if function is None:  # The script has called the decorator with keywords.
            return self._observed
        if hasattr(function, _HARNESSED):
            return function

        @functools.wraps(function)
        def observed(*args: Any, **kwargs: Any) -> Any:
            loop = Loop(function, args, kwargs)

            def train(is_first: bool) -> Any:
                loaders = self._thinned(loop) if is_first else {}
                return loop.call(**loaders)

            return self.run_epoch(loop, train)

        setattr(observed, _HARNESSED, True)
        return observed

    def _thinned(self, loop: Loop) -> dict[str, Any]:
        """Return stand-ins for the loaders whose batches the guarded trial has skipped, without those batches."""
        thinned = {}
        for name, loader in loop.train_loaders.items():
            positions = {position for owner, position in self.orders.dropped if owner == name}
            if positions:
                thinned[name] = without(loader, positions)
        return thinned


class Guarded(Harness):
    """The harness of a guarded trial. It plants the faults on the last rank, and notes what the guard does."""

    def install(self) -> None:
        super().install()
        is_last = self.launch.rank == int(os.environ["WORLD_SIZE"]) - 1
        self._faults = Faults(self.orders, self.notes, self.patches, is_victim=is_last)
        self._batches = Batches(self.notes, self.launch.rank, self.patches, self._faults.on_batch)
        self.patches.wrap(Guard, "__call__", self._observed)
        self.patches.wrap(Checkpointer, "save", self._timing_points)
        self.patches.wrap(protections, "describe", self._noting_gaps)

    def attach(self, namespace: Namespace) -> None:
        Guarding.attach(self, namespace)
        super().attach(namespace)

    def after_step(self) -> None:
        super().after_step()
        self._faults.before_update()

    def _observed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def observed(guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            loop = Loop(guard.function, args, kwargs)
            loop.choose_loss(guard.settings.guard.loss)

            def train(is_first: bool) -> Any:
                self._faults.epoch_begins(loop, is_first=is_first)
                self._batches.is_on = is_first
                result = call(guard, args, kwargs)
                if is_first:
                    self._batches.report()
                return result

            return self.run_epoch(loop, train)

        return observed

    def _timing_points(self, save: Callable[..., Any]) -> Callable[..., Any]:
        def timed(checkpointer: Checkpointer, *args: Any, wait: bool) -> Any:
            checkpointer.wait()  # In a real run, the last point has long been written.
            began = time.perf_counter()
            written = save(checkpointer, *args, wait=wait)
            if self.launch.rank == 0 and not wait:
                self.notes.add("point", seconds=time.perf_counter() - began)
            return written

        return timed

    def _noting_gaps(self, describe: Callable[..., str]) -> Callable[..., str]:
        def noted(training: Training, found: dict[str, str], gaps: dict[str, str]) -> str:
            self.notes.add("gaps", gaps=gaps)
            return describe(training, found, gaps)

        return noted


def _refuse_own_loop() -> NoReturn:
    raise UsageError(
        f"verify needs a script with a {EPOCH_FUNCTION} function. One that calls safetrain.Run has no plain form "
        "to be compared with."
    )
