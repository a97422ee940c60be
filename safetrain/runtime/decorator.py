"""`safetrain.guard`."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast, overload

from safetrain.checkpoint.planning import Start
from safetrain.config import Settings, parse_settings
from safetrain.errors import GaveUp, Preempted, UsageError
from safetrain.patching import Lifetime, Patches
from safetrain.recipe.loop import Loop
from safetrain.records import locks, notify
from safetrain.runtime import epoch_saves, resume
from safetrain.runtime.epoch import Epoch
from safetrain.runtime.launched import Launch
from safetrain.runtime.session import Session

F = TypeVar("F", bound=Callable[..., Any])

_GUARD = "_safetrain_guard"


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
    start = _start(options.pop("resume", False), options.pop("resume_from", None), options.pop("trust", False))
    sections: dict[str, Any] = {
        name: options.pop(name) for name in ("checkpoint", "rollback", "notify") if name in options
    }
    settings = parse_settings({"guard": options, **sections})
    notify.check_urls(settings.notify.urls)
    if function is None:
        return lambda function: _guarded(function, settings, start)
    if not callable(function):
        raise UsageError("safetrain.guard takes keywords only, as in @safetrain.guard(on_bad_batch='salvage')")
    return _guarded(function, settings, start)


def _start(resume: object, file: object, trust: object) -> Start | None:
    if not isinstance(resume, bool) or not isinstance(trust, bool):
        raise UsageError("resume and trust take True or False. To name a file, use resume_from=FILE.")
    if file is None:
        return Start(trust=trust) if resume else None
    if not isinstance(file, (str, os.PathLike)):
        raise UsageError(f"resume_from takes the path of a checkpoint, and was given {file!r}")
    return Start(resume_from=Path(file).expanduser().absolute(), trust=trust)


@dataclass
class Guard:
    """What a guarded function runs."""

    function: Callable[..., Any]
    own_settings: Settings
    start: Start | None = None  # if it is to resume with no launcher
    launch: Launch | None = None  # set by the launcher's worker

    @staticmethod
    def of(function: Any) -> "Guard | None":
        return vars(function).get(_GUARD) if isinstance(function, FunctionType) else None

    @property
    def settings(self) -> Settings:
        return self.own_settings.overridden_by(self.launch.settings) if self.launch else self.own_settings

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop = Loop(self.function, args, kwargs)
        session = Session.of(loop, self.launch, self.start)
        try:
            result = _epoch(session, loop, self.settings)
        except BaseException as error:
            if isinstance(error, GaveUp):
                session.reporter.stopped(error, loop.step)
                session.showing.failed(error, loop)
                session.votes.linger()  # the first rank to exit gets the others killed, and rank 0 has to write that
            if is_request := isinstance(error, Preempted) and session.launch is None:
                session.reporter.say(str(error))
            session.showing.failed(error, loop)
            if is_request:
                session.votes.gather(None)  # the first rank to exit gets the others killed
            session.abandon(loop)
            if is_request:
                raise SystemExit(Preempted.exit_code) from None
            raise
        session.heartbeat.beat("outside")  # not after an error, whose activity the launcher wants to know
        return result


def _guarded(function: F, settings: Settings, start: Start | None) -> F:
    """A second decorator adds its settings to those of the first."""
    if (first := Guard.of(function)) is None:
        own = Guard(function, settings, start)
    elif start is None and not any(settings.chosen().values()):
        return function
    else:
        own = replace(
            first, own_settings=first.own_settings.overridden_by(settings.chosen()), start=start or first.start
        )
    guarded = functools.wraps(own.function)(lambda *args, **kwargs: own(args, kwargs))
    setattr(guarded, _GUARD, own)
    return cast(F, guarded)


def _epoch(session: Session, loop: Loop, settings: Settings) -> Any:
    progress = session.progress
    progress.calls += 1
    number = session.reporter.epoch = progress.calls if loop.epoch is None else loop.epoch
    session.saves.hold, session.before_epoch_save = None, None
    epoch_saves.make_safe(session, loop)
    if resume.passes_through(session, loop, number):
        return None
    with Patches(Lifetime.EPOCH) as patches:
        if session.launch is None:
            _claim(session, patches)
        session.showing.begin(loop, settings.notify, number, first=number - progress.calls + 1)
        epoch = Epoch(session, loop, settings, number, patches)
        is_finished = resume.restore(session, loop, epoch)
        session.showing.tell(loop, None, now=True)
        if not (is_finished or progress.epochs):
            resume.prepare_first_step(session, loop, number)
        result = None if is_finished else epoch.train()
    if is_finished:
        return None
    progress.epochs += 1
    session.showing.epoch_ended(loop, epoch.step.index)
    if session.launch is not None:
        session.launch.epochs_trained += 1
    return result


def _claim(session: Session, patches: Patches) -> None:
    refusal = None
    try:
        if session.votes.rank == 0 and not session.progress.epochs:
            locks.require_writable(session.folder)
        if session.votes.rank == 0:
            patches.enter_context(locks.claim_for_training(session.folder))
    except UsageError as error:
        refusal = error
    if refusal := session.votes.gather(refusal)[0]:
        raise refusal
