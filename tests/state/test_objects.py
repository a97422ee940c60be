"""State that a module keeps in plain objects is rewound by a skip, and comes back from a resume point."""

import io
import random
from collections import deque

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from safetrain.backend.internals import TORCH
from safetrain.patching import Lifetime, Patches
from safetrain.state.snapshot import ModelState
from tests.helpers import differences, train_toy


class Slotted:
    __slots__ = ("value",)


class Estimator:
    def __init__(self):
        self.count, self.history, self.window = 0, [], deque(maxlen=3)
        self.by_name, self.seen = {"a": [0]}, set()
        self.array, self.tensor, self.inner = np.zeros(3), torch.zeros(2), Slotted()
        self.inner.value = 0
        self.rng, self.numpy_rng = random.Random(0), np.random.default_rng(0)


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.level = Estimator(), 0
        self.alias = self.own


CHANGES = [
    lambda module, n: setattr(module, "level", n),
    lambda module, n: setattr(module.own, "count", n),
    lambda module, n: module.own.history.append(n),
    lambda module, n: module.alias.window.append(n),
    lambda module, n: module.own.by_name.setdefault(f"key {n}", []).append(n),
    lambda module, n: module.own.seen.add(n),
    lambda module, n: module.own.array.fill(n),
    lambda module, n: module.own.tensor.add_(n),
    lambda module, n: setattr(module.own.inner, "value", n),
    lambda module, n: (module.own.rng.random(), module.own.numpy_rng.random()),
]
changes = st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 4)), max_size=8)


def changed(module, steps):
    for change, number in steps:
        change(module, number)
    return module


def view(module):
    own = module.own
    assert module.alias is own and own.window.maxlen == 3
    plain = module.level, own.count, own.history, list(own.window), own.by_name, own.seen, own.inner.value
    return *plain, own.array.tolist(), own.tensor.tolist(), own.rng.getstate(), own.numpy_rng.bit_generator.state


@given(changes, changes, changes)
def test_a_rewind_takes_back_any_change(before, failed, failed_again):
    module = Holder()
    state = ModelState(module)
    with Patches(Lifetime.EPOCH) as patches:
        state.install(patches)
        state.take()
        changed(module, before)
        snapshot = state.take()
        for steps in (failed, failed_again):
            changed(module, steps)
            state.restore(snapshot)
            assert view(module) == view(changed(Holder(), before))


@given(changes, changes)
def test_a_saved_state_loads_into_a_new_model_and_into_one_that_has_trained_on(before, after):
    module, fresh, file = Holder(), Holder(), io.BytesIO()
    state = ModelState(module, foreign=range(5))  # the loop's `rank` and `world_size` are such numbers
    changed(module, before)
    torch.save(state.export(), file)
    changed(module, after)
    for target, its_state in ((module, state), (fresh, ModelState(fresh))):
        its_state.load(torch.load(io.BytesIO(file.getvalue()), weights_only=TORCH >= (2, 6)), torch.device("cpu"))
        assert view(target) == view(changed(Holder(), before))


def test_what_training_has_not_changed_stays_the_scripts_to_set():
    exported, module = ModelState(Holder()).export(), Holder()
    module.own.count = 7
    ModelState(module).load(exported, torch.device("cpu"))
    assert module.own.count == 7


def test_the_toys_estimator_does_move_its_weights(tmp_path, monkeypatch):
    """So every test of an exact skip or resume covers such an object."""
    plain = train_toy(0, 1, tmp_path)
    monkeypatch.setattr("tests.toy.Estimate.__call__", lambda self, value: 0)
    assert ".model.first.weight" in differences(plain.state, train_toy(0, 1, tmp_path).state)


def test_an_attribute_that_is_too_large_to_keep_is_named_once_it_changes():
    module = Holder()
    module.counts = [0] * 20_000
    module.vocabulary = {str(number): number for number in range(20_000)}
    module.banks = {"features": torch.zeros(17 << 20), "size": 0}
    module.losses = []
    state = ModelState(module)
    module.banks["size"] += 1
    assert state.not_kept() == []
    module.counts[15_000] += 1
    module.banks["features"][5] += 1
    module.losses += [0.5] * 20_000
    assert state.not_kept() == ["counts", "banks", "losses"]
