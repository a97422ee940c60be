"""Every random number generator that a step draws from."""

import random
from typing import Any

import numpy as np
import torch

from safetrain.backend import devices

State = dict[str, Any]


class Generators:
    """Python's, NumPy's and torch's global generators, and the private ones of the watched datasets' transforms."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.warm_loaders: set[str] = set()  # those whose persistent workers have drawn their one seed
        self._private: dict[str, tuple[Any, str]] = {}

    def state_dict(self) -> dict[str, Any]:
        """What is the same on every rank. The generators' own states go through `capture`."""
        return {"warm_loaders": sorted(self.warm_loaders)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.warm_loaders.update(state.get("warm_loaders", ()))

    def watch(self, name: str, dataset: Any) -> None:
        """Include the generators of a dataset that runs in this process. lhotse makes some on first use."""
        owners = [dataset]
        for group in ("cut_transforms", "input_transforms"):
            transforms = getattr(dataset, group, None)
            owners += transforms if isinstance(transforms, (list, tuple)) else []
        for number, owner in enumerate(owners):
            for key, value in getattr(owner, "__dict__", {}).items():
                if type(value) is random.Random or (value is None and key in ("rng", "random")):
                    self._private[f"{name}.{number}.{key}"] = owner, key

    def capture(self) -> State:
        private = {name: getattr(owner, key) for name, (owner, key) in self._private.items()}
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": devices.rng_state(self._device),
            "private": {
                name: value and value.getstate()
                for name, value in private.items()
                if value is None or type(value) is random.Random
            },
        }

    def restore(self, state: State) -> None:
        """Takes what `capture` or `portable` gave."""
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()) if torch.is_tensor(words) else words, gauss))
        name, keys, position, has_gauss, gauss = state["numpy"]
        keys = np.asarray(keys.numpy() if torch.is_tensor(keys) else keys, np.uint32)
        np.random.set_state((name, keys, position, has_gauss, gauss))
        torch.set_rng_state(state["torch"])
        devices.set_rng_state(self._device, state["cuda"])
        for name, saved in state["private"].items():
            if name in self._private:
                owner, key = self._private[name]
                if saved is None or getattr(owner, key) is None:
                    setattr(owner, key, saved and random.Random())
                if saved is not None:
                    getattr(owner, key).setstate(saved)


def portable(state: State) -> State:
    """`state` in types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = state["numpy"]
    version, words, gauss = state["python"]
    as_tensor = {
        "python": torch.from_numpy(np.array(words, np.int64)),
        "numpy": torch.from_numpy(keys.astype(np.int64)),
    }
    return {**state, "python": (version, as_tensor["python"], gauss), "numpy": (name, as_tensor["numpy"], *rest)}


def is_from_gpu(state: State) -> bool:
    return state.get("cuda") is not None


def same(first: Any, second: Any) -> bool:
    def plain(state: State) -> list[Any]:
        name, keys, *rest = state["numpy"]
        arrays = [keys, *(state[key].numpy() for key in ("torch", "cuda") if state[key] is not None)]
        return [state["python"], state["private"], rest, *(array.tobytes() for array in arrays)]

    return plain(first) == plain(second)
