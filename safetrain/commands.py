"""The commands that messages tell the user to type."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil


def holds_secret(override: str) -> bool:
    """Whether the value of a `--set` must never be shown or stored."""
    return override.lstrip().startswith("notify")


@dataclass(frozen=True)
class Invocation:
    """How a run was started. The default is a decorated script in this process."""

    target: str = field(default_factory=lambda: sys.argv[0])  # This is the recipe or the script.
    script_args: list[str] = field(default_factory=lambda: sys.argv[1:])
    overrides: list[str] = field(default_factory=list)  # These are the values of --set.
    options: list[str] = field(default_factory=list)  # These are `run`'s other options, except for --resume-from.

    def resume_from(self, path: Path) -> str:
        return self._command("run", "--resume-from", str(path), *self.options)

    def run(self) -> str:
        return self._command("run", *self.options)

    def verify(self, steps: int) -> str:
        return self._command("verify", "--steps", str(steps), *self.options)

    def check(self) -> str:
        return self._command("check", "--read")

    def doctor_memory(self) -> str:
        return self._command("doctor", "--memory")

    def _command(self, name: str, *options: str) -> str:
        words = ["safetrain", name, *options]
        for override in self.overrides:
            words += ["--set", override]
        words.append(self.target)
        if name != "run" and self.script_args:  # The other commands take their own options after the recipe too.
            words.append("--")
        return shlex.join(words + self.script_args)


@dataclass(frozen=True)
class Decorated(Invocation):
    """A script that goes on with no launcher: it resumes by itself, or its loop is a method."""

    resumes: bool = False

    def resume_from(self, path: Path) -> str:
        return f"@safetrain.guard(resume_from={str(path)!r})  # and start the script again"

    def run(self) -> str:
        """Return the command that resumes the run. It is empty if the same command would start over."""
        if not self.resumes:
            return ""
        if "TORCHELASTIC_RUN_ID" in os.environ:  # The parent is torchrun.
            return shlex.join(psutil.Process(os.getppid()).cmdline())
        module = getattr(sys.modules["__main__"].__spec__, "name", None)
        program = ["-m", module] if module else [self.target]
        return shlex.join([sys.executable, *program, *self.script_args])


def as_keywords(text: str) -> str:
    """Reword a message that names the launcher's options for a user of the decorator."""
    keywords = {"--resume-from": "resume_from", "--trust": "trust=True", "--fresh": "a new exp_dir"}
    return re.sub(rf"(?<!\S)({'|'.join(keywords)})\b", lambda found: keywords[found[0]], text)


def replay(incident: object) -> str:
    return shlex.join(["safetrain", "replay", str(incident)])
