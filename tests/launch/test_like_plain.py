"""A run that the plain script finishes, the launcher finishes too, with the same weights and no alarm."""

import pytest

from tests import toy
from tests.helpers import differences, events, final, finish
from tests.launch.edits import edited, launch, plain


def at_step_3(body):
    return f"def in_step(params):\n    if params.batch_idx_train == 3 and first_time(params, 'it'):\n        {body}\n"


def with_loss(body):
    """`body` changes `loss` and `info` in training."""
    return f"""
own_loss = toy.compute_loss
def compute_loss(params, model, batch, is_training):
    loss, info = own_loss(params, model, batch, is_training)
    if is_training and params.batch_idx_train > 70:
        first_time(params, 'it')
        {body}
    return loss, info
toy.compute_loss = compute_loss
"""


def broken(owner, name):
    """One of safetrain's own readings, from the third step on."""
    return at_step_3(
        f"'safetrain' in sys.modules and setattr(sys.modules['{owner}'], '{name}', lambda *_, **__: 1 / 0)"
    )


# The test puts the launcher's temporary folder beside the experiment's. The plain run, which goes on at the same time,
# must leave it alone. Without a match, `rm` fails.
CLEANER = """
def empty_temporary_folder(params):
    if params.exp_dir.name != "plain":
        subprocess.run("rm -r safetrain-*", shell=True, cwd=params.exp_dir.parent, check=True)
"""
LONG = {"batches": 130, "valid_interval": 999}
# Each has its lines, and may have flags.
SITUATIONS = {
    "decoding for longer than the hang timeout": (at_step_3("toy.compute_for_a_while()"),),
    "a thread that works for that long": (at_step_3("toy.wait_for_a_thread_that_computes()"),),
    "a scoring program that works for that long": (
        at_step_3("subprocess.run(['timeout', '2.5', 'sh', '-c', 'while :; do :; done'])"),
    ),
    "a reported loss term that is switched on": (
        with_loss("info['aux_loss'] = 50 * loss.item(); loss = loss * 1.01; info['loss'] = loss.item()"),
        LONG,
    ),
    "a heavy loss term that is switched on": (with_loss("loss = loss + 500; info['loss'] = loss.item()"), LONG),
    "a child that is terminated": (
        at_step_3("child = multiprocessing.Process(target=time.sleep, args=[600]); child.start(); ")[:-1]
        + "child.terminate(); child.join()\n",
    ),
    "a pool": (at_step_3("with multiprocessing.Pool(2) as pool: pool.map_async(time.sleep, [600, 600])"),),
    "a reading of the host that fails": (broken("safetrain.resources", "read"),),
    "a reading of the batch that fails": (broken("safetrain.data.identity", "drawn"),),
    "a fork that exits": (at_step_3("os.waitpid(os.fork() or os._exit(0), 0)"),),
    "a manager process": (at_step_3("with multiprocessing.Manager() as manager: manager.list([1])"),),
    "a child that runs in the background": (at_step_3("subprocess.Popen(['sleep', '3'])"),),
    "a change of the working folder": (at_step_3("os.chdir('/')"),),
    "a handler of its own for SIGUSR1": (
        "signal.signal(signal.SIGUSR1, lambda *_: None)\n" + at_step_3("os.kill(os.getpid(), signal.SIGUSR1)"),
    ),
    "a timer's signal": (
        "signal.signal(signal.SIGALRM, lambda *_: None)\n" + at_step_3("signal.setitimer(0, 0.001); time.sleep(0.1)"),
    ),
    "children that nobody waits for": (at_step_3("signal.signal(signal.SIGCHLD, signal.SIG_IGN)"),),
    "bytes on stderr that are no text": (at_step_3(r"os.write(2, b'\xff\xfe' * 200_000)"),),
    "an error's words on stderr": (at_step_3("print('CUDA error: an illegal memory access', file=sys.stderr)"),),
    "a closed stdout": (at_step_3("sys.stdout.close()"),),
    "an emptied environment": (at_step_3("os.environ.clear()"),),
    "logging that is shut down": (at_step_3("logging.shutdown(); logging.disable()"),),
    "warnings that are errors": ("import warnings\nwarnings.simplefilter('error', UserWarning)\n" + at_step_3("0"),),
    "anomaly detection": ("torch.autograd.set_detect_anomaly(True)\n" + at_step_3("0"),),
    "another default dtype": ("torch.set_default_dtype(torch.float64)\n" + at_step_3("0"),),
    "no garbage collection": ("import gc\ngc.disable()\n" + at_step_3("0"),),
    "a profiler around the run": ("import cProfile\ncProfile.Profile().enable()\n" + at_step_3("0"),),
    "a save into memory": (at_step_3("import io; torch.save(dict(params), io.BytesIO())"),),
    "a save of NaN for a later look": (
        at_step_3("torch.save({'model': torch.tensor(float('nan'))}, params.exp_dir / 'debug.pt')"),
    ),
    "a cleaner that deletes safetrain's folder": (
        at_step_3("import shutil; shutil.rmtree(params.exp_dir / 'safetrain', ignore_errors=True)"),
    ),
    "a cleaner that empties the temporary folder": (at_step_3("empty_temporary_folder(params)") + CLEANER,),
    "an early exit with success": (
        "own_epochs = toy.run\ndef run(*args, **named):\n    own_epochs(*args, **named)\n    sys.exit(0)\n"
        "toy.run = run\n" + at_step_3("0"),
    ),
    "a lowered limit on open files": (at_step_3("import resource; resource.setrlimit(7, (128, 128))"),),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SITUATIONS)
def test_the_launcher_finishes_as_the_plain_script_does(tmp_path, name):
    lines, values = (*SITUATIONS[name], {"num_epochs": 2})[:2]
    script = edited(tmp_path, lines)
    runs = (
        plain(script, tmp_path / "plain", **values),
        launch(script, tmp_path / "exp", "restart.hang_timeout=1", env={"TMPDIR": str(tmp_path)}, **values),
    )
    results = list(map(finish, runs))
    assert [result.code for result in results] == [0, 0], [result.output[-3000:] for result in results]
    assert toy.fired(tmp_path / "exp") == ["it"] and not events(tmp_path / "exp")
    assert not differences(final(tmp_path / "plain"), final(tmp_path / "exp"))
    assert results[1].output.count("is switched off") == ("reading" in name)
