"""The files that icefall's scripts write into an experiment's folder."""

import re
from pathlib import Path

EPOCH_FILES = "epoch"  # `epoch-N.pt` is saved at the end of epoch N.
STEP_FILES = "checkpoint"  # `checkpoint-N.pt` is saved after step N.
FIRST_WARNING_FILE = "bad-model-first-warning-0.pt"  # Rank 0 saves it when the grad scale first falls too low.
DEFAULT_MANIFEST_DIR = "data/fbank"

# These patterns match whole file names.
CHECKPOINT_NAME = re.compile(r"(epoch|checkpoint|best)-.*\.pt")
STEP_FILE_NAME = re.compile(r"checkpoint-\d+\.pt")
OUTPUT_NAME = re.compile(  # all the files that a script saves, also when it fails
    r"((epoch|checkpoint)-\d+|best-(train|valid)-loss|bad-model(-first-warning)?(-\d+)?|batch-[0-9a-f-]{36})\.pt"
)

# These are patterns for `Path.glob` in the experiment's folder.
BEST_GLOB = "best-*.pt"  # Each is a copy of an epoch's file.
LOG_GLOBS = ("log/log-train*", "tensorboard/events.out.tfevents.*")


def epoch_file(directory: Path, epoch: int) -> Path:
    return directory / f"{EPOCH_FILES}-{epoch}.pt"


def step_file(directory: Path, step: int) -> Path:
    return directory / f"{STEP_FILES}-{step}.pt"


def checkpoints_in(directory: Path) -> list[Path]:
    """Return the files of both epochs and steps."""
    return [*directory.glob(f"{EPOCH_FILES}-*.pt"), *directory.glob(f"{STEP_FILES}-*.pt")]


def is_step_file(path: Path) -> bool:
    return path.name.startswith(f"{STEP_FILES}-")


def is_from_end_of_epoch(path: Path) -> bool:
    """Return whether the file is an epoch's, or a `best-*.pt`, which is a copy of one."""
    return path.name.startswith((f"{EPOCH_FILES}-", "best-"))


def bad_model_of_rank_0(path: Path) -> Path | None:
    """Return the name of rank 0's bad model, if `path` is that of another rank. Each rank saves one before it dies."""
    if not path.name.startswith("bad-model"):
        return None
    of_rank_0 = path.with_name(f"{path.stem.rpartition('-')[0]}-0.pt")
    return None if of_rank_0 == path else of_rank_0
