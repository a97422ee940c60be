"""`safetrain verify` passes what holds, fails what does not, and leaves the user's files alone."""

import json
import re
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safetrain.demo import corpus, train
from safetrain.diagnose.verify.sketches import Sketcher
from tests.helpers import TOY, cli, contents, finish, flags, start, toy_command, wait_for
from tests.interpreters import ROOT
from tests.launch import edits

ON_A_CPU = {"assert": "not tested"}
NOISY_KERNELS = """
def in_step(params):
    rounding = 1 + 1e-6 * int.from_bytes(os.urandom(2), "big") / 65536
    for parameter in sys._getframe(1).f_locals["args"][0].parameters():
        parameter.grad *= rounding
"""
FORGETFUL_RESUME = """
from safetrain.state.snapshot import ModelState
ModelState.load = lambda *args: None
"""


def verify(*words, expect=0, env=None, **options):
    """The result, with its checks by name."""
    output = cli("verify", "--json", "--steps", 6, *words, expect=expect, env={**edits.ENV, **(env or {})}, **options)
    result = json.loads(output.output[output.output.index("{") :])
    result["checks"] = {each["check"]: each for each in result["checks"]}
    assert result["passed"] == (expect == 0)
    return result


def not_passed(result):
    return {name: each["outcome"] for name, each in result["checks"].items() if each["outcome"] != "passed"}


@pytest.mark.slow
def test_an_experiment_is_verified_from_its_checkpoint_and_stays_as_it_was(tmp_path):
    exp_dir, scratch = tmp_path / "exp", tmp_path / "scratch"
    scratch.mkdir()
    cli(*toy_command(exp_dir))
    before = contents(tmp_path, "**/*")
    options = ["--scratch", scratch, "--set", f"notify.command=touch {tmp_path}/told", "--set", "guard.strict=true"]
    values = flags(exp_dir=exp_dir, world_size=2, start_epoch=2, num_epochs=2, keep_last_k=1, save_every_n=2)
    result = verify(*options, "--set", "env.HF_TOKEN=hf_abcdefgh", TOY, *values)
    assert not_passed(result) == ON_A_CPU and len(result["checks"]) == 10
    exact = ("healthy", "nan", "oom", "kill", "kill_between")
    assert {result["checks"][name]["text"] for name in exact} == {"bit for bit"}
    assert result["checks"]["bad_cut"]["text"] == "all 47 good cuts of the epoch were trained"
    assert all(cost > 0 for cost in result["costs"].values())
    assert contents(tmp_path, "**/*") == before and not any(scratch.iterdir())
    paste = result["bug_report"]
    assert f"torch {torch.__version__}" in paste and "guard.strict=true" in paste and "--start-epoch 2" in paste
    assert "hf_abcdefgh" not in paste and "touch" not in paste


@pytest.mark.slow
def test_a_decorated_recipe_with_loader_workers_and_bad_cuts_of_its_own(tmp_path):
    corpus.prepare(tmp_path, size=40)
    manifest = tmp_path / "cuts_train.jsonl.gz"
    cuts = train.load_manifest_lazy(manifest).to_eager()
    for cut in list(cuts)[::10]:
        corpus.damage(cut, "nan")
    cuts.to_file(manifest)
    source = ROOT.joinpath("safetrain/demo/train.py").read_text()
    script = tmp_path / "train.py"
    script.write_text(source.replace("def train_one", "import safetrain\n@safetrain.guard(resume=True)\ndef train_one"))
    values = flags(manifest_dir=tmp_path, exp_dir=tmp_path / "exp", num_workers=2, max_duration=10, width=8)
    result = verify(script, *values)
    assert not_passed(result) == ON_A_CPU
    assert result["bad_cuts"] and set(result["bad_cuts"]) <= {cut.id for cut in list(cuts)[::10]}
    assert not (tmp_path / "exp").exists()


@pytest.mark.slow
def test_state_that_cannot_be_kept_is_named_with_the_guards_own_warning(tmp_path):
    lines = """
    def counting():
        seen = 0
        while True:
            seen += 1
            yield seen

    schedule = counting()

    def in_step(params):
        next(schedule)
    """
    output = cli("verify", "--steps", 6, edits.edited(tmp_path, lines), env=edits.ENV, cwd=tmp_path, expect=1).output
    assert re.search(
        r"failed +A kill within an epoch +the runs first differ at step \d on rank 0, in schedule.seen", output
    )
    assert re.search(r"The guard warns of this: .*schedule.*generator", output)
    assert re.search(r"not tested A kill between epochs +the runs differ before it", output)
    assert re.search(r"passed +An OOM in backward, skipped +bit for bit", output)
    assert output.count("safetrain: trial: ") == 7 and "For a bug report" in output


@pytest.mark.slow
def test_bugs_in_the_skip_the_split_and_the_resume_are_found(tmp_path):
    lines = """
from safetrain.state.registry import Registry
from safetrain.step.splitting import SplitPass
own_part = SplitPass._train_part
Registry.restore = lambda *args: None
SplitPass._train_part = lambda self, number, incoming: own_part(self, number, incoming) if number else None
"""
    result = verify(edits.edited(tmp_path, lines + FORGETFUL_RESUME), "--batch-norm", 0, expect=1, cwd=tmp_path)
    failed = {name for name, outcome in not_passed(result).items() if outcome == "failed"}
    assert failed >= {"nan", "too_large", "kill"} and "healthy" not in failed
    nan, kill = result["checks"]["nan"], result["checks"]["kill"]
    assert nan["text"] == "only one of the two runs comes to step 2 on rank 0"  # the count of steps was not rewound
    assert kill["object"].startswith("model.moody.") and "fault of safetrain's" in kill["remedy"]
    assert "were not trained" in result["checks"]["too_large"]["text"]


@pytest.mark.slow
def test_a_guard_that_alters_a_healthy_run_by_one_bit_is_found(tmp_path):
    lines = """
    from safetrain.run.epoch import Epoch
    own = Epoch.committed

    def committed(self, *args):
        own(self, *args)
        if self._training.step == 3:
            self._training.module.last.bias.data.view(torch.int32)[1] += 1

    Epoch.committed = committed
    """
    result = verify(edits.edited(tmp_path, lines), expect=1, cwd=tmp_path)
    assert not_passed(result) == {"healthy": "failed"}
    assert [result["checks"]["healthy"][key] for key in ("step", "object")] == [4, "model.last.bias"]


@pytest.mark.slow
def test_kernels_that_round_differently_pass_within_their_noise_and_hide_no_bug(tmp_path):
    script = edits.edited(tmp_path, NOISY_KERNELS + FORGETFUL_RESUME)
    result = verify(script, "--batch-norm", 0, expect=1, cwd=tmp_path)
    assert not_passed(result) == {**ON_A_CPU, "kill": "failed", "kill_between": "not tested"}
    assert "rounding" in result["checks"]["plain"]["text"]
    assert {result["checks"][name]["text"] for name in ("healthy", "oom")} == {"within the plain runs' own noise"}


@pytest.mark.slow
def test_a_script_that_does_not_repeat_itself_is_told_to_seed(tmp_path):
    result = verify(edits.edited(tmp_path, "toy.seed = lambda value: None"), expect=1, cwd=tmp_path)
    assert not_passed(result) == {"plain": "failed"} and "Seed" in result["checks"]["plain"]["remedy"]


def test_a_script_that_fails_by_itself_gets_its_traceback(tmp_path):
    result = verify(TOY, "--bug", 1, expect=1, cwd=tmp_path)
    assert "fails without the guard" in result["checks"]["plain"]["remedy"]
    assert 'raise KeyError("a plain bug")' in result["bug_report"]


@pytest.mark.parametrize(
    "line, remedy",
    [
        ("torch.save({}, 'kept/model.pt')", "--may-write"),
        ("os.remove('kept/model.pt')", "--may-write"),
        ("shutil.rmtree('kept')", "--may-write"),
        ("os.replace(params.exp_dir / 'safetrain', 'kept/new')", "--may-write"),
        ("open('exp/notes.txt', 'a')", "in the experiment"),
    ],
)
def test_a_script_cannot_write_outside_the_scratch_folder(tmp_path, line, remedy):
    for name in ("kept/model.pt", "exp/notes.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("real")
    script = edits.edited(tmp_path, f"import shutil\ndef in_step(params): {line}")
    before = contents(tmp_path, "**/*")
    allowed = ["--may-write", tmp_path] if "experiment" in remedy else []
    output = cli("verify", *allowed, script, env=edits.ENV, cwd=tmp_path, expect=2).output
    assert f"tried to write to {tmp_path}" in output and remedy in output
    assert contents(tmp_path, "**/*") == before


def test_a_loop_with_no_plain_form_is_refused(tmp_path):
    output = cli("verify", ROOT / "examples/own_loop.py", cwd=tmp_path, expect=2).output
    assert "safetrain.Run has no plain form" in output and not any(tmp_path.iterdir())


def test_a_signal_ends_the_trial_and_leaves_no_file(tmp_path):
    script = edits.edited(tmp_path / "code", "def in_step(params): open('began', 'w'), time.sleep(600)")
    (tmp_path / "scratch").mkdir()
    process = start("verify", "--scratch", "scratch", "--may-write", "began", script, env=edits.ENV, cwd=tmp_path)
    wait_for((tmp_path / "began").exists)
    process.send_signal(signal.SIGTERM)
    assert finish(process).code == 1 and not any((tmp_path / "scratch").iterdir())


@given(st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int64]), st.integers(1, 3000), st.data())
def test_a_sketch_shows_one_changed_bit_or_two_swapped_numbers(dtype, size, data):
    tensor = torch.arange(1, size + 2).to(dtype)
    flipped, swapped = tensor.clone(), tensor.clone()
    flipped.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    swapped[[0, -1]] = tensor[[-1, 0]]
    same, *others = (Sketcher().sketch([("x", each)])["x"].checksum for each in (tensor.clone(), flipped, swapped))
    assert same == Sketcher().sketch([("x", tensor)])["x"].checksum and same not in others
