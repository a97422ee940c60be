"""The counters and switches that a loss function may read, so that it can be run again as it was at an earlier step."""

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

from safetrain.state.objects import SCALARS

_SCALAR_TYPES = frozenset(SCALARS)


class _SavedMapping(NamedTuple):
    live: MutableMapping[Any, Any]
    keys: set[object]  # all the keys that it had, whatever their values
    scalars: dict[object, object]


class Numbers:
    """A copy of the scalars in some mappings. It copies no other values, and so keeps no tensor alive."""

    def __init__(self, mappings: Iterable[MutableMapping[Any, Any]] = ()) -> None:
        self._saved = [_SavedMapping(mapping, set(mapping), _scalars_in(mapping)) for mapping in mappings]

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Give the mappings their copied scalars inside the block, and their present ones again after it."""
        now = Numbers(saved.live for saved in self._saved)
        self._put_back()
        try:
            yield
        finally:
            now._put_back()

    def _put_back(self) -> None:
        for saved in self._saved:
            present = _scalars_in(saved.live)
            for key in present.keys() - saved.keys:
                del saved.live[key]
            for key, value in saved.scalars.items():
                has_become_an_object = key not in present and key in saved.live
                if not has_become_an_object:
                    saved.live[key] = value


def _scalars_in(mapping: MutableMapping[Any, Any]) -> dict[object, object]:
    return {key: value for key, value in mapping.items() if type(value) in _SCALAR_TYPES}
