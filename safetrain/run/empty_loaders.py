"""Explaining a loader that gives no batch."""

import contextlib
from collections.abc import Iterable
from typing import Any

from safetrain.backend.votes import VoteGroup
from safetrain.data import samplers
from safetrain.data.feed import Feed
from safetrain.errors import BadSetUp, GaveUp
from safetrain.text import count, some

# What a script raises when it uses the totals, or the last loss, of a loop that has not run.
ERRORS_OF_AN_EMPTY_LOOP = (NameError, ArithmeticError, LookupError, AttributeError)


def _why_no_batch(loader: Any, world_size: int) -> str:
    """Return the likely reason and its remedy, in whole sentences."""
    with contextlib.suppress(Exception):  # The manifest may not be readable.
        if reason := _by_the_sampler(samplers.of_loader(loader), world_size):
            return reason
    with contextlib.suppress(Exception):  # The dataset may have no length.
        size = len(loader.dataset)
        return f"Its dataset has {count(size, 'item')} for {count(world_size, 'rank')}. Each rank needs a whole batch."
    return "Check that its data is not empty, and that there is a whole batch for each rank after any filter."


def _by_the_sampler(sampler: Any, world_size: int) -> str | None:
    if not samplers.is_known(sampler):
        return None
    cuts, seconds, rejected = samplers.supply(sampler)
    if not cuts:
        left = f"The recipe's filters leave 0 of {count(rejected, 'cut')}" if rejected else "The manifest has 0 cuts"
        return f"{left}. Check the manifest, and the limits of the filters on duration and tokens."
    supply = f"The sampler has {count(cuts, 'cut')} and {seconds:.0f} s in all"
    limit = getattr(getattr(sampler, "time_constraint", sampler), "max_duration", None)
    if not (limit and sampler.drop_last):
        return f"{supply}, for {count(world_size, 'rank')}. Each rank needs at least one cut."
    need = f"a step needs a full batch of --max-duration {limit:g} for each of {count(world_size, 'rank')}"
    if hasattr(sampler, "num_buckets"):
        need += f", from one of {sampler.num_buckets} buckets"
    return f"{supply}. With --drop-last, {need}. Lower --max-duration, or turn the sampler's drop_last off."


def returned_early(epoch: int) -> GaveUp:
    return GaveUp(f"gave up: the loop returned in epoch {epoch} before it had trained a step")


def without_training(feeds: Iterable[Feed], votes: VoteGroup, epoch: int) -> GaveUp:
    """Return the error for an epoch that has had neither a step nor a fault. All ranks call it together."""
    ended = next((feed for feed in feeds if feed.exhausted), None)
    own_reason = None if ended is None else _why_no_batch(ended.loader, votes.world_size)
    reasons = {rank: reason for rank, reason in enumerate(votes.gather(own_reason)) if reason}
    if not reasons:
        return returned_early(epoch)
    where = "" if len(reasons) == votes.world_size else f" on rank {some(map(str, reasons))}"
    return BadSetUp(f"gave up: the loader gave no batch in epoch {epoch}{where}. {reasons[min(reasons)]}")


def without_validation(name: str, loader: object, votes: VoteGroup, error: str) -> BadSetUp:
    """Return the error for a rank whose script has failed after a validation without any batch."""
    world_size = votes.world_size
    where = f" on rank {votes.rank}" if world_size > 1 else ""
    fewer = ", or fewer ranks" if world_size > 1 else ""
    mistake = BadSetUp(
        f"gave up: {name} gave no validation batch{where}, and the script cannot do without one. That led to {error}\n"
        f"  {_why_no_batch(loader, world_size)} Use more validation data{fewer}."
    )
    mistake.is_on_all_ranks = world_size == 1
    return mistake
