"""Gathering the ranks' own parts of a resume point, with only one copy of what is large and the same on all.

An average of the weights, say, is such a thing. The other ranks' parts then refer to rank 0's.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only

from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint.point import RankState
from safetrain.state import entries
from safetrain.state.entries import Entries, Entry, Path

_AS_RANK_0: Entry = ("as on rank 0", None)


def gather(own: RankState, votes: VoteGroup) -> list[RankState]:
    """A collective call. Rank 0's part is not sent, so only rank 0 gets all of them."""
    if votes.world_size == 1:
        return [own]
    prints = {
        path: entries.fingerprint(entry) for path, entry in _entries(own).items() if entry[0] in entries.WITH_TENSORS
    }
    first = votes.gather(None if votes.rank else prints)[0] or {}
    sent = {}
    if votes.rank:
        shared = {path for path in prints if first.get(path) == prints[path]}
        lean = _with_entries(own, lambda path, entry: _AS_RANK_0 if path in shared else entry)
        # A tensor that was pickled on a GPU would be loaded onto that GPU by every rank.
        sent = tree_map_only(torch.Tensor, torch.Tensor.cpu, vars(lean))
    return [own, *(RankState(**each) for each in votes.gather(sent)[1:])]


def resolve(ranks: list[RankState], rank: int) -> RankState:
    """That rank's part, whole."""
    first = _entries(ranks[0])
    return _with_entries(ranks[rank], lambda path, entry: first[path] if entry[0] == _AS_RANK_0[0] else entry)


def _entries(own: RankState) -> Entries:
    return {**(own.changed or {}), **own.above}


def _with_entries(own: RankState, convert: Callable[[Path, Entry], Entry]) -> RankState:
    def converted(saved: Entries) -> Entries:
        return {path: convert(path, entry) for path, entry in saved.items()}

    return own if own.changed is None else replace(own, changed=converted(own.changed), above=converted(own.above))
