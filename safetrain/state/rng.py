"""Every random number generator that a step draws from."""

import ctypes
import json
import random
import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from safetrain.backend import devices
from safetrain.state import generator_slots
from safetrain.state.batch_code import BatchCode
from safetrain.state.dataset_variables import NOTHING_SAVED, DatasetVariables
from safetrain.state.private_rng import closure_of

# The keys are those of `Generators.capture`. It is a plain dict because resume points and incidents store it.
RngState = dict[str, Any]

_MT19937_BYTES = 624 * 4 + 4  # The generator has 624 words, and its position in them.


class _NumpyCache(NamedTuple):
    """The state that NumPy's global generator last gave, and what that generator's memory held at the time."""

    memory: bytes
    state: Any

    def is_valid_for(self, memory: bytes) -> bool:
        # A spare Gaussian number lies elsewhere, and can be drawn without a change of that memory.
        has_spare_gaussian = self.state[3]
        return memory == self.memory and not has_spare_gaussian


class Generators:
    """The global generators of Python, NumPy, torch and lhotse's ids, and those that the watched datasets own.

    The counters of those datasets go with their generators, since both decide what the next batch will be.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._variables: dict[str, DatasetVariables] = {}
        self._numpy_cache: _NumpyCache | None = None

    def watch(self, name: str, dataset: object) -> None:
        """Include the generators and the variables that `dataset` owns from now on."""
        self._variables[name] = DatasetVariables(BatchCode(dataset, name), earlier=self._variables.get(name))

    def before_batch(self) -> None:
        """Call this before a batch is made, if other code has run since the last one."""
        for variables in self._variables.values():
            variables.changes.before_batch()

    def after_batch(self) -> None:
        """Call this when a batch has been made, to learn what that has changed in the datasets."""
        for variables in self._variables.values():
            variables.changes.after_batch()

    def variables_not_kept(self, name: str) -> set[str]:
        """Return the variables of the dataset `name` that have changed, and that `capture` cannot hold."""
        return set(self._variables[name].capture()["not_kept"]) if name in self._variables else set()

    def capture(self) -> RngState:
        """Return the state of every generator. To store it, pass it through `portable`."""
        id_generator = _id_generator()
        slots = {}
        for variables in self._variables.values():
            slots.update(variables.slots)
        return {
            "python": random.getstate(),
            "numpy": self._numpy_state(),
            "torch": torch.get_rng_state(),
            "cuda": devices.rng_state(self._device),
            "uuid": None if id_generator is None else id_generator.getstate(),
            "private": generator_slots.capture(slots),
            "variables": {name: variables.capture() for name, variables in self._variables.items()},
        }

    def _numpy_state(self) -> object:
        """Return the state of NumPy's global generator, from the cache if nothing has been drawn.

        Asking NumPy costs more than all the other generators together, and most steps draw nothing from it.
        """
        bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bit_generator) is not np.random.MT19937:
            return json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist)
        memory = ctypes.string_at(bit_generator.ctypes.state_address, _MT19937_BYTES)
        if self._numpy_cache is None or not self._numpy_cache.is_valid_for(memory):
            self._numpy_cache = _NumpyCache(memory, np.random.get_state())
        return self._numpy_cache.state

    def restore(self, state: RngState) -> None:
        """Set every generator to a state that `capture` or `portable` gave."""
        _restore_python(state["python"])
        _restore_numpy(state["numpy"])
        self._numpy_cache = None
        torch.set_rng_state(torch.as_tensor(state["torch"], device="cpu"))
        devices.set_rng_state(self._device, state["cuda"])
        id_generator = _id_generator()
        if state.get("uuid") and id_generator is not None:
            id_generator.setstate(state["uuid"])
        slots = {}  # The slots of all datasets are restored together, since they may share a generator.
        for name, variables in self._variables.items():
            saved = state.get("variables", {}).get(name, NOTHING_SAVED)
            variables.restore(saved)
            slots.update(variables.slots_to_restore(saved))
        generator_slots.restore(slots, state["private"])


def _restore_python(state: tuple[Any, ...]) -> None:
    version, words, gauss = state
    if torch.is_tensor(words):
        words = tuple(words.tolist())
    random.setstate((version, words, gauss))


def _restore_numpy(state: tuple[Any, ...] | str) -> None:
    if isinstance(state, str):  # The script has chosen another bit generator than MT19937.
        np.random.set_state(json.loads(state))
        return
    algorithm, words, position, has_gauss, gauss = state
    if torch.is_tensor(words):
        words = words.numpy()
    np.random.set_state((algorithm, np.asarray(words, np.uint32), position, has_gauss, gauss))


def _id_generator() -> random.Random | None:
    """Return the generator that lhotse's `uuid4` draws from. It has one once `fix_random_seed` has been called."""
    draw = getattr(sys.modules.get("lhotse.utils"), "_lhotse_uuid", None)
    if draw is None:
        return None
    return next((each for each in closure_of(draw).values() if isinstance(each, random.Random)), None)


def portable(state: RngState) -> RngState:
    """Return `state` in types that `torch.load(weights_only=True)` accepts."""
    version, python_words, gauss = state["python"]
    if torch.is_tensor(python_words):  # It is portable already.
        return state
    numpy = state["numpy"]
    if not isinstance(numpy, str):
        algorithm, numpy_words, *numpy_rest = numpy
        numpy = algorithm, torch.from_numpy(numpy_words.astype(np.int64)), *numpy_rest
    return {
        **state,
        "python": (version, torch.from_numpy(np.array(python_words, np.int64)), gauss),
        "numpy": numpy,
        "torch": torch.as_tensor(state["torch"], device="cpu"),
    }


def variables_not_kept(state: RngState) -> set[str]:
    """Return the names of the datasets' variables that had changed, and that `state` could not hold."""
    return {name for saved in state.get("variables", {}).values() for name in saved["not_kept"]}


def is_from_gpu(state: RngState) -> bool:
    """Return whether the state was captured in a training on a GPU."""
    return state.get("cuda") is not None


def same(first: Any, second: Any) -> bool:
    """Return whether two results of `capture` are equal, apart from the generator of lhotse's ids."""
    return _comparable(first) == _comparable(second)


def _comparable(state: RngState) -> list[object]:
    numpy = state["numpy"]
    if not isinstance(numpy, str):
        numpy = numpy[1].tobytes(), numpy[2:]
    values = [state["python"], state["private"], numpy]
    for name in ("torch", "cuda"):
        if state[name] is not None:
            values.append(state[name].numpy().tobytes())
    return values
