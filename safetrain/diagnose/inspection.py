"""`safetrain inspect`: what a checkpoint or a saved batch holds, as plain values."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from safetrain.backend.classify import describe
from safetrain.checkpoint import formats, icefall_files, incidents, loading, saving
from safetrain.checkpoint.point import Point
from safetrain.data import layouts
from safetrain.data.parts import RowParts
from safetrain.data.rules import Rules, Utterance
from safetrain.errors import UsageError
from safetrain.state import entries, health
from safetrain.state.registry import POSITIONS
from safetrain.text import some

_WORST = 5


def inspect(path: Path, *, trust: bool) -> dict[str, Any]:
    """The result has `kind` and a boolean `healthy`. An incident folder stands for its batch."""
    path = path / incidents.BATCH if (path / incidents.FACTS).is_file() else path
    value = loading.load(path, trust=trust)
    try:
        if isinstance(value, Mapping) and isinstance(value.get("model"), Mapping) and layouts.count_rows(value) == 0:
            return {"file": str(path), **_checkpoint(dict(value), path)}
        if is_batch(value):
            return {"file": str(path), **_batch(value)}
        if isinstance(value, Mapping) and any(health.float_tensors(value)):
            layout = "TorchScript export" if isinstance(value, loading.Export) else "state dict"
            return {"file": str(path), **_checkpoint({"model": value}, path), "format": layout}
    except UsageError:
        raise
    except Exception as error:  # the file is anybody's, and may have any shape
        raise UsageError(f"{path} is not laid out like a checkpoint or a batch: {describe(error)}") from None
    raise UsageError(f"{path} is a torch file, but holds neither weights nor a batch")


def is_batch(value: Any) -> bool:
    keys = ("inputs", "supervisions", "features", "feature", "audio")
    known = any(key in value for key in keys) if isinstance(value, Mapping) else isinstance(value, (list, tuple))
    return known and layouts.count_rows(value) > 0


def _number(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, (int, float)) else None


def _checkpoint(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    point = formats.checked(checkpoint, path) if formats.KEY in checkpoint else None
    exempt = point.facts.exempt if point else []
    parts = {key: value for key, value in checkpoint.items() if str(key).startswith(("model", "optim")) and value}
    parts = {key: value for key, value in parts.items() if isinstance(value, Mapping)}
    bad = [name for key, part in parts.items() for name in health.poisoned(part, key, exempt)]
    tensors = [
        _measure(name, tensor) for key, part in parts.items() for name, tensor in health.float_tensors(part, key)
    ]
    # Among finite tensors, only the weights' size says anything.
    tensors = [each for each in tensors if each["non_finite"] or each["name"].startswith("model.")]
    tensors.sort(key=lambda each: (not each["non_finite"], not each["name"].startswith("model."), -each["max_abs"]))
    scale = icefall_files.grad_scale(checkpoint)
    repairs = [] if point else [note.removeprefix("repaired: ") for note in icefall_files.repair(checkpoint)]
    if saving.find_poison(checkpoint, exempt):
        repairs = []  # --resume-from will not use this file
    return {
        "kind": "checkpoint",
        "healthy": not bad,
        "format": f"safetrain resume point, version {point.version}" if point else "icefall",
        "step": _number(checkpoint.get("batch_idx_train")),
        "epoch": _number(checkpoint.get("cur_epoch")),
        "grad_scale": _number(scale),
        "parts": list(parts),
        "state": _state_in(point) if point else [],
        "not_exact": [str(reason) for reason in point.ranks[0].not_exact] if point else [],
        "non_finite": bad,
        "repairs_on_resume": repairs,
        "worst_tensors": tensors[:_WORST],
    }


def _state_in(point: Point) -> list[str]:
    """The variables, and the entries of `params`, that training had changed on rank 0."""
    own = point.ranks[0]
    paths = [*(own.changed or {}), *(own.epoch_start or {}).get("changed", {})]
    names = {
        entries.describe_path(path[:3] if path[1] == "params" else path[:2]) for path in paths if path[0] != POSITIONS
    }
    return sorted({*names, *map(str, own.at_fetch.totals if own.at_fetch else ())})


def _measure(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    finite = tensor.isfinite()
    peak = float(tensor.detach().abs().masked_fill(~finite, 0).max())
    return {"name": name, "shape": list(tensor.shape), "non_finite": int((~finite).sum()), "max_abs": peak}


def _mixed(cut: Any) -> str:
    others = [
        track.cut
        for track in getattr(cut, "tracks", ())[1:]
        if getattr(track.cut, "recording", None) or getattr(track.cut, "features", None)
    ]
    sources = [getattr(each.recording, "id", None) or each.features.recording_id for each in others]
    return f". That may come from what was mixed into it: {some(map(str, sources))}" if sources else ""


def _batch(batch: Any) -> dict[str, Any]:
    ids, texts, frames = layouts.row_ids(batch), layouts.row_texts(batch), layouts.row_frames(batch)
    per_row = {name: tensor for name, tensor in health.float_tensors(batch) if tensor.ndim and len(tensor) == len(ids)}
    rows, parts, cuts = [], RowParts(batch), layouts.row_cuts(batch)
    for row, cut_id in enumerate(ids):
        values = (Rules().judge(Utterance(values=tensor[row], values_name=name)) for name, tensor in per_row.items())
        problems = [violation.reason + _mixed(cuts[row]) for violation in values if violation]
        problems += [violation.reason] if layouts.texts(batch) and (violation := parts.judge(row, Rules())) else []
        rows.append({"row": row, "cut_id": cut_id, "frames": frames[row], "texts": texts[row], "problems": problems})
    suspects = [each["row"] for each in rows if each["problems"]]
    return {
        "kind": "batch",
        "healthy": not suspects and not health.non_finite(batch),
        "shapes": {name: list(leaf.shape) for name, leaf in health.leaves(batch) if isinstance(leaf, torch.Tensor)},
        "cut_ids": [cut_id for cut_id in ids if cut_id is not None],
        "suspect_rows": suspects,
        "rows": rows,
    }
