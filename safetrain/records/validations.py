"""`validations.jsonl`: one line for each of the recipe's validations, on each set of data."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

from safetrain import files
from safetrain.conventions.names import VALID_LOADER
from safetrain.records.folder import Folder
from safetrain.text import one_line

VERSION = 1


@dataclass(frozen=True)
class Validation:
    """The result of all ranks together. Without a greedy search, the fields after `frames` keep their defaults."""

    loader: str
    epoch: int
    step: int
    loss: float  # This is the loss for each frame.
    frames: float
    error_rate: float | None = None
    empty_share: float | None = None
    tokens: int = 0
    reference: str | None = None  # This is the transcript of one utterance.
    output: str | None = None  # This is what the model made of that utterance.

    def __str__(self) -> str:
        name = "validation" if self.loader == VALID_LOADER else f"validation on {self.loader}"
        text = f"{name} at step {self.step}: {self.numbers()}"
        example = self.example()
        return text if example is None else f"{text}. {example}"

    def numbers(self) -> str:
        if self.error_rate is None:
            return f"loss {self.loss:.4g}"
        return f"loss {self.loss:.4g}, token error rate {self.error_rate:.1%}, {self.empty_share:.0%} of outputs empty"

    def example(self) -> str | None:
        if self.reference is None:
            return None
        return f'"{one_line(self.reference, 120)}" came out as "{one_line(self.output, 120)}"'


def append(folder: Folder, validation: Validation) -> None:
    with contextlib.suppress(OSError):  # A gap in a chart is no reason to stop training.
        files.append(folder.validations, json.dumps({"version": VERSION, **asdict(validation)}) + "\n")


def parse(lines: Iterable[bytes], last_step: int | None = None) -> dict[str, list[Validation]]:
    """Return each loader's validations, oldest first, without those that a rollback or a restart has taken back."""
    names = {each.name for each in fields(Validation)}
    by_loader: dict[str, list[Validation]] = {}
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # A kill may have cut it short.
            new = Validation(**{key: value for key, value in json.loads(line).items() if key in names})
            own = by_loader.setdefault(new.loader, [])
            while own and own[-1].step >= new.step:
                own.pop()
            own.append(new)
    for own in by_loader.values():
        while own and last_step is not None and own[-1].step > last_step:
            own.pop()
    return {name: own for name, own in by_loader.items() if own}


def latest(validations: list[Validation]) -> list[Validation]:
    """Return the last validation. If that had no greedy search, the last one that had comes before it."""
    last = validations[-1]
    searched = [each for each in validations if each.error_rate is not None]
    if last.error_rate is None and searched:
        return [searched[-1], last]
    return [last]
