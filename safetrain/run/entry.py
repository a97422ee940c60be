"""Beginning and ending one guarded pass over the data, which `Run` and `guard` have in common."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetrain.checkpoint.planning import Start
from safetrain.checkpoint.point import Position
from safetrain.commands import Decorated
from safetrain.config import Settings, parse_settings
from safetrain.errors import GaveUp, Preempted, UsageError
from safetrain.patching import Lifetime, Patches
from safetrain.records import locks, notify
from safetrain.run import epoch_loop, resume
from safetrain.run.epoch import Epoch
from safetrain.run.session import Session
from safetrain.state.training import Training


def parse_options(options: dict[str, Any], *, resumes: bool) -> tuple[Settings, Start | None]:
    """The keywords of `guard` and `Run`. Without a `Start`, a run begins where its script says."""
    options = dict(options)
    start = _start(options.pop("resume", resumes), options.pop("resume_from", None), options.pop("trust", False))
    sections: dict[str, Any] = {
        name: options.pop(name) for name in ("checkpoint", "rollback", "notify") if name in options
    }
    settings = parse_settings({"guard": options, **sections})
    notify.check_urls(settings.notify.urls)
    return settings, start


def _start(resume: object, file: object, trust: object) -> Start | None:
    if not isinstance(resume, bool) or not isinstance(trust, bool):
        raise UsageError("resume and trust take True or False. To name a file, use resume_from=FILE.")
    if file is None:
        return Start(invocation=Decorated(resumes=True), trust=trust) if resume else None
    if not isinstance(file, (str, os.PathLike)):
        raise UsageError(f"resume_from takes the path of a checkpoint, and was given {file!r}")
    return Start(invocation=Decorated(resumes=True), resume_from=Path(file).expanduser().absolute(), trust=trust)


@contextlib.contextmanager
def guarded_epoch(session: Session, training: Training, settings: Settings) -> Iterator[Epoch | None]:
    """Gives None for a pass that an earlier process has finished. All ranks must enter it together."""
    with _reporting_errors(session, training), contextlib.ExitStack() as stack:
        epochs = epoch_loop.running(session.folder.exp_dir)
        first = _position(session, training, epochs)
        number = session.reporter.epoch = first.epoch
        session.saves.hold, session.before_epoch_save = None, None
        if epochs is not None:
            training.epoch_state = epochs.state
            stack.enter_context(epochs.training())
        if not first.call:
            session.registry.results.clear()
        if resume.passes_over(session, training, first):
            yield None
            return
        with Patches(Lifetime.EPOCH) as patches:
            if session.launch is None:
                _claim(session, session.locks if epochs is None else epochs.locks)
            session.publisher.begin(training, settings, number, first=session.progress.first_epoch)
            epoch = Epoch(session, training, settings, patches, first)
            if session.progress.has_gone_back:
                epoch.not_exact("the script trains an epoch of the same number twice. Number them through")
            is_finished = resume.restore(session, training, epoch)
            session.publisher.tell(training, None, now=True)
            if is_finished:
                yield None
                return
            if not session.progress.epochs:
                resume.prepare_first_step(session, training, number)
            epoch.begin()
            with epoch.explaining_empty_validation():
                yield epoch
        session.progress.epochs += 1
        session.publisher.epoch_ended(training, epoch.step.index)
        if session.launch is not None:
            session.launch.epochs_trained += 1


def _position(session: Session, training: Training, epochs: epoch_loop.EpochLoop | None) -> Position:
    """Epochs that the script does not number are counted."""
    number = epochs.count if training.epoch is None and epochs is not None else training.epoch
    number, call = session.progress.begin_call(number)
    if epochs is not None:
        session.progress.first_epoch = number - epochs.count + 1
    return Position(number, training.step, done=False, call=call, turn=None if epochs is None else epochs.turn)


@contextlib.contextmanager
def _reporting_errors(session: Session, training: Training) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, GeneratorExit):
            raise
        if isinstance(error, GaveUp) and not error.is_on_all_ranks:
            session.reporter.stopped_alone(error, training.step)
        elif isinstance(error, GaveUp):
            session.reporter.stopped(error, training.step)
            session.publisher.failed(error, training)
            session.votes.linger()  # the first rank to exit gets the others killed, and rank 0 has to write that
        if is_request := isinstance(error, Preempted) and session.launch is None:
            session.reporter.say(str(error))
        session.publisher.failed(error, training)
        if is_request:
            session.votes.gather(None)  # the first rank to exit gets the others killed
        session.abandon(training)
        if is_request:
            raise SystemExit(Preempted.exit_code) from None
        raise
    session.heartbeat.beat("outside")  # not after an error, whose activity the launcher wants to know


def _claim(session: Session, held: contextlib.ExitStack) -> None:
    """The lock outlasts the epoch, since the script saves its files between two."""
    refusal = None
    try:
        if session.votes.rank == 0 and not session.progress.epochs:
            locks.require_writable(session.folder)
        if session.votes.rank == 0:
            held.enter_context(locks.claim_for_training(session.folder))
    except UsageError as error:
        refusal = error
    if refusal := session.votes.gather(refusal)[0]:
        raise refusal
