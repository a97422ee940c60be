"""Translating a feed's saved state for a resume with another world size or batch size."""

from safetrain.data import samplers
from safetrain.data.loaders import FeedState, Reader
from safetrain.data.sampled import SampledReader


def is_at_start(saved: FeedState) -> bool:
    """Whether nothing of the epoch had been trained, so that there is nothing to translate."""
    return not saved["position"] and not saved.get("stretches") and saved.get("only") is None


def is_possible(reader: Reader, saved: FeedState, *, old_world_size: int, world_size: int) -> bool:
    """Whether this rank can work out which cuts all the old ranks have trained."""
    return (
        isinstance(reader, SampledReader)
        and samplers.can_deal_again(reader.sampler, world_size)
        and saved.get("sampler_world_size", old_world_size) == old_world_size
    )


def translate(
    saved: FeedState, *, rank: int, old_world_size: int, world_size: int, duration_factor: float
) -> FeedState:
    """Return the entries of the state that change: the position in new batches, and what was trained in old ones.

    `duration_factor` is the old --max-duration divided by the new one.
    """
    earlier = saved.get("stretches", [])
    first = samplers.first_position(earlier)
    position = int(saved["position"] * duration_factor * old_world_size / world_size)
    rest_of_second_pass = [each for each in saved.get("only") or () if each >= saved["position"]]
    to_train_again = [*saved.get("taken_back", ()), *rest_of_second_pass]
    trained = samplers.PartialEpoch(
        world_size=old_world_size,
        duration_factor=duration_factor,
        batches=saved["position"] - first,
        rank=rank if rank < old_world_size else 0,
        digest=saved.get("digest"),
        next_position=position,
        again=[each - first for each in to_train_again],
        is_second_pass=saved.get("only") is not None,
    )
    return {
        "position": position,
        "cuts": saved.get("cuts", 0) * old_world_size // world_size,
        "stretches": [*earlier, trained],
    }
