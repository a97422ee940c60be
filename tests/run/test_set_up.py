"""A wrong set-up stops the run at once with its cause, and no cut is blamed. Each case has a healthy twin."""

import shutil
from pathlib import Path

import lhotse
import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import CutMix

from safetrain.demo import corpus, train
from tests.helpers import cli, events, flags
from tests.speech_run import loader, run


@pytest.fixture
def data(tmp_path):
    corpus.prepare(tmp_path / "egs/data", size=60)
    return tmp_path / "egs/data"


def script(folder, *edits):
    """The demo's, with each pair of old and new text."""
    source = Path(train.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "train.py").write_text(source)
    return folder / "train.py"


def launch(path, data, exp_dir, *options, expect=0, env=None, cwd=None, **values):
    given = flags(
        **{"manifest_dir": data, "exp_dir": exp_dir, "num_epochs": 1, "width": 8, "max_duration": 6, **values}
    )
    return cli("run", *options, path, *given, expect=expect, env=env, cwd=cwd).output


def assert_stopped_for_the_set_up(exp_dir, *other_kinds):
    *others, stop = events(exp_dir)
    assert (stop["kind"], stop["cause"]) == ("stop", "setup")
    assert [each["kind"] for each in others] == list(other_kinds) and not any(each["culprits"] for each in others)
    assert not (exp_dir / "safetrain/quarantine.txt").exists()


def make_relative(data):
    for path in data.glob("cuts_*.jsonl.gz"):
        cuts = CutSet.from_file(path).to_eager()
        for cut in cuts:
            cut.features.storage_path = "data/features"
        cuts.to_file(path)


@pytest.mark.slow
def test_icefall_2047_relative_paths_and_another_working_folder(data, tmp_path):
    make_relative(data)
    path = script(tmp_path)
    output = launch(path, data, tmp_path / "exp", expect=3, cwd=tmp_path, world_size=2)
    assert "no feature file of cuts_train.jsonl.gz is found" in output and f"Run from {data.parent}, where" in output
    assert_stopped_for_the_set_up(tmp_path / "exp")
    checked = cli("check", path, *flags(manifest_dir=data, exp_dir=tmp_path), expect=1, cwd=tmp_path).output
    assert f"Run from {data.parent}, where" in checked and "cut train-" not in checked

    launch(path, data, tmp_path / "exp", cwd=data.parent)
    assert "Those paths are relative" in launch(path, data, tmp_path / "exp", expect=3, cwd=tmp_path, num_epochs=2)


@pytest.mark.parametrize("gone", [(), ("speech", "noise"), ("noise",)])
def test_files_that_have_moved_are_no_fault_of_a_noise_cut(tmp_path, gone):
    speech = corpus.make_cuts(tmp_path / "speech", "speech", 12, corpus.synthetic)
    noise = CutSet.from_cuts(corpus.make_cuts(tmp_path / "noise", "noise", 4, corpus.synthetic)).drop_supervisions()
    valid = corpus.make_cuts(tmp_path, "valid", 1, corpus.synthetic)[0]
    for name in gone:
        shutil.rmtree(tmp_path / name)
    result = run(tmp_path / "exp", loader(speech, transforms=[CutMix(noise, p=1.0)]), valid)
    if not gone:
        assert not result.events
        return
    assert f"The first is {tmp_path / gone[0]}" in result.error and "The corpus has moved" in result.error
    assert_stopped_for_the_set_up(tmp_path / "exp")


@pytest.mark.slow
def test_the_same_error_on_each_of_the_first_batches(data, tmp_path):
    line = "        x = self.subsample("
    path = script(tmp_path, (line, f"        assert not os.environ['BUG'] or not self.training, 'planted'\n{line}"))
    output = launch(path, data, tmp_path / "exp", expect=3, env={"BUG": "1"}, max_duration=10)
    assert "the first 3 batches all fail in the same way" in output and "AssertionError: planted" in output
    *skips, stop = events(tmp_path / "exp")
    assert stop["cause"] == "setup" and len(skips) <= 6 and not any(each["culprits"] for each in skips)
    launch(path, data, tmp_path / "exp", env={"BUG": ""})


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [True, False])
def test_icefall_1156_a_first_collective_that_never_ends(data, tmp_path, hangs):
    line = "    fix_random_seed(params.seed)\n"
    waiting = "dist.recv(torch.zeros(1), 1 - rank)" if hangs else "dist.barrier()"
    path = script(tmp_path, (line, f"    {waiting}\n{line}"))
    # A start is otherwise given a minute.
    program = "from safetrain.policy import hangs; hangs.SLOW_AT_LEAST = 3; from safetrain.cli import main; main()"
    given = flags(manifest_dir=data, exp_dir=tmp_path / "exp", num_epochs=1, world_size=2, max_duration=6)
    result = cli("run", "--set", "restart.hang_timeout=3", path, *given, program=("-c", program), expect=3 * hangs)
    assert "restarting" not in result.output
    for words in ("all 2 ranks wait in a collective that never ends", "GLOO_SOCKET_IFNAME", f'in File "{path}"'):
        assert (words in result.output) == hangs


@pytest.mark.slow
def test_icefall_1801_a_checkpoint_of_other_model_flags(data, tmp_path):
    line = "    if world_size > 1:\n        model = DDP("
    loading = (
        "    if params.init:\n        model.load_state_dict(torch.load(params.init, weights_only=False)['model'])\n"
    )
    flag = '    parser.add_argument("--seed"'
    path = script(tmp_path, (line, loading + line), (flag, f'    parser.add_argument("--init")\n{flag}'))
    launch(path, data, tmp_path / "exp")
    cause = "was trained with other model flags: --width 8. This run has --width 16."
    checkpoint = tmp_path / "exp/epoch-1.pt"
    assert cause in launch(path, data, tmp_path / "a", expect=3, init=checkpoint, width=16, lr=0.1, seed=1)
    assert cause in launch(path, data, tmp_path / "b", "--resume-from", checkpoint, expect=2, width=16, num_epochs=2)
    assert cause in launch(path, data, tmp_path / "exp", expect=2, width=16, num_epochs=2)
    launch(path, data, tmp_path / "twin", init=checkpoint, lr=0.1, seed=1)


@pytest.mark.parametrize("batches", [1, 2])
def test_icefall_1335_a_rank_without_a_validation_batch(data, tmp_path, batches):
    """As icefall's language models do, it deals out whole batches, and uses the last loss after the loop."""
    loaders = "    scan_pessimistic_batches_for_oom(model=model, train_dl"
    dealing = (
        "    cuts = load_manifest_lazy(params.manifest_dir / 'cuts_test.jsonl.gz').to_eager()\n"
        f"    valid_dl = DataLoader(valid_dl.dataset, None, sampler=([cuts] * {batches})[rank::world_size])\n"
    )
    total = "    sums = torch.tensor("
    path = script(tmp_path, (loaders, dealing + loaders), (total, f"    assert batch\n{total}"))
    output = launch(path, data, tmp_path / "exp", world_size=2, expect=3 if batches == 1 else 0)
    if batches == 2:
        assert not events(tmp_path / "exp")
        return
    assert "valid_dl gave no validation batch on rank 1" in output and "restarting" not in output
    assert_stopped_for_the_set_up(tmp_path / "exp")


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("from lhotse.dataset import BucketSampler", 2, f"lhotse {lhotse.__version__} is installed"),
        ("import lhotse.dataset.gone", 2, f"lhotse {lhotse.__version__} is installed"),
        ("torch.no_such_function()", 3, f"torch {torch.__version__} is installed"),
        ("from sibling import gone", 2, "cannot import name 'gone' from 'sibling'"),
        ("import no_such_package", 2, "Install it"),
    ],
)
def test_only_a_package_that_is_missing_is_to_be_installed(data, tmp_path, line, code, said):
    (tmp_path / "sibling.py").touch()
    path = script(tmp_path, ("\nWORDS = ", f"\n{line}\nWORDS = "))
    output = launch(path, data, tmp_path / "exp", expect=code)
    assert said in output and ("Install it" in output) == (said == "Install it")


def test_an_input_file_that_is_somewhere_else_is_pointed_to(data, tmp_path):
    path = script(data.parent)
    output = launch(path, "data", tmp_path / "exp", expect=3, cwd=tmp_path)
    assert f"the working folder is {tmp_path}. Run from {data.parent}, where it is found" in output
    output = launch(path, data.with_name("fbank"), tmp_path / "exp", expect=3)
    assert f"There is a file of that name at {data / 'cuts_train.jsonl.gz'}" in output
