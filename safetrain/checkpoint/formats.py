"""The contents of a resume point's file. It is one of icefall's checkpoints, with one entry of ours beside theirs.

Files of earlier versions are converted here, so that no other module needs to know how they differ.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetrain.checkpoint import icefall_files, loading
from safetrain.checkpoint.point import VERSION, AtFetch, Facts, Point, Position, RankState
from safetrain.conventions.names import EPOCH, STEP
from safetrain.errors import NewerFormat, UsageError

KEY = "safetrain"


def contents_of(point: Point) -> dict[str, Any]:
    """Return what `torch.save` writes for the point."""
    ours = {
        "version": point.version,
        **vars(point.position),
        **vars(point.facts),
        **point.parts,
        "code": point.code,
        "counters": point.counters,
        "ranks": [_contents_of_rank(rank) for rank in point.ranks],
        "gradients": point.gradients,
    }
    return {**point.objects, **point.counters, EPOCH: point.position.epoch, KEY: ours}


def point_in(contents: Mapping[str, Any]) -> Point:
    """Return the point in a file's contents, of any version. What the file lacks gets its field's default."""
    ours = dict(contents[KEY])
    position = Position(**{name: ours.pop(name) for name in _names(Position) if name in ours})
    facts = Facts(**{name: ours.pop(name) for name in _names(Facts) if name in ours})
    version = ours.pop("version")
    ranks = [_rank_in(rank) for rank in ours.pop("ranks")]
    for name in ours.pop("warm_loaders", ()):
        for own in ranks:
            _mark_warm(own, name, done=position.done)
    return Point(
        position,
        objects={key: value for key, value in contents.items() if key != KEY},
        counters=ours.pop("counters"),
        facts=facts,
        ranks=ranks,
        gradients=ours.pop("gradients", None),
        code=ours.pop("code", None),
        version=version,
        holds_arguments=version == 1,
        parts=ours,
    )


def _mark_warm(own: RankState, name: str, *, done: bool) -> None:
    """Convert one entry of the list in which earlier files name the loaders whose persistent workers have started."""
    if name not in own.feeds:
        own.validation_feeds[name] = {"warm": True}
    elif done or not own.feeds[name].get("rng"):  # The list does not say how a pass that is under way had begun.
        own.feeds[name] = {**own.feeds[name], "warm": True}


def reopened(own: RankState) -> RankState:
    """Return a rank's part as it was when the loop left at a limit, before its epoch was closed."""
    return _rank_in({**_contents_of_rank(own), **(own.unfinished or {})})


def _contents_of_rank(own: RankState) -> dict[str, Any]:
    """In a file, a point that was taken at the loop's fetch has None for `changed`."""
    contents = dict(vars(own))
    del contents["at_fetch"], contents["feeds_without_workers"]
    if own.at_fetch is not None:
        contents["changed"] = None
    totals, loop_rng, next_feed = own.at_fetch or AtFetch({}, {}, "")
    return {**contents, "totals": totals, "loop_rng": loop_rng, "next_feed": next_feed}


def _rank_in(contents: Mapping[str, Any]) -> RankState:
    own = RankState(**{name: contents[name] for name in _names(RankState) if name in contents})
    if contents.get("changed") is None:  # Version 1 took all its points at the loop's fetch.
        own.changed = {}
        own.at_fetch = AtFetch(contents.get("totals", {}), contents.get("loop_rng", {}), contents.get("next_feed", ""))
    # The earliest files of version 1 hold neither the states of a loader's workers nor its count of cuts.
    own.feeds_without_workers = [
        name for name, feed in own.feeds.items() if "cuts" not in feed and feed.get("num_workers") is None
    ]
    return own


def _names(kind: type) -> list[str]:
    return [each.name for each in dataclasses.fields(kind)]


def read(path: Path, *, trust: bool = False, own: bool = False) -> tuple[Point, list[str]]:
    """Read one of our files, or one of icefall's. The notes say how the latter was repaired and placed."""
    contents = loading.load_mapping(path, trust=trust, own=own)
    if KEY not in contents:
        return icefall_files.as_point(contents, path, trust=trust, own=own)
    return checked(contents, path), []


def checked(contents: Mapping[str, Any], path: Path) -> Point:
    """Like `point_in`, but raise `UsageError` for contents that are damaged or too new."""
    version = contents[KEY].get("version") if isinstance(contents[KEY], dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} is damaged: it has no format version")
    NewerFormat.check(path, version, VERSION)
    try:
        point = point_in(contents)
        if _fits_together(point):
            return point
    except (KeyError, TypeError, AttributeError):
        pass
    raise UsageError(f"{path} is damaged: its position and its step count do not fit together")


def _fits_together(point: Point) -> bool:
    position = point.position
    feed_positions = [feed["position"] for rank in point.ranks for feed in rank.feeds.values()]
    counts = [position.index, position.step, *feed_positions]
    are_counts = all(isinstance(count, int) and count >= 0 for count in counts)
    return are_counts and position.step == point.counters.get(STEP, 0)
