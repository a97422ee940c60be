"""lhotse's Shar folders. Each shard is a manifest `cuts.N.jsonl.gz`, and a file for each field of those cuts."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from lhotse import CutSet
from lhotse.cut import Cut

from safetrain.backend.classify import describe
from safetrain.data.rules import Violation
from safetrain.errors import UsageError

Fields = dict[str, Path]  # This maps each field of a shard to its file. The manifest is the field `cuts`.

_MANIFEST = re.compile(r"cuts\.(\d+)\.jsonl(\.gz)?")
_ENDINGS = (".tar", ".jsonl", ".jsonl.gz")


def manifests_in(folder: Path) -> list[Path]:
    """Return the manifest of each shard. It raises a `UsageError` for a folder that lhotse would refuse."""
    paths = sorted(path for path in folder.glob("cuts.*") if _MANIFEST.fullmatch(path.name))
    if not paths:
        raise UsageError(f"{folder} is not a Shar folder: it has no cuts.000000.jsonl.gz. Name the manifests instead.")
    field_names = {path: set(fields_of(path) or ["cuts"]) for path in paths}
    all_names = set.union(*field_names.values())
    for path, names in field_names.items():
        if missing := sorted(all_names - names):
            raise UsageError(f"{path} has no `{missing[0]}` file beside it, as other shards do, so lhotse refuses them")
    return paths


def fields_of(path: Path) -> Fields | None:
    """Return the files of the shard whose manifest is `path`. It is None for any manifest with no such files."""
    match = _MANIFEST.fullmatch(path.name)
    if not match:
        return None
    fields = {}
    for file in path.parent.glob(f"*.{match[1]}.*"):
        if file.name.endswith(_ENDINGS):
            fields[file.name.partition(".")[0]] = file
    fields["cuts"] = path
    return fields if len(fields) > 1 else None


def cuts_with_data(fields: Fields, start: int) -> Iterator[Cut | Violation]:
    """Yield the shard's cuts from number `start` on, as training gets them.

    After the last that can be read it yields a `Violation` for ever, so the caller must know how many to take.
    """
    reason = "one of its files ends early, so training would silently miss the cut"
    try:
        cuts = CutSet.from_shar({name: [path] for name, path in fields.items()})
        yield from itertools.islice(cuts, start, None)
    except Exception as error:
        reason = describe(error)
    yield from itertools.repeat(Violation("damaged shard", f"lies past the damage in its shard: {reason}"))
