"""The decorator `safetrain.guard`, and what a call of a guarded function does."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypeVar, cast, overload

from safetrain.adapt import attach, epoch_hooks, epoch_saves, epochs, user_code
from safetrain.adapt.driver import Driver
from safetrain.adapt.iterators import TrainLoader, batches_of
from safetrain.adapt.loop import Loop
from safetrain.adapt.source import source_of
from safetrain.checkpoint.planning import Start
from safetrain.config import Settings
from safetrain.conventions.names import EXP_DIR
from safetrain.data import filters
from safetrain.errors import UsageError
from safetrain.records.folder import Folder
from safetrain.run import entry, epoch_loop
from safetrain.run.epoch import Epoch
from safetrain.run.host import Host
from safetrain.run.session import Session
from safetrain.run.standalone import Standalone
from safetrain.state import sources

F = TypeVar("F", bound=Callable[..., Any])


@overload
def guard(function: F, /) -> F: ...
@overload
def guard(**options: Any) -> Callable[[F], F]: ...
def guard(function: Any = None, /, **options: Any) -> Any:
    """Guard an icefall `train_one_epoch`. With DDP, every rank must call the guarded function.

    The keywords are the keys of recipe.yaml's `guard` section. `checkpoint`, `rollback` and `notify` each take a dict
    of that section's keys. A run that cannot go on ends with a `SafetrainError` on every rank, or on the faulty rank
    with its own error if that is one that is never skipped, such as Ctrl-C.

    With `resume=True`, a script that is started again goes on from its newest healthy resume point. `resume_from` and
    `trust` are the launcher's `--resume-from` and `--trust`.
    """
    settings, start = entry.parse_options(options, resumes=False)
    if function is None:
        return lambda function: _guarded(function, settings, start)
    if not callable(function):
        raise UsageError("safetrain.guard takes keywords only, as in @safetrain.guard(resume=True)")
    return _guarded(function, settings, start)


@dataclass
class Guard:
    """A guarded function's original and its settings. Calling it trains one guarded epoch."""

    function: Callable[..., Any]
    own_settings: Settings
    start: Start | None  # This is set if the script itself asks to resume.
    host: Host  # The launcher's worker replaces it.

    @staticmethod
    def of(function: object) -> "Guard | None":
        """Return the guard of a function that has been decorated, and None for anything else."""
        return user_code.guard_of(function)

    @property
    def settings(self) -> Settings:
        return self.host.settings_for(self.own_settings)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop = Loop(self.function, args, kwargs)
        loop.choose_loss(self.settings.guard.loss)
        resumes = self.host.resumes and loop.can_resume
        if resumes and epoch_loop.running(Folder(loop.params[EXP_DIR]).exp_dir) is None:
            epochs.refuse_unknown_loop(loop.name)
        session = Session.of(loop, self.host)
        if loop.trainer is not None:
            session.start.invocation = self.host.invocation_of_trainer()
        epoch_saves.make_safe(session, loop)
        with entry.guarded_epoch(session, loop, self.settings) as epoch:
            if epoch is not None:
                return _train(session, loop, epoch)
        # This call is not trained again, so it returns what it returned before the resume.
        return session.registry.results.get(session.progress.call)


def _train(session: Session, loop: Loop, epoch: Epoch) -> Any:
    step = epoch.step
    attach.attach(loop, epoch.wiring, Driver(step, epoch.position.enter_loop), epoch.patches)
    session.saves.install(epoch.patches, loop.namespace)
    epoch.protections.found["step loop"] = ", ".join(f"line {each.lineno}" for each in loop.shape.loops)
    epoch.protections.found["loss function"] = attach.describe_loss(loop)
    if gap := attach.validation_gap(loop):
        epoch.protections.gaps["validation"] = gap
    loaders = attach.validation_loaders(loop, epoch.wiring)
    for name, feed in epoch.feeds.items():
        loaders[name] = batches_of(feed, step) if feed.outlasts_epoch else TrainLoader(feed, step)
    try:
        result = loop.call(**loaders)
    except (ZeroDivisionError, NameError):
        # The run resumed from one of icefall's files, saved at the epoch's last step. So no step has run, and the
        # lines below the loop find its totals empty or its variables unset.
        if epoch.position.pending_fetch is None or not step.has_left:
            raise
        result = None
    epoch.finish(result)
    return result


def _guarded(function: F, settings: Settings, start: Start | None) -> F:
    """Return the guarded function. A second decorator adds its settings to those of the first."""
    first = Guard.of(function)
    if first is None:
        own = Guard(function, settings, start, Standalone(start))
    elif start is None and not any(settings.chosen().values()):
        return function
    else:
        merged = first.own_settings.overridden_by(settings.chosen())
        own = replace(first, own_settings=merged, start=start or first.start, host=first.host.adopt(start))
    guarded = functools.wraps(own.function)(lambda *args, **kwargs: own(args, kwargs))
    setattr(guarded, user_code.GUARD, own)
    original = inspect.unwrap(function)
    if isinstance(original, FunctionType):
        source_of(original.__code__)  # This caches the source before the user can edit the file.
        sources.note_training_function(original)
        epoch_hooks.watch(original)
    filters.install()
    return cast(F, guarded)
