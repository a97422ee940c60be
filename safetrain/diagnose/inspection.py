"""`safetrain inspect`: what a checkpoint or a saved batch holds, as plain values."""

import math
from collections.abc import Container, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from safetrain.backend.classify import describe
from safetrain.checkpoint import formats, icefall_files, incidents, loading, saving
from safetrain.checkpoint.point import Point
from safetrain.conventions.names import EPOCH, STEP
from safetrain.data import layouts
from safetrain.data.parts import RowParts
from safetrain.data.rules import Rules, Utterance
from safetrain.errors import UsageError
from safetrain.state import entries, health
from safetrain.state.registry import POSITIONS
from safetrain.text import some

if TYPE_CHECKING:
    from lhotse.cut import Cut

_TENSORS_SHOWN = 5
_BATCH_KEYS = ("inputs", "supervisions", "features", "feature", "audio")


class _TensorSummary(TypedDict):
    name: str
    shape: list[int]
    non_finite: int
    max_abs: float


def inspect(path: Path, *, trust: bool) -> dict[str, Any]:
    """Return the object that `inspect --json` prints. It always has `file`, `kind` and a boolean `healthy`.

    An incident folder stands for its batch. Any other kind of file raises a `UsageError`.
    """
    if (path / incidents.FACTS).is_file():
        path = path / incidents.BATCH
    value = loading.load(path, trust=trust)
    try:
        if isinstance(value, Mapping) and isinstance(value.get("model"), Mapping) and layouts.count_rows(value) == 0:
            return {"file": str(path), **_describe_checkpoint(dict(value), path)}
        if is_batch(value):
            return {"file": str(path), **_describe_batch(value)}
        if isinstance(value, Mapping) and any(health.float_tensors(value)):
            layout = "TorchScript export" if isinstance(value, loading.Export) else "state dict"
            return {"file": str(path), **_describe_checkpoint({"model": value}, path), "format": layout}
    except UsageError:
        raise
    except Exception as error:  # Any program may have written the file, in any layout.
        raise UsageError(f"{path} is not laid out like a checkpoint or a batch: {describe(error)}") from None
    raise UsageError(f"{path} is a torch file, but holds neither weights nor a batch")


def is_batch(value: object) -> bool:
    if isinstance(value, Mapping):
        has_known_layout = any(key in value for key in _BATCH_KEYS)
    else:
        has_known_layout = isinstance(value, (list, tuple))
    return has_known_layout and layouts.count_rows(value) > 0


def _json_number(value: object) -> float | str | None:
    """Return a number as it is, and None for anything else. NaN and inf become strings, since JSON lacks them."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, (int, float)) else None


def _describe_checkpoint(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    point = formats.checked(checkpoint, path) if formats.KEY in checkpoint else None
    exempt = point.facts.exempt if point else []
    parts = {}
    non_finite: list[str] = []
    for key, value in checkpoint.items():
        if str(key).startswith(("model", "optim")) and value and isinstance(value, Mapping):
            parts[key] = value
            non_finite += health.poisoned(value, key, exempt)
    worst_tensors = _worst_tensors(parts)
    scale = icefall_files.grad_scale(checkpoint)
    # This comes after the measurements, since it changes the checkpoint.
    repairs = [] if point else _repair(checkpoint, exempt)
    return {
        "kind": "checkpoint",
        "healthy": not non_finite,
        "format": f"safetrain resume point, version {point.version}" if point else "icefall",
        "step": _json_number(checkpoint.get(STEP)),
        "epoch": _json_number(checkpoint.get(EPOCH)),
        "grad_scale": _json_number(scale),
        "parts": list(parts),
        "state": _changed_state(point) if point else [],
        "not_exact": [str(reason) for reason in point.ranks[0].not_exact] if point else [],
        "non_finite": non_finite,
        "repairs_on_resume": repairs,
        "worst_tensors": worst_tensors,
    }


def _repair(checkpoint: dict[str, Any], exempt: Container[str]) -> list[str]:
    """Repair an icefall checkpoint in place as --resume-from would, and return what was done."""
    notes = icefall_files.repair(checkpoint)
    if saving.find_poison(checkpoint, exempt):
        return []  # --resume-from will not use this file at all.
    return [note.removeprefix("repaired: ") for note in notes]


def _worst_tensors(parts: Mapping[str, object]) -> list[_TensorSummary]:
    """Return the tensors with NaN or inf, and then the largest weights. The size of other tensors says nothing."""

    def is_weight(summary: _TensorSummary) -> bool:
        return summary["name"].startswith("model.")

    summaries = []
    for key, part in parts.items():
        for name, tensor in health.float_tensors(part, key):
            summary = _summarize(name, tensor)
            if summary["non_finite"] or is_weight(summary):
                summaries.append(summary)
    summaries.sort(key=lambda each: (each["non_finite"] > 0, is_weight(each), each["max_abs"]), reverse=True)
    return summaries[:_TENSORS_SHOWN]


def _summarize(name: str, tensor: torch.Tensor) -> _TensorSummary:
    finite = tensor.isfinite()
    peak = float(tensor.detach().abs().masked_fill(~finite, 0).max())
    return {"name": name, "shape": list(tensor.shape), "non_finite": int((~finite).sum()), "max_abs": peak}


def _changed_state(point: Point) -> list[str]:
    """Name the variables, and the entries of `params`, that training had changed on rank 0."""
    rank = point.ranks[0]
    changed_before_epoch = (rank.epoch_start or {}).get("changed", {})
    names = set(map(str, rank.at_fetch.totals)) if rank.at_fetch else set()
    for path in [*(rank.changed or {}), *changed_before_epoch]:
        if path[0] != POSITIONS:
            depth = 3 if path[1] == "params" else 2
            names.add(entries.describe_path(path[:depth]))
    return sorted(names)


def _describe_batch(batch: object) -> dict[str, Any]:
    ids = layouts.row_ids(batch)
    texts = layouts.row_texts(batch)
    frames = layouts.row_frames(batch)
    problems = _problems_by_row(batch, len(ids))
    rows = [
        {"row": row, "cut_id": cut_id, "frames": frames[row], "texts": texts[row], "problems": problems[row]}
        for row, cut_id in enumerate(ids)
    ]
    suspects = [row for row, found in enumerate(problems) if found]
    return {
        "kind": "batch",
        "healthy": not suspects and not health.non_finite(batch),
        "shapes": {name: list(leaf.shape) for name, leaf in health.leaves(batch) if isinstance(leaf, torch.Tensor)},
        "cut_ids": [cut_id for cut_id in ids if cut_id is not None],
        "suspect_rows": suspects,
        "rows": rows,
    }


def _problems_by_row(batch: object, rows: int) -> list[list[str]]:
    """Judge each row's values in every tensor that has one entry a row, and then its transcript and its cut."""
    rules = Rules()
    tensors = {name: tensor for name, tensor in health.float_tensors(batch) if tensor.ndim and len(tensor) == rows}
    parts = RowParts(batch)
    cuts = layouts.row_cuts(batch)
    has_texts = bool(layouts.texts(batch))
    problems: list[list[str]] = [[] for _ in range(rows)]
    for row in range(rows):
        for name, tensor in tensors.items():
            if violation := rules.judge(Utterance(values=tensor[row], values_name=name)):
                problems[row].append(violation.reason + _mixing_hint(cuts[row]))
        if has_texts and (violation := parts.judge(row, rules)):
            problems[row].append(violation.reason)
    return problems


def _mixing_hint(cut: "Cut | None") -> str:
    """Return a sentence that names the recordings that were mixed into the cut. It is empty if there are none."""
    sources = []
    for track in getattr(cut, "tracks", ())[1:]:
        added = track.cut
        if getattr(added, "recording", None) or getattr(added, "features", None):  # Padding has neither.
            sources.append(getattr(added.recording, "id", None) or added.features.recording_id)
    if not sources:
        return ""
    return f". That may come from what was mixed into it: {some(map(str, sources))}"
