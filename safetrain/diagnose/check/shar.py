"""lhotse's Shar folders. Each shard is a manifest `cuts.N.jsonl.gz`, and a file for each field of those cuts."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lhotse import CutSet

from safetrain.backend.classify import describe
from safetrain.data.rules import Violation
from safetrain.errors import UsageError

Fields = dict[str, Path]  # a shard's files, `cuts` among them

_MANIFEST = re.compile(r"cuts\.(\d+)\.jsonl(\.gz)?")
_ENDINGS = (".tar", ".jsonl", ".jsonl.gz")


def manifests_in(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.glob("cuts.*") if _MANIFEST.fullmatch(path.name))
    if not paths:
        raise UsageError(f"{folder} is not a Shar folder: it has no cuts.000000.jsonl.gz. Name the manifests instead.")
    shards = {path: (fields_of(path) or {"cuts": path}).keys() for path in paths}
    every = set[str]().union(*shards.values())
    for path, fields in shards.items():
        if missing := sorted(every - fields):
            raise UsageError(f"{path} has no `{missing[0]}` file beside it, as other shards do, so lhotse refuses them")
    return paths


def fields_of(path: Path) -> Fields | None:
    """None unless `path` is the manifest of a shard that has other files."""
    match = _MANIFEST.fullmatch(path.name)
    files = [each for each in path.parent.glob(f"*.{match[1]}.*") if each.name.endswith(_ENDINGS)] if match else []
    fields = {**{each.name.partition(".")[0]: each for each in files}, "cuts": path}
    return fields if len(fields) > 1 else None


def cuts_with_data(fields: Fields, start: int) -> Iterator[Any]:
    """The shard's cuts from number `start`, as training gets them. A `Violation` for each that it cannot get to."""
    reason = "one of its files ends early, so training would silently miss the cut"
    try:
        yield from itertools.islice(CutSet.from_shar({name: [path] for name, path in fields.items()}), start, None)
    except Exception as error:
        reason = describe(error)
    yield from itertools.repeat(Violation("damaged shard", f"lies past the damage in its shard: {reason}"))
