"""Every random number generator that a step draws from."""

import ctypes
import random
import sys
from typing import Any

import numpy as np
import torch

from safetrain.backend import devices
from safetrain.state.private_rng import PrivateGenerators, closure_of

RngState = dict[str, Any]
_MT19937_BYTES = 624 * 4 + 4  # its words, and its position in them


class Generators:
    """The global generators of Python, NumPy, torch and lhotse's ids, and those that the watched datasets own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.warm_loaders: set[str] = set()  # those whose persistent workers have drawn their one seed
        self._watched: dict[str, PrivateGenerators] = {}
        self._numpy: tuple[bytes, Any] | None = None  # the memory of NumPy's generator, and the state that it gave

    def state_dict(self) -> dict[str, Any]:
        """What is the same on every rank. The generators' own states go through `capture`."""
        return {"warm_loaders": sorted(self.warm_loaders)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.warm_loaders.update(state.get("warm_loaders", ()))

    def watch(self, name: str, dataset: Any) -> None:
        self._watched[name] = PrivateGenerators(dataset, name)

    def capture(self) -> RngState:
        ids = _id_generator()
        return {
            "python": random.getstate(),
            "numpy": self._numpy_state(),
            "torch": torch.get_rng_state(),
            "cuda": devices.rng_state(self._device),
            "uuid": ids and ids.getstate(),
            "private": {name: state for owned in self._watched.values() for name, state in owned.capture().items()},
        }

    def _numpy_state(self) -> Any:
        """Asking for it costs more than all the others together, and most steps draw nothing from NumPy."""
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return np.random.get_state()
        memory = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        # A spare Gaussian number lies elsewhere, and can be drawn without a change of that memory.
        if self._numpy is None or self._numpy[0] != memory or self._numpy[1][3]:
            self._numpy = memory, np.random.get_state()
        return self._numpy[1]

    def restore(self, state: RngState) -> None:
        """Takes what `capture` or `portable` gave."""
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()) if torch.is_tensor(words) else words, gauss))
        name, keys, position, has_gauss, gauss = state["numpy"]
        keys = np.asarray(keys.numpy() if torch.is_tensor(keys) else keys, np.uint32)
        np.random.set_state((name, keys, position, has_gauss, gauss))
        self._numpy = None
        torch.set_rng_state(torch.as_tensor(state["torch"], device="cpu"))
        devices.set_rng_state(self._device, state["cuda"])
        if state.get("uuid") and (ids := _id_generator()):
            ids.setstate(state["uuid"])
        for owned in self._watched.values():
            owned.restore(state["private"])


def _id_generator() -> random.Random | None:
    """What lhotse's `uuid4` draws from, once `fix_random_seed` has been called."""
    draw = getattr(sys.modules.get("lhotse.utils"), "_lhotse_uuid", None)
    return draw and next((each for each in closure_of(draw).values() if isinstance(each, random.Random)), None)


def portable(state: RngState) -> RngState:
    """`state` in types that `torch.load(weights_only=True)` accepts."""
    if torch.is_tensor(state["python"][1]):
        return state
    name, keys, *rest = state["numpy"]
    version, words, gauss = state["python"]
    return {
        **state,
        "python": (version, torch.from_numpy(np.array(words, np.int64)), gauss),
        "numpy": (name, torch.from_numpy(keys.astype(np.int64)), *rest),
        "torch": torch.as_tensor(state["torch"], device="cpu"),
    }


def is_from_gpu(state: RngState) -> bool:
    return state.get("cuda") is not None


def same(first: Any, second: Any) -> bool:
    def plain(state: RngState) -> list[Any]:
        name, keys, *rest = state["numpy"]
        arrays = [keys, *(state[key].numpy() for key in ("torch", "cuda") if state[key] is not None)]
        return [state["python"], state["private"], rest, *(array.tobytes() for array in arrays)]

    return plain(first) == plain(second)
