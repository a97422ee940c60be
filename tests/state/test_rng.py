import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from safetrain.state import rng

DRAWS = [lambda: None, np.random.rand, np.random.randn, lambda: np.random.rand(700), lambda: np.random.seed(1)]


@given(st.lists(st.sampled_from([*DRAWS, "rewind"]), max_size=12))
def test_a_captured_numpy_state_is_never_stale(actions):
    generators, states = rng.Generators(torch.device("cpu")), []
    for action in [DRAWS[-1], *actions]:
        generators.restore(states[-2:][0]) if action == "rewind" else action()
        states.append(generators.capture())
        assert rng.same(states[-1], {**states[-1], "numpy": np.random.get_state()})


def test_another_bit_generator_of_numpy_is_restored_too():
    usual = np.random.get_bit_generator()
    generators = rng.Generators(torch.device("cpu"))
    try:
        for kind in (np.random.PCG64, np.random.Philox):
            np.random.set_bit_generator(kind(0))
            state = rng.portable(generators.capture())
            drawn = np.random.normal(size=3).tolist()
            generators.restore(state)
            assert np.random.normal(size=3).tolist() == drawn
    finally:
        np.random.set_bit_generator(usual)
