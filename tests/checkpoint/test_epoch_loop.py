"""A resume begins at the point's epoch, in each shape that a script's epoch loop takes. Each run is a process."""

import json
import shlex
import shutil
import textwrap

import pytest

from tests.helpers import cli, contents, differences, events, load, needs_safe_loading, printed_commands
from tests.interpreters import ROOT

TOP = """\
import argparse, os, pathlib, signal, sys
import torch
from tqdm import tqdm
import safetrain
from tests.toy import Params

parser = argparse.ArgumentParser()
parser.add_argument("--exp-dir", type=pathlib.Path)
parser.add_argument("--num-epochs", type=int, default=6)
parser.add_argument("--kill-at", type=int, default=-1)
args = parser.parse_args()
args.exp_dir.mkdir(exist_ok=True)
guard = safetrain.guard(resume=True, contiguous=False, checkpoint={"every_steps": 2}) if DECORATES else lambda f: f


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    params = Params(vars(args), batch_idx_train=0, warm_step=2000)
    return params, model, torch.optim.Adam(model.parameters(), 0.05), list(torch.randn(5, 3, 2))


def note(text):
    with open(args.exp_dir / "notes.txt", "a") as file:
        print(text, file=file)


def export(value, name):
    with open(args.exp_dir / name, "wb") as file:
        torch.save(value, file)


DECORATOR
def train_one_epoch(params, model, optimizer, train_dl):
    total = 0.0
    for batch in train_dl:
        params.batch_idx_train += 1
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
        if params.batch_idx_train == args.kill_at and not (args.exp_dir / "killed").exists():
            (args.exp_dir / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return total

"""
SETUP = """\
params, model, optimizer, train_dl = build()
losses, stale = [], 0
"""
# It stops early, in epoch 4.
BODY = """\
params.cur_epoch = epoch
losses.append(train_one_epoch(params, model, optimizer, train_dl))
note(f"epoch {epoch}: {losses[-1]}")
export(model.state_dict(), f"weights-{epoch}.bin")
torch.save({"model": model.state_dict(), **params}, params.exp_dir / f"epoch-{epoch}.pt")
stale += epoch > 1
if stale == 3:
    break
"""
END = 'export({"model": model.state_dict(), "losses": losses, "stale": stale}, "final.bin")\n'
RANGE = "range(1, args.num_epochs + 1)"


def indented(text):
    return textwrap.indent(text, "    ")


def loop(header=f"for epoch in {RANGE}:", body=BODY):
    return f"{header}\n{indented(body)}"


def in_a_function(text):
    return f'def run():\n{indented(SETUP + text + END)}\n\nif __name__ == "__main__":\n    run()\n'


WITHOUT_LOCALS = BODY.replace("stale += epoch > 1\nif stale == 3", "if len(losses) == 4")
THROUGH_A_HELPER = BODY.replace("params.cur_epoch = epoch\n", "").replace("train_one_epoch(", "train(epoch, ")
HELPER = (
    "def train(epoch, params, *others):\n    params.cur_epoch = epoch\n    return train_one_epoch(params, *others)\n\n"
)
SHAPES = {
    "in a function": in_a_function(loop()),
    "at the top level": SETUP + loop() + END,
    "in a method, with a progress bar": "class Job:\n"
    + indented("def run(self):\n" + indented(SETUP + loop(f"for epoch in tqdm({RANGE}):") + END))
    + "\nJob().run()\n",
    "through a helper": HELPER + in_a_function(loop(body=THROUGH_A_HELPER)),
    "with no number in params": in_a_function(
        loop("for turn in range(args.num_epochs):", BODY.replace("params.cur_epoch = epoch", "epoch = turn + 1"))
    ),
    "two loops": in_a_function(loop("for epoch in range(1, 3):") + loop("for epoch in range(3, 7):")),
    "guarded in the function that loops": in_a_function(
        "train = guard(train_one_epoch)\n" + loop(body=WITHOUT_LOCALS.replace("train_one_epoch(", "train("))
    ),
    "marked by hand": in_a_function(
        "def inner():\n" + indented(loop(f"for epoch in safetrain.epochs({RANGE}):", WITHOUT_LOCALS)) + "inner()\n"
    ),
}


def write(folder, text, way):
    decorator = "" if "guard(train_one_epoch)" in text else "@guard"
    top = TOP.replace("DECORATES", str(way == "decorator")).replace("DECORATOR", decorator)
    (folder / f"{way}.py").write_text(top + text)


def run(folder, way, *words, expect=0):
    script, env = folder / f"{way}.py", {"PYTHONPATH": str(ROOT)}
    words = ["--exp-dir", folder / way, *words]
    if way != "launcher":
        return cli(*words, program=[script], env=env, expect=expect).output
    settings = ["--set", "guard.contiguous=false", "--set", "checkpoint.every_steps=2"]
    return cli("run", *settings, script, *words, env=env, expect=expect).output


def assert_same_files(folder, way):
    names = sorted(path.name for path in (folder / "plain").glob("*.bin"))
    assert len(names) == 5 and names == sorted(path.name for path in (folder / way).glob("*.bin"))
    for name in names:
        assert not differences(load(folder / "plain" / name), load(folder / way / name)), name


def notes(exp_dir):
    return (exp_dir / "notes.txt").read_text().splitlines()


CASES = [(shape, "decorator") for shape in SHAPES] + [("in a function", "launcher"), ("at the top level", "launcher")]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "way"), CASES)
def test_no_line_of_a_finished_epoch_runs_again(tmp_path, shape, way):
    for each in ("plain", way):
        write(tmp_path, SHAPES[shape], each)
    run(tmp_path, "plain")
    output = run(tmp_path, way, "--kill-at", 14, expect=0 if way == "launcher" else -9)
    if way == "decorator":
        output += run(tmp_path, way, "--kill-at", 14)
    assert (tmp_path / way / "killed").exists() and "not exact" not in output and "not on: exact" not in output
    assert notes(tmp_path / way) == notes(tmp_path / "plain")
    assert_same_files(tmp_path, way)

    # Only the last epoch's own lines run when the finished command is typed again, and they have its state.
    output = run(tmp_path, way, "--kill-at", 14)
    assert notes(tmp_path / way)[4:] == notes(tmp_path / "plain")[3:]
    assert ("already finished" in output) == (way == "launcher")
    assert_same_files(tmp_path, way)


TWO_CALLS = BODY.replace(
    "losses.append(",
    'export(model.state_dict(), f"top-{epoch}.data")\n'
    "first = train_one_epoch(params, model, optimizer, train_dl)\n"
    'export([model.state_dict(), params.batch_idx_train, first], f"between-{epoch}.data")\n'
    "losses.append(",
)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "step"), [("decorator", 19), ("launcher", 19), ("launcher", 16)])
def test_a_file_that_is_written_between_two_calls_keeps_its_weights(tmp_path, way, step):
    for each in ("plain", way):
        write(tmp_path, in_a_function(loop(body=TWO_CALLS)), each)
    run(tmp_path, "plain", "--num-epochs", 2)
    words = ["--num-epochs", 2, "--kill-at", step]
    run(tmp_path, way, *words, expect=0 if way == "launcher" else -9)
    assert (tmp_path / way / "killed").exists()
    for _ in ("after the kill", "when it is finished"):
        assert "later weights" not in run(tmp_path, way, *words)
        for name in ("top-2.data", "between-1.data", "between-2.data", "final.bin"):
            assert not differences(load(tmp_path / "plain" / name), load(tmp_path / way / name)), name

    for name in ("epoch-2-end-step-15.pt", "epoch-2-step-10.pt"):
        (tmp_path / way / "safetrain/checkpoints" / name).unlink()
    output = run(tmp_path, way, *words)
    assert "no point is left from the end of call 1" in output and "no point is left from the start" in output


@pytest.mark.parametrize("way", ["decorator", "launcher"])
def test_a_while_loop_is_refused_before_a_file_is_written(tmp_path, way):
    write(tmp_path, in_a_function("epoch = 0\n" + loop("while epoch < 3:", f"epoch += 1\n{BODY}")), way)
    output = run(tmp_path, way, expect=2 if way == "launcher" else 1)
    line = (tmp_path / f"{way}.py").read_text().splitlines().index("    while epoch < 3:") + 1
    assert f"{way}.py, line {line}" in output and "for epoch in safetrain.epochs(range(" in output
    assert not list(tmp_path.glob(f"{way}/*"))


def test_a_local_variable_that_cannot_be_assigned_is_named(tmp_path):
    text = in_a_function("train = guard(train_one_epoch)\n" + loop(body=BODY.replace("train_one_epoch(", "train(")))
    write(tmp_path, text, "decorator")
    run(tmp_path, "decorator")
    (event,) = events(tmp_path / "decorator", "not_exact")
    assert "stale: it is a local variable" in event["message"] and event["epoch"] == 3


@pytest.mark.slow
def test_fewer_epochs_are_refused_with_a_command_that_exports_that_epoch(tmp_path):
    write(tmp_path, SHAPES["in a function"], "launcher")
    run(tmp_path, "launcher")
    before = contents(tmp_path / "launcher", "*.*")
    output = run(tmp_path, "launcher", "--num-epochs", 2, expect=2)
    assert "is from epoch 4, and the script's last is epoch 2" in output
    assert contents(tmp_path / "launcher", "*.*") == before
    (command,) = printed_commands(output)
    cli(*command, env={"PYTHONPATH": str(ROOT)})
    exported = load(tmp_path / "launcher/final.bin")["model"]
    assert not differences(dict(exported), dict(load(tmp_path / "launcher/epoch-2.pt")["model"]))


@pytest.mark.slow
@needs_safe_loading
def test_a_resume_says_what_has_changed_and_inspect_what_is_held(tmp_path):
    write(tmp_path, SHAPES["in a function"], "launcher")
    run(tmp_path, "launcher", "--num-epochs", 3)
    (point,) = (tmp_path / "launcher/safetrain/checkpoints").glob("epoch-3-end-*")
    held = json.loads(cli("inspect", "--json", point).output)["state"]
    assert {"losses", "stale", "total", "the loop's return value"} <= set(held) and "params.warm_step" not in held
    assert "\n    stale\n" in cli("inspect", point).output

    script = tmp_path / "launcher.py"
    script.write_text(script.read_text().replace("warm_step=2000", "warm_step=500"))
    run(tmp_path, "launcher")
    assert events(tmp_path / "launcher", "resume")[0]["notes"] == [
        "--num-epochs was 3 and is 6: takes effect",
        "params.warm_step was 2000 and is 500",
        f"the source has changed in {script}",
    ]


def test_status_on_a_moved_folder_gives_a_command_for_that_folder(tmp_path):
    write(tmp_path, SHAPES["in a function"], "decorator")
    run(tmp_path, "decorator", "--kill-at", 14, expect=-9)
    moved = shutil.move(tmp_path / "decorator", tmp_path / "moved away")
    command = json.loads(cli("status", "--json", moved, expect=1).output)["next"]
    _, script, *words = shlex.split(command.rpartition("&& ")[2])
    cli(*words, program=[script], env={"PYTHONPATH": str(ROOT)})
    assert events(moved, "resume") and len(notes(moved)) == 4 and not (tmp_path / "decorator").exists()
