"""Telling storage that has gone from a file that is missing: what could be read there before can no longer be."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from safetrain.data.rules import Utterance

if TYPE_CHECKING:
    from lhotse.cut import Cut

_MOST_FOLDERS = 1000


class Storage:
    """It remembers, for each of the last folders, a cut that was read from it."""

    def __init__(self) -> None:
        self._known_good: dict[str, Cut] = {}

    def has_read(self, cuts: Iterable["Cut"]) -> None:
        """Note that these cuts have been loaded."""
        for cut in cuts:
            self._known_good.setdefault(_folder_of(cut), cut)
            if len(self._known_good) > _MOST_FOLDERS:
                oldest = next(iter(self._known_good))
                del self._known_good[oldest]
        self._known_good.pop("", None)  # A cut that holds its own data says nothing of the storage.

    def known_good_near(self, cut: "Cut") -> "Cut | None":
        """Return a cut that has been read from the folder nearest to this cut's, if any has been read."""
        folder = _folder_of(cut)
        nearest = max(self._known_good, key=lambda each: len(os.path.commonprefix([each, folder])), default=None)
        return None if nearest is None else self._known_good[nearest]


def is_readable(cut: "Cut") -> bool:
    return not Utterance.stored(cut).load_error


def _folder_of(cut: "Cut") -> str:
    """Return the folder that a cut is read from. It is empty for a cut that holds its data.

    The storage path of features stands for their folder, since it is one, or else one archive among few.
    """
    cut = getattr(cut, "first_non_padding_cut", cut)
    features = getattr(cut, "features", None)
    if features is not None:
        return "" if "memory" in features.storage_type else str(features.storage_path)
    sources = getattr(getattr(cut, "recording", None), "sources", ())
    return next((os.path.dirname(each.source) for each in sources if isinstance(each.source, str)), "")
