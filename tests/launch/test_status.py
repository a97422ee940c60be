"""A run as seen from outside: `status`, `stop`, notifications and `--fresh`."""

import contextlib
import http.server
import json
import os
import shlex
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from safetrain.cli import main
from safetrain.demo import corpus, train
from safetrain.records import events as event_file
from safetrain.records import locks, notify, status_file
from safetrain.records.folder import Folder
from tests import toy
from tests.helpers import (
    TOY,
    cli,
    contents,
    differences,
    events,
    final,
    finish,
    flags,
    printed_commands,
    reference,
    start,
    toy_command,
    wait_for,
)
from tests.launch.test_restart import once

ROOT = Path(__file__).parents[2]
SLOW = {"batches": 400, "step_sleep": 0.02, "valid_interval": 999}


def ask(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


def status(exp_dir):
    code, output = ask("status", "--json", exp_dir)
    run = json.loads(output) if code != 2 else {"state": None, "step": None}
    assert code == 2 or code == (run["state"] in ("dead", "gave_up"))
    return run


def is_training(exp_dir):
    return (run := status(exp_dir))["state"] == "running" and run["loss"] is not None


@contextlib.contextmanager
def elsewhere(clock):
    """As seen from another machine, whose clock is off."""
    with (
        mock.patch.object(status_file, "this_machine", lambda: "other"),
        mock.patch("time.time", lambda real=time.time: real() + clock),
    ):
        yield


@pytest.mark.slow
def test_status_shows_all_five_states_and_stop_works_from_another_machine(tmp_path):
    exp_dir, faults = tmp_path / "my exp", [{"kind": "nan_input", "batch": 1}]
    words = toy_command(exp_dir, world_size=2, faults=faults, num_epochs=2, **SLOW)
    process = start(*words)
    wait_for(lambda: is_training(exp_dir) and status(exp_dir)["step"] > 1)
    run = status(exp_dir)
    assert (run["epoch"], run["last_epoch"], run["next"], run["interventions"][0]["kind"]) == (1, 2, None, "skip")
    assert 0 < run["steps_per_second"] < 50 and 0 <= run["last_point_age"] < 100
    with elsewhere(clock=86_400):
        assert status(exp_dir)["state"] == "running"
        code, output = ask("stop", exp_dir)
    assert finish(process).code == 75 and code == 0
    run = status(exp_dir)
    assert (
        run["state"] == "stopped" and f"epoch-1-step-{run['step']}.pt" in output and "safetrain stop" in run["message"]
    )
    assert "nothing to stop" in ask("stop", exp_dir)[1]

    Folder(exp_dir).stop_request.write_text(status_file.read(Folder(exp_dir))["id"])  # one that was left behind
    process = start(*printed_commands(output)[0])
    wait_for(lambda: is_training(exp_dir) and status(exp_dir)["step"] > run["step"] + 20)
    process.kill()
    wait_for(lambda: status_file.start_of(process.pid) is None)
    assert status(exp_dir)["state"] == "dead" and shlex.split(status(exp_dir)["next"])[:2] == ["safetrain", "run"]
    report = ask("report", exp_dir)[1]
    assert "State: dead" in report.splitlines()[1] and "Nothing needs" not in report
    finish(process)
    wait_for(lambda: not locks.is_held(Folder(exp_dir)))
    with elsewhere(clock=-86_400):
        assert status(exp_dir)["state"] == "running", "it has not been silent for long"
        os.utime(Folder(exp_dir).status, (0, os.stat(Folder(exp_dir).status).st_mtime - 61))
        assert status(exp_dir)["state"] == "dead"

    cli(*toy_command(tmp_path / "done"))
    cli(*toy_command(tmp_path / "bug", bug=1), expect=3)
    code, output = ask("status", "--json", exp_dir, tmp_path / "done", tmp_path / "bug")
    assert code == 1 and [run["state"] for run in json.loads(output)] == ["dead", "finished", "gave_up"]
    table = ask("status", exp_dir, tmp_path / "done", tmp_path / "bug", tmp_path / "absent")[1]
    assert (
        table.startswith("RUN ")
        and "gave up before the first step" in table
        and "absent holds no safetrain run" in table
    )
    assert ask("status", tmp_path / "done")[0] == 0 and status(tmp_path / "done")["step"] == 8


def test_a_run_can_be_stopped_while_it_starts(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)\ndef train_one_epoch(): ...\n")
    process = start("run", tmp_path / "slow.py", "--exp-dir", tmp_path / "exp")
    wait_for(lambda: status(tmp_path / "exp")["state"] == "running")
    assert ask("stop", tmp_path / "exp") == (0, mock.ANY) and finish(process).code == 75
    assert not (tmp_path / "exp").exists()


@pytest.mark.slow
def test_a_run_that_is_stuck_in_a_step_is_alive_and_knows_its_time_left(tmp_path):
    faults = [once("model:native_hang", 4, rank=0, epoch=2), once("model:pause", 2, rank=0, epoch=2)]
    process = start(*toy_command(tmp_path, faults=faults, num_epochs=3))
    wait_for(lambda: len(toy.fired(tmp_path)) == 2 and status(tmp_path)["epoch"] == 2)
    written = status_file.read(Folder(tmp_path))["written"]
    wait_for(lambda: status_file.read(Folder(tmp_path))["written"] > written)
    run = status(tmp_path)
    assert run["state"] == "running" and run["seconds_left"] == pytest.approx(13 / run["steps_per_second"], abs=2)
    process.kill()
    finish(process)


def test_status_imports_nothing_heavy_and_reads_only_the_ends_of_files(tmp_path):
    shutil.copytree(ROOT / "tests/formats/v1", tmp_path, dirs_exist_ok=True)
    for path in (Folder(tmp_path).events, Folder(tmp_path).metrics):
        text = path.read_bytes()
        with open(path, "wb") as file:
            file.seek(1 << 36)
            file.write(b"\n" + text)
    program = (
        "import sys; from safetrain.cli import main\ntry: main()\nfinally: print({'torch', 'numpy', "
        "'pydantic'} & set(sys.modules))"
    )
    output = cli("status", tmp_path, program=["-c", program], fresh=True, expect=None, deadline=30).output
    assert output.startswith("RUN ") and output.endswith("set()\n")


def test_status_reads_folders_that_have_no_status_file(tmp_path):
    shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "sample")
    assert (
        status(tmp_path / "sample")["state"] in ("dead", "gave_up", "stopped") and status(tmp_path / "sample")["step"]
    )
    cli(*toy_command(tmp_path / "done"))
    cli(*toy_command(tmp_path / "bug", bug=1), expect=3)
    for name, state in {"done": "finished", "bug": "gave_up"}.items():
        Folder(tmp_path / name).status.unlink()
        assert status(tmp_path / name)["state"] == state
    assert "not known whether that was its last" in ask("status", tmp_path / "done")[1]


DECORATED = """
import json, os, safetrain, toy
toy.train_one_epoch = safetrain.guard(**json.loads(os.environ["GUARD"]))(toy.train_one_epoch)
toy.main()
"""


def decorated(exp_dir, guard=None, **values):
    env = {"GUARD": json.dumps(guard or {}), "PYTHONPATH": str(TOY.parent)}
    return start(*flags(exp_dir=exp_dir, **values), program=["-c", DECORATED], env=env)


def recorder(path):
    return ["sh", "-c", 'cat >> "$0"', str(path)]


def received(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_decorated_run_can_be_stopped_and_shows_and_notifies_how_it_ended(tmp_path):
    process = decorated(tmp_path / "exp", **SLOW)
    wait_for(lambda: is_training(tmp_path / "exp"))
    assert "Stopped after step" in ask("stop", tmp_path / "exp")[1] and finish(process).code == 75
    guard = {"notify": {"command": recorder(tmp_path / "sent")}}
    cases = {"finished": [], "gave_up": [once("between:error", 0, rank=0)], "dead": [once("model:kill", 2, rank=0)]}
    for state, faults in cases.items():
        finish(decorated(tmp_path / state, guard, faults=faults))
        assert status(tmp_path / state)["state"] == state
    assert [(each["kind"], each["message"]) for each in received(tmp_path / "sent")] == [
        ("finish", "finished"),
        ("stop", "ValueError: planted between:error"),
    ]


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            served.posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.posts = []
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.slow
def test_a_run_that_gives_up_delivers_its_reason_and_shows_no_secret(tmp_path, server):
    url = f"json://127.0.0.1:{server.server_port}/s3cret"
    options = [
        f"notify.urls=[{json.dumps(url)}]",
        f"notify.command={json.dumps([*recorder(tmp_path / 'sent'), 's3cret'])}",
    ]
    faults = [once("model:kill", batch) for batch in (1, 2, 3)] + [{"kind": "poison", "batch": 5}]
    words = toy_command(
        tmp_path / "exp", *options, "checkpoint.every_steps=1", "rollback.max_rollbacks=0", faults=faults, world_size=2
    )
    output = cli(*words, expect=3, env={"NO_PROXY": "127.0.0.1"}).output
    sent = received(tmp_path / "sent")
    assert [(each["kind"], each["count"]) for each in sent] == [("restart", 1), ("restart", 2), ("stop", 1)]
    assert "NaN or inf in" in sent[-1]["message"] and sent[-1]["exp_dir"] == str(tmp_path / "exp")
    path, post = server.posts[-1]
    assert path == "/s3cret" and post["title"].endswith("gave up") and "NaN or inf in" in post["message"]
    assert len(server.posts) == 3 and printed_commands(output)
    output += (
        ask("report", tmp_path / "exp", "--html", tmp_path / "exp/page.html")[1] + ask("status", tmp_path / "exp")[1]
    )
    files = [path for path in (tmp_path / "exp").rglob("*") if path.is_file()]
    assert "s3cret" not in output and not [path for path in files if b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize(
    "line",
    [
        "--set notify.urls=nonsense://s3cret SCRIPT",
        "--set 'notify.urls={s3cret: 1}' SCRIPT",
        "--set notify.url=json://s3cret SCRIPT",
        "--set notify.urls=[s3cret SCRIPT",
        "--set notfy.urls=json://s3cret SCRIPT",
        "--set Notify.urls=json://s3cret SCRIPT",
        "--set urls=json://s3cret SCRIPT",
        "--set guard.command=s3cret SCRIPT",
        "--set notify=json://s3cret SCRIPT",
        "--set 'notify={json://s3cret: 1}' SCRIPT",
        "--set notfy.urls:json://s3cret SCRIPT",
        "--set notify.urls json://s3cret SCRIPT",
        "--set notify.command=tell s3cret SCRIPT",
        "SCRIPT --set notify.urls=json://s3cret",
        "SCRIPT --set=notify.command=s3cret",
        "SCRIPT --set notfy.urls=json://s3cret",
    ],
)
def test_a_bad_setting_is_refused_without_showing_it(tmp_path, line):
    output = cli("run", *shlex.split(line.replace("SCRIPT", str(TOY))), cwd=tmp_path, expect=2).output
    assert output.startswith("safetrain: ") and "s3cret" not in output


def test_a_notifier_that_hangs_or_fails_holds_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "PATIENCE", 0.5)
    said = []
    for command in (["sleep", "600"], ["false"], [str(tmp_path / "absent")]):
        notifier = notify.Notifier(command, [], tmp_path, said.append)
        notifier.offer([event_file.new("warning", epoch=1, step=1)])
        assert command[0] != "sleep" or not said
        notifier.close(None)
    assert [line.split(",")[0] for line in said] == [
        "notify.command did not end in 0.5 s",
        "notify.command failed with code 1",
        "notify.command could not be started (No such file or directory)",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False], ids=["--exp-dir", "the script's default"])
def test_fresh_loses_no_file_and_a_restart_or_a_requeue_does_not_start_over(tmp_path, named):
    exp_dir = tmp_path / "exp"

    def command(*options, **values):
        words = toy_command(exp_dir, *options, world_size=2, **values)
        return words if named else [word for word in words if word not in ("--exp-dir", str(exp_dir))]

    cli(*command(faults=[{"kind": "nan_input", "batch": 1}]), cwd=tmp_path)
    theirs = [".git/HEAD", "decoded/wer.txt", "data/batch-1.pt", "log/notes.txt", "sweep/a/epoch-1.pt", "start.pt"]
    for name in (*theirs, "log/log-train-2026", "tensorboard/events.out.tfevents.1"):
        (exp_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (exp_dir / name).write_text(name)
    (tmp_path / "lr=1").mkdir()
    (tmp_path / "lr=1/link.pt").symlink_to(exp_dir / "best-valid-loss.pt")
    tuned = (tmp_path / "lr=1/link.pt").read_bytes()
    assert "start over with --fresh" in cli(*command(lr=0.001), cwd=tmp_path).output
    before = {name: digest for name, digest in contents(exp_dir, "**/*").items() if not name.startswith("final-")}
    before = {name: digest for name, digest in before.items() if name not in (*theirs, "fired.txt")}

    faults = [once("model:kill", 2), once("model:sigterm", 5)]
    words = command("--fresh", "checkpoint.every_steps=1", faults=faults, finetune_ckpt=tmp_path / "lr=1/link.pt")
    old = exp_dir / "safetrain/set-aside/run"
    assert f"The old run is now in {old}" in cli(*words, cwd=tmp_path, expect=75).output
    assert contents(old, "**/*") == before and status(old)["state"] == "finished"
    assert all((exp_dir / name).read_text() == name for name in theirs)
    assert (tmp_path / "lr=1/link.pt").read_bytes() == tuned
    assert "so it resumes" in cli(*words, cwd=tmp_path).output
    assert [event["kind"] for event in events(exp_dir)] == ["restart", "resume", "preempt", "resume"]
    assert not differences(reference(2)[0].state, final(exp_dir))
    assert "set-aside/run-2" in cli(*command("--fresh"), cwd=tmp_path).output and contents(old, "**/*") == before


@pytest.mark.slow
def test_fresh_leaves_a_live_run_alone(tmp_path):
    process = start(*toy_command(tmp_path, **SLOW))
    wait_for(lambda: is_training(tmp_path))
    assert "is already training" in cli(*toy_command(tmp_path, "--fresh"), expect=2).output
    assert status(tmp_path)["state"] == "running" and not Folder(tmp_path).set_aside.exists()
    process.send_signal(signal.SIGTERM)
    assert finish(process).code == 75


@pytest.mark.slow
def test_a_resume_says_which_flags_differ_and_what_comes_of_each(tmp_path):
    script = TOY.read_text().replace(
        "params.lr)", "params.lr, weight_decay=params.timeout / 1e6, eps=params.valid_sleep or 1e-8)"
    )
    (tmp_path / "train.py").write_text(script)
    words = ["run", tmp_path / "train.py", "--exp-dir", tmp_path / "exp"]
    cli(*words, "--valid-sleep", 0.001)
    cli(*words, *flags(num_epochs=2, lr=0.001, valid_sleep=0.002, finetune_ckpt="a.pt"))
    cli(*words, *flags(num_epochs=3, timeout=900, valid_sleep=0.001))
    first, second = ([note for note in event["notes"] if " was " in note] for event in events(tmp_path / "exp"))
    assert sorted(first) == [
        "--finetune-ckpt was empty and is a.pt: no effect on the weights, which come from the resume point",
        "--lr was 0.003 and is 0.001: takes effect",
        "--num-epochs was 1 and is 2: takes effect",
        "--valid-sleep was 0.001 and is 0.002: no effect, "
        "since optimizer.param_groups.0.eps is restored from the resume point",
    ]
    assert (
        second[0] == "--num-epochs was 1 and is 3: takes effect"
        and "unless it sets optimizer.param_groups.0.weight_decay" in second[1]
    )


@pytest.mark.slow
def test_check_doctor_and_replay_take_a_script_with_its_flags(tmp_path):
    corpus.prepare(tmp_path, size=20, damages=["repeats"])
    script = [train.__file__, *flags(manifest_dir=tmp_path, exp_dir=tmp_path / "exp", width=8)]
    assert ": 1 bad" in cli("check", *script, "--examples", 3, expect=1).output
    assert "--memory measures a GPU" in cli("doctor", *script, "--memory", expect=2).output
    cli("run", *script, "--num-epochs", 1)
    received_from_elsewhere = shutil.copytree(events(tmp_path / "exp", "salvage")[0]["incident"], tmp_path / "incident")
    for words in ([received_from_elsewhere, *script], [*script, received_from_elsewhere]):
        assert json.loads(cli("replay", "--json", *words).output)["verdict"] == "data"
    assert "no such option: --raed" in cli("check", tmp_path / "cuts_test.jsonl.gz", "--raed", expect=2).output
