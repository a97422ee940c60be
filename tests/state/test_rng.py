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
