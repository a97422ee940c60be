"""The doctor's tests that need torch. Each runs in a child process, and posts the name of the part it is in."""

import hashlib
import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from safetrain.backend import devices, driver, groups
from safetrain.backend.classify import describe
from safetrain.backend.versions import versions

Post = Callable[[Any], None]
GPU_SIZE = 2048  # of the matrices; enough to reach every part of a large GPU
_REPEATS = 20
_REDUCED_FLOATS = 1 << 22


def imports(post: Post) -> dict[str, Any]:
    failures = {}
    for name in ("lhotse", "k2", "icefall"):
        post(f"import {name}")
        try:
            importlib.import_module(name)
        except Exception as error:
            failures[name] = {"absent": getattr(error, "name", None) == name, "error": describe(error)}
    k2_on_gpu = None if "k2" in failures else driver.is_supported_by(importlib.import_module("k2"))
    post("start CUDA")
    gpus = [devices.model_name(devices.gpu(index)) for index in range(devices.gpu_count())]
    found = {"versions": versions(), "failures": failures, "gpus": gpus, "k2_on_gpu": k2_on_gpu}
    return found if gpus else {**found, "why_no_gpu": devices.why_no_gpu(), "supports_gpus": devices.supports_gpus()}


def _device(name: str) -> torch.device:
    """The child is shown only the device that it is to test."""
    return devices.gpu(0) if driver.names_a_gpu(name) else torch.device(name)


def k2_self_test(post: Post, name: str) -> None:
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
    expect(loss, torch.nn.functional.ctc_loss(scores.transpose(0, 1), flat, (20, 15), (4, 2), reduction="none"))  # type: ignore[arg-type]

    post("pruned RNN-T")
    am, lm = (torch.randn(2, length, 6, device=device, requires_grad=True) for length in (20, 5))
    symbols = torch.randint(1, 6, (2, 4), device=device)
    boundary = torch.tensor([[0, 0, 4, 20], [0, 0, 3, 15]], device=device)
    simple, (px, py) = k2.rnnt_loss_simple(lm, am, symbols, 0, boundary, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(px, py, boundary, 5)  # wide enough to prune nothing
    pruned = k2.rnnt_loss_pruned(sum(k2.do_rnnt_pruning(am, lm, ranges)), symbols, ranges, 0, boundary)
    pruned.backward()
    expect(pruned, simple.cpu())

    post("swoosh")
    x = torch.linspace(-8, 8, 64)
    expect(k2.swoosh_l_forward(x.to(device)), torch.nn.functional.softplus(x - 4) - 0.08 * x - 0.035)


def arithmetic(post: Post, name: str) -> dict[str, Any]:
    """The same seeded work, many times. Returns each repeat's digest, and the worst error against float64."""
    device = _device(name)
    devices.use_exact_kernels()
    generator = torch.Generator().manual_seed(0)
    size = GPU_SIZE if devices.is_gpu(device) else 256
    shapes = [(size, size), (size, size), (8, 64, size), (64, 64, 15)]
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]

    def work(a: torch.Tensor, b: torch.Tensor, signal: torch.Tensor, kernel: torch.Tensor) -> list[torch.Tensor]:
        return [a @ b.t(), torch.nn.functional.conv1d(signal, kernel)]

    exact = work(*(tensor.double() for tensor in inputs))
    digests, error = [], 0.0
    for repeat in range(_REPEATS):
        post(f"repeat {repeat + 1}")
        results = [result.cpu() for result in work(*(tensor.to(device) for tensor in inputs))]
        for result, wanted in zip(results, exact, strict=True):
            error = max(error, float(((result - wanted).abs().max() / wanted.abs().max()).nan_to_num(1e9)))
        if devices.is_gpu(device):  # tensor cores are other silicon
            results += [result.cpu() for result in work(*(tensor.to(device).half() for tensor in inputs))]
        digests.append(hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest())
    return {"digests": digests, "error": error}


def all_reduce(post: Post, gpus: int) -> dict[str, Any]:
    """Between all GPUs over NCCL if there are several, and otherwise between two CPU processes."""
    ranks, backend = (gpus, "nccl") if gpus > 1 else (2, "gloo")
    post(backend)
    queue = torch.multiprocessing.get_context("fork").SimpleQueue()
    result = {"ranks": ranks, "backend": backend, "megabytes": _REDUCED_FLOATS * 4 / 1e6}
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.start_processes(_rank, (ranks, backend, folder, queue), ranks, start_method="fork")
        except torch.multiprocessing.ProcessRaisedException:
            return {**result, "error": queue.get()}
    return {**result, "seconds": queue.get()}


def _rank(rank: int, ranks: int, backend: str, folder: str, queue: Any) -> None:
    try:
        seconds = groups.time_all_reduce(rank, ranks, backend, folder, _REDUCED_FLOATS)
    except Exception as error:
        queue.put(f"rank {rank}: {describe(error)}")
        raise
    if rank == 0:
        queue.put(seconds)
