"""Telling storage that has gone from a file that is missing: what could be read there before can no longer be."""

import os
from typing import Any

from safetrain.data.rules import Utterance

_MOST_FOLDERS = 1000


class Storage:
    """It remembers, for each of the last folders, a cut that was read from it."""

    def __init__(self) -> None:
        self._known_good: dict[str, Any] = {}

    def has_read(self, cuts: Any) -> None:
        for cut in cuts:
            if (folder := _folder_of(cut)) not in self._known_good:
                self._known_good[folder] = cut
                if len(self._known_good) > _MOST_FOLDERS:
                    del self._known_good[next(iter(self._known_good))]
        self._known_good.pop("", None)

    def known_good_near(self, cut: Any) -> Any:
        """The cut that was read from nearest to this one, or None."""
        folder = _folder_of(cut)
        nearest = max(self._known_good, key=lambda each: len(os.path.commonprefix([each, folder])), default=None)
        return None if nearest is None else self._known_good[nearest]


def is_readable(cut: Any) -> bool:
    return not Utterance.stored(cut).load_error


def _folder_of(cut: Any) -> str:
    """Empty for a cut that holds its data. A storage path is a folder, or one archive among few."""
    cut = getattr(cut, "first_non_padding_cut", cut)
    if (features := getattr(cut, "features", None)) is not None:
        return "" if "memory" in features.storage_type else str(features.storage_path)
    sources = getattr(getattr(cut, "recording", None), "sources", ())
    return next((os.path.dirname(each.source) for each in sources if isinstance(each.source, str)), "")
