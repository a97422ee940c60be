"""What an error means. Its type and number decide, and a path or a transcript in it never does."""

import errno
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import safetrain
from safetrain.backend import classify, errors
from safetrain.backend.errors import Kind
from tests import toy
from tests.helpers import events, train_toy

FOOTER = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
NCCL = (
    f"NCCL error in: /{'long/path/' * 40}NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for "
    "details), NCCL version 2.21.5\nncclSystemError: System call (e.g. socket, malloc) or external library call failed "
    "or device error. \nLast error:\nError while creating shared memory segment /dev/shm/nccl-x (size 9637888)"
)
IN_A_WORKER = "Caught RuntimeError in DataLoader worker process 0.\nOriginal Traceback (most recent call last):\n  File"
ALARMING = [
    *("out of memory", "CUDA out of memory", "CUDA error: an illegal memory access", "device-side assert"),
    *("NCCL error", "Connection reset by peer", "Timed out", "DataLoader worker (pid 7) is killed", "bus error"),
    *("Some bad things happened", "Stale file handle", "[Errno 5] Input/output error", "shared memory"),
]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError(f"CUDA error: out of memory{FOOTER}"), Kind.OUT_OF_MEMORY),
        (RuntimeError(f"CUDA error: too many resources requested for launch{FOOTER}"), Kind.GPU_CALL),
        (RuntimeError(f"CUDA error: device-side assert triggered{FOOTER}"), Kind.DEAD_CONTEXT),
        (RuntimeError("\n    Some bad things happened. Please read the above error messages"), Kind.DEAD_CONTEXT),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            Kind.OUT_OF_MEMORY,
        ),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), Kind.GPU_BUSY),
        (torch.cuda.OutOfMemoryError("anything"), Kind.OUT_OF_MEMORY),
        (MemoryError(), Kind.OUT_OF_MEMORY),
        (OSError(errno.ENOMEM, "in any language"), Kind.OUT_OF_MEMORY),
        (RuntimeError(f"{IN_A_WORKER}\nRuntimeError: unable to write to file </torch_1_2_0>"), Kind.SHARED_MEMORY),
        (RuntimeError("DataLoader worker (pid 12) is killed by signal: Killed. "), Kind.LOADER_WORKER),
        (dist.DistBackendError(NCCL), Kind.NETWORK),
        (dist.DistBackendError("NCCL error: remote process exited or there was a network error"), Kind.PEER),
    ],
)
def test_torchs_own_errors_get_their_kind(error, kind):
    assert errors.kind_of(error) is kind


@given(
    st.sampled_from(ALARMING),
    st.sampled_from(["cannot read /data/{}.wav", "bad transcript:\n{}", "no token for 'RuntimeError: {}'"]),
    st.sampled_from([ValueError, KeyError, AssertionError, RuntimeError, lambda text: OSError(errno.ENOENT, text)]),
)
def test_a_users_text_decides_nothing(words, form, make):
    fault = classify.fault_of(make(form.format(words)), "fetch")
    assert (fault.cause, fault.severity, fault.storage) == ("load", "skip", False)


@pytest.mark.slow
def test_a_transcript_that_reads_like_a_cuda_error_is_skipped(tmp_path, monkeypatch):
    compute_loss = toy.compute_loss

    def choking(batch, **arguments):
        assert toy.cut_id(0, 1, 3) not in batch["ids"], "CUDA error: device-side assert, out of memory"
        return compute_loss(batch=batch, **arguments)

    monkeypatch.setattr(toy, "compute_loss", choking)
    train_toy(0, 1, tmp_path, {})
    assert [(event["kind"], event["cause"]) for event in events(tmp_path)] == [("skip", "exception")]


def test_the_storage_is_blamed_by_the_error_number():
    try:
        raise ValueError("could not read the features") from OSError(errno.ESTALE, "in any language")
    except ValueError as error:
        assert errors.is_storage_error(error)


def test_a_message_keeps_its_end_and_loses_torchs_footer():
    assert classify.describe(dist.DistBackendError(NCCL)).endswith("segment /dev/shm/nccl-x (size 9637888)")
    assert classify.describe(RuntimeError(f"CUDA error: misaligned address{FOOTER}")).endswith("misaligned address")


def test_only_the_backend_asks_for_cuda():
    """ruff keeps `torch.cuda` out of the other packages. The demo's script stands for a user's own."""
    root = Path(safetrain.__file__).parent
    asks = re.compile(r"\.is_cuda\b|\.cuda\(|(==|!=| in) \(?[\"']cuda|startswith\([\"']cuda|torch\.cuda")
    found = {path.relative_to(root).as_posix() for path in root.rglob("*.py") if asks.search(path.read_text())}
    assert {name for name in found if not name.startswith("backend/")} == {"demo/train.py"}
