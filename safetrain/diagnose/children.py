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
    """How a call in a child process has come out."""

    value: Any = None  # This is what the function returned, or else the last thing that it posted.
    failure: str | None = None
    crashed: bool = False  # The process died or ran out of time. An exception is no crash.
    kind: Kind = Kind.OTHER  # This is the kind of the exception, if there was one.


def ask(target: str, *args: object, env: dict[str, str] | None = None, seconds: float | None = None) -> Answer:
    """Call `module:function(post, *args)` in a new process, and wait for it for at most `seconds`.

    The function may `post` partial results, which outlast a crash. A `UsageError` is raised again here.
    """
    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
        mailbox = Path(folder)
        (mailbox / "question").write_bytes(pickle.dumps((target, args, os.getpid())))
        code = _run_child(mailbox, env, seconds)
        answer = pickle.loads((mailbox / "answer").read_bytes()) if (mailbox / "answer").exists() else Answer()
        output = (mailbox / "output").read_text(errors="replace")
    if isinstance(answer, UsageError):
        raise answer
    if code != 0:
        return Answer(answer.value, _describe_crash(code, output), crashed=True)
    return answer


def _run_child(mailbox: Path, env: dict[str, str] | None, seconds: float | None) -> int | None:
    """Return the child's exit code, or None if it has not ended in time."""
    command = [sys.executable, *processes.python_arguments(__name__), str(mailbox)]
    with open(mailbox / "output", "wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        child = processes.Child(process)
        deadline = time.monotonic() + (seconds or float("inf"))
        try:
            while (code := child.exit_code()) is None and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            child.kill()
    return code


def _describe_crash(code: int | None, output: str) -> str:
    if code is None:
        text = "the process did not end in time"
    elif code < 0:
        text = f"the process was killed by {signal.Signals(-code).name}"
    else:
        text = f"the process exited with code {code}"
    lines = [line for line in map(errors.without_footer, output.splitlines()) if line.strip()]
    if lines:
        text += f": {lines[-1]}"
    return one_line(text)


def main() -> None:
    """Answer the question in the mailbox. The child process starts here."""
    threads.load_standard_modules()
    mailbox = Path(sys.argv[1])
    target, args, parent = pickle.loads((mailbox / "question").read_bytes())
    processes.die_with_parent(parent)
    module, _, name = target.partition(":")
    posted = Answer()

    def send(answer: Answer | UsageError) -> None:
        (mailbox / "answer.new").write_bytes(pickle.dumps(answer))
        os.replace(mailbox / "answer.new", mailbox / "answer")

    def post(value: object) -> None:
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
    os._exit(0)  # A broken device can hang the interpreter's own clean-up.
