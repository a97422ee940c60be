"""An "nccl" process group for the simulated device. Gloo moves the data."""

import collections
import functools
import os
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
import torch.distributed as dist

ops = torch.ops.simulator
_NAME = "simulated_nccl"


class _Work(dist.Work):
    """As with NCCL, the future is ready at once, and `wait` holds up the device and not the host."""

    def __init__(self, transfer, tensors):
        super().__init__()
        self._transfer, self._tensors = transfer, tensors

    def wait(self, timeout=None):
        if self._transfer is not None:
            ops.await_work(self._transfer)
        self._tensors = None
        return True

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self._tensors)
        self._tensors = None  # they count as allocated for as long as anything holds them
        return future


def _interface():
    """NCCL pays no heed to Gloo's variable, nor to what the host's name resolves to."""
    addresses = psutil.net_if_addrs()
    outer = (name for name in addresses if name != "lo" and addresses[name][0].family == socket.AF_INET)
    return os.environ.get("NCCL_SOCKET_IFNAME") or next(outer)


class _Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=_interface()):
            self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._timeout, self._launched = timeout, 0
        self._works = collections.deque(maxlen=256)  # torch's C++ side does not keep their Python side alive

    def _launch(self, start, *groups):
        """`start` gets each group of tensors on the host. The first group holds the results."""
        tensors = [tensor for group in groups for tensor in group]
        if not all(tensor.is_cuda for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        self._launched += 1
        transfer = None
        if not ops.is_faulted():  # a device that has failed runs nothing more, and leaves its peers waiting
            transfer = start(*([ops.on_host(tensor.detach()) for tensor in group] for group in groups)).boxed()
            ops.track(transfer, tensors, self._timeout.total_seconds())
        if self._works and self._works[-1]._tensors is not None:
            self._works[-1]._tensors = None
        self._works.append(_Work(transfer, groups[0]))
        return self._works[-1]

    def allreduce(self, tensors, opts=None):
        return self._launch(lambda own: self._gloo.allreduce(own, opts or dist.AllreduceOptions()), tensors)

    def broadcast(self, tensors, opts):
        return self._launch(lambda own: self._gloo.broadcast(own, opts), tensors)

    def allgather(self, outputs, tensors, opts=None):
        return self._launch(lambda gathered, own: self._gloo.allgather([gathered], own), outputs[0], tensors)

    def barrier(self, opts=None):
        """The one collective that holds up the host."""
        index = opts.device_ids[0] if opts is not None and opts.device_ids else torch.cuda.current_device()
        work = self.allreduce([torch.zeros(1, device=torch.device("cuda", index))])
        work.get_future()
        torch.cuda.synchronize()
        return work

    def _get_sequence_number_for_group(self):
        return self._launched

    def _get_backend(self, device):
        return SimpleNamespace(options=SimpleNamespace(_timeout=self._timeout))

    def getBackendName(self):
        return _NAME


def install():
    os.environ["PYTORCH_DDP_USE_SIDE_STREAM"] = "0"
    dist.Backend.register_backend(_NAME, _Group, devices=["cuda"])
    initialize = dist.init_process_group

    @functools.wraps(initialize)
    def init_process_group(backend=None, *args, **kwargs):
        return initialize(_NAME if backend == "nccl" else backend, *args, **kwargs)

    dist.init_process_group = init_process_group
