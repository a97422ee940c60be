import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported, here and in every process that a test starts

import pytest
from hypothesis import settings

from tests import gpu
from tests.gpu import simulator

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_signing_key(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_addoption(parser):
    parser.addoption("--icefall", action="store_true", help="run only the tests that need k2 and ICEFALL_ROOT")
    parser.addoption("--gpus", default="2", help="`real`, or the number of simulated GPUs, for tests/gpu")


@pytest.fixture(scope="session")
def gpus(pytestconfig):
    """At most two. `env` shows them to a new process."""
    wanted = pytestconfig.getoption("--gpus")
    if wanted != "real" and (obstacle := simulator.obstacle()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)
    return gpu.find(wanted)


@pytest.fixture(scope="session")
def simulated(gpus):
    """For faults that cannot be staged on a real GPU."""
    if not gpus.simulated:
        pytest.skip("needs the simulator")
    return gpus


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--icefall")
    if wanted and not os.path.isdir(os.path.join(os.environ.get("ICEFALL_ROOT", ""), "egs")):
        raise pytest.UsageError("set ICEFALL_ROOT to an icefall checkout")
    left_out = [item for item in items if bool(item.get_closest_marker("icefall")) != wanted]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("markexpr") == "not slow":
        terminalreporter.write_line("Left out: the slow tests. `make test-all` runs them too.")
    if not config.getoption("--icefall"):
        terminalreporter.write_line("Left out: the tests on icefall's own scripts. `make test-icefall` runs them.")
