"""Reading and slicing the batches of icefall's recipes: ASR, tagging, SURT, TTS, SSL and language models.

A "row" is one index along the first dimension of a batch's tensors. A row may have any number of supervisions.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

# For each padded tensor, this is the entry that may hold the lengths of its rows.
_LENGTHS = {
    "inputs": "input_lens",
    "features": "features_lens",
    "feature": "feature_lens",
    "audio": "audio_lens",
}
INPUT_KEYS = frozenset(_LENGTHS)


def _supervisions(batch: object) -> Mapping[str, Any]:
    found = batch.get("supervisions") if isinstance(batch, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _members(batch: object) -> Iterable[object]:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, (list, tuple)):
        return batch
    return [batch]


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) or is_cut_set(value)


def is_cut_set(value: object) -> bool:
    """Whether it is a lhotse CutSet. This goes by the class's name, so that lhotse need not be imported."""
    return type(value).__name__ == "CutSet" and hasattr(value, "from_cuts")


def count_rows(batch: object) -> int:
    """Return the number of utterances, or 0 for a layout that is not known."""
    inputs = [batch[key] for key in _LENGTHS if key in batch] if isinstance(batch, Mapping) else []
    for value in (*inputs, *_members(batch)):
        if isinstance(value, torch.Tensor) and value.ndim:
            return len(value)
    return 0


def features_key(batch: object) -> str | None:
    """Return the key of the entry that holds frames of features."""
    if isinstance(batch, Mapping):
        for key in _LENGTHS:
            if getattr(batch.get(key), "ndim", 0) == 3:
                return key
    return None


def supervision_rows(batch: object) -> list[int]:
    """Return the row of each supervision."""
    index = _supervisions(batch).get("sequence_idx")
    if index is None:
        return list(range(count_rows(batch)))
    return torch.as_tensor(index).tolist()


def _by_row(batch: object, supervision_key: str, *batch_keys: str) -> list[list[Any]]:
    """Return a list of values for each row.

    They come from the supervisions' entry `supervision_key`, or else from the first of `batch_keys` that the batch has.
    """
    rows: list[list[Any]] = [[] for _ in range(count_rows(batch))]
    values: Any = _supervisions(batch).get(supervision_key)
    row_of_value = supervision_rows(batch)
    if values is None and isinstance(batch, Mapping):
        values = next((batch[key] for key in batch_keys if key in batch), None)
        row_of_value = list(range(len(rows)))
    is_vector = isinstance(values, torch.Tensor) and values.ndim == 1
    if _is_list(values) or is_vector:
        for row, value in zip(row_of_value, values, strict=False):
            if 0 <= row < len(rows):
                rows[row].append(value)
    return rows


def row_cuts(batch: object) -> list[Any]:
    """Return each row's cut, or its id in the zipformer package's layout, or None where the batch does not say."""
    return [row[0] if row else None for row in _by_row(batch, "cut", "cut", "cuts", "ids")]


def row_ids(batch: object) -> list[str | None]:
    """Return the id of each row's cut, or None where the batch does not say."""
    ids = [cut if isinstance(cut, str) else getattr(cut, "id", None) for cut in row_cuts(batch)]
    return [None if cut_id is None else str(cut_id) for cut_id in ids]


def row_texts(batch: object) -> list[list[str]]:
    """Return each row's transcripts, one for each supervision."""
    return [_flat_texts(row) for row in _by_row(batch, "text", "text")]


def _flat_texts(items: list[Any]) -> list[str]:
    """Return the strings among `items`, and those in lists among them."""
    flat: list[object] = []
    for item in items:
        if _is_list(item):
            flat.extend(item)
        else:
            flat.append(item)
    return [text for text in flat if isinstance(text, str)]


def row_frames(batch: object) -> list[int | None]:
    """Return the number of frames that each row's supervisions cover, or None where the batch does not say."""
    rows = _by_row(batch, "num_frames", "input_lens", "features_lens", "feature_lens")
    return [sum(map(int, row)) if row else None for row in rows]


def size(batch: object) -> dict[str, int]:
    """Count the batch's rows, padded frames and characters of text. This is cheap enough for every step."""
    padded = next((value for value in _members(batch) if isinstance(value, torch.Tensor) and value.ndim > 1), None)
    if padded is None:
        return {}
    found = _supervisions(batch).get("text")
    if not found and isinstance(batch, Mapping):
        found = batch.get("text")
    characters = sum(len(text) for text in found or () if isinstance(text, str))
    return {"cuts": len(padded), "frames": padded.shape[0] * padded.shape[1], "characters": characters}


def texts(batch: object) -> list[str]:
    """Return the transcripts of the batch's supervisions."""
    found = _supervisions(batch).get("text")
    if not isinstance(found, (list, tuple)):
        return []
    return [text for text in found if isinstance(text, str)]


def select_rows(batch: Any, rows: Sequence[int]) -> Any:
    """Return a new batch of those rows, which may repeat.

    It has no more padding than they need, because the encoders assert that.
    """
    total = count_rows(batch)
    if isinstance(batch, torch.Tensor):
        return batch[list(rows)]
    if not isinstance(batch, Mapping):
        items = [_pick(item, rows, total) for item in batch]
        return type(batch)(_trim_sentences(items))
    result: Any = copy.copy(batch)
    result.update({key: _pick(value, rows, total) for key, value in batch.items()})
    if _supervisions(batch):
        result["supervisions"] = _select_supervisions(batch, rows)
    _trim(result)
    return result


def _select_supervisions(batch: object, rows: Sequence[int]) -> dict[str, Any]:
    """Return the supervisions of those rows, renumbered for a batch that has just those rows."""
    supervisions = _supervisions(batch)
    old_rows = supervision_rows(batch)
    chosen = []
    new_rows = []
    for new_row, row in enumerate(rows):
        for supervision, old_row in enumerate(old_rows):
            if old_row == row:
                chosen.append(supervision)
                new_rows.append(new_row)
    picked = {key: _pick(value, chosen, len(old_rows)) for key, value in supervisions.items()}
    if "sequence_idx" in picked:
        picked["sequence_idx"] = torch.as_tensor(supervisions["sequence_idx"]).new_tensor(new_rows)
    return picked


def _pick(value: Any, rows: Sequence[int], total: int) -> Any:
    """Return those rows of a value that has `total` rows. Any other value is returned as it is."""
    if isinstance(value, torch.Tensor) and value.ndim and len(value) == total:
        return value[list(rows)]
    if _is_list(value) and len(value) == total:
        items = list(value)
        chosen = [items[row] for row in rows]
        return type(value).from_cuts(chosen) if is_cut_set(value) else type(value)(chosen)
    return value


def _trim(batch: dict[str, Any]) -> None:
    """Remove the padding that none of the batch's rows needs."""

    def cut_to(key: str, length: int) -> None:
        if isinstance(batch.get(key), torch.Tensor) and batch[key].ndim > 1 and length > 0:
            batch[key] = batch[key][:, :length].contiguous()

    supervisions = _supervisions(batch)
    for start, span in (("start_frame", "num_frames"), ("start_sample", "num_samples")):
        if len(supervisions.get(span, ())):
            ends = torch.as_tensor(supervisions[span]) + supervisions.get(start, 0)
            cut_to("inputs", int(ends.max()))
    for key, lengths_key in _LENGTHS.items():
        if lengths_key in batch:
            cut_to(key, int(max(batch[lengths_key])))
    mask = batch.get("padding_mask")
    if isinstance(mask, torch.Tensor):
        padded = mask.shape[1]
        longest = int((~mask.bool()).sum(1).max())
        if isinstance(batch.get("kmeans"), torch.Tensor):  # these labels have a lower rate than the audio
            cut_to("kmeans", math.ceil(batch["kmeans"].shape[1] * longest / padded))
        cut_to("audio", longest)
        cut_to("padding_mask", longest)


def _trim_sentences(items: list[Any]) -> list[Any]:
    """Remove needless padding from a language model's `(x, y, sentence_lengths)`. Other lists stay as they are."""
    lengths = items[-1]
    are_lengths = isinstance(lengths, torch.Tensor) and lengths.ndim == 1 and not lengths.is_floating_point()
    if len(items) != 3 or not are_lengths:
        return items
    return [item[:, : int(lengths.max())].contiguous() if getattr(item, "ndim", 0) > 1 else item for item in items]
