"""`safetrain.guard`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from safetrain import flight, locks
from safetrain.adapters.loop import SAVE_FUNCTION, Loop
from safetrain.config import Settings, parse_settings
from safetrain.epoch import arrival, context
from safetrain.epoch.epoch import Epoch
from safetrain.epoch.run import Run
from safetrain.errors import GaveUp, UsageError
from safetrain.patching import Patches

F = TypeVar("F", bound=Callable[..., Any])

_SETTINGS = "_safetrain_settings"
_SAVES_SAFELY = "_safetrain_saves_safely"


@overload
def guard(function: F, /) -> F: ...
@overload
def guard(**options: Any) -> Callable[[F], F]: ...
def guard(function: Any = None, /, **options: Any) -> Any:
    """Guard an icefall `train_one_epoch`. With DDP, every rank must call the guarded function.

    The keywords are the keys of recipe.yaml's `guard` section. `checkpoint` and `rollback` each take a dict of that
    section's keys. A run that cannot go on ends with a `SafetrainError` on every rank, or on the faulty rank with
    its own error if that is one that is never skipped, such as Ctrl-C.
    """
    sections: dict[str, Any] = {name: options.pop(name) for name in ("checkpoint", "rollback") if name in options}
    settings = parse_settings({"guard": options, **sections})
    if function is None:
        return lambda function: _guarded(function, settings)
    if not callable(function):
        raise UsageError("safetrain.guard takes keywords only, as in @safetrain.guard(on_bad_batch='salvage')")
    return _guarded(function, settings)


def settings_of(function: Any) -> Settings | None:
    """The decorator's settings, or None for a function that is not guarded."""
    return getattr(function, _SETTINGS, None)


def _guarded(function: F, settings: Settings) -> F:
    if settings_of(function) is not None:
        return function

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        loop = Loop(function, args, kwargs)
        run = Run.of(loop, settings)
        try:
            result = _epoch(run, loop)
        except BaseException as error:
            if isinstance(error, GaveUp):
                run.reporter.stopped(error, epoch=_number(run, loop), step=loop.step)
                error.recorded = True
                run.voters.linger()  # the first rank to exit gets the others killed, and rank 0 must have written that
            run.abandon(loop)
            raise
        flight.beat("outside")  # not after an error, whose phase the launcher wants to know
        return result

    setattr(guarded, _SETTINGS, settings)
    return cast(F, guarded)


def _number(run: Run, loop: Loop) -> int:
    return int(loop.params.get("cur_epoch", run.calls))


def _epoch(run: Run, loop: Loop) -> Any:
    run.calls += 1
    number = _number(run, loop)
    run.saves.hold, run.after_save = None, None
    _make_epoch_saves_safe(loop)
    if arrival.is_behind(run, loop, number):
        return None
    with Patches() as patches:
        if context.current is None:
            _claim(run, patches)
        epoch = Epoch(run, loop, number, patches)
        if arrival.arrive(run, loop, epoch):
            return None
        arrival.require_gpu(run)
        if not run.epochs:
            arrival.set_later_files_aside(run, loop, number)
        result = epoch.train()
    run.epochs += 1
    if run.launch is not None:
        run.launch.epochs_trained += 1
    return result


def _claim(run: Run, patches: Patches) -> None:
    refusal = None
    if run.voters.rank == 0:
        try:
            if not run.epochs:
                locks.require_writable(run.folder)
            with locks.claim(run.folder, locks.LAUNCHER):
                patches.enter_context(locks.claim(run.folder, locks.TRAINER))
        except UsageError as error:
            refusal = error
    if refusal := run.voters.gather(refusal)[0]:
        raise refusal


def _make_epoch_saves_safe(loop: Loop) -> None:
    """The script saves `epoch-N.pt` after the guarded call has returned, so this one patch has to outlast it.

    It leaves alone the saves of any model that is not being guarded.
    """
    namespace = loop.source.namespace
    save = namespace.get(SAVE_FUNCTION)
    if save is None:
        return
    save = getattr(save, _SAVES_SAFELY, save)

    @functools.wraps(save)
    def save_safely(*args: Any, **kwargs: Any) -> Any:
        run = next(filter(None, map(Run.guarding, (*args, *kwargs.values()))), None)
        if run is None:
            return save(*args, **kwargs)
        if run.after_save is not None:
            run.after_save()
        if run.saves.holds_checkpoints:
            return None
        with Patches() as patches:
            run.saves.install(patches, namespace)
            return save(*args, **kwargs)

    setattr(save_safely, _SAVES_SAFELY, save)
    namespace[SAVE_FUNCTION] = save_safely
