"""The doctor's tests that need torch.

Each runs in a child process. It posts the name of each part that it begins, so that a crash can be placed.
"""

import hashlib
import importlib
import tempfile
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

import torch

from safetrain.backend import devices, driver, groups
from safetrain.backend.classify import describe
from safetrain.backend.versions import versions
from safetrain.diagnose.doctor.results import AllReduce, Arithmetic, ImportFailure, Installation

Post = Callable[[str], None]
GPU_SIZE = 2048  # Matrices of this size reach every part of a large GPU.
_CPU_SIZE = 256
_REPEATS = 20
_REDUCED_FLOATS = 1 << 22


def imports(post: Post) -> Installation:
    """Import the libraries that recipes need, and start CUDA."""
    failures = {}
    for name in ("lhotse", "k2", "icefall"):
        post(f"import {name}")
        try:
            importlib.import_module(name)
        except Exception as error:
            failures[name] = ImportFailure(is_absent=getattr(error, "name", None) == name, error=describe(error))
    k2_on_gpu = None if "k2" in failures else driver.is_supported_by(importlib.import_module("k2"))
    post("start CUDA")
    gpus = [devices.model_name(devices.gpu(index)) for index in range(devices.gpu_count())]
    found = Installation(versions(), failures, gpus, k2_on_gpu)
    if not gpus:
        found.why_no_gpu = devices.why_no_gpu()
        found.supports_gpus = devices.supports_gpus()
    return found


def _device(name: str) -> torch.device:
    """Return the device to test. The child process sees no other GPU, so any GPU has the index 0 there."""
    return devices.gpu(0) if driver.names_a_gpu(name) else torch.device(name)


def k2_self_test(post: Post, name: str) -> None:
    """Run the k2 operations that recipes use on the device `name`, and raise an error if a result is wrong."""
    post("import")
    import k2

    device = _device(name)
    torch.manual_seed(0)

    def expect(found: torch.Tensor, wanted: torch.Tensor) -> None:
        if not torch.allclose(found.detach().cpu().float(), wanted.detach().float(), rtol=1e-3, atol=1e-3):
            raise ValueError("the result differs from torch's own")

    post("graph compilation")
    tokens = [[1, 2, 2, 3], [4, 1]]
    topology = k2.arc_sort(k2.ctc_topo(5, device=device))
    transcripts = k2.arc_sort(k2.add_epsilon_self_loops(k2.linear_fsa(tokens, device=device)))
    graphs = k2.compose(topology, transcripts, treat_epsilons_specially=False)

    post("intersect_dense")
    scores = torch.randn(2, 20, 6).log_softmax(-1)
    given = scores.to(device).requires_grad_()
    dense = k2.DenseFsaVec(given, torch.tensor([[0, 0, 20], [1, 0, 15]], dtype=torch.int32))
    loss = -k2.intersect_dense(graphs, dense, 100.0).get_tot_scores(True, True)
    loss.sum().backward()
    flat = torch.tensor(sum(tokens, []))
    frames = torch.tensor([20, 15])
    lengths = torch.tensor([len(each) for each in tokens])
    expect(loss, torch.nn.functional.ctc_loss(scores.transpose(0, 1), flat, frames, lengths, reduction="none"))

    post("pruned RNN-T")
    am = torch.randn(2, 20, 6, device=device, requires_grad=True)
    lm = torch.randn(2, 5, 6, device=device, requires_grad=True)
    symbols = torch.randint(1, 6, (2, 4), device=device)
    boundary = torch.tensor([[0, 0, 4, 20], [0, 0, 3, 15]], device=device)
    simple, (px, py) = k2.rnnt_loss_simple(lm, am, symbols, 0, boundary, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(px, py, boundary, 5)  # This range is wide enough to prune nothing.
    pruned = k2.rnnt_loss_pruned(sum(k2.do_rnnt_pruning(am, lm, ranges)), symbols, ranges, 0, boundary)
    pruned.backward()
    expect(pruned, simple.cpu())

    post("swoosh")
    x = torch.linspace(-8, 8, 64)
    expect(k2.swoosh_l_forward(x.to(device)), torch.nn.functional.softplus(x - 4) - 0.08 * x - 0.035)


def arithmetic(post: Post, name: str) -> Arithmetic:
    """Do the same seeded work many times on the device `name`, and compare it with the CPU's float64 result."""
    device = _device(name)
    devices.use_exact_kernels()
    generator = torch.Generator().manual_seed(0)
    size = GPU_SIZE if devices.is_gpu(device) else _CPU_SIZE
    shapes = [(size, size), (size, size), (8, 64, size), (64, 64, 15)]
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]

    def work(a: torch.Tensor, b: torch.Tensor, signal: torch.Tensor, kernel: torch.Tensor) -> list[torch.Tensor]:
        return [a @ b.t(), torch.nn.functional.conv1d(signal, kernel)]

    exact = work(*(tensor.double() for tensor in inputs))
    digests = []
    worst_error = 0.0
    for repeat in range(_REPEATS):
        post(f"repeat {repeat + 1}")
        results = [result.cpu() for result in work(*(tensor.to(device) for tensor in inputs))]
        for result, wanted in zip(results, exact, strict=True):
            error = (result - wanted).abs().max() / wanted.abs().max()
            worst_error = max(worst_error, float(error.nan_to_num(1e9)))
        if devices.is_gpu(device):  # Half precision runs on the tensor cores, which can fail by themselves.
            results += [result.cpu() for result in work(*(tensor.to(device).half() for tensor in inputs))]
        digests.append(hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest())
    return Arithmetic(digests, worst_error)


def all_reduce(post: Post, gpus: int) -> AllReduce:
    """Time an all-reduce between all GPUs over NCCL if there are several, and otherwise between two CPU processes."""
    ranks = max(gpus, 2)
    backend = "nccl" if gpus > 1 else "gloo"
    post(backend)
    queue = torch.multiprocessing.get_context("fork").SimpleQueue()
    megabytes = _REDUCED_FLOATS * 4 / 1e6
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments = (ranks, backend, folder, queue)
            torch.multiprocessing.start_processes(_run_rank, arguments, ranks, start_method="fork")
        except torch.multiprocessing.ProcessRaisedException:
            return AllReduce(ranks, backend, megabytes, error=queue.get())
    return AllReduce(ranks, backend, megabytes, seconds=queue.get())


def _run_rank(rank: int, ranks: int, backend: str, folder: str, queue: "SimpleQueue[float | str]") -> None:
    """Take part in the all-reduce. Rank 0 puts the time into the queue, and a rank that fails puts its error."""
    try:
        seconds = groups.time_all_reduce(rank, ranks, backend, folder, _REDUCED_FLOATS)
    except Exception as error:
        queue.put(f"rank {rank}: {describe(error)}")
        raise
    if rank == 0:
        queue.put(seconds)
