"""The counters and switches that a loss function may read, so that it can be run again as it was at an earlier step."""

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

_SCALARS = frozenset({bool, int, float, str, type(None)})


class Numbers:
    """It copies only single values, and so keeps no tensor alive."""

    def __init__(self, mappings: Iterable[MutableMapping[Any, Any]] = ()) -> None:
        self._saved = [(mapping, set(mapping), _scalars(mapping)) for mapping in mappings]

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        now = Numbers(mapping for mapping, _, _ in self._saved)
        self._put_back()
        try:
            yield
        finally:
            now._put_back()

    def _put_back(self) -> None:
        for mapping, keys, saved in self._saved:
            present = _scalars(mapping)
            for key in present.keys() - keys:
                del mapping[key]
            for key, value in saved.items():
                if key in present or key not in mapping:  # and not one that has become an object
                    mapping[key] = value


def _scalars(mapping: MutableMapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in mapping.items() if type(value) in _SCALARS}
