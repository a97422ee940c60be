"""`safetrain.Run`: the guarded step for any PyTorch loop."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from safetrain.conventions import names
from safetrain.errors import UsageError
from safetrain.protocol.machine import Skip
from safetrain.recipe import checkpoints
from safetrain.run import entry, launched
from safetrain.run.caller import Caller, calling_frame
from safetrain.run.epoch import Epoch
from safetrain.run.epoch_loop import EpochLoop
from safetrain.run.session import Session
from safetrain.state.epoch_state import EpochState
from safetrain.state.training import Training, is_optimizer
from safetrain.step.step import Body

T = TypeVar("T")


class Run:
    """Guards a hand-written training loop, and resumes it. With DDP, every rank must make the same calls.

        run = safetrain.Run("exp", model=model, optimizer=optimizer)
        for epoch in run.epochs(range(1, 31)):
            for batch_idx, batch in run.batches(loader):
                with run.step():
                    loss = run.forward(compute_loss, model, batch)
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()

    The other keywords are those of `safetrain.guard`, but `resume` is on unless it is set to False. A run that cannot
    go on ends with a `SafetrainError` on every rank, or on the faulty rank with its own error.
    """

    def __init__(
        self, exp_dir: str | os.PathLike[str], *, model: torch.nn.Module, optimizer: Any, **options: Any
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, and is a {type(model).__name__}")
        if not is_optimizer(optimizer):
            raise UsageError(f"optimizer must have `step` and `zero_grad`, and is a {type(optimizer).__name__}")
        settings, start = entry.parse_options(options, resumes=True)
        self._host = launched.current().adopt(start)
        self._settings = self._host.settings_for(settings)
        self._model = model
        self._kept: dict[str, Any] = {checkpoints.MODEL: model, "optimizer": optimizer}
        self._ignored: list[object] = [self]
        self._params: dict[str, Any] = {names.EXP_DIR: Path(exp_dir), names.STEP: 0}
        self._caller: Caller | None = None
        self._epoch: Epoch | None = None
        self._open_pass = contextlib.ExitStack()

    def keep(self, **objects: Any) -> None:
        """Add objects to the state. Those in the variables of the code that calls `epochs` are found without this."""
        if self._caller is not None:
            raise UsageError("call run.keep before run.epochs, so that a resume can restore what it keeps")
        for name, value in objects.items():
            if isinstance(value, (bool, int, float, str, type(None))):
                raise UsageError(
                    f"run.keep cannot restore {name}, which is a plain value. Put it in a dict, and keep that."
                )
        self._kept.update(objects)

    def ignore(self, *objects: Any) -> None:
        """Leave objects out of the state, such as a cache or a log. No skip, rollback or resume then touches them."""
        self._ignored += objects

    def epochs(self, numbers: Iterable[int]) -> Iterator[int]:
        """Yield the numbers. After a resume, those before the epoch that the run resumes in are left out."""
        self._caller = Caller(calling_frame())
        return self._epochs(numbers)

    def _epochs(self, numbers: Iterable[int]) -> Iterator[int]:
        assert self._caller is not None
        session = Session.of(self._training(None), self._host)
        state = EpochState(self._caller.epoch_variables(), ignored=self._ignored)
        turns = EpochLoop(state, session.folder, session.plan, session.start, self._model).turns(numbers)
        try:
            for number in turns:
                self._params[names.EPOCH] = number
                yield number
                self._end_pass()
        finally:
            self._drop_pass()
            turns.close()

    def batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Like `enumerate`, from the position that the run resumes at. A batch that is skipped is not counted."""
        if self._caller is None or names.EPOCH not in self._params:
            raise UsageError("call run.batches inside `for epoch in run.epochs(...)`")
        self._caller.note_variables(calling_frame())
        return self._batches(loader)

    def _batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        assert self._caller is not None
        self._end_pass()
        training = self._training(loader)
        session = Session.of(training, self._host)
        epoch = self._open_pass.enter_context(entry.guarded_epoch(session, training, self._settings))
        self._epoch = epoch
        with self._ending_on_error():
            if epoch is not None:
                epoch.protections.unrestorable = self._caller.unrestorable
                epoch.protections.gaps["validation"] = "a hand-written loop validates by itself"
                yield from self._steps(epoch, self._caller.variables())
                epoch.finish()
            else:
                session.resumer.restore_variables(self._caller.variables())
        self._drop_pass()

    def _steps(self, epoch: Epoch, variables: MutableMapping[str, Any]) -> Iterator[tuple[int, Any]]:
        step = epoch.step
        feed = epoch.feeds[names.TRAIN_LOADER]
        epoch.position.enter_loop(variables, Body())
        step.start(feed)
        while step.goes_on():
            while step.next_step():
                fetched = []  # The batch is taken out of this list, so that only the user's loop keeps it alive.
                has_ended = False
                with step:  # A fetch, too, can lead to a rollback.
                    try:
                        fetched.append(step.fetch(feed))
                    except StopIteration:
                        has_ended = True
                if has_ended:
                    break
                if fetched:
                    yield step.index, fetched.pop()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Put the whole body of the loop under it. A step that fails on any rank is left, and taken back, on all."""
        if self._epoch is None:
            raise UsageError("use run.step inside `for batch_idx, batch in run.batches(...)`")
        with self._ending_on_error(), self._epoch.step:
            yield

    def forward(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function`, which computes the loss from the batch, and check its result.

        After a failure it is called again on parts of the batch, to find a bad cut or to split the batch. For that,
        give it the batch or its entries as they were loaded.
        """
        if self._epoch is None or not self._epoch.step.is_inside:
            raise UsageError("call run.forward under `with run.step():`")
        return self._epoch.wiring.guards.forward(function, args, kwargs)

    def _training(self, loader: Iterable[Any] | None) -> Training:
        assert self._caller is not None
        found = {name: each for name, each in self._caller.objects().items() if not self._is_known(each)}
        loaders = {} if loader is None else {names.TRAIN_LOADER: loader}
        training = Training(self._model, {**found, **self._kept}, self._params, loaders)
        training.ignored = self._ignored
        training.scopes = self._caller.scopes()
        return training

    def _is_known(self, value: object) -> bool:
        return any(value is each for each in (*self._kept.values(), *self._ignored))

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            # The loop was left by a `break` or by an error in its own code. Only what follows shows which it was.
            raise
        except BaseException as error:
            assert not isinstance(error, Skip)
            self._epoch = None
            self._open_pass.__exit__(type(error), error, error.__traceback__)
            raise

    def _end_pass(self) -> None:
        """End a pass that the loop has left with a `break`, if there is one. The next pass saves a point."""
        if (epoch := self._epoch) is not None:
            with self._ending_on_error():
                epoch.step.leave(can_go_on=False)
        self._drop_pass()

    def _drop_pass(self) -> None:
        self._epoch = None
        self._open_pass.close()
