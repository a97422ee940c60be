"""Finding a manifest that comes in blocks of one speaker or source, which the sampler's buffer is too small to mix."""

import itertools
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.policy.alarms import Alarm
from safetrain.text import one_line

if TYPE_CHECKING:
    from lhotse.cut import Cut

_SAMPLES_A_BUFFER = 20
_MOST_SAMPLES = 20_000
_SHARE_IN_BLOCKS = 0.1
_OTHERS_EXPECTED = 10  # A block is no accident if a random order would have put this many other samples into it.
_SOURCE_FIELDS = ("origin", "source", "dataset", "corpus")


class _Block(NamedTuple):
    """Samples in a row that have the same label."""

    length: int
    label: str


def unshuffled(stream: Stream, seconds: float = math.inf) -> Alarm | None:
    """Warn if the stream comes in blocks that its sampler cannot mix. It reads for at most `seconds`."""
    if not 0 < stream.buffer < math.inf:
        return None
    one_in = max(1, int(stream.buffer) // _SAMPLES_A_BUFFER)
    cuts = streams.sample(stream, one_in=one_in, most=_MOST_SAMPLES, seconds=seconds)
    for what, labels in _labels(cuts):
        blocks = _blocks(labels, longer_than=stream.buffer / one_in)
        if blocks and sum(block.length for block in blocks) >= _SHARE_IN_BLOCKS * len(labels):
            length, label = max(blocks)
            seen = (
                f"{stream.name} is not shuffled: it comes in blocks of one {what}, such as about {length * one_in} "
                f"cuts in a row of {one_line(label, 100)}. The sampler mixes only {stream.buffer:.0f} at a time"
            )
            return Alarm("unshuffled", seen, f"So the model trains on one after the other. {_remedy(stream)}")
    return None


def _blocks(labels: Sequence[str], longer_than: float) -> list[_Block]:
    """Return the long runs of one label that a random order would not have had."""
    counts = Counter(labels)
    blocks = []
    for label, run in itertools.groupby(labels):
        length = len(list(run))
        others_expected = length * (1 - counts[label] / len(labels))
        if label and length > longer_than and others_expected >= _OTHERS_EXPECTED:
            blocks.append(_Block(length, label))
    return blocks


def _labels(cuts: Sequence["Cut"]) -> Iterator[tuple[str, list[str]]]:
    """Yield each way to tell speakers or sources apart, with every cut's label. An unknown label is empty."""
    for field in ("speaker", "language", *_SOURCE_FIELDS):
        yield field, [_field(cut, field) for cut in cuts]
    yield "folder of audio", _top_folders([_audio_folder(cut) for cut in cuts])
    yield "prefix of the id", [re.split(r"[\W\d_]", str(cut.id))[0] for cut in cuts]


def _field(cut: "Cut", name: str) -> str:
    values = (getattr(each, name, None) for each in (*cut.supervisions[:1], cut))
    return next((str(value) for value in values if isinstance(value, (str, int))), "")


def _audio_folder(cut: "Cut") -> tuple[str, ...]:
    sources = getattr(getattr(cut, "recording", None), "sources", ())
    return next((Path(each.source).parent.parts for each in sources if each.type == "file"), ())


def _top_folders(folders: list[tuple[str, ...]]) -> list[str]:
    """Return each folder down to the first level at which the folders differ."""
    depth = len(os.path.commonprefix([each for each in folders if each]))
    return [str(Path(*each[: depth + 1])) if each else "" for each in folders]


def _remedy(stream: Stream) -> str:
    paths = [each.absolute() for each in stream.manifests if isinstance(each, Path)]
    if len(paths) < len(stream.manifests):
        return "Shuffle the CutSet before the sampler gets it, with `cuts = cuts.to_eager().shuffle()`."
    target = _name_for_shuffled(paths)
    command = f"gzip -dcf {shlex.join(map(str, paths))} | shuf | gzip > {shlex.quote(str(target))}"
    return f"Shuffle it, and train on the new file:\n  {command}"


def _name_for_shuffled(paths: list[Path]) -> Path:
    """Return a path beside the first manifest that is not taken, so that the command overwrites nothing."""
    stem = re.sub(r"\.jsonl.*", "", paths[0].name)
    if len(paths) > 1:
        stem += "_all"
    target = paths[0].with_name(f"{stem}_shuf.jsonl.gz")
    number = 0
    while os.path.lexists(target):
        number += 1
        target = paths[0].with_name(f"{stem}_shuf{number}.jsonl.gz")
    return target
