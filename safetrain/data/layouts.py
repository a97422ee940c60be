"""Reading and slicing the batches of icefall's recipes: ASR, tagging, SURT, TTS, SSL, language models."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

# For each padded tensor, the entries that may hold its rows' lengths.
_LENGTHS = {
    "inputs": ("input_lens",),
    "features": ("features_lens",),
    "feature": ("feature_lens",),
    "audio": ("audio_lens",),
}
INPUT_KEYS = frozenset(_LENGTHS)


def _supervisions(batch: Any) -> Mapping[str, Any]:
    found = batch.get("supervisions") if isinstance(batch, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or is_cut_set(value)


def is_cut_set(value: Any) -> bool:
    return type(value).__name__ == "CutSet" and hasattr(value, "from_cuts")


def count_rows(batch: Any) -> int:
    """The number of utterances, or 0 for a layout that is not known."""
    if isinstance(batch, Mapping):
        values = [batch[key] for key in _LENGTHS if key in batch] + list(batch.values())
    else:
        values = list(batch) if isinstance(batch, (list, tuple)) else [batch]
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.ndim), 0)


def features_key(batch: Any) -> str | None:
    """The entry that holds frames of features."""
    keys = (key for key in _LENGTHS if isinstance(batch, Mapping) and getattr(batch.get(key), "ndim", 0) == 3)
    return next(keys, None)


def owners(batch: Any) -> list[int]:
    """The row of each supervision."""
    index = _supervisions(batch).get("sequence_idx")
    return list(range(count_rows(batch))) if index is None else torch.as_tensor(index).tolist()


def _by_row(batch: Any, supervision_key: str, *batch_keys: str) -> list[list[Any]]:
    rows: list[list[Any]] = [[] for _ in range(count_rows(batch))]
    values, places = _supervisions(batch).get(supervision_key), owners(batch)
    if values is None and isinstance(batch, Mapping):
        values, places = next((batch[key] for key in batch_keys if key in batch), None), list(range(len(rows)))
    if _is_list(values) or (isinstance(values, torch.Tensor) and values.ndim == 1):
        for row, value in zip(places, values, strict=False):  # type: ignore[arg-type]
            if 0 <= row < len(rows):
                rows[row].append(value)
    return rows


def row_cuts(batch: Any) -> list[Any]:
    """Each row's cut, or its id in the zipformer package's layout. None where the batch does not say."""
    return [row[0] if row else None for row in _by_row(batch, "cut", "cut", "cuts", "ids")]


def row_ids(batch: Any) -> list[str | None]:
    ids = [cut if isinstance(cut, str) else getattr(cut, "id", None) for cut in row_cuts(batch)]
    return [None if name is None else str(name) for name in ids]


def row_texts(batch: Any) -> list[list[str]]:
    """Each row's transcripts: one for each supervision."""
    rows = _by_row(batch, "text", "text")
    flat = [[text for item in row for text in (item if _is_list(item) else [item])] for row in rows]
    return [[text for text in row if isinstance(text, str)] for row in flat]


def row_frames(batch: Any) -> list[int | None]:
    """The frames that each row's supervisions cover."""
    rows = _by_row(batch, "num_frames", "input_lens", "features_lens", "feature_lens")
    return [sum(map(int, row)) if row else None for row in rows]


def size(batch: Any) -> dict[str, int]:
    """Rows, padded frames and characters of text: cheap enough to take on every step."""
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else [batch]
    first = next((value for value in values if isinstance(value, torch.Tensor) and value.ndim > 1), None)
    if first is None:
        return {}
    texts = _supervisions(batch).get("text") or (batch.get("text") if isinstance(batch, Mapping) else None) or []
    characters = sum(len(text) for text in texts if isinstance(text, str))
    return {"cuts": len(first), "frames": first.shape[0] * first.shape[1], "characters": characters}


def texts(batch: Any) -> list[str]:
    found = _supervisions(batch).get("text")
    return [text for text in found if isinstance(text, str)] if isinstance(found, (list, tuple)) else []


def select_rows(batch: Any, rows: Sequence[int]) -> Any:
    """A new batch of those rows, which may repeat. It has no more padding than they need, as the encoders assert."""
    total = count_rows(batch)
    if isinstance(batch, torch.Tensor):
        return batch[list(rows)]
    if not isinstance(batch, Mapping):
        return type(batch)(_trim_sentences([_pick(item, rows, total) for item in batch]))
    result: Any = copy.copy(batch)
    result.update({key: _pick(value, rows, total) for key, value in batch.items()})
    if supervisions := _supervisions(batch):
        places = owners(batch)
        pairs = [(number, new) for new, row in enumerate(rows) for number, owner in enumerate(places) if owner == row]
        picked = {key: _pick(value, [pair[0] for pair in pairs], len(places)) for key, value in supervisions.items()}
        if "sequence_idx" in picked:
            renumbered = [new for _, new in pairs]
            picked["sequence_idx"] = torch.as_tensor(supervisions["sequence_idx"]).new_tensor(renumbered)
        result["supervisions"] = picked
    _trim(result)
    return result


def _pick(value: Any, rows: Sequence[int], total: int) -> Any:
    if isinstance(value, torch.Tensor) and value.ndim and len(value) == total:
        return value[list(rows)]
    if _is_list(value) and len(value) == total:
        items = list(value)
        chosen = [items[row] for row in rows]
        return type(value).from_cuts(chosen) if is_cut_set(value) else type(value)(chosen)
    return value


def _trim(batch: Any) -> None:
    def cut_to(key: str, length: int) -> None:
        if isinstance(batch.get(key), torch.Tensor) and batch[key].ndim > 1 and length > 0:
            batch[key] = batch[key][:, :length].contiguous()

    supervisions = _supervisions(batch)
    for start, span in (("start_frame", "num_frames"), ("start_sample", "num_samples")):
        if len(supervisions.get(span, ())):
            cut_to("inputs", int((torch.as_tensor(supervisions[span]) + supervisions.get(start, 0)).max()))
    for key, names in _LENGTHS.items():
        for name in names:
            if name in batch:
                cut_to(key, int(max(batch[name])))
    if isinstance(batch.get("padding_mask"), torch.Tensor):
        padded = batch["padding_mask"].shape[1]
        longest = int((~batch["padding_mask"].bool()).sum(1).max())
        if isinstance(batch.get("kmeans"), torch.Tensor):
            cut_to("kmeans", -(-batch["kmeans"].shape[1] * longest // padded))
        cut_to("audio", longest)
        cut_to("padding_mask", longest)


def _trim_sentences(items: list[Any]) -> list[Any]:
    """A language model's `(x, y, sentence_lengths)`."""
    lengths = items[-1]
    if not isinstance(lengths, torch.Tensor) or lengths.ndim != 1 or lengths.is_floating_point() or len(items) != 3:
        return items
    return [item[:, : int(lengths.max())].contiguous() if getattr(item, "ndim", 0) > 1 else item for item in items]
