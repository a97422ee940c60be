"""Finding a filter on duration that was made for another corpus, and drops much of this one."""

from safetrain.data import filters, samplers
from safetrain.policy.alarms import Alarm
from safetrain.state import private_rng

_SHARE = 1 / 3  # the share of the audio that a filter must drop, for a warning
_FEWEST_CUTS = 10


def filtered_out(loader: object) -> Alarm | None:
    """Warn if one of the loader's filters drops much of the audio for its length.

    It goes by the cuts that the filters have seen so far, as when the sampler chose its buckets. Only cuts count that
    are longer or shorter than all that the filter keeps. It drops any others on purpose.
    """
    for _, part in private_rng.parts(samplers.of_loader(loader), "sampler"):
        if isinstance(part, filters.Tolerant):
            alarm = _judge(part)
            if alarm is not None:
                return alarm
    return None


def _judge(cut_filter: filters.Tolerant) -> Alarm | None:
    kept, rejected = cut_filter.durations()
    if not kept:
        return None
    shortest = min(kept)
    longest = max(kept)
    outside = {seconds: cuts for seconds, cuts in rejected.items() if not shortest <= seconds <= longest}
    share = _seconds(outside) / max(_seconds(kept) + _seconds(rejected), 1e-9)
    if share < _SHARE or sum(outside.values()) < _FEWEST_CUTS:
        return None
    name = getattr(cut_filter.predicate, "__name__", type(cut_filter.predicate).__name__)
    durations = [*kept, *rejected]
    seen = (
        f"the recipe's filter {name} drops {share:.0%} of the audio that it has seen. It keeps cuts of "
        f"{shortest:g} to {longest:g} s, and the corpus has cuts of {min(durations):g} to {max(durations):g} s"
    )
    return Alarm("filtered_out", seen, "If that is not meant, change its limits, or cut the audio to fit them.")


def _seconds(cuts_by_duration: dict[float, int]) -> float:
    return sum(seconds * cuts for seconds, cuts in cuts_by_duration.items())
