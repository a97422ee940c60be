"""The one way in which safetrain changes other people's objects, and the table of all that it changes."""

import enum
import os
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple


class Lifetime(enum.Enum):
    CALL = "one call"
    PASS = "a pass"
    EPOCH = "an epoch or the OOM scan"
    LAUNCHER = "the launcher"
    SCRIPT = "a script that a command runs"
    PROCESS = "the process"


class Patch(NamedTuple):
    """A row of the table. `names` are attributes or globals, and `lifetimes` are members of `Lifetime`.

    Both are lists of words with spaces between them.
    """

    target: str
    names: str
    lifetimes: str
    reason: str


MATRIX_PRODUCTS = "matmul mm bmm mv addmm addbmm baddbmm addmv"
COLLECTIVES = (
    "allreduce allreduce_coalesced broadcast barrier reduce gather scatter allgather allgather_coalesced "
    "_allgather_base all_gather_single reduce_scatter _reduce_scatter_base reduce_scatter_single alltoall "
    "alltoall_base all_to_all_single"
)

# fmt: off
TABLE = (
    Patch("The loop, and its helpers that call backward", "__code__ __kwdefaults__", "EPOCH",
          "Run the rewritten function, beneath any other decorators"),
    Patch("The script, its model or its trainer", "compute_loss forward get_losses", "EPOCH",
          "Run the loss function, of whatever name, as a guarded pass"),
    Patch("The script", "compute_validation_loss", "EPOCH", "Validate again without a bad batch"),
    Patch("A trainer, or its data module", "train_dl", "CALL", "Give a loop that is a method its guarded loaders"),
    Patch("torch.autograd", "backward", "EPOCH", "Guard the loop's backward pass, and vote after it"),
    Patch("DDP", "_pre_forward", "EPOCH", "Announce a forward pass that communicates"),
    Patch("ProcessGroup", COLLECTIVES, "EPOCH", "Vote before a collective of the loop's own"),
    Patch("Parameter", "data", "EPOCH", "Copy a weight that the loop may change before its backward pass"),
    Patch("torch, Tensor, linalg", f"{MATRIX_PRODUCTS} einsum tensordot __matmul__ __rmatmul__", "EPOCH",
          "`guard.contiguous`"),
    Patch("k2, DenseFsaVec", "__init__ rnnt_loss rnnt_loss_simple rnnt_loss_smoothed rnnt_loss_pruned", "EPOCH",
          "Keep NaN out of kernels that assert"),
    Patch("Module", "__setattr__ __delattr__", "EPOCH", "Journal attributes, for a rewind"),
    Patch("A transform that mixes in noise", "cuts", "EPOCH", "Leave out the noise that is in quarantine"),
    Patch("torch, shutil, os, the script", "save copyfile remove", "EPOCH CALL SCRIPT", "Safe saves"),
    Patch("The model", "forward", "PASS", "Check the output, or bypass DDP in a trial"),
    Patch("torch's CUDA module", "memory_allocated", "PASS", "Show a redone or resumed step the usual bytes in use"),
    Patch("torch, k2, Fsa", "ctc_loss rnnt_loss rnnt_loss_simple rnnt_loss_smoothed rnnt_loss_pruned get_tot_scores "
          "get_rnnt_prune_ranges", "PASS", "See the lengths that a loss gets, and the utterances that it fails on"),
    Patch("torch, k2, DenseFsaVec, Fsa, the model's joiner",
          "ctc_loss do_rnnt_pruning rnnt_loss_pruned __init__ get_tot_scores forward", "PASS",
          "In validation: see the scores for the greedy search"),
    Patch("The loop's tokenizer", "encode texts_to_ids compile", "PASS", "See the tokens that the recipe trains on"),
    Patch("The script", "display_and_save_batch save_checkpoint_impl save_checkpoint compute_loss "
          "compute_validation_loss", "CALL", "Cut a step short for `check`, `doctor` or `replay`, and save nothing"),
    Patch("The script", "train_one_epoch scan_pessimistic_batches_for_oom load_checkpoint_if_available get_params",
          "SCRIPT", "Apply the guard and resume, or stop at the first epoch"),
    Patch("sys, ArgumentParser", "argv parse_args error", "SCRIPT CALL", "Supply the recipe's arguments"),
    Patch("torch", "load", "SCRIPT", "Learn which checkpoints the script loads"),
    Patch("torch.multiprocessing", "spawn", "SCRIPT", "Run this worker's rank in place"),
    Patch("torch.distributed, cuda, amp, DDP",
          "init_process_group set_device is_bf16_supported __init__ custom_fwd custom_bwd", "SCRIPT",
          "Run without CUDA, or with a second machine's GPU indices"),
    Patch("The script", "torch", "SCRIPT", "Translate `torch.device` on a second machine"),
    Patch("lhotse, CutSet", "load_manifest load_manifest_lazy from_file from_jsonl_lazy from_shar", "SCRIPT",
          "Show `check` which manifests are opened"),
    Patch("ArgumentParser, the script, torch", "parse_known_args get_params save", "SCRIPT",
          "Keep a trial of `verify` in its scratch folder"),
    Patch("A sampler's class", "__iter__ __next__", "SCRIPT", "Make a trial's epochs short"),
    Patch("safetrain's own, torch.autograd", "guard epochs current __call__ take failed save describe backward",
          "SCRIPT", "Observe a trial, or leave it unguarded"),
    Patch("MonoCut, MultiCut", "load_features load_audio", "SCRIPT", "Plant a trial's bad cut"),
    Patch("os", "environ", "CALL LAUNCHER SCRIPT", "The recipe's `env`, and the network interface of the votes"),
    Patch("signal", "signal", "CALL", "Keep elastic's handlers from replacing the launcher's"),
    Patch("The script", "save_checkpoint", "PROCESS", "Safe saves after the guarded call has returned"),
    Patch("torch", "save", "PROCESS", "The same for any save of the model's weights, with `resume=True` or a trainer"),
    Patch("The function with the epoch loop, and its module", "__code__ __safetrain_epochs__", "PROCESS",
          "Begin that loop at the resume point's epoch, with its variables restored"),
    Patch("A module whose epoch loop lies in running code", "range", "PROCESS", "The same, until it begins"),
    Patch("CutSet", "filter", "PROCESS", "Leave out a malformed cut that the recipe's filter raises an error on"),
    Patch("os, its environment", "stat __getitem__", "PROCESS", "In the recorder alone: note what the sampler reads"),
    Patch("torch", "set_num_interop_threads", "PROCESS", "Make a second call harmless"),
    Patch("sys", "stdout stderr", "PROCESS", "Outlive a closed terminal, under `safetrain run`"),
)
# fmt: on
_LISTED = {(name, Lifetime[each]) for row in TABLE for name in row.names.split() for each in row.lifetimes.split()}


def do_nothing(*args: object, **kwargs: object) -> None:
    return None


class Patches(ExitStack):
    """Replacements that are undone, last first, when the block ends or `close` is called. Each must be in `TABLE`."""

    def __init__(self, lifetime: Lifetime) -> None:
        super().__init__()
        self.lifetime = lifetime

    def set(self, owner: Any, name: str, value: Any, *, listed_as: str = "") -> None:
        """Replace an attribute. One that was inherited is inherited again afterwards.

        `listed_as` is its name in the table, where the user's own name for it differs.
        """
        assert (listed_as or name, self.lifetime) in _LISTED, name
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        elif isinstance(owner, FunctionType):  # A function's `__code__` and the like are not among its `vars`.
            self.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute by `wrapper(attribute)`, if `owner` has it."""
        if hasattr(owner, name):
            self.set(owner, name, wrapper(getattr(owner, name)))

    def put(self, namespace: MutableMapping[str, Any], name: str, value: Any, *, listed_as: str = "") -> None:
        """Replace or add a global of a script, or an environment variable."""
        if namespace is os.environ:
            listed_as = "environ"
        assert (listed_as or name, self.lifetime) in _LISTED, name
        if name in namespace:
            self.callback(namespace.__setitem__, name, namespace[name])
        else:
            self.callback(namespace.pop, name, None)
        namespace[name] = value
