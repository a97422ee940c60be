"""`safetrain doctor --memory`: the largest --max-duration that fits, found by running the recipe's own loop."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from safetrain.adapt.loop import Loop
from safetrain.backend import classify, devices, errors, internals
from safetrain.conventions.names import EPOCH, MAX_DURATION, STEP, WORLD_SIZE_FLAG
from safetrain.data import layouts
from safetrain.diagnose import rebuild
from safetrain.diagnose.doctor import worst_batches
from safetrain.diagnose.doctor.environment import Finding
from safetrain.diagnose.doctor.worst_batches import WorstBatch
from safetrain.errors import UsageError
from safetrain.launch.recipe_file import Recipe
from safetrain.patching import Lifetime, Patches
from safetrain.policy.splits import round_down
from safetrain.recipe.tokens import tokenizer_of
from safetrain.state import health, snapshot
from safetrain.text import count, in_bytes

MARGIN = 0.1  # This leaves room for fragmentation, NCCL's buffers, and the batches of other epochs.
_PRECISION = 0.03
_MOST_WARM_UP_STEPS = 40  # A GradScaler may skip the first steps, and the optimizer has no state until it steps.
# A zipformer drops layers early in training, and runs more of its regularizers then. So a late step and an early one
# are both tried.
_STEPS = 100_001, 1


def measure(recipe: Recipe) -> list[Finding]:
    """Find the largest --max-duration that fits, and judge the recipe's by it. The recipe runs in this process."""
    if not devices.gpu_count():
        raise UsageError(f"--memory measures a GPU, and there is none here: {devices.why_no_gpu()}")
    with rebuild.rebuilt(recipe) as loop:
        given = loop.params.get(MAX_DURATION)
        if not isinstance(given, (int, float)) or not hasattr(loop.train_dl, "dataset"):
            raise UsageError(f"{recipe.script} has no --max-duration, or no DataLoader that goes by it")
        if not devices.is_gpu(loop.device):
            raise UsageError(f"{recipe.script} has put its model on the CPU")
        tokenize = tokenizer_of(loop.arguments) or str.split
        batches, epoch_seconds = worst_batches.find(loop.train_dl, given, tokenize, _with_progress)
        uses_ddp = recipe.flag(WORLD_SIZE_FLAG) not in (None, "1")
        trials = _Trials(loop, batches[0].with_cuts(1), uses_ddp=uses_ddp)
        gpu = f"{in_bytes(devices.memory_limit(loop.device))} of {devices.model_name(loop.device)}"
        if not trials.warm_up():
            return [_nothing_fits(batches[0], gpu)]
        best, worst = _find_limit(trials, batches, given, most=max(given, epoch_seconds))
        if not best:
            return [_nothing_fits(worst or batches[0], gpu)]
        return _findings(given, best, worst, gpu)


def _with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    yield from tqdm(iter(batches), "safetrain: looking for the worst batches", unit="batch", delay=1, leave=False)


def _find_limit(
    trials: "_Trials", batches: Sequence[WorstBatch], given: float, most: float
) -> tuple[float, WorstBatch | None]:
    """Return the largest --max-duration up to `most` at which all batches fit, and the one that sets it, if any."""
    best = most
    worst = None
    for step in _STEPS:
        for batch in batches:
            largest = trials.largest(batch, step, start=best if worst else given, most=best)
            if largest < best:
                best = largest
                worst = batch
    return best, worst


def _nothing_fits(batch: WorstBatch, gpu: str) -> Finding:
    frames = layouts.size(batch.with_cuts(1)).get("frames")
    text = f"No --max-duration fits in {gpu}: the model, its optimizer and one cut of {frames} frames are too much."
    return Finding("memory", "problem", text, "Filter out the longest cuts, or see nvidia-smi for other jobs.")


def _findings(given: float, best: float, worst: WorstBatch | None, gpu: str) -> list[Finding]:
    if worst is None:
        return [Finding("memory", "ok", f"The whole epoch fits in one batch of --max-duration {int(best)}, in {gpu}.")]
    advised = round_down(best * (1 - MARGIN))
    tried = (
        f"The batch with the most {worst.criterion} sets the limit. With {count(worst.cuts_at(best), 'cut')}, as "
        f"{best:.0f} s give, it trains in {gpu}, beside the optimizer's state."
    )
    verdict = f"--max-duration {advised} is the largest that fits with a margin of {MARGIN:.0%}."
    remedy = f"Use --max-duration {advised}. A batch that does not fit is split, which is slow."
    if given <= advised:
        outcome = Finding("memory", "ok", f"{verdict} The recipe has {given:g}.")
    elif given <= best:
        outcome = Finding("memory", "warning", f"{verdict} The recipe's {given:g} leaves less.", remedy)
    else:
        outcome = Finding("memory", "problem", f"{verdict} The recipe's {given:g} does not fit.", remedy)
    return [Finding("memory", "note", tried), outcome]


class _Trials:
    """Tries whether batches fit. Each trial is one call of the loop.

    A loop validates at its first batch, so each trial begins with a small one.
    """

    def __init__(self, loop: Loop, small_batch: object, *, uses_ddp: bool) -> None:
        self._loop = loop
        self._small_batch = small_batch
        self._uses_ddp = uses_ddp
        self._ddp_buckets: list[torch.Tensor] = []  # These take the memory of DDP's copy of the gradients.
        self._accumulates = False
        self._fits: dict[tuple[int, int, int], bool] = {}  # The key is the batch's id, the step and the number of cuts.

    def warm_up(self) -> bool:
        """Train small batches until the optimizers have their state. Return False if not even that fits."""
        return self._train(self._warm_up_batches(), 0)

    def _warm_up_batches(self) -> Iterator[object]:
        # This is allocated within the trial, so that running out of memory here is a result too.
        if self._uses_ddp:
            self._ddp_buckets = [torch.empty_like(each) for each in self._loop.parameters if each.requires_grad]
        yield self._small_batch
        self._accumulates = not self._has_state() and self._has_gradients()
        for _ in range(_MOST_WARM_UP_STEPS - 1):
            if self._has_state():
                return
            yield self._small_batch

    def _has_state(self) -> bool:
        return all(any(health.float_tensors(each.state_dict())) for each in self._loop.optimizers.values())

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._loop.parameters)

    def largest(self, batch: WorstBatch, step: int, *, start: float, most: float) -> float:
        """Return the largest --max-duration up to `most` at which `batch` fits, or 0. It tries `start` first."""

        def fits(max_duration: float) -> bool:
            cuts = batch.cuts_at(max_duration)
            key = (id(batch), step, cuts)
            if key not in self._fits:
                # If the loop accumulates, a second batch has to fit beside the gradients of the first.
                repeats = 2 if self._accumulates else 1
                large_batches = [batch.with_cuts(cuts)] * repeats
                self._fits[key] = self._train(iter([self._small_batch, *large_batches]), step)
            return self._fits[key]

        return _search(fits, start, most) if most else 0

    def _train(self, batches: Iterator[object], step: int) -> bool:
        """Call the loop as if at `step`, and return whether the batches fit. After an OOM it frees the memory."""
        loop = self._loop
        loaders = loop.loaders_of(batches) | dict.fromkeys(loop.valid_loaders, [self._small_batch])
        loop.params.update({STEP: step, EPOCH: loop.params.get(EPOCH, 1)})
        try:
            with Patches(Lifetime.CALL) as patches:
                loop.hold_error_dumps(patches)
                loop.call(**loaders)
            return True
        except Exception as error:
            if errors.kind_of(error) is not errors.Kind.OUT_OF_MEMORY:
                raise UsageError(f"a step failed, and not for lack of memory: {classify.describe(error)}") from None
        snapshot.set_gradients(loop.parameters, None)
        internals.abandon_scaler_step(loop.scaler)
        gc.collect()
        devices.free_cached_memory(loop.device)
        return False


def _search(fits: Callable[[float], bool], start: float, most: float) -> float:
    """Return about the largest value up to `most` that fits, or 0. It doubles from `start`, and then bisects."""
    low = 0.0
    high = start
    while fits(high):
        if high >= most:
            return most
        low = high
        high = min(2 * high, most)
    while high - low > _PRECISION * high and high > 1:
        middle = (low + high) / 2
        if fits(middle):
            low = middle
        else:
            high = middle
    return low
