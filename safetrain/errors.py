"""The exceptions that end a run or a command. Each carries its exit code."""

from pathlib import Path

from safetrain.text import printable


class SafetrainError(Exception):
    """The root of everything that safetrain raises. Its text is written for the user."""

    exit_code = 3

    def __str__(self) -> str:
        """Spell out control characters, since the text may quote a cut's id or transcript and Python prints it raw."""
        return printable(super().__str__())


class UsageError(SafetrainError, ValueError):
    """Bad usage, configuration or input file."""

    exit_code = 2


class NewerFormat(UsageError):
    """A later safetrain has written the file. It is never passed over, which would silently throw its contents away."""

    @classmethod
    def check(cls, path: Path, version: int, newest_known: int) -> None:
        """Raise the error if the file's version is newer than the newest that this safetrain knows."""
        if version > newest_known:
            raise cls(f"{path} has version {version}, and this safetrain reads version {newest_known}. Upgrade it.")


class GaveUp(SafetrainError, RuntimeError):
    """A fault that no remedy cures. Restarting would only repeat it."""

    recorded = False  # It is set once events.jsonl has the event of this error.
    cause: str | None = None  # That event gets this as its `cause`.
    is_on_all_ranks = True  # Otherwise one rank raises it, and the others lose contact with that one.


class GpuLost(GaveUp):
    """The run had GPUs, and this machine no longer gives it them."""

    cause = "gpu_lost"


class BadSetUp(GaveUp):
    """The model, the data and the flags do not fit together."""

    cause = "setup"


class Warned(GaveUp):
    """A warning under `guard.strict`."""

    cause = "warning"


class NeedsRestart(SafetrainError, RuntimeError):
    """This process cannot go on, but a fresh one could."""


class Exhausted(NeedsRestart):
    """A rank has run out of something. All ranks raise it together."""

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.details = details


class PeerLost(NeedsRestart):
    """Another rank failed. The cause is in that rank's report, not here."""


class HoldsARun(BaseException):
    """Under --fresh, a worker has come upon an old run. Its arguments are the folder, and the script's input files."""


class Preempted(SafetrainError):
    """A signal asked the run to stop, and it did."""

    exit_code = 75


EXIT_CODES = {
    0: "The command did its work. For `run`, training is finished.",
    1: "`verify` or `doctor` found a problem, `check` found bad cuts, or `status` found a run that is dead or gave up.",
    UsageError.exit_code: "The command line, the settings or an input file is wrong. The message says which.",
    GaveUp.exit_code: "safetrain gave up on a fault. The message has the likely cause, and what to do.",
    Preempted.exit_code: "A signal or `safetrain stop` ended the run. The same command goes on.",
}
