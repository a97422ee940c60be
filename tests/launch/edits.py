"""The toy recipe with a few lines of a user's own, run plain and under the launcher."""

import textwrap

from tests.helpers import TOY, flags, start

_SCRIPT = """
import contextlib, logging, multiprocessing, os, signal, subprocess, sys, threading, time
import torch, toy

torch.set_num_threads(1)
RANK = int(os.environ.get("RANK", 0))
own_after_backward = toy.after_backward


def in_step(params): ...


def after_backward(params, *args):
    own_after_backward(params, *args)
    in_step(params)


def first_time(params, name):
    if name in toy.fired(params.exp_dir):
        return False
    with open(params.exp_dir / "fired.txt", "a") as file:
        return bool(file.write(name + "\\n"))


toy.after_backward = after_backward
{lines}
if __name__ == "__main__":
    toy.main()
"""
ENV = {"PYTHONPATH": str(TOY.parent)}


def edited(folder, lines):
    """`lines` may define `in_step(params)`, which is called after each backward pass."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "edited.py").write_text(_SCRIPT.format(lines=textwrap.dedent(lines)))
    return folder / "edited.py"


def launch(script, exp_dir, *settings, env=None, **values):
    sets = [word for setting in ("guard.contiguous=false", *settings) for word in ("--set", setting)]
    return start("run", *sets, script, *flags(exp_dir=exp_dir, **values), env={**ENV, **(env or {})})


def plain(script, exp_dir, **values):
    return start(*flags(exp_dir=exp_dir, **values), program=[script], env=ENV)
