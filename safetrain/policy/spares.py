"""Leaving out a GPU that the evidence points at."""

from dataclasses import dataclass

from safetrain.errors import UsageError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass
class Gpus:
    """The GPUs of one rank's machine.

    They go by their names in CUDA_VISIBLE_DEVICES, which a restart does not renumber.
    """

    visible: list[str]  # The machine's ranks use the first of these.
    ranks: int
    local_rank: int
    spares: list[str]

    @property
    def own(self) -> str:
        return self.visible[self.local_rank]

    def spare(self) -> str | None:
        return next(iter(self.spares), None)

    def with_spare(self, spare: str) -> list[str]:
        """Return the visible GPUs with `spare` in place of this rank's. The other ranks keep theirs."""
        return [spare if name == self.own else name for name in self.visible if name != spare]

    def setting(self, spare: str | None) -> str:
        """Return the setting of the environment that leaves out this rank's GPU, and uses `spare` if there is one."""
        names = self.with_spare(spare) if spare else [name for name in self.visible if name != self.own]
        return f"{_VISIBLE}={','.join(names)}"

    def advice(self, world_size: int, machines: int) -> str:
        """Say how to run without this rank's GPU."""
        unused = self.spares + self.visible[self.ranks :]
        if unused:
            other = unused[0]
            return f"to leave out GPU {self.own}, run with {self.setting(other)}, if GPU {other} is yours to use"
        if self.ranks == 1:
            return f"GPU {self.own} is the only one here. Name another in {_VISIBLE}, or in restart.spare_gpus"
        text = f"to leave out GPU {self.own}, run with {self.setting(None)} and --world-size {world_size - machines}"
        if machines > 1:
            text += ", and one rank fewer on each machine"
        return text


def check(spares: list[str], in_use: list[str]) -> None:
    """Raise `UsageError` if a GPU that is named as a spare is in use."""
    if taken := [name for name in spares if name in in_use]:
        raise UsageError(
            f"restart.spare_gpus has GPU {taken[0]}, which a rank trains on: they use {', '.join(in_use)}. "
            f"Name GPUs as {_VISIBLE} does, and only those that no rank uses."
        )
