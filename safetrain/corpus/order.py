"""Finding a manifest that comes in blocks of one speaker or source, which the sampler's buffer is too small to mix."""

import itertools
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.policy.alarms import Alarm
from safetrain.text import one_line

_SAMPLES_A_BUFFER = 20
_MOST_SAMPLES = 20_000
_SHARE_IN_BLOCKS = 0.1
_OTHERS_EXPECTED = 10  # A block is no accident if a random order would have put this many other samples into it.
_SOURCE_FIELDS = ("origin", "source", "dataset", "corpus")


def unshuffled(stream: Stream, seconds: float = math.inf) -> Alarm | None:
    """It judges as much of the stream as it can read in that time."""
    if not 0 < stream.buffer < math.inf:
        return None
    one_in = max(1, int(stream.buffer) // _SAMPLES_A_BUFFER)
    cuts = streams.sample(stream, one_in=one_in, most=_MOST_SAMPLES, seconds=seconds)
    for what, labels in _labels(cuts):
        blocks = _blocks(labels, longer_than=stream.buffer / one_in)
        if blocks and sum(length for length, _ in blocks) >= _SHARE_IN_BLOCKS * len(labels):
            length, label = max(blocks)
            seen = (
                f"{stream.name} is not shuffled: it comes in blocks of one {what}, such as about {length * one_in} "
                f"cuts in a row of {one_line(label, 100)}. The sampler mixes only {stream.buffer:.0f} at a time"
            )
            return Alarm("unshuffled", seen, f"So the model trains on one after the other. {_remedy(stream)}")
    return None


def _blocks(labels: Sequence[str], longer_than: float) -> list[tuple[int, str]]:
    counts = Counter(labels)
    runs = [(len(list(run)), label) for label, run in itertools.groupby(labels) if label]
    return [
        (length, label)
        for length, label in runs
        if length > longer_than and length * (1 - counts[label] / len(labels)) >= _OTHERS_EXPECTED
    ]


def _labels(cuts: Sequence[Any]) -> Iterator[tuple[str, list[str]]]:
    """Each way to tell speakers or sources apart, with every cut's label. A label that is not known is empty."""
    for field in ("speaker", "language", *_SOURCE_FIELDS):
        yield field, [_field(cut, field) for cut in cuts]
    yield "folder of audio", _top_folders([_audio_folder(cut) for cut in cuts])
    yield "prefix of the id", [re.split(r"[\W\d_]", str(cut.id))[0] for cut in cuts]


def _field(cut: Any, name: str) -> str:
    values = (getattr(each, name, None) for each in (*cut.supervisions[:1], cut))
    return next((str(value) for value in values if isinstance(value, (str, int))), "")


def _audio_folder(cut: Any) -> tuple[str, ...]:
    sources = getattr(getattr(cut, "recording", None), "sources", ())
    return next((Path(each.source).parent.parts for each in sources if each.type == "file"), ())


def _top_folders(folders: list[tuple[str, ...]]) -> list[str]:
    """Each folder, down to the first level at which they differ."""
    depth = len(os.path.commonprefix([each for each in folders if each]))
    return [str(Path(*each[: depth + 1])) if each else "" for each in folders]


def _remedy(stream: Stream) -> str:
    paths = [each.absolute() for each in stream.manifests if isinstance(each, Path)]
    if len(paths) < len(stream.manifests):
        return "Shuffle the CutSet before the sampler gets it, with `cuts = cuts.to_eager().shuffle()`."
    stem = re.sub(r"\.jsonl.*", "", paths[0].name) + ("_all" if len(paths) > 1 else "")
    names = (f"{stem}_shuf{number or ''}.jsonl.gz" for number in itertools.count())
    target = next(path for path in map(paths[0].with_name, names) if not os.path.lexists(path))
    command = f"gzip -dcf {shlex.join(map(str, paths))} | shuf | gzip > {shlex.quote(str(target))}"
    return f"Shuffle it, and train on the new file:\n  {command}"
