"""Taking a resume point of a live run, and putting a run back to one. `save` is a collective call."""

import time
from pathlib import Path
from typing import Any

import torch

from safetrain import flight
from safetrain.adapters import rates
from safetrain.adapters.loop import COUNTERS, Loop
from safetrain.backend import devices
from safetrain.divergence import Divergence
from safetrain.epoch.run import Run
from safetrain.errors import UsageError
from safetrain.faults import describe
from safetrain.state import checkpoints, health, points, rng, saving, snapshot
from safetrain.state.points import KEY, Written
from safetrain.step.contract import Unwind
from safetrain.step.feed import Feed
from safetrain.text import one_line, some


class Keeper:
    def __init__(self, run: Run, loop: Loop, epoch: int, feeds: dict[str, Feed]) -> None:
        self._run, self._loop, self._epoch, self._feeds = run, loop, epoch, feeds
        self._config = config = run.settings.checkpoint
        wanted = config.every_steps or config.every_minutes or run.settings.rollback.max_rollbacks
        self.enabled = bool(wanted) and not loop.has_engine and not run.diagnostics
        self.owed = True  # an epoch starts with a point, and so does the stretch after a rollback
        # A crash must not undo a rollback, or the start of a new line of training, so their points are waited for.
        self.urgent = not run.points_are_ours
        self._saved_step = loop.step
        self._saved_at = time.monotonic()

    def due(self) -> bool:
        """By this rank's clock. One rank's wish is enough."""
        config, step = self._config, self._loop.step
        return self.enabled and bool(
            self.owed
            or (config.every_steps and step // config.every_steps > self._saved_step // config.every_steps)
            or (config.every_minutes and time.monotonic() - self._saved_at >= 60 * config.every_minutes)
        )

    def not_before_next_due(self) -> None:
        self.owed, self._saved_step, self._saved_at = False, self._loop.step, time.monotonic()

    def save(
        self, index: int, generators: rng.State, loop_rng: dict[str, Any], fetching: Feed | None, *, last: bool
    ) -> Path | None:
        """Save the state from before the fetch that `fetching` has just made, or with None the end of the epoch.

        It is checked and written in the background, unless it is urgent or the `last` before the loop is left.
        Raises `Unwind` if it, or the one before, is found poisoned. Returns the path, if the point is on disk by then.
        """
        run = self._run
        with flight.during("saving"):
            own = {
                "rng": rng.portable(generators),
                "loop_rng": loop_rng,
                "model": run.model_state.export(),
                "gpu_memory": None if fetching is None else devices.memory_in_use(self._loop.device),
                "feeds": {name: feed.export(before_last=feed is fetching) for name, feed in self._feeds.items()},
            }
            ranks = run.voters.gather(own)
            written = self.settle()
            if run.voters.rank == 0 and not written.poison:
                point = self._point(index, ranks, fetching is None)
                run.saver.start(self._write, point, at_once=last or self.urgent)
                written = self.settle() if run.saver.ready else Written(self._loop.step)
            written = run.voters.gather(written)[0]
        self.not_before_next_due()
        if written.poison:
            message = f"NaN or inf in {some(written.poison, 3)}"
            raise Unwind(Divergence("weights", message, run.watch.last_good(written.step - 1)))
        run.points_are_ours |= written.path is not None
        self.urgent = not run.points_are_ours
        return written.path

    def settle(self) -> Written:
        """Wait for the point that this rank is writing, if there is one, and report a disk that refused it."""
        with flight.during("saving"):
            written = self._run.saver.collect() or Written(self._loop.step)
        if written.problem:
            text = (
                f"could not save a resume point at step {written.step}; the earlier ones are intact: {written.problem}"
            )
            self._run.reporter.report("save_failed", text, epoch=self._epoch, step=written.step)
        return written

    def look(self) -> None:
        """Settle a point that has been written meanwhile. The other ranks hear of poison with the next news."""
        if self._run.saver.ready and (poison := self.settle().poison):
            self._run.saves.poison = list(poison)

    def _write(self, point: dict[str, Any]) -> Written:
        run, step = self._run, point[KEY]["step"]
        bad = saving.find_poison(point, run.exempt)
        for own in point[KEY]["ranks"][1:]:
            bad += health.poisoned(own["model"]["buffers"], "model", run.exempt)
        if bad:
            return Written(step, poison=bad)

        def set_other_lines_aside(path: Path) -> None:
            if not run.points_are_ours and (moved := run.points.set_aside(run.points.entries(), needed=path)):
                run.reporter.say(f"this run does not go on from the newest resume point; the old ones are in {moved}")

        try:
            return Written(step, run.points.write(point, self._config.keep, set_other_lines_aside))
        except OSError as error:
            return Written(step, problem=describe(error))

    def _point(self, index: int, ranks: list[dict[str, Any]], done: bool) -> dict[str, Any]:
        run, loop = self._run, self._loop
        gradients = [parameter.grad for parameter in loop.parameters]
        counters = {key: _number(value) for key, value in loop.params.items() if COUNTERS.fullmatch(key)}
        point = {name: value.state_dict() for name, value in {"model": loop.module, **loop.stateful()}.items()}
        point.update(counters, cur_epoch=self._epoch)
        point[KEY] = {
            "version": points.VERSION,
            "epoch": self._epoch,
            "step": loop.step,
            "done": done,
            "index": index,
            "counters": counters,
            "setup": run.setup,
            "origin": run.plan.origin,
            "flags": run.flags,
            "trained_seconds": run.trained_seconds,
            "ranks": ranks,
            "gradients": gradients if any(gradient is not None for gradient in gradients) else None,
            "watch": run.watch.state_dict(),
            "rollbacks": run.rollbacks,
            "exempt": run.exempt,
            "warm_loaders": sorted(run.generators.warm_loaders),
        }
        return point

    def restore(self, checkpoint: dict[str, Any], path: Path) -> list[str]:
        """Load all but the data position and the generators. Returns notes on what the file lacked."""
        run, loop, meta = self._run, self._loop, checkpoint[KEY]
        notes = []
        name = "model"
        try:
            loop.module.load_state_dict(checkpoints.weights_of(checkpoint))
            for name, live in loop.stateful().items():
                state = checkpoint.get(name)
                if name == "model_avg" and state is None:
                    state = checkpoints.weights_of(checkpoint)
                    notes.append("repaired: model_avg was missing, and starts again from the model")
                elif name == "model_avg" and "version" in meta:
                    # The recipe's first save turns it from float64 into float32 for good.
                    live.to(next(tensor.dtype for _, tensor in health.float_tensors(state)))
                if state:
                    live.load_state_dict(state)
                elif name in loop.optimizers:
                    notes.append(f"the file has no {name} state, so that starts afresh")
        except (RuntimeError, ValueError, KeyError) as error:
            raise UsageError(
                f"the {name} in {path} does not fit this script's: {one_line(error, 400)} "
                "Use the flags that it was trained with, or another --exp-dir."
            ) from None
        loop.params.update(meta["counters"])
        if loop.scaling and loop.step:  # a scaler makes its tensors when it is first used
            loop.scaler.scale(torch.zeros((), device=loop.device))
        if "model" in (own := self.own_part(checkpoint)):
            run.model_state.load(own["model"], loop.device)
        snapshot.set_gradients(loop.parameters, meta.get("gradients"))
        rates.set_factor(loop, rates.factor(loop))
        if any(checkpoint.get(name) for name in loop.optimizers):
            notes += rates.follow_changed_flag(loop, meta.get("flags", {}), run.flags)
        if self._has_new_seed(checkpoint):
            notes.append(f"--seed is now {run.flags['seed']}, so the saved random states are not used")
        run.trained_seconds = meta.get("trained_seconds", 0.0)
        run.kept_batches.clear()
        run.watch.load_state_dict(meta.get("watch", {}))
        run.generators.warm_loaders.update(meta.get("warm_loaders", ()))
        run.budget.clear()
        self._saved_step = loop.step
        return notes

    def own_part(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """This rank's part. A rank that the saved run did not have takes rank 0's, without its generators."""
        ranks, rank = checkpoint[KEY]["ranks"], self._run.voters.rank
        own = dict(ranks[rank if rank < len(ranks) else 0])
        if rank >= len(ranks) or self._has_new_seed(checkpoint):
            own.pop("rng", None)
        if self._has_new_seed(checkpoint):
            own.update(loop_rng={}, feeds={name: {**feed, "rng": None} for name, feed in own["feeds"].items()})
        return own

    def _has_new_seed(self, checkpoint: dict[str, Any]) -> bool:
        seeds = checkpoint[KEY].get("flags", {}).get("seed"), self._run.flags.get("seed")
        return None not in seeds and seeds[0] != seeds[1]


def _number(value: Any) -> Any:
    """Some loops keep a NumPy number or a tensor in params."""
    return value.item() if hasattr(value, "item") else value
