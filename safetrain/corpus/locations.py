"""Finding a corpus whose files are not where its manifests say."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.text import count, one_line

_SAMPLES = 2000
_ONE_IN = 50
_SECONDS = 5.0


class Moved(NamedTuple):
    paths: set[str]  # None of them exists.
    seen: str
    advice: str
    is_elsewhere: bool  # The working folder is wrong, as opposed to a disk that may come back.


def paths_of(cut: Any) -> list[str]:
    """The local files or folders that hold the cut's features, or else its audio."""
    cut = getattr(cut, "first_non_padding_cut", cut)
    if (features := getattr(cut, "features", None)) is not None:
        is_local = "memory" not in features.storage_type and "://" not in str(features.storage_path)
        return [str(features.storage_path)] if is_local and features.storage_path else []
    sources = getattr(getattr(cut, "recording", None), "sources", ())
    return [str(each.source) for each in sources if each.type == "file" and "://" not in str(each.source)]


def moved(stream: Stream, hints: Iterable[Path] = ()) -> Moved | None:
    """Evidence that no file of the stream exists. The right folder is looked for above its manifests and `hints`."""
    first = streams.sample(stream, one_in=1, most=_ONE_IN)
    if not first or any(os.path.lexists(path) for cut in first for path in paths_of(cut)):
        return None
    cuts = first + streams.sample(stream, one_in=_ONE_IN, most=_SAMPLES, seconds=_SECONDS)
    paths = list(dict.fromkeys(path for cut in cuts for path in paths_of(cut)))
    if not paths or any(map(os.path.lexists, paths)):
        return None

    kind = "feature" if cuts[0].has_features else "audio"
    seen = (
        f"no {kind} file of {stream.name} is found, of {count(len({cut.id for cut in cuts}), 'cut')} that were "
        f"tried. The first is {one_line(paths[0], 500)}"
    )
    if os.path.isabs(paths[0]):
        advice = "The corpus has moved, or its disk is not mounted. Put it back, or mend the paths in the manifest."
        return Moved(set(paths), seen, advice, is_elsewhere=False)
    if link := next((each for each in Path(paths[0]).parents if each.is_symlink() and not each.exists()), None):
        advice = f"{link} is a link to {os.readlink(link)}, which is not there. Mend the link, or mount its disk."
        return Moved(set(paths), seen, advice, is_elsewhere=False)

    seen += f". Those paths are relative, and the working folder is {os.getcwd()}"
    starts = [*(each for each in stream.manifests if isinstance(each, Path)), *hints]
    folder = _folder_that_has(paths[0], starts)
    where = "the folder in which the manifests were made" if folder is None else f"{folder}, where they are found"
    return Moved(set(paths), seen, f"Run from {where}. In a recipe, name it as `workdir`.", is_elsewhere=True)


def _folder_that_has(path: str, starts: Sequence[Path]) -> Path | None:
    folders = (folder for start in starts for each in (start.absolute(), start.resolve()) for folder in each.parents)
    return next((folder for folder in folders if os.path.exists(folder / path)), None)
