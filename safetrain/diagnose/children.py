"""Running a piece of diagnosis in a process of its own, where a crash is a result."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain import processes
from safetrain.backend import errors
from safetrain.backend.classify import describe
from safetrain.backend.errors import Kind
from safetrain.errors import UsageError
from safetrain.launch import threads
from safetrain.text import one_line


@dataclass
class Answer:
    value: Any = None  # what the function returned, or else the last thing that it posted
    failure: str | None = None
    crashed: bool = False  # by a signal or a deadline, as opposed to an exception
    kind: Kind = Kind.OTHER  # of the exception


def ask(target: str, *args: Any, env: dict[str, str] | None = None, seconds: float | None = None) -> Answer:
    """Call `module:function(post, *args)`. It may `post` partial results. A `UsageError` is raised again here."""
    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
        mailbox = Path(folder)
        (mailbox / "question").write_bytes(pickle.dumps((target, args, os.getpid())))
        command = [sys.executable, *processes.python_arguments(__name__), folder]
        with open(mailbox / "output", "wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
            child, deadline = processes.Child(process), time.monotonic() + (seconds or float("inf"))
            try:
                while (code := child.exit_code()) is None and time.monotonic() < deadline:
                    time.sleep(0.01)
            finally:
                child.kill()
        answer = pickle.loads((mailbox / "answer").read_bytes()) if (mailbox / "answer").exists() else Answer()
        said = map(errors.without_footer, (mailbox / "output").read_text(errors="replace").splitlines())
        last = [line for line in said if line.strip()][-1:]
    if isinstance(answer, UsageError):
        raise answer
    if code != 0:
        how = "did not end in time" if code is None else f"exited with code {code}"
        how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else how
        return Answer(answer.value, one_line(": ".join([f"the process {how}", *last])), crashed=True)
    return answer


def main() -> None:
    threads.load_standard_modules()
    mailbox = Path(sys.argv[1])
    target, args, parent = pickle.loads((mailbox / "question").read_bytes())
    processes.die_with_parent(parent)
    module, _, name = target.partition(":")
    posted = Answer()

    def send(answer: Answer | UsageError) -> None:
        (mailbox / "answer.new").write_bytes(pickle.dumps(answer))
        os.replace(mailbox / "answer.new", mailbox / "answer")

    def post(value: Any) -> None:
        posted.value = value
        send(posted)

    try:
        with processes.importing():
            function: Callable[..., Any] = getattr(importlib.import_module(module), name)
        post(function(post, *args))
    except UsageError as error:
        send(error)
    except Exception as error:
        send(Answer(posted.value, describe(error), kind=errors.kind_of(error)))
    os._exit(0)  # a broken device can hang the interpreter's own clean-up
