"""Gathering the ranks' own parts of a resume point, with only one copy of what is large and the same on all.

An average of the weights, say, is such a thing. The other ranks' parts then refer to rank 0's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from safetrain.backend import pytree
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint.point import RankState
from safetrain.state import entries
from safetrain.state.entries import Entries, Entry, Path

_AS_RANK_0: Entry = ("as on rank 0", None)


def gather(own: RankState, votes: VoteGroup) -> list[RankState]:
    """Return the parts of all ranks. All call it, but only rank 0 gets the right result, since its part is not sent."""
    if votes.world_size == 1:
        return [own]
    fingerprints = {
        path: entries.fingerprint(entry) for path, entry in _entries(own).items() if entry[0] in entries.WITH_TENSORS
    }
    of_rank_0 = votes.gather(fingerprints if votes.rank == 0 else None)[0] or {}
    sent: dict[str, Any] = {}
    if votes.rank != 0:
        shared = {path for path in fingerprints if of_rank_0.get(path) == fingerprints[path]}
        lean = _with_entries(own, lambda path, entry: _AS_RANK_0 if path in shared else entry)
        # A tensor that was pickled on a GPU would be loaded onto that GPU by every rank.
        sent = pytree.to_cpu(vars(lean))
    others = [RankState(**fields) for fields in votes.gather(sent)[1:]]
    return [own, *others]


def resolve(ranks: list[RankState], rank: int) -> RankState:
    """Return that rank's part, with rank 0's entries in place of the references to them."""
    first = _entries(ranks[0])
    return _with_entries(ranks[rank], lambda path, entry: first[path] if entry[0] == _AS_RANK_0[0] else entry)


def _entries(own: RankState) -> Entries:
    return {**own.changed, **own.above}


def _with_entries(own: RankState, convert: Callable[[Path, Entry], Entry]) -> RankState:
    def converted(saved: Entries) -> Entries:
        return {path: convert(path, entry) for path, entry in saved.items()}

    return replace(own, changed=converted(own.changed), above=converted(own.above))
