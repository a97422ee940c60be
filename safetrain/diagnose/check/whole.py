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
from safetrain.diagnose.check import manifests
from safetrain.policy.alarms import Alarm

LHOTSES_BUFFER = 20_000  # DynamicBucketingSampler's default
_HELD_OUT = re.compile(r"(?<![a-z])(dev|valid|validation|val|test|eval)(?![a-z])")


@dataclass
class Roles:
    """What the manifests are used for."""

    training: list[Stream] = field(default_factory=list)
    validation: list[Stream] = field(default_factory=list)
    reads_features: bool = True  # as opposed to computing them from the audio
    loaders: list[object] = field(default_factory=list)  # of the training data


def by_names(paths: Sequence[Path], buffer: int) -> Roles:
    """Without a recipe's loaders, a manifest's name tells whether it is held out."""
    roles = Roles()
    for path in paths:
        manifest = manifests.cuts_in_document(path) if manifests.is_document(path) else path
        group = roles.validation if _HELD_OUT.search(path.name.lower()) else roles.training
        group.append(Stream([manifest], buffer if manifest is path else 0, title=path.name))
    return roles


def flaws(roles: Roles, rules: Rules) -> Iterator[Alarm]:
    found = [order.unshuffled(stream) for stream in roles.training]
    found += map(filtering.filtered_out, roles.loaders)
    if roles.reads_features:
        found.append(scale.other_scale(roles.training, roles.validation))
    found.append(_lost_text(roles.training, rules))
    yield from filter(None, found)


def moved(roles: Roles) -> Iterator[Alarm]:
    for stream in (*roles.training, *roles.validation):
        if found := locations.moved(stream):
            yield Alarm("moved", found.seen, found.advice)


def _lost_text(training: Sequence[Stream], rules: Rules) -> Alarm | None:
    if rules.tokenize is None:
        return None
    lost = LostText()
    for manifest in (each for stream in training for each in stream.manifests):
        for cut in streams.sample(Stream([manifest]), one_in=1, most=lost_text.ENOUGH):
            with contextlib.suppress(Exception):  # The rules report a text that the tokenizer refuses.
                text = cut.supervisions[0].text
                tokens = rules.tokenize(text)
                if rules.judge(Utterance(texts=[text], tokens=tokens), SILENT) is None:
                    lost.add(text, tokens, rules)
    return lost.alarm()
