"""What it costs icefall's default VITS that its discriminator's step can be taken back. Needs k2 and ICEFALL_ROOT.

python -m benchmarks.gan

It runs the script's own train_one_epoch on one batch, plain, and makes the guard's copy after each of those steps.
"""

import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.counting import Operators
from benchmarks.figures import seconds, spread
from safetrain.diagnose.rebuild import rebuilt
from safetrain.launch.recipe_file import load_recipe
from safetrain.state import health
from safetrain.state.updates import Update
from tests import helpers
from tests.icefall import kit

ROUNDS = 3


def operators(function):
    with Operators(counted := Counter()):
        function()
    return sum(counted.values())


def measure(rank, ranks, folder):
    with rebuilt(
        load_recipe(kit.recipe(kit.VITS, folder / "exp", **kit.ljspeech_like(folder), max_duration=3))
    ) as loop:
        namespace, optimizer = loop.namespace, loop.arguments["optimizer_d"]
        namespace["compute_validation_loss"] = lambda **_: (namespace["MetricsTracker"](), (None, None))
        batch = next(iter(loop.train_dl))

        def step():
            loop.function(**{**loop.arguments, "train_dl": [batch]})

        def copy():
            Update(optimizer)

        step()
        shares = [seconds(copy) / seconds(step) for _ in range(ROUNDS)]
        held = [optimizer.param_groups, list(optimizer.state.values())]
        size = sum(tensor.nbytes for _, tensor in health.float_tensors(held))
        added, plain = operators(copy), operators(step)
        return [
            f"a batch of {len(batch['audio'])} cuts",
            f"the copy holds {size / 1e6:.0f} MB, and takes {spread(shares, '%', 100)} of a step's time",
            f"operators in a step: {plain} plain, {added:+} for the copy ({added / plain:+.1%})",
        ]


if __name__ == "__main__":
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as folder:
        print(*helpers.on_ranks(1, measure, Path(folder))[0], sep="\n")
