"""The script's loop over epochs. After a resume it begins at the point's epoch, so no finished one runs again."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from safetrain.backend import votes
from safetrain.backend.ddp import unwrap
from safetrain.checkpoint import icefall_files, planning, points
from safetrain.checkpoint.point import Point, Position
from safetrain.conventions.files import epoch_file
from safetrain.errors import UsageError
from safetrain.records.folder import Folder
from safetrain.state.epoch_state import EpochState

EPOCH_LOOP = "for epoch in safetrain.epochs(range(1, num_epochs + 1)):"

_running: dict[Path, "EpochLoop"] = {}


def running(exp_dir: Path) -> "EpochLoop | None":
    """Return the loop that is in an epoch of that experiment, if there is one."""
    return _running.get(exp_dir)


@dataclass
class EpochLoop:
    """One run of a loop over epochs. The script goes over `turns` in place of its own values."""

    state: EpochState
    folder: Folder
    plan: planning.Plan
    start: planning.Start
    model: torch.nn.Module | None = None  # It is set if lines may use its weights before the point is restored.
    offset: int | None = 0  # the epoch's number less the loop's variable. None if epochs are counted from 1.
    is_last: bool = True  # No other epoch loop follows it.

    def __post_init__(self) -> None:
        self.turn = 0  # the value of the loop's variable
        self.locks = contextlib.ExitStack()  # It holds the folder's lock until the loop ends.
        self.count = 0  # the number of its values so far, with those that a resume has left out

    def turns(self, values: Iterable[object]) -> Generator[int, None, None]:
        with self.locks:
            yield from self._turns(values)

    def _turns(self, values: Iterable[object]) -> Iterator[int]:
        has_begun = False
        for count, value in enumerate(values, 1):
            self.turn = _whole_number(value)
            self.count = count
            # No variable here holds the point, since it must not stay in memory for the whole epoch.
            distance = None if self.plan.point is None else self._distance_to(self.plan.point)
            if distance is not None and distance > 0 and not has_begun:
                continue
            self.state.begin_epoch(self._prepare_resume() if distance == 0 else None)
            has_begun = True
            _running[self.folder.exp_dir] = self
            try:
                yield self.turn
            finally:
                _running.pop(self.folder.exp_dir, None)
        if self.plan.point is not None and not has_begun:
            self._end_before(self.plan.point)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surround a call of the training loop."""
        self.state.before_training()
        yield
        self.state.after_training()

    @property
    def _number(self) -> int:
        return self.count if self.offset is None else self.turn + self.offset

    def _distance_to(self, point: Point) -> int:
        """Return how many turns the point lies ahead of this one."""
        saved = point.position
        return saved.epoch - self._number if saved.turn is None else saved.turn - self.turn

    def _prepare_resume(self) -> dict[str, Any] | None:
        """Load the weights that the point's epoch began with. Return what else the lines at its top had found."""
        point = self.plan.point
        assert point is not None
        own = points.entries_in(self.folder.checkpoints) if self.plan.points_are_ours else []
        of_epoch = [entry.path for entry in own if entry.epoch == point.position.epoch and not entry.done]
        loaded = self._load_weights(of_epoch[:1], point)
        if own and loaded is not None and (loaded.done or loaded.index or loaded.call):
            self.plan.notes.append(
                "no point is left from the start of this epoch, so the lines at its top have run with later weights"
            )
        rank = votes.own_rank()
        return point.ranks[rank if rank < len(point.ranks) else 0].epoch_start

    def _load_weights(self, files: list[Path], otherwise: Point) -> Position | None:
        """Load the weights from the first healthy one of `files`, or else from the point. Return their position."""
        if self.model is None:
            return None
        found = planning.first_healthy(files, self.folder, [], trust=self.start.trust)
        point = otherwise if found is None else found.point
        with contextlib.suppress(RuntimeError):  # Restoring the point says what does not fit.
            unwrap(self.model).load_state_dict(icefall_files.weights_of(point.objects))
        return point.position

    def _end_before(self, point: Point) -> None:
        """Deal with a loop whose epochs all lie before the point.

        The lines below the loop would save or export a model that has not been trained. So the last loop refuses to
        go on, and any other loads the weights of its last epoch.
        """
        last = epoch_file(self.folder.exp_dir, self._number)
        if not self.is_last:
            self._load_weights([last], point)
            return
        asked = f"the script's last is epoch {self._number}" if self.count else "the script's loop has no epoch"
        text = f"{self.plan.path} is from epoch {point.position.epoch}, and {asked}. Give it more epochs to go on."
        if self.count and last.exists():
            text += f" Or end with the weights of that epoch:\n  {self.start.invocation.resume_from(last)}"
        raise UsageError(text)


def _whole_number(value: object) -> int:
    if not isinstance(value, int):
        raise UsageError(f"a loop over epochs must go over whole numbers, and has {value!r}. Write\n  {EPOCH_LOOP}")
    return value
