"""Starting Python processes without paying for `import torch` each time.

A fork server imports torch and the other heavy libraries once. `python(...)` has it fork a process, which then does
what the interpreter would do with those arguments. That process starts its own interpreters, such as a launcher's
workers, by forking itself, so parents, signals and exit codes are the real ones.

With `fresh=True`, or FRESH_INTERPRETERS=1 for all tests, the process is an ordinary new interpreter.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import inspect
import logging
import multiprocessing.util
import os
import runpy
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = Path(__file__).parents[1]
SIMULATED = "SIMULATED_GPUS"  # with this variable, tests/site/sitecustomize.py loads the simulator

_PRELOADED = (
    *("torch._dynamo", "torch.utils.tensorboard", "lhotse", "lhotse.dataset", "pytest", "hypothesis.strategies"),
    *("safetrain.launch.launcher", "safetrain.launch.agent", "safetrain.adapt.decorator", "tests.helpers"),
)
_CLONE_NEWNET = 0x40000000
_set_handler, _execute_child = signal.signal, subprocess.Popen._execute_child
_lock = threading.Lock()


def python(*arguments, env=None, cwd=None, log=None, netns=None, fresh=False):
    """Start `python ARGUMENTS` as the leader of a new session, and return something like a `Popen`.

    `env` adds to this process's environment. Output is appended to the file `log`. `netns` is a network namespace.
    """
    arguments, env, cwd = list(map(str, arguments)), {**os.environ, **(env or {})}, cwd or os.getcwd()
    if not (fresh or os.environ.get("FRESH_INTERPRETERS")):
        return _Forked(_server(bool(env.get(SIMULATED))), (arguments, env, cwd, log, netns))
    command = [*(["ip", "netns", "exec", netns] if netns else []), sys.executable, *arguments]
    with open(log, "ab") if log else contextlib.nullcontext() as output:
        return subprocess.Popen(command, env=env, cwd=cwd, stdout=output, stderr=output, start_new_session=True)


class _Forked:
    """A child of the server, which reaps it only when asked. Until then its id is safe to signal."""

    def __init__(self, server, request):
        self._server, self.returncode = server, None
        self.pid = self._ask(request)

    def _ask(self, request):
        with _lock:
            self._server.send(request)
            return self._server.recv()

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask(self.pid)
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("python", timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server(simulated):
    """The simulator must be loaded before torch, so it has a server of its own."""
    ours, theirs = Pipe()
    program = "from tests.gpu import simulator; simulator.install(); " * simulated
    program += f"from tests.interpreters import serve; serve({theirs.fileno()})"
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    with theirs:
        ours.process = subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=env, pass_fds=[theirs.fileno()])
    return ours


def serve(descriptor):
    """Answer a request to start a process with its id, and an id with that process's exit code so far."""
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    connection, children = Connection(descriptor), set()
    try:
        while True:
            request = connection.recv()
            if isinstance(request, int):
                ended, status = os.waitpid(request, os.WNOHANG)
                children.discard(ended)
                connection.send(os.waitstatus_to_exitcode(status) if ended else None)
            elif child := os.fork():
                children.add(child)
                connection.send(child)
            else:
                arguments, env, cwd, log, netns = request
                output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if log else -1
                _become_python(arguments, env, cwd, output, output, new_session=True, netns=netns)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
        os._exit(0)


def _fork_if_python(popen, *args, **kwargs):
    """Takes the place of the part of `Popen` that forks and executes."""
    given = inspect.signature(_execute_child).bind(popen, *args, **kwargs).arguments
    if given["shell"] or given["args"][0] != sys.executable:
        return _execute_child(popen, *args, **kwargs)
    sys.stdout.flush(), sys.stderr.flush()
    if not (pid := os.fork()):
        arguments, env = list(map(str, given["args"][1:])), dict(given["env"] or os.environ)
        output, errors = given["c2pwrite"], given["errwrite"]
        if given["p2cread"] != -1:
            os.dup2(given["p2cread"], 0)
        _become_python(arguments, env, given["cwd"], output, errors, new_session=given["start_new_session"])
    popen.pid, popen._child_created = pid, True
    popen._close_pipe_fds(
        *(given[end] for end in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"))
    )


def _become_python(arguments, env, cwd, output, errors, *, new_session, netns=None):
    """Drop what an exec would drop, and run the program. This never returns."""
    code = 1
    try:
        if new_session:
            os.setsid()
        if netns and ctypes.CDLL(None).setns(os.open(f"/run/netns/{netns}", os.O_RDONLY), _CLONE_NEWNET):
            raise OSError(f"cannot enter the network namespace {netns}")
        for source, target in ((output, 1), (errors, 2)):
            if source != -1:
                os.dup2(source, target)
        _drop_descriptors()
        _reset(env, cwd)
        try:
            _run(arguments)
            code = 0
        except SystemExit as exit:
            code = exit.code or 0
        except BaseException as error:
            traceback.print_exc()
            sys.last_value = error
        threading._shutdown()
        atexit._run_exitfuncs()
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _drop_descriptors():
    """Their numbers stay taken, since the parent's libraries may still close them: libuv does so at every fork."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, null}:
        os.dup2(null, descriptor, inheritable=False)
    os.close(null)


def _reset(env, cwd):
    import numpy
    import torch

    subprocess.Popen._execute_child, signal.signal = _fork_if_python, _set_handler
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    atexit._clear()  # the parent's would delete its temporary folders
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True, line_buffering=True)
    # Two processes that forget to seed must differ, as they would with an interpreter each.
    numpy.random.seed()
    torch.default_generator.seed()
    os.chdir(cwd or ".")
    old, new = ([*filter(None, each.get("PYTHONPATH", "").split(os.pathsep))] for each in (os.environ, env))
    sys.path[:] = [*map(os.path.abspath, new), *(path for path in sys.path[1:] if path not in old)]
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()


def _run(arguments):
    first, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    if first == "-c":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv[:], sys.path[:0] = rest, [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[:0] = [first, *rest], [str(Path(first).resolve().parent)]
        runpy.run_path(first, run_name="__main__")
