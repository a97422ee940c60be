"""What the benchmarks share."""

import contextlib
import sys
from unittest import mock

import torch

from safetrain.data import layouts, loaders
from safetrain.diagnose.rebuild import rebuilt
from safetrain.launch.recipe_file import load_recipe
from tests.icefall import kit


def default_zipformer(data, rank, **changes):
    """A context that gives the call of its `train_one_epoch`, with a learning rate of zero."""
    flags = {**kit.DATA_FLAGS, **kit.data_flags(data), "full_libri": 0, "use_ctc": 1, "max_duration": 24, "base_lr": 0}
    flags.update(changes)
    return rebuilt(load_recipe(kit.recipe("egs/librispeech/ASR/zipformer/train.py", data / f"rank-{rank}", **flags)))


@contextlib.contextmanager
def counting_reads():
    """Count the calls that read a tensor's value, each of which is a host-device sync on a GPU.

    Reads of a batch that has just been loaded are left out, since it is still on the host.
    """
    reads = []

    def counted(name):
        original = getattr(torch.Tensor, name)

        def read(tensor):
            if sys._getframe(1).f_globals["__name__"] != layouts.__name__:
                reads.append(name)
            return original(tensor)

        return mock.patch.object(torch.Tensor, name, read)

    with contextlib.ExitStack() as stack:
        for name in ("item", "tolist", "__float__", "__bool__", "__int__"):
            stack.enter_context(counted(name))
        stack.enter_context(mock.patch.object(loaders, "check_inputs", lambda batch: None))
        yield reads
