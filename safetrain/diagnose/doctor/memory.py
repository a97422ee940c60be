"""`safetrain doctor --memory`: the largest --max-duration that fits, found by running the recipe's own loop."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm import tqdm

from safetrain.adapt.loop import Loop
from safetrain.backend import classify, devices, errors, internals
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

MARGIN = 0.1  # for fragmentation, NCCL's buffers, and other epochs' batches
_PRECISION = 0.03
_WARM_UP = 40  # steps at most. A GradScaler may skip the first ones, and the optimizer has no state until it steps.
# A zipformer drops layers early in training, and runs more of its regularizers then. So both ages are tried.
_STEPS = 100_001, 1


def measure(recipe: Recipe) -> list[Finding]:
    if not devices.gpu_count():
        raise UsageError(f"--memory measures a GPU, and there is none here: {devices.why_no_gpu()}")
    with rebuild.rebuilt(recipe) as loop:
        given = loop.params.get("max_duration")
        if not isinstance(given, (int, float)) or not hasattr(loop.train_dl, "dataset"):
            raise UsageError(f"{recipe.script} has no --max-duration, or no DataLoader that goes by it")
        if not devices.is_gpu(loop.device):
            raise UsageError(f"{recipe.script} has put its model on the CPU")
        tokenize = tokenizer_of(loop.arguments) or str.split
        batches, seconds = worst_batches.find(loop.train_dl, given, tokenize, _with_progress)
        trials = _Trials(loop, batches[0].with_cuts(1), replicated=recipe.flag("world-size") not in (None, "1"))
        room, name = in_bytes(devices.memory_limit(loop.device)), devices.model_name(loop.device)
        best, worst = max(given, seconds), None
        for step in _STEPS if trials.warm_up() else ():
            for batch in batches:
                if (largest := trials.largest(batch, step, start=best if worst else given, most=best)) < best:
                    best, worst = largest, batch
        if not trials.is_warm or not best:
            what = f"one cut of {layouts.size((worst or batches[0]).with_cuts(1)).get('frames')} frames"
            text = f"No --max-duration fits in {room} of {name}: the model, its optimizer and {what} are too much."
            return [
                Finding("memory", "problem", text, "Filter out the longest cuts, or see nvidia-smi for other jobs.")
            ]
        return _findings(given, best, worst, f"{room} of {name}")


def _with_progress(batches: Any) -> Iterator[Any]:
    yield from tqdm(iter(batches), "safetrain: looking for the worst batches", unit="batch", delay=1, leave=False)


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
    """Each is a call of the loop. It validates at its first batch, which is therefore a small one."""

    def __init__(self, loop: Loop, small: Any, *, replicated: bool) -> None:
        self._loop, self._small, self._replicated = loop, small, replicated
        self._buckets: list[torch.Tensor] = []
        self._accumulates = self.is_warm = False
        self._known: dict[tuple[int, int, int], bool] = {}

    def warm_up(self) -> bool:
        """Get the optimizer its state. False if not even that fits."""
        loop = self._loop

        def batches() -> Iterator[Any]:
            if self._replicated:  # DDP keeps a copy of the gradients
                self._buckets = [torch.empty_like(each) for each in loop.parameters if each.requires_grad]
            for number in range(_WARM_UP):
                self._accumulates |= number == 1 and not self._has_state() and self._has_gradients()
                if number and self._has_state():
                    return
                yield self._small

        self.is_warm = self._train(batches(), 0)
        return self.is_warm

    def _has_state(self) -> bool:
        return all(any(health.float_tensors(each.state_dict())) for each in self._loop.optimizers.values())

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._loop.parameters)

    def largest(self, batch: WorstBatch, step: int, *, start: float, most: float) -> float:
        """The largest --max-duration up to `most` at which `batch` fits, or 0."""

        def fits(seconds: float) -> bool:
            key = id(batch), step, (cuts := batch.cuts_at(seconds))
            if key not in self._known:
                large = [batch.with_cuts(cuts)] * (1 + self._accumulates)
                self._known[key] = self._train(iter([self._small, *large]), step)
            return self._known[key]

        return _search(fits, start, most) if most else 0

    def _train(self, batches: Iterator[Any], step: int) -> bool:
        loop = self._loop
        loaders = {**loop.loaders_of(batches), **dict.fromkeys(loop.valid_loaders, [self._small])}
        loop.params.update(batch_idx_train=step, cur_epoch=loop.params.get("cur_epoch", 1))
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
    """Double, then bisect."""
    low, high = 0.0, start
    while fits(high):
        if high >= most:
            return most
        low, high = high, min(2 * high, most)
    while high - low > _PRECISION * high and high > 1:
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
