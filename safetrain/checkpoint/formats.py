"""The contents of a resume point's file. It is one of icefall's checkpoints, with one entry of ours beside theirs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetrain.checkpoint import icefall_files, loading
from safetrain.checkpoint.point import VERSION, Facts, Point, Position, RankState
from safetrain.errors import UsageError

KEY = "safetrain"


class NewerFormat(UsageError):
    """A later safetrain has written the file. It is never passed over, which would silently throw training away."""


def contents_of(point: Point) -> dict[str, Any]:
    """Return what `torch.save` writes for the point."""
    ours = {
        "version": point.version,
        **vars(point.position),
        **vars(point.facts),
        **point.parts,
        "code": point.code,
        "counters": point.counters,
        "ranks": [dict(vars(rank)) for rank in point.ranks],
        "gradients": point.gradients,
    }
    return {**point.objects, **point.counters, "cur_epoch": point.position.epoch, KEY: ours}


def point_in(contents: Mapping[str, Any]) -> Point:
    """Return the point in a file's contents, of any version. What the file lacks gets its field's default."""
    ours = dict(contents[KEY])
    position = Position(**{name: ours.pop(name) for name in _names(Position) if name in ours})
    facts = Facts(**{name: ours.pop(name) for name in _names(Facts) if name in ours})
    return Point(
        position,
        objects={key: value for key, value in contents.items() if key != KEY},
        counters=ours.pop("counters"),
        facts=facts,
        ranks=[RankState(**rank_fields(rank)) for rank in ours.pop("ranks")],
        gradients=ours.pop("gradients", None),
        code=ours.pop("code", None),
        version=ours.pop("version"),
        parts=ours,
    )


def rank_fields(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return those entries of `saved` that are fields of `RankState`."""
    return {name: saved[name] for name in _names(RankState) if name in saved}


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
    if version > VERSION:
        raise NewerFormat(f"{path} has version {version}, and this safetrain reads version {VERSION}. Upgrade it.")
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
    return are_counts and position.step == point.counters.get("batch_idx_train", 0)
