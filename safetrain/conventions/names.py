"""The names that icefall's scripts give to their functions, their arguments and their settings."""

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

# The arguments of those functions.
PARAMS = "params"
TRAIN_LOADER = "train_dl"
VALID_LOADER = "valid_dl"
MODEL_AVERAGE = "model_avg"

# The keys of `params`.
EXP_DIR = "exp_dir"
STEP = "batch_idx_train"
SUB_STEP = "sub_batch_idx_train"  # Recipes that accumulate gradients count their batches in it.
EPOCH = "cur_epoch"
NUM_EPOCHS = "num_epochs"
START_EPOCH = "start_epoch"
START_BATCH = "start_batch"
WORLD_SIZE = "world_size"
MAX_DURATION = "max_duration"
NUM_WORKERS = "num_workers"
SEED = "seed"
BPE_MODEL = "bpe_model"
FEATURE_DIM = "feature_dim"
ON_THE_FLY_FEATURES = "on_the_fly_feats"
LANG_DIR = "lang_dir"
VOCAB_SIZE = "vocab_size"
INIT_MODULES = "init_modules"
USE_FP16 = "use_fp16"
USE_BF16 = "use_bf16"
TENSORBOARD = "tensorboard"
BATCH_SIZES = (MAX_DURATION, "batch_size", "max_tokens")  # A script has one of these.
RATES = ("base_lr", "initial_lr", "lr", "learning_rate", "lr_factor")  # The learning rate is proportional to each.

# These keys say where a process trains and starts, and not how.
PLACE_KEYS = (EXP_DIR, START_EPOCH, START_BATCH, EPOCH, "master_port")
# These entries of `params` differ in a resumed process.
CHANGING_KEYS = re.compile(
    r"exp_dir|master_port|(local_)?rank|(num|start|cur)_(epochs?|batch)|.*(batch_idx_train|_loss|_epoch)"
)

# Flags, without their leading dashes.
EXP_DIR_FLAG = "exp-dir"
WORLD_SIZE_FLAG = "world-size"
NUM_WORKERS_FLAG = "num-workers"
DIAGNOSTICS_FLAG = "print-diagnostics"
USE_CTC_FLAG = "use-ctc"
BPE_MODEL_FLAG = "bpe-model"
MANIFEST_DIR_FLAG = "manifest-dir"
FEATURE_DIR_FLAG = "feature-dir"
START_EPOCH_FLAG = "start-epoch"
START_BATCH_FLAG = "start-batch"

COUNTERS = re.compile(r"(sub_)?batch_idx_train|best_(train|valid)_(\w*loss|epoch)|(train|valid)_\w*loss")
BEST_VALID = ("best_valid_loss", "best_valid_epoch")
WEIGHTS = ("frames", "utterances", "samples")  # what a loop divides its summed losses by
MODULE_STATE = ("prob", "batch_count")  # attributes that may have changed before safetrain first saw the model
DIVERGENCE_ERRORS = {"Too many grads were not finite": "optimizer", "grad_scale is too small": "grad_scale"}
_WARM_UP = re.compile(r"warm.*(step|batch)")
_FIRST_WEIGHTS = re.compile(r"fine_?tune|pretrained|init_(ckpt|checkpoint|modules)")


def is_diagnostic(params: Mapping[str, Any]) -> bool:
    """Return whether the script is to run only a few batches, and print statistics of its modules."""
    return bool(params.get("print_diagnostics"))


def start_flags(params: Mapping[str, Any]) -> dict[str, str]:
    """Return the flags that ask for a later start than the beginning of the first epoch, with their values."""
    flags = {}
    if (params.get(START_EPOCH) or 0) > 1:
        flags[START_EPOCH_FLAG] = str(params[START_EPOCH])
    if (params.get(START_BATCH) or 0) > 0:
        flags[START_BATCH_FLAG] = str(params[START_BATCH])
    return flags


def warm_up_steps(params: Mapping[str, Any]) -> int:
    """Return the longest warm-up that the recipe's settings name, or 0."""
    lengths = [value for key, value in params.items() if _WARM_UP.search(str(key)) and isinstance(value, (int, float))]
    return int(max(lengths, default=0))


def is_fine_tuning(params: Mapping[str, Any]) -> bool:
    """Return whether a setting names a checkpoint that the model takes its first weights from."""
    return any(
        _FIRST_WEIGHTS.search(str(key)) and isinstance(value, (str, PathLike)) and value
        for key, value in params.items()
    )


def loss_and_weight(info: MutableMapping[str, Any]) -> tuple[float, float] | None:
    """Return the summed loss in a `loss_info`, and what it is to be divided by.

    The parts of the loss are added up only if there is no total, since their weights are not known.
    """
    numbers = {key: value for key, value in info.items() if isinstance(value, (int, float)) and isinstance(key, str)}
    parts = [value for key, value in numbers.items() if key.endswith("_loss")]
    weight = next((numbers[key] for key in WEIGHTS if key in numbers), None)
    if weight is None or not (parts or "loss" in numbers):
        return None
    return float(numbers.get("loss", sum(parts))), float(weight)
