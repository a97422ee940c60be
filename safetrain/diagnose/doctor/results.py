"""What the doctor's probes send back from their processes. Unlike the probes, this module needs no torch."""

from dataclasses import dataclass


@dataclass
class ImportFailure:
    is_absent: bool  # The package is not installed, as opposed to being broken.
    error: str


@dataclass
class Installation:
    """The libraries that import, and the GPUs that torch can use."""

    versions: dict[str, str]
    failures: dict[str, ImportFailure]  # The keys are the names of the packages.
    gpu_models: list[str]  # It has an entry for each GPU.
    k2_on_gpu: bool | None  # This is None if k2 does not import.
    # The last two are filled in only where there is no GPU.
    why_no_gpu: str = ""
    supports_gpus: bool = True


@dataclass
class Arithmetic:
    """The outcome of repeating the same seeded work on one device."""

    digests: list[str]  # It has the hash of each repeat's results.
    error: float  # This is the worst error against float64, relative to the largest value.


@dataclass
class AllReduce:
    """The outcome of one all-reduce. It has either a time or an error."""

    ranks: int
    backend: str
    megabytes: float
    seconds: float = 0.0
    error: str | None = None
