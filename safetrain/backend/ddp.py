"""DistributedDataParallel's private side: when it communicates, and how to leave a failed step cleanly."""

import contextlib
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safetrain.backend import groups, internals
from safetrain.backend.internals import TORCH
from safetrain.errors import UsageError
from safetrain.patching import Lifetime, Patches

_NEEDED = (
    "require_forward_param_sync",
    "_check_sync_bufs_pre_fwd",
    "_sync_buffers",
    "_has_rebuilt_buckets",
    "_pre_forward",
)
_NEEDED_FOR_BACKWARD = ("_reset_state", "_get_zeros_like_grad_buckets", "_run_comm_hook", "_get_local_used_map")


class Replica:
    """One rank's model, with what its DDP wrapper is going to communicate.

    Without DDP there is nothing to announce or to reset. The methods that take part in DDP's collectives need it.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._ddp: Any = _ddp_in(model)
        self._expected = False  # a forward has told DDP to reduce the next backward that reaches its parameters
        self.has_unreduced = False  # the model holds gradients from backward passes under `no_sync`
        self._is_accumulating = False  # the last forward pass was under `no_sync`
        self.another_expects = False  # a second DDP model is going to reduce the next backward
        self._launched_before = 0  # the number of collectives that DDP's group had started before this reduction
        self.backward_gap: str | None = None  # why a failed backward cannot be skipped
        self.resume_gap: str | None = None  # why a resume is not exact
        self.has_own_collectives = False  # the forward pass starts collectives other than DDP's
        # DDP does not keep the tensors with these names equal, so each rank has its own.
        self.ignored: Container[str] = getattr(self._ddp, "parameters_to_ignore", ())
        if self._ddp is not None:
            self._find_gaps()

    def _find_gaps(self) -> None:
        """Note what cannot be guarded with this torch and this DDP. Raise `UsageError` if nothing can."""
        missing = [name for name in _NEEDED if not hasattr(self._ddp, name)]
        if missing:
            raise UsageError(
                f"torch {torch.__version__} has no DistributedDataParallel.{missing[0]}, which safetrain needs to keep "
                "ranks in step. Upgrade safetrain, or use a torch listed in its docs/recipes.md."
            )
        missing = [name for name in _NEEDED_FOR_BACKWARD if not hasattr(self._ddp.reducer, name)]
        if not hasattr(self._ddp.process_group, "_get_sequence_number_for_group"):
            missing.append("_get_sequence_number_for_group")
        self.has_own_collectives = any(isinstance(part, torch.nn.SyncBatchNorm) for part in self._model.modules())
        if missing:
            self.backward_gap = f"torch {torch.__version__} has no {missing[0]}"
        elif self._ddp.static_graph or self.has_own_collectives:
            self.backward_gap = "the model uses static_graph or SyncBatchNorm"
        if self._ddp.process_group.size() > 2 and not self._ddp.find_unused_parameters:
            self.resume_gap = "with find_unused_parameters=False, a new DDP sums its first step in another order"

    def watch_forward(self, patches: Patches, before: Callable[[bool], None]) -> None:
        """Have `before` called ahead of any DDP forward that may communicate, with whether it can be shadowed."""

        def wrap(pre_forward: Callable[..., Any]) -> Callable[..., Any]:
            def watched(ddp: Any, *args: Any, **kwargs: Any) -> Any:
                if _communicates(ddp):
                    before(ddp is self._ddp and not ddp.static_graph)
                if torch.is_grad_enabled() and ddp is self._ddp:
                    self._is_accumulating = not ddp.require_backward_grad_sync
                if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
                    if ddp is self._ddp:
                        self._expected = True
                    else:
                        self.another_expects = True
                return pre_forward(ddp, *args, **kwargs)

            return internals.never_compiled(watched)

        patches.wrap(DistributedDataParallel, "_pre_forward", wrap)

    @property
    def syncs_buffers(self) -> bool:
        """Whether the next forward pass starts with a broadcast of the buffers."""
        return self._ddp is not None and bool(self._ddp._check_sync_bufs_pre_fwd())

    def shadow_forward(self, *, syncs_buffers: bool, with_grad: bool) -> None:
        """Send what the other ranks' forward passes send, without running the model."""
        if with_grad and self._ddp.reducer._rebuild_buckets():
            self._ddp._has_rebuilt_buckets = True
        if syncs_buffers:
            self._ddp._sync_buffers()

    @property
    def expects_backward(self) -> bool:
        """Whether DDP is going to reduce the next backward pass that reaches its parameters."""
        return self._expected

    def forget_expectation(self) -> None:
        """Expect no backward pass. Call it when the forward pass is to be made again, which prepares DDP anew."""
        self._expected = False
        self.another_expects = False

    def note_collective_in_backward(self) -> None:
        """Record that a backward pass has started a collective, unless one of DDP's comm hooks may have."""
        if self._ddp is not None and not getattr(self._ddp, "_comm_hooks", None):
            self.backward_gap = self.backward_gap or "the model's backward pass has collectives of its own"

    @property
    def buffers_due(self) -> bool:
        """DDP's note that buffers have changed since the last broadcast. It is part of what a skip rewinds."""
        return self._ddp is not None and self._ddp.require_forward_param_sync

    @buffers_due.setter
    def buffers_due(self, value: bool) -> None:
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = value

    def before_reduction(self) -> None:
        """Note where the reduction begins. Call it before a backward pass that DDP reduces, or before its shadow."""
        self._launched_before = self._ddp.process_group._get_sequence_number_for_group()

    def backward_done(self, *, reduced: bool) -> None:
        """Record that a backward pass has reached DDP's parameters, and has passed the vote."""
        self._expected = False
        self.has_unreduced = self._is_accumulating and not reduced

    def require_reduced(self) -> None:
        """After backward, raise the error for unused parameters that DDP would keep for the next forward pass."""
        if not self.backward_gap and hasattr(self._ddp.reducer, "_check_reducer_finalized"):
            self._ddp.reducer._check_reducer_finalized()

    def finish_reduction(self) -> None:
        """Send zeros for every collective of the reduction that the other ranks still wait on."""
        ddp = self._ddp
        launched = ddp.process_group._get_sequence_number_for_group() - self._launched_before
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        pending = [ddp.reducer._run_comm_hook(bucket) for bucket in buckets[launched:]]
        if ddp.find_unused_parameters and launched <= len(buckets):
            used = ddp.reducer._get_local_used_map()
            pending.append(ddp.process_group.allreduce([torch.zeros_like(used)]))
        for work in pending:
            work.wait()

    def reset(self, *, reduced: bool) -> None:
        """Forget the backward passes of a failed step. Every rank must call it, after `finish_reduction`."""
        ddp = self._ddp
        self._expected = False
        self.another_expects = False
        if ddp is None or not hasattr(ddp.reducer, "_reset_state") or ddp.static_graph:
            return
        if reduced:  # buckets that were launched before the failure may still be in use
            dist.barrier(ddp.process_group, device_ids=ddp.device_ids if groups.is_nccl(ddp.process_group) else None)
        self.forget_forward()
        if TORCH < (2, 4) and ddp.find_unused_parameters:
            self._clear_used_map()

    def note_restored_gradients(self) -> None:
        """Tell DDP again which parameters the earlier passes under `no_sync` used, since `reset` forgets that."""
        if self.has_unreduced and self._ddp.find_unused_parameters:
            self.forget_forward()
            internals.backward(_zero_losses(each for each in self._ddp.parameters() if each.grad is not None))

    def forget_forward(self) -> None:
        """Keep the next backward pass from being reduced by itself.

        DDP then also rebuilds its buckets once more, on all ranks together. So one rank may call this alone only if
        all have called it since their last backward pass.
        """
        if self._ddp is not None:
            self._ddp.reducer._reset_state()
            self._ddp._has_rebuilt_buckets = False

    def reduce_now(self) -> None:
        """After `forget_forward`, reduce the gradients that there are, as the other ranks' backward passes expect."""
        parameters = [each for each in self._ddp.parameters() if each.requires_grad]
        if self._ddp.find_unused_parameters:
            parameters = [each for each in parameters if each.grad is not None]
        self._reduce(parameters)

    def _reduce(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        losses = _zero_losses(parameters)
        self._ddp.reducer.prepare_for_backward(losses)
        internals.backward(losses)

    def _clear_used_map(self) -> None:
        """Run a reduction of zeros. Before 2.4, torch forgets which parameters were used only at the end of one."""
        parameters = [parameter for parameter in self._ddp.parameters() if parameter.requires_grad]
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        self._reduce(parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Make calls of the model reach the module directly, so that they start no collective."""
        with Patches(Lifetime.PASS) as patches:
            if self._ddp is not None:
                for wrapper in {self._model, self._ddp}:
                    patches.set(wrapper, "forward", self._ddp.module.__call__)
            yield


def _communicates(ddp: Any) -> bool:
    """Whether its next forward pass may block on the other ranks. All ranks give the same answer."""
    may_rebuild = torch.is_grad_enabled() and not (ddp.find_unused_parameters or ddp._has_rebuilt_buckets)
    return may_rebuild or bool(ddp._check_sync_bufs_pre_fwd())


def _zero_losses(parameters: Iterable[torch.nn.Parameter]) -> list[torch.Tensor]:
    """Return a loss for each parameter, whose gradient is zero."""
    with torch.enable_grad():
        return [parameter.flatten()[:0].sum() for parameter in parameters]


def _ddp_in(model: torch.nn.Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)  # what `torch.compile` was given
    return inner if isinstance(inner, DistributedDataParallel) else None


def finds_unused(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "find_unused_parameters", False))


def unused_parameters(model: torch.nn.Module, trace: str) -> list[str] | None:
    """If `trace` is that of DDP's error for parameters without a gradient, return their names."""
    if "RuntimeError: Expected to have finished reduction" not in trace:
        return None
    names = [name for name, each in unwrap(model).named_parameters() if each.requires_grad]
    match = re.search(r"indices which did not receive grad for rank \d+: ([\d ]*)", trace)
    if match is None:
        return []
    indices = [int(word) for word in match[1].split()]
    return [names[index] for index in indices if index < len(names)]


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside DDP, or `model` itself if it has no DDP."""
    ddp = _ddp_in(model)
    return model if ddp is None else ddp.module
