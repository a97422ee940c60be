"""The flaws of a corpus as a whole, as `safetrain check` looks for them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from safetrain.corpus import filtering, locations, lost_text, order, scale, streams
from safetrain.corpus.lost_text import LostText
from safetrain.corpus.streams import Stream
from safetrain.data.rules import SILENT, Rules, Utterance
from safetrain.diagnose.check import manifests, sampling
from safetrain.policy.alarms import Alarm

LHOTSES_BUFFER = 20_000  # This is how many cuts DynamicBucketingSampler mixes by default.
_HELD_OUT = re.compile(r"(?<![a-z])(dev|valid|validation|val|test|eval)(?![a-z])")


@dataclass
class Roles:
    """What the manifests are used for."""

    training: list[Stream] = field(default_factory=list)
    validation: list[Stream] = field(default_factory=list)
    reads_features: bool = True  # This is False if the loader computes features from the audio.
    train_loaders: list[object] = field(default_factory=list)


def by_names(paths: Sequence[Path], buffer: int) -> Roles:
    """Sort the manifests of speech into training and validation by their names, for want of a recipe's loaders."""
    roles = Roles()
    for path in paths:
        if sampling.holds_noise(path):
            continue
        if manifests.is_document(path):
            # lhotse holds such a manifest in memory and shuffles all of it, so its order does not matter.
            stream = Stream([manifests.cuts_in_document(path)], title=path.name)
        else:
            stream = Stream([path], buffer, title=path.name)
        if _HELD_OUT.search(path.name.lower()):
            roles.validation.append(stream)
        else:
            roles.training.append(stream)
    return roles


def flaws(roles: Roles, rules: Rules) -> Iterator[Alarm]:
    """Yield the flaws in the cuts' order, the filters, the place and the scale of the features, and the text."""
    found = [order.unshuffled(stream) for stream in roles.training]
    found += [filtering.filtered_out(loader) for loader in roles.train_loaders]
    if roles.reads_features:
        found += moved(roles)
        found.append(scale.other_scale(roles.training, roles.validation))
    found.append(_lost_text(roles.training, rules))
    yield from filter(None, found)


def moved(roles: Roles) -> Iterator[Alarm]:
    """Yield an alarm for each stream of which no feature or audio file is found."""
    for stream in (*roles.training, *roles.validation):
        if found := locations.moved(stream):
            yield Alarm("moved", found.seen, found.advice)


def _lost_text(training: Sequence[Stream], rules: Rules) -> Alarm | None:
    if rules.tokenize is None:
        return None
    lost = LostText()
    train_manifests = [manifest for stream in training for manifest in stream.manifests]
    for manifest in train_manifests:
        for cut in streams.sample(Stream([manifest]), one_in=1, most=lost_text.ENOUGH):
            with contextlib.suppress(Exception):  # The rules report a text that the tokenizer refuses.
                text = cut.supervisions[0].text
                tokens = rules.tokenize(text)
                if rules.judge(Utterance(texts=[text], tokens=tokens), SILENT) is None:
                    lost.add(text, tokens, rules)
    return lost.alarm()
