"""The table of patches is complete, and what it lists as passing is undone."""

from pathlib import Path

import pytest
import torch

from safetrain import patching
from safetrain.patching import Lifetime, Patches
from tests import families
from tests.helpers import on_ranks, train_toy
from tests.run.test_families import GUARD

ABSENT = object()
ARCHITECTURE = Path(__file__).parents[1] / "docs/architecture.md"


def markdown():
    """`python -m tests.test_patching` prints it."""
    lines = ["| Target | Names | Lasts for | Reason |", "|---|---|---|---|"]
    for row in patching.TABLE:
        names = ", ".join(f"`{name}`" for name in row.names.split())
        lifetimes = "; ".join(Lifetime[name].value for name in row.lifetimes.split())
        lines.append(f"| {row.target} | {names} | {lifetimes} | {row.reason} |")
    return "\n".join(lines)


def test_the_docs_have_the_table():
    assert markdown() in ARCHITECTURE.read_text()


def test_a_patch_that_is_not_listed_is_refused():
    for lifetime, name in ((Lifetime.EPOCH, "load"), (Lifetime.PASS, "save")):
        with pytest.raises(AssertionError), Patches(lifetime) as patches:
            patches.set(torch, name, None)


def left_behind(rank, world_size, folder):
    """The names that were patched in runs with every kind of ending, and those that still are."""
    before = {}

    def recorded(change, holder_of):
        def record(patches, owner, name, value, **named):
            holder = holder_of(owner)
            before.setdefault((id(owner), name), (owner, holder_of, holder.get(name, ABSENT), patches.lifetime))
            change(patches, owner, name, value, **named)

        return record

    Patches.set, Patches.put = recorded(Patches.set, vars), recorded(Patches.put, lambda owner: owner)
    endings = {
        "nan_loss": False,
        "backward:oom": False,
        "poison": False,
        "model:interrupt": True,
        "optimizer:error": True,
    }
    for kind, fails in endings.items():
        faults = [{"kind": kind, "batch": 7, "rank": each, "once": 1} for each in range(world_size)]
        train_toy(rank, world_size, folder / kind, {"sanitize": "aux"}, faults=faults, fails=fails)
    for name in ("gan", "matcha", "two_loaders"):
        families.train(name, rank, world_size, folder / name, GUARD, faults=[{"kind": "model:oom", "batch": 2}])
    left = {
        (name, lifetime)
        for (_, name), (owner, holder_of, original, lifetime) in before.items()
        if holder_of(owner).get(name, ABSENT) is not original
    }
    return {name for _, name in before}, left


@pytest.mark.slow
def test_every_patch_is_undone(tmp_path):
    for patched, left in on_ranks(2, left_behind, tmp_path):
        assert {
            "compute_loss",
            "get_losses",
            "forward",
            "matmul",
            "save",
            "__code__",
            "allreduce",
            "ctc_loss",
            "__setattr__",
        } <= patched
        assert {lifetime for _, lifetime in left} == {Lifetime.PROCESS}
        assert {name for name, _ in left} == {"save_checkpoint", "__safetrain_epochs__", "filter"}


if __name__ == "__main__":
    print(markdown())
