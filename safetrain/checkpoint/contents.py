"""What a resume point holds, and putting it back into a live run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from safetrain.checkpoint import icefall_files, misfits, points
from safetrain.checkpoint.points import KEY
from safetrain.errors import UsageError
from safetrain.recipe import rates, tokens
from safetrain.recipe.loop import Loop
from safetrain.state import health, snapshot
from safetrain.text import one_line


class Stateful(Protocol):
    """All parts share one dict, in which each has keys of its own. They are missing in icefall's files."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class TrainingState:
    rank: int
    model_state: snapshot.ModelState
    facts: dict[str, Any]  # that do not change in this process: `setup`, `origin`, `flags`, `exempt`, `tokens`
    parts: list[Stateful]  # that are the same on every rank

    def point(self, loop: Loop, place: dict[str, Any], ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """`place` has the `epoch`, the `index` in it, and whether it is `done`. `ranks` has each rank's own part."""
        gradients, counters = [parameter.grad for parameter in loop.parameters], loop.counters()
        meta = {"version": points.VERSION, **place, "step": loop.step, "counters": counters, **self.facts}
        meta.update(ranks=ranks, gradients=gradients if any(each is not None for each in gradients) else None)
        for part in self.parts:
            meta.update(part.state_dict())
        point = {name: value.state_dict() for name, value in {"model": loop.module, **loop.stateful()}.items()}
        return {**point, **counters, "cur_epoch": place["epoch"], KEY: meta}

    def restore(self, loop: Loop, checkpoint: dict[str, Any], path: Path) -> list[str]:
        """Load all but the data position and the generators. Returns notes on what was lacking or has changed."""
        meta, notes, name = checkpoint[KEY], [], "model"
        source, ours = checkpoint.get("bpe_model"), self.facts["tokens"]
        theirs = meta.get("tokens") or (source and tokens.token_set_in(source, loop.arguments))
        if theirs and ours and theirs != ours:
            raise UsageError(f"{path} {misfits.differing_tokens(theirs, ours, source, loop)}. {misfits.SAME_TOKENS}")
        try:
            loop.module.load_state_dict(icefall_files.weights_of(checkpoint))
            for name, live in loop.stateful().items():
                state = checkpoint.get(name)
                if name == "model_avg" and state is None:
                    state = icefall_files.weights_of(checkpoint)
                    notes.append("repaired: model_avg was missing, and starts again from the model")
                elif name == "model_avg" and "version" in meta:
                    # The recipe's first save turns it from float64 into float32 for good.
                    live.to(next(tensor.dtype for _, tensor in health.float_tensors(state)))
                if state:
                    live.load_state_dict(state)
                elif name in loop.optimizers:
                    notes.append(f"the file has no {name} state, so that starts afresh")
        except (RuntimeError, ValueError, KeyError) as error:
            if words := misfits.other_tokens(str(error), loop.params.get("vocab_size")):
                raise UsageError(f"{path} {words}") from None
            raise UsageError(
                f"the {name} in {path} does not fit this script's: {one_line(error, 400)} "
                "Use the flags that it was trained with, or another --exp-dir."
            ) from None
        loop.params.update(meta["counters"])
        if loop.scaling and loop.step:  # a scaler makes its tensors when it is first used
            loop.scaler.scale(torch.zeros((), device=loop.device))
        if "model" in (own := self.own_part(checkpoint)):
            self.model_state.load(own["model"], loop.device)
        snapshot.set_gradients(loop.parameters, meta.get("gradients"))
        for part in self.parts:
            part.load_state_dict(meta)
        rates.set_factor(loop, rates.factor(loop))
        if any(checkpoint.get(name) for name in loop.optimizers):
            notes += rates.follow_changed_flag(loop, meta.get("flags", {}), self.facts["flags"])
        if self._has_new_seed(meta):
            notes.append(f"--seed is now {self.facts['flags']['seed']}, so the saved random states are not used")
        return notes

    def own_part(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """This rank's part. A rank that the saved run did not have takes rank 0's, without its generators."""
        ranks = checkpoint[KEY]["ranks"]
        own: dict[str, Any] = ranks[self.rank] if self.rank < len(ranks) else {**ranks[0], "rng": None}
        if not self._has_new_seed(checkpoint[KEY]):
            return own
        feeds = {name: _without_generators(feed) for name, feed in own["feeds"].items()}
        return {**own, "rng": None, "loop_rng": {}, "feeds": feeds}

    def _has_new_seed(self, meta: dict[str, Any]) -> bool:
        seeds = meta.get("flags", {}).get("seed"), self.facts["flags"].get("seed")
        return None not in seeds and seeds[0] != seeds[1]


def _without_generators(feed: dict[str, Any]) -> dict[str, Any]:
    """A stream's workers keep their counts of batches."""
    workers = {worker: {"drawn": each.get("drawn", 0)} for worker, each in feed.get("workers", {}).items()}
    return {**feed, "rng": None, "owned": None, **({"workers": workers} if "workers" in feed else {})}
