"""Beginning and ending one guarded call of the loop, which `Run` and `guard` have in common."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from safetrain.checkpoint.planning import Start
from safetrain.checkpoint.point import Position
from safetrain.commands import Decorated
from safetrain.config import Settings, parse_settings
from safetrain.errors import GaveUp, Preempted, UsageError
from safetrain.patching import Lifetime, Patches
from safetrain.records import notify
from safetrain.run import epoch_loop, resume
from safetrain.run.epoch import Epoch
from safetrain.run.progress import Progress
from safetrain.run.session import Session
from safetrain.state.training import Training


def parse_options(options: dict[str, Any], *, resumes: bool) -> tuple[Settings, Start | None]:
    """Parse the keywords of `guard` and `Run`. Without a `Start`, a run begins where its script says."""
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
    """Surround one call of the loop. All ranks must enter it together.

    It gives None for a call that an earlier process has finished.
    """
    with _reporting_errors(session, training), contextlib.ExitStack() as stack:
        epochs = epoch_loop.running(session.folder.exp_dir)
        first = _first_position(session.progress, training, epochs)
        session.reporter.epoch = first.epoch
        session.resumer.begin_call()
        if epochs is not None:
            training.epoch_state = epochs.state
            stack.enter_context(epochs.training())
        if first.call == 0:
            session.registry.results.clear()
        if session.resumer.passes_over(training, first):
            yield None
            return
        with Patches(Lifetime.EPOCH) as patches:
            # The lock outlasts the epoch, since the script saves its files between two epochs.
            held = session.locks if epochs is None else epochs.locks
            session.host.claim_folder(session.folder, session.votes, held, is_first=not session.progress.epochs)
            epoch = _begin_epoch(session, training, settings, patches, first)
            if epoch is None:
                yield None
                return
            with epoch.explaining_empty_validation():
                yield epoch
        session.progress.epochs += 1
        session.publisher.epoch_ended(training.step, epoch.step.index)
        session.host.epoch_trained()


def _first_position(progress: Progress, training: Training, epochs: epoch_loop.EpochLoop | None) -> Position:
    """Return the position at the start of this call. Epochs that the script does not number are counted."""
    number = training.epoch
    if number is None and epochs is not None:
        number = epochs.count
    number, call = progress.begin_call(number)
    if epochs is not None:
        progress.first_epoch = number - epochs.count + 1
    return Position(number, training.step, done=False, call=call, turn=None if epochs is None else epochs.turn)


def _begin_epoch(
    session: Session, training: Training, settings: Settings, patches: Patches, first: Position
) -> Epoch | None:
    """Make the epoch, and restore any resume point. Return None if that point is the end of this call."""
    session.publisher.begin_epoch(training, settings, first.epoch, first_epoch=session.progress.first_epoch)
    epoch = Epoch(session, training, settings, patches, first)
    if session.progress.has_gone_back:
        epoch.not_exact("the script trains an epoch of the same number twice. Number them through")
    restored = session.resumer.restore(training, epoch.feeds)
    session.publisher.publish(training.step, None, now=True)
    if restored.is_finished:
        return None
    epoch.position.resume_at = restored.resume_at
    if not session.progress.epochs:
        if session.plan.had_gpu:
            resume.require_gpu()
        if session.votes.rank == 0 and not training.is_diagnostic:
            resume.set_later_files_aside(session.line, first.epoch, training.step, session.reporter)
    epoch.begin()
    return epoch


@contextlib.contextmanager
def _reporting_errors(session: Session, training: Training) -> Iterator[None]:
    """Record an error that ends the run, and give the session up."""
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException as error:
        if isinstance(error, Preempted) and not session.host.reports_ending:
            _exit_on_request(session, training, error)
        if isinstance(error, GaveUp):
            _record_giving_up(session, training.step, error)
        session.publisher.failed(error, training.step)
        session.abandon(training)
        raise
    # After an error the heartbeat stays as it is, since the launcher wants to know what the rank was doing.
    session.heartbeat.beat("outside")


def _record_giving_up(session: Session, step: int, error: GaveUp) -> None:
    if not error.is_on_all_ranks:
        session.reporter.stopped_alone(error, step)
        return
    session.reporter.stopped(error, step)
    session.publisher.failed(error, step)
    session.votes.linger()  # The first rank to exit gets the others killed, and rank 0 has to write this first.


def _exit_on_request(session: Session, training: Training, error: Preempted) -> NoReturn:
    """End the process with a message and an exit code, in place of a traceback."""
    session.reporter.say(str(error))
    session.publisher.failed(error, training.step)
    session.votes.gather(None)  # The first rank to exit gets the others killed.
    session.abandon(training)
    raise SystemExit(Preempted.exit_code) from None
