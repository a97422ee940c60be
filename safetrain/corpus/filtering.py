"""Finding a filter on duration that was made for another corpus, and drops much of this one."""

from safetrain.data import filters, samplers
from safetrain.policy.alarms import Alarm
from safetrain.state import private_rng

_SHARE = 1 / 3  # of the audio
_FEWEST_CUTS = 10


def filtered_out(loader: object) -> Alarm | None:
    """It goes by the cuts that the loader's filters have seen so far, as when the sampler chose its buckets.

    Only cuts count that are longer or shorter than all that the filter keeps. It drops any others on purpose.
    """
    for _, part in private_rng.parts(samplers.of_loader(loader), "sampler"):
        if not isinstance(part, filters.Tolerant):
            continue
        kept, rejected = part.durations()
        if not kept:
            continue
        shortest, longest = min(kept), max(kept)
        outside = {seconds: cuts for seconds, cuts in rejected.items() if not shortest <= seconds <= longest}
        share = _seconds(outside) / max(_seconds(kept) + _seconds(rejected), 1e-9)
        if share >= _SHARE and sum(outside.values()) >= _FEWEST_CUTS:
            name = getattr(part.predicate, "__name__", type(part.predicate).__name__)
            seen = (
                f"the recipe's filter {name} drops {share:.0%} of the audio that it has seen. It keeps cuts of "
                f"{shortest:g} to {longest:g} s, and the corpus has cuts of {min(kept | rejected):g} to "
                f"{max(kept | rejected):g} s"
            )
            return Alarm("filtered_out", seen, "If that is not meant, change its limits, or cut the audio to fit them.")
    return None


def _seconds(cuts_by_duration: dict[float, int]) -> float:
    return sum(seconds * cuts for seconds, cuts in cuts_by_duration.items())
