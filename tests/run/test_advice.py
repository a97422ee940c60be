"""Promise 6: every command that is printed works, and does what the words around it say."""

import shlex

import pytest
import torch

from safetrain.data import quarantine
from safetrain.demo import corpus, train
from safetrain.recipe import rates
from safetrain.state.training import Training
from tests import families, toy
from tests.checkpoint.test_resume import EVERY_2, dies, launched, resume_from
from tests.helpers import cli, differences, events, finish, flags, load, printed_commands, start, toy_command, train_toy
from tests.launch.test_restart import free_endpoint
from tests.run.test_rollback import on_all

NO_ROLLBACK = ("rollback.max_rollbacks=0", "checkpoint.every_steps=4")


@pytest.mark.slow
def test_the_way_back_works_twice_and_a_lower_rate_takes_effect(tmp_path):
    exp_dir = tmp_path / "my exp; $HOME"
    output = cli(*toy_command(exp_dir, *NO_ROLLBACK, faults=on_all("poison", 5, 1, once=2)), expect=3).output
    output = cli(*printed_commands(output)[0], "--seed", 1, expect=3).output
    cli(*printed_commands(output)[0], "--lr", 0.001)
    assert [(event["step"], "behind it" in event["message"]) for event in events(exp_dir, "resume")] == [(4, False)] * 2
    assert load(exp_dir / "final-0.pt")["lr"] == pytest.approx(0.001 * (1 + 8 / 200) ** -0.5)


@pytest.mark.slow
def test_the_way_back_keeps_each_machines_options(tmp_path):
    options = [*NO_ROLLBACK, "--nnodes=2", f"--rdzv-endpoint={free_endpoint()}", "--nproc-per-node=1"]
    faults = on_all("poison", 5, once=1)
    commands = [toy_command(tmp_path, *options, f"--node-rank={node}", faults=faults) for node in range(2)]
    results = list(map(finish, [start(*command) for command in commands]))
    assert [result.code for result in results] == [3, 3]
    results = list(map(finish, [start(*printed_commands(result.output)[0]) for result in results]))
    assert [result.code for result in results] == [0, 0] and (tmp_path / "final-1.pt").exists()


@pytest.mark.slow
def test_a_new_seed_takes_effect_and_an_unchanged_one_is_exact(tmp_path):
    plain = train_toy(0, 1, tmp_path / "plain")
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(5), fails=True)
    source = resume_from(tmp_path / "safetrain/checkpoints/epoch-1-step-4.pt")
    assert not differences(plain.state, launched(0, 1, tmp_path / "same", source).state)
    assert differences(plain.state["model"], launched(0, 1, tmp_path / "new", source, seed=1).state["model"])


@pytest.mark.parametrize("kind", ["constant", "noam", "lambda", "exponential", "eden"])
def test_a_new_rate_takes_effect_with_every_scheduler(tmp_path, kind):
    def build(rate):
        model = torch.nn.Linear(1, 1)
        optimizer = families.Noam(model.parameters()) if kind == "noam" else torch.optim.SGD(model.parameters(), rate)
        optimizer.factor = rate
        makers = {
            "lambda": lambda: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1)),
            "exponential": lambda: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            "eden": lambda: toy.Eden(optimizer),
        }
        arguments = {"optimizer": optimizer, "scheduler": makers.get(kind, lambda: None)()}
        return Training(model, arguments, {"exp_dir": tmp_path}, {})

    def step(loop):
        loop.optimizers["optimizer"].step()
        for scheduler in loop.schedulers.values():
            scheduler.step_batch(scheduler.batch + 1) if kind == "eden" else scheduler.step()
        return loop.optimizers["optimizer"].param_groups[0]["lr"]

    old, new = build(0.4), build(0.1)
    step(old)
    for name, part in new.stateful().items():
        part.load_state_dict(old.stateful()[name].state_dict())
    rates.follow_changed_flag(new, {"lr": 0.4}, {"lr": 0.1})
    assert step(new) == pytest.approx(step(old) / 4)


@pytest.mark.slow
def test_the_commands_for_bad_data_and_for_a_bug_work(tmp_path):
    corpus.prepare(tmp_path, size=40, damages=("nan",))
    words = flags(manifest_dir=tmp_path, exp_dir=tmp_path / "exp")
    sets = ["--set", "guard.on_bad_batch=skip", "--set", "guard.max_consecutive_skips=0"]
    output = cli("run", *sets, train.__file__, *words, expect=3).output
    assert ": 1 bad" in cli(*printed_commands(output)[0], expect=1).output

    output = cli(*toy_command(tmp_path / "a b", "guard.max_consecutive_skips=0", bug=1), expect=3).output
    command = shlex.split(output.split("Examine one with: ")[1].splitlines()[0])
    assert "verdict: code" in cli(*command[1:]).output


@pytest.mark.parametrize(
    "line", ["{} too noisy", "{},too noisy", "{}, too noisy", '"{}";"noisy"', "  {}  ", "{} # noisy"]
)
def test_a_quarantine_line_bans_its_cut_however_it_is_typed(tmp_path, line):
    name = toy.cut_id(0, 1, 3)
    (tmp_path / "safetrain").mkdir()
    (tmp_path / "safetrain/quarantine.txt").write_text(line.format(name) + "\n")
    train_toy(0, 1, tmp_path, {"on_bad_batch": "salvage"}, faults=[{"kind": "nan_input", "batch": 3}])
    assert toy.fired(tmp_path) and not events(tmp_path)


def test_an_id_with_a_space_is_whole_before_a_tab(tmp_path):
    (tmp_path / "list").write_text("take 2\tnoisy\n")
    assert quarantine.read(tmp_path / "list").keys() == {"take 2"}


def test_the_count_of_cuts_added_is_that_of_the_new_lines(tmp_path, monkeypatch, caplog):
    load_batch = toy.Data.__getitem__

    def with_a_padding_copy(self, index):
        batch = load_batch(self, index)
        if index == [1, 3]:
            batch["ids"][2], batch["inputs"][2] = batch["ids"][1] + "_dup0", batch["inputs"][1]
            batch["supervisions"]["text"][2] = batch["supervisions"]["text"][1]
        return batch

    monkeypatch.setattr(toy.Data, "__getitem__", with_a_padding_copy)
    train_toy(0, 1, tmp_path, {"on_bad_batch": "salvage"}, faults=[{"kind": "nan_input", "batch": 3}])
    assert "by dropping 2 cuts" in caplog.text and "1 cut added" in caplog.text
    assert len((tmp_path / "safetrain/quarantine.txt").read_text().splitlines()) == 2
