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
from safetrain.checkpoint.point import Point
from safetrain.errors import UsageError
from safetrain.records.folder import Folder
from safetrain.state.epoch_state import EpochState

EPOCH_LOOP = "for epoch in safetrain.epochs(range(1, num_epochs + 1)):"

_running: dict[Path, "EpochLoop"] = {}


def running(exp_dir: Path) -> "EpochLoop | None":
    """The loop that is in an epoch of that experiment."""
    return _running.get(exp_dir)


@dataclass
class EpochLoop:
    state: EpochState
    folder: Folder
    plan: planning.Plan
    start: planning.Start
    model: torch.nn.Module | None = None  # if lines that run before the point is restored may use its weights
    offset: int | None = 0  # the epoch's number less the loop's variable. None if epochs are counted from 1.
    is_last: bool = True  # no other epoch loop follows it

    def __post_init__(self) -> None:
        self.turn = 0  # the value of the loop's variable
        self.locks = contextlib.ExitStack()  # on the folder, until the loop ends
        self.count = 0  # of its values so far, with those that a resume has left out

    def turns(self, values: Iterable[Any]) -> Generator[int, None, None]:
        with self.locks:
            yield from self._turns(values)

    def _turns(self, values: Iterable[Any]) -> Iterator[int]:
        has_begun = False
        for self.count, self.turn in enumerate(map(_whole_number, values), 1):
            point = self.plan.point
            if point is not None and not has_begun and self._distance_to(point) > 0:
                continue
            is_the_points = point is not None and self._distance_to(point) == 0
            self.state.begin_epoch(self._prepare(point) if point is not None and is_the_points else None)
            point, has_begun = None, True  # the point must not stay in memory
            _running[self.folder.exp_dir] = self
            try:
                yield self.turn
            finally:
                _running.pop(self.folder.exp_dir, None)
        if self.plan.point is not None and not has_begun:
            self._end_before(self.plan.point)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Around each call of the training loop."""
        self.state.before_training()
        yield
        self.state.after_training()

    @property
    def _number(self) -> int:
        return self.count if self.offset is None else self.turn + self.offset

    def _distance_to(self, point: Point) -> int:
        saved = point.position
        return saved.epoch - self._number if saved.turn is None else saved.turn - self.turn

    def _prepare(self, point: Point) -> dict[str, Any] | None:
        """Load the weights that the point's epoch began with. Returns what else the lines at its top had found."""
        own = points.entries_in(self.folder.checkpoints) if self.plan.points_are_ours else []
        firsts = [entry.path for entry in own if entry.epoch == point.position.epoch and not entry.done][:1]
        self._load_weights(firsts, point)
        rank = votes.own_rank()
        return point.ranks[rank if rank < len(point.ranks) else 0].epoch_start

    def _load_weights(self, files: list[Path], otherwise: Point) -> None:
        if self.model is not None:
            found = planning.first_healthy(files, self.folder, [], trust=self.start.trust)
            with contextlib.suppress(RuntimeError):  # restoring the point says what does not fit
                unwrap(self.model).load_state_dict(icefall_files.weights_of((found[1] if found else otherwise).objects))

    def _end_before(self, point: Point) -> None:
        """The lines below the loop would save or export a model that has not been trained."""
        last = self.folder.exp_dir / f"epoch-{self._number}.pt"
        if not self.is_last:
            return self._load_weights([last], point)
        asked = f"the script's last is epoch {self._number}" if self.count else "the script's loop has no epoch"
        text = f"{self.plan.path} is from epoch {point.position.epoch}, and {asked}. Give it more epochs to go on."
        if self.count and last.exists():
            text += f" Or end with the weights of that epoch:\n  {self.start.invocation.resume_from(last)}"
        raise UsageError(text)


def _whole_number(value: Any) -> int:
    if not isinstance(value, int):
        raise UsageError(f"a loop over epochs must go over whole numbers, and has {value!r}. Write\n  {EPOCH_LOOP}")
    return value
