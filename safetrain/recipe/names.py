"""The names that icefall's scripts and checkpoints give to things."""

import re
from collections.abc import Mapping, MutableMapping
from os import PathLike
from typing import Any

EPOCH_FUNCTION = "train_one_epoch"
SCAN_FUNCTION = "scan_pessimistic_batches_for_oom"
LOAD_FUNCTION = "load_checkpoint_if_available"
PARAMS_FUNCTION = "get_params"
SAVE_FUNCTION = "save_checkpoint"
LOSS_FUNCTION = "compute_loss"
VALIDATION_FUNCTION = "compute_validation_loss"
ERROR_DUMPS = ("display_and_save_batch", "save_checkpoint_impl", SAVE_FUNCTION)  # what a loop calls before it dies

COUNTERS = re.compile(r"(sub_)?batch_idx_train|best_(train|valid)_(\w*loss|epoch)|(train|valid)_\w*loss")
BEST_VALID = ("best_valid_loss", "best_valid_epoch")
WEIGHTS = ("frames", "utterances", "samples")  # what a loop divides its summed losses by
MODULE_STATE = ("prob", "batch_count")  # attributes that may have changed before safetrain first saw the model
DIVERGENCE_ERRORS = {"Too many grads were not finite": "optimizer", "grad_scale is too small": "grad_scale"}
_WARM_UP = re.compile(r"warm.*(step|batch)")
_FIRST_WEIGHTS = re.compile(r"fine_?tune|pretrained|init_(ckpt|checkpoint|modules)")


def warm_up_steps(params: Mapping[str, Any]) -> int:
    """The longest warm-up that the recipe's settings name, or 0."""
    lengths = [value for key, value in params.items() if _WARM_UP.search(str(key)) and isinstance(value, (int, float))]
    return int(max(lengths, default=0))


def is_fine_tuning(params: Mapping[str, Any]) -> bool:
    return any(
        _FIRST_WEIGHTS.search(str(key)) and isinstance(value, (str, PathLike)) and value
        for key, value in params.items()
    )


def loss_and_weight(info: MutableMapping[str, Any]) -> tuple[float, float] | None:
    """The summed loss in a `loss_info`, and its frames. Its parts have unknown weights, and are the second choice."""
    numbers = {key: value for key, value in info.items() if isinstance(value, (int, float)) and isinstance(key, str)}
    parts = [value for key, value in numbers.items() if key.endswith("_loss")]
    weight = next((numbers[key] for key in WEIGHTS if key in numbers), None)
    if weight is None or not (parts or "loss" in numbers):
        return None
    return float(numbers.get("loss", sum(parts))), float(weight)
