"""Finding a corpus whose files are not where its manifests say."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.text import one_line

if TYPE_CHECKING:
    from lhotse.cut import Cut

# The first cuts of a stream are tried, and then a sample of the rest, which is limited in size and in time.
_FIRST_CUTS = 50
_ONE_IN = 50
_MOST_SAMPLES = 2000
_SECONDS = 5.0


class Moved(NamedTuple):
    """The evidence that a corpus is not where its manifests say."""

    paths: set[str]  # None of them exists.
    seen: str
    advice: str
    is_elsewhere: bool  # The working folder is wrong, as opposed to a disk that may come back.


def paths_of(cut: "Cut") -> list[str]:
    """Return the local files or folders that hold the cut's features, or else its audio."""
    cut = getattr(cut, "first_non_padding_cut", cut)
    features = getattr(cut, "features", None)
    if features is not None:
        is_local = "memory" not in features.storage_type and "://" not in str(features.storage_path)
        return [str(features.storage_path)] if is_local and features.storage_path else []
    sources = getattr(getattr(cut, "recording", None), "sources", ())
    return [str(each.source) for each in sources if each.type == "file" and "://" not in str(each.source)]


def moved(stream: Stream, hints: Iterable[Path] = ()) -> Moved | None:
    """Return the evidence if no file of the stream exists.

    The right working folder is looked for above the stream's manifests and above `hints`.
    """
    first = streams.sample(stream, one_in=1, most=_FIRST_CUTS)
    if not first or any(os.path.lexists(path) for cut in first for path in paths_of(cut)):
        return None
    cuts = first + streams.sample(stream, one_in=_ONE_IN, most=_MOST_SAMPLES, seconds=_SECONDS)
    paths = list(dict.fromkeys(path for cut in cuts for path in paths_of(cut)))
    if not paths or any(map(os.path.lexists, paths)):
        return None

    kind = "feature" if cuts[0].has_features else "audio"
    tried = len({cut.id for cut in cuts})
    sample = "1 cut that was tried" if tried == 1 else f"{tried} cuts that were tried"
    seen = f"no {kind} file of {stream.name} is found, of {sample}. The first is {one_line(paths[0], 500)}"
    if os.path.isabs(paths[0]):
        advice = "The corpus has moved, or its disk is not mounted. Put it back, or mend the paths in the manifest."
        return Moved(set(paths), seen, advice, is_elsewhere=False)
    if link := _broken_link_above(Path(paths[0])):
        advice = f"{link} is a link to {os.readlink(link)}, which is not there. Mend the link, or mount its disk."
        return Moved(set(paths), seen, advice, is_elsewhere=False)

    seen += f". Those paths are relative, and the working folder is {os.getcwd()}"
    starts = [*(each for each in stream.manifests if isinstance(each, Path)), *hints]
    folder = _folder_that_has(paths[0], starts)
    where = "the folder in which the manifests were made" if folder is None else f"{folder}, where they are found"
    return Moved(set(paths), seen, f"Run from {where}. In a recipe, name it as `workdir`.", is_elsewhere=True)


def _broken_link_above(path: Path) -> Path | None:
    return next((folder for folder in path.parents if folder.is_symlink() and not folder.exists()), None)


def _folder_that_has(path: str, starts: Sequence[Path]) -> Path | None:
    """Return the first folder above any of `starts` in which the relative `path` exists."""
    for start in starts:
        for folder in (*start.absolute().parents, *start.resolve().parents):
            if os.path.exists(folder / path):
                return folder
    return None
