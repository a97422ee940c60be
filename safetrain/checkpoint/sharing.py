"""Gathering the ranks' own parts of a resume point, with only one copy of what is large and the same on all.

An average of the weights, say, is such a thing. The other ranks' parts then refer to rank 0's.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from safetrain.backend.votes import VoteGroup
from safetrain.state import entries

_AS_RANK_0: entries.Entry = ("as on rank 0", None)
_WITH_TENSORS = ("tensor", "array", "module", "stateful")


def gather(own: dict[str, Any], votes: VoteGroup) -> list[dict[str, Any]]:
    """A collective call. Rank 0's part is not sent, so only rank 0 gets all of them."""
    if votes.world_size == 1:
        return [own]
    state: dict[str, entries.Entries] = own.get("state", {})
    prints = {
        path: entries.fingerprint(entry)
        for group in state.values()
        for path, entry in group.items()
        if entry[0] in _WITH_TENSORS
    }
    first = votes.gather(None if votes.rank else prints)[0] or {}
    if votes.rank == 0:
        return [own, *votes.gather({"poison": own["poison"]})[1:]]
    shared = {path for path in prints if first.get(path) == prints[path]}
    if state:
        groups = {
            name: {path: _AS_RANK_0 if path in shared else each for path, each in group.items()}
            for name, group in state.items()
        }
        own = {**own, "state": groups}
    # A tensor that was pickled on a GPU would be loaded onto that GPU by every rank.
    return votes.gather(tree_map_only(torch.Tensor, torch.Tensor.cpu, own))


def resolve(ranks: list[dict[str, Any]], rank: int) -> dict[str, Any]:
    """That rank's part, whole."""
    own = ranks[rank]
    if rank == 0 or "state" not in own:
        return own
    first = {path: entry for group in ranks[0]["state"].values() for path, entry in group.items()}
    groups = {
        name: {path: first[path] if entry[0] == _AS_RANK_0[0] else entry for path, entry in group.items()}
        for name, group in own["state"].items()
    }
    return {**own, "state": groups}
