"""The commands of docs/tutorial.md, and the output that it shows.

A shown line must be printed, in its order. `...` stands for any text, and a decimal fraction for any number. In a block
that is marked `<!-- varies -->`, which depends on timing, a line is compared up to its first number.

`make test-install` sets TUTORIAL_VENV to an environment with an installed safetrain. bash then gets the whole page.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests import helpers, interpreters

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
STEPS = re.findall(r"```sh\n(.*?)```\n\n(<!-- varies -->\n)?```text\n(.*?)```", PAGE.read_text(), re.DOTALL)
EXIT_CODES = {"python train.py": 1, "safetrain check": 1}


class Terminal:
    """It starts Python by the tests' quick way, and leaves all other commands to bash."""

    def __init__(self, folder):
        self.folder, self.job = folder, None

    def type(self, line):
        line = line.replace("$!", str(self.job and self.job.pid))
        program, *words = shlex.split(line)
        prefix = {"safetrain": ("-m", "safetrain"), "python": ()}.get(program)
        if program == "cd":
            self.folder /= words[0]
        elif words[-1] == "&":
            *words, _, log, _, _ = words
            self.job = interpreters.python(*prefix, *words, cwd=self.folder, log=self.folder / log)
        elif prefix is None:
            shell = ["bash", "-c", line]
            return subprocess.check_output(shell, cwd=self.folder, text=True, timeout=helpers.DEADLINE)
        else:
            code = EXIT_CODES.get(f"{program} {words[0]}", 0)
            return helpers.cli(*words, program=prefix, cwd=self.folder, expect=code).output
        return ""


def from_the_checkout(folder):
    """Each step's output, and the exit code of the run in the background."""
    terminal = Terminal(folder)
    try:
        outputs = ["".join(map(terminal.type, commands.splitlines())) for commands, _, _ in STEPS]
        return outputs, terminal.job.wait(helpers.DEADLINE)
    finally:
        if terminal.job is not None:
            terminal.job.kill()


def from_a_venv(folder, venv):
    """The same, with nothing of the checkout or of the tests' environment in reach."""
    script = "".join(f"{commands}echo END OF STEP\n" for commands, _, _ in STEPS) + "wait $!"
    env = {"PATH": f"{venv}/bin:{os.defpath}", "HOME": str(folder)}
    log = folder / "terminal.log"
    with open(log, "wb") as file:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True
        )
    with contextlib.suppress(subprocess.TimeoutExpired):
        return_code = shell.wait(3 * helpers.DEADLINE)
        return log.read_text().split("END OF STEP\n")[:-1], return_code
    os.killpg(shell.pid, signal.SIGKILL)
    pytest.fail(f"the tutorial is stuck after:\n{log.read_text()[-5000:]}")


def assert_shown(shown, output, varies):
    printed = (" ".join(line.split()) for line in output.splitlines())
    for line in (" ".join(line.split()) for line in shown.splitlines() if line.strip(". ")):
        words = re.match(r"\d*\D*", line)[0] + "..." if varies else line
        pattern = re.sub(r"\d+\\\.\d+", r"[\\d.e-]+", ".*".join(map(re.escape, words.split("..."))))
        assert any(re.fullmatch(pattern, each) for each in printed), f"`{line}` is not in:\n{output}"


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    assert len(STEPS) == PAGE.read_text().count("```sh") > 0
    venv = os.environ.get("TUTORIAL_VENV")
    outputs, code = from_a_venv(tmp_path, venv) if venv else from_the_checkout(tmp_path)
    for (_, varies, shown), output in zip(STEPS, outputs, strict=True):
        assert_shown(shown, output, varies)
        assert all(cut in output for cut in re.findall(r"train-\d+", shown)), output
    assert code == 75
    assert [event["signal"] for event in helpers.events(tmp_path / "digits/guarded", "restart")] == ["SIGKILL"]
    assert "<svg" in (tmp_path / "digits/report.html").read_text()
