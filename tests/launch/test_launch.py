"""`safetrain run` on a script that has not been touched."""

import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch

from safetrain.backend.placement import LocalGpu
from safetrain.patching import Lifetime, Patches
from tests.helpers import (
    TOY,
    cli,
    differences,
    events,
    final,
    finish,
    reference,
    start,
    toy_command,
    train_toy,
    wait_for,
)


@pytest.mark.slow
def test_two_cpu_ranks_skip_exactly_and_the_scan_is_guarded(tmp_path):
    faults = [
        {
            "kind": "backward:oom" if hasattr(torch.distributed.Reducer, "_reset_state") else "model:oom",
            "rank": 1,
            "batch": 3,
        }
    ]
    result = cli(*toy_command(tmp_path / "exp", world_size=2, faults=faults))
    for rank, plain in enumerate(reference(2, drop=[[1, 3]])):
        assert not differences(plain.state, final(tmp_path / "exp", rank))
    assert result.output.count("skipped step 4") == 1 and "finished with 1 skipped step" in result.output

    faults = [{"kind": "model:oom", "rank": 1, "epoch": 99, "batch": 0}]
    result = cli(*toy_command(tmp_path / "scan", world_size=2, scan=1, faults=faults))
    assert [(event["kind"], event["rank"]) for event in events(tmp_path / "scan")] == [("scan_skip", 1)]
    assert "lower --max-duration" in result.output and final(tmp_path / "scan")["step"] == 8


@pytest.mark.slow
def test_a_decorated_script_runs_with_a_profile_py_beside_it_and_its_own_world_size(tmp_path):
    """icefall issue 1390: torch imports `profile`, which imports `train`, which sets the inter-op threads again."""
    source = TOY.read_text().replace(
        "def train_one_epoch(", "@safetrain.guard(max_consecutive_skips=0)\ndef train_one_epoch("
    )
    source = source.replace("import torch\n", "import torch\nimport safetrain\ntorch.set_num_interop_threads(1)\n", 1)
    source = source.replace('"world_size": 1', '"world_size": 2').replace(
        "    main()", "    torch.set_num_interop_threads(2)\n    main()"
    )
    (tmp_path / "train.py").write_text(source + "    import cProfile\n")
    (tmp_path / "profile.py").write_text("import train\nopen('shadowed', 'w')\n")
    args = 'exp-dir: exp $(touch hacked) ${local_rank}\r\n  faults: \'[{"kind": "nan_loss", "batch": 2}]\''
    (tmp_path / "recipe.yaml").write_text(
        f"\ufeffscript: train.py\r\nargs:\r\n  {args}\r\nguard: {{max_consecutive_skips: 1}}\r\n"
    )
    result = cli("run", tmp_path / "recipe.yaml", cwd=TOY.parents[1], fresh=True)
    exp_dir = tmp_path / "exp $(touch hacked) ${local_rank}"
    assert [event["kind"] for event in events(exp_dir)] == ["salvage"] and (exp_dir / "final-1.pt").exists()
    assert "shadows the standard library's profile module" in result.output
    assert not (tmp_path / "shadowed").exists() and not (tmp_path / "hacked").exists()
    assert (tmp_path / "train.py").read_text().startswith(source)


@pytest.mark.slow
def test_setup_threads_is_safe_at_any_time_and_importing_is_lazy(tmp_path):
    (tmp_path / "profile.py").write_text("raise SystemExit('the shadow was imported')")
    program = """
        import sys, safetrain
        assert "torch" not in sys.modules
        import torch
        torch.set_num_interop_threads(3)
        safetrain.setup_threads(intra=2, interop=1)
        safetrain.setup_threads()
        torch.set_num_interop_threads(5)
        import cProfile
        print(torch.get_num_threads(), torch.get_num_interop_threads())
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    result = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True, timeout=100)
    assert result.stdout == "1 3\n", result.stderr


def test_help_imports_no_heavy_library():
    program = "import sys\nfrom safetrain.cli import main\ntry: main(['--help'])\nfinally: print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "replay" in output and not {"torch", "lhotse", "numpy", "pydantic"} & set(output.split())


@pytest.mark.parametrize(
    ("source", "args", "words"),
    [
        (
            "import os\nimport icefall_absent as k2\n",
            "{world-size: 2}",
            "train.py, line 2: No module named 'icefall_absent'",
        ),
        ("import sys\nsys.modules['k2'] = None\nimport k2\n", "{}", "Install the k2 that was built for your torch"),
        ("print('no loop')\n", "{}", "has no train_one_epoch"),
        (TOY.read_text(), "{batches: many}", "recipe.yaml, line 2: train.py: argument --batches: invalid int value"),
    ],
    ids=["import", "k2", "no loop", "value"],
)
def test_a_script_that_cannot_start_gives_exit_2_and_one_message(tmp_path, source, args, words):
    (tmp_path / "train.py").write_text(source)
    (tmp_path / "recipe.yaml").write_text(f"script: train.py\nargs: {args}\n")
    output = cli("run", tmp_path / "recipe.yaml", expect=2).output
    assert output.count(words) == 1 and "Traceback" not in output and "restarting" not in output


def test_a_plain_bug_gives_exit_3_with_one_traceback_and_no_restart(tmp_path):
    output = cli(*toy_command(tmp_path, world_size=2, bug=1, batches=99), expect=3).output
    assert output.count('raise KeyError("a plain bug")') == 1 and "restarting" not in output
    assert len(events(tmp_path, "stop")) == 1


def test_an_error_in_the_loop_on_one_rank_is_shown_without_its_echoes(tmp_path):
    output = cli(
        *toy_command(tmp_path, world_size=2, faults=[{"kind": "optimizer:error", "rank": 1, "batch": 2}]), expect=3
    ).output
    assert "rank 1 failed at step 3" in output and output.count("Traceback") == 1 and "restarting" not in output
    assert [event["kind"] for event in events(tmp_path)] == ["stop"]


@pytest.mark.slow
def test_one_run_a_folder_loopback_only_and_no_process_outlives_a_killed_launcher(tmp_path):
    first = start(
        *toy_command(tmp_path, world_size=2, num_workers=1, batches=9999, step_sleep=0.05, valid_interval=9999)
    )
    try:
        wait_for((tmp_path / "safetrain/metrics.csv").exists)
        family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
        listening = [
            each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"
        ]
        assert len(family) >= 5 and set(listening) == {"127.0.0.1"}
        assert "is already training in" in cli(*toy_command(tmp_path), expect=2).output
        assert "is already training in" in train_toy(0, 1, tmp_path, {}, fails=True).error.text
        assert first.poll() is None
        family[1].suspend()
    finally:
        first.kill()
    finish(first)
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), 10)


def test_on_a_second_machine_rank_stays_global_and_the_gpu_index_is_local():
    namespace = {"torch": torch}
    LocalGpu(rank=5, local_rank=1).attach(Patches(Lifetime.SCRIPT), namespace)
    seen = namespace["torch"]
    assert seen.device("cuda", 5) == seen.device("cuda:5") == torch.device("cuda", 1)
    assert seen.device("cpu") == torch.device("cpu") and isinstance(seen.device("cpu"), seen.device)
    assert seen.nn is torch.nn and LocalGpu(5, 1).translate([5]) == [1]


def test_the_example_trains_through_its_bad_batch(tmp_path):
    script = shutil.copy(TOY.parents[1] / "examples/decorated_train.py", tmp_path)
    assert "all weights are finite: True" in cli(program=[script], cwd=tmp_path).output
    assert [event["cause"] for event in events(tmp_path / "exp")] == ["input"]
