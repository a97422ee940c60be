"""Torch's private and version-dependent API, apart from DDP's and elastic's."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, _DatasetKind, dataloader

TORCH = tuple(int(part) for part in torch.__version__.split("+")[0].split(".")[:2])

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_DEEPEST_SUM = 10  # `is_made_of` follows the graph through at most this many nodes.
_LINEAR = ("AddBackward", "MulBackward", "DivBackward", "ToCopyBackward", "CloneBackward")

backward = torch.autograd.backward  # This is the original, which no step watches.


def leaves_of(roots: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield the tensors that a backward pass from `roots` would give a gradient to, nearest first."""
    pending = deque(root.grad_fn for root in roots)
    seen = set(pending)
    while pending:
        node: Any = pending.popleft()
        if hasattr(node, "variable"):
            yield node.variable
        for following, _ in getattr(node, "next_functions", ()):
            if following not in seen:
                seen.add(following)
                pending.append(following)


def is_made_of(root: torch.Tensor, sources: Sequence[object]) -> bool:
    """Whether `root` is a weighted sum of the results of those autograd nodes."""

    def is_sum(node: Any, depth: int) -> bool:
        if any(node is each for each in sources):
            return True
        if depth >= _DEEPEST_SUM or not node.name().startswith(_LINEAR):
            return False
        inputs = [following for following, _ in node.next_functions if following is not None]
        return all(is_sum(each, depth + 1) for each in inputs)

    return root.grad_fn is not None and is_sum(root.grad_fn, 0)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` from tracing `function`.

    It does nothing unless the compiler is already imported, since that import is slow.
    A wrapper must not have copied the attributes of what it wraps: some torch versions would then call that instead.
    """
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def script_as(function: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Have TorchScript take `function` for the operator `original`. It goes by ids, so both must live for ever."""
    from torch.jit import _builtins

    if (operator := _builtins._find_builtin(original)) is not None:
        _builtins._register_builtin(function, operator)


def total_norm(tensors: Sequence[torch.Tensor]) -> float:
    """Return the 2-norm of all `tensors` together, with one host-device sync."""
    return float(norms(tensors, 2).float().norm()) if tensors else 0.0


def norms(tensors: Sequence[torch.Tensor], order: int) -> torch.Tensor:
    """Return the norm of each tensor. It takes two operators, however many tensors there are."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    return torch.stack([each.to(dense[0].device) for each in torch._foreach_norm(dense, order)])


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy the tensors in one call, so that threads which copy side by side do not queue for the interpreter."""
    with torch.no_grad():
        torch._foreach_copy_(list(targets), list(sources))


def scale_tensor(scaler: Any) -> torch.Tensor | None:
    """Return an enabled scaler's scale, without the sync that `get_scale` costs. It is None before the first use."""
    return getattr(scaler, "_scale", None) if scaler is not None and scaler.is_enabled() else None


def abandon_scaler_step(scaler: Any) -> None:
    """Let the scaler forget a `step` or `unscale_` whose `update` will never come."""
    if scale_tensor(scaler) is not None:
        scaler.update(float(scaler.get_scale()))


def version(tensor: torch.Tensor) -> int:
    """Return a number that rises whenever `tensor` is changed in place."""
    return tensor._version


def own_attributes(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the entries of a module's `__dict__`, without those that torch keeps in every module."""
    return ((name, value) for name, value in attributes.items() if name not in _MODULE_FIELDS)


def buffer_slots(module: torch.nn.Module) -> list[tuple[str, dict[str, Any], str]]:
    """Return each buffer's full name, and the dict and key that hold it, since a module may replace its buffer."""
    return [
        (f"{prefix}.{name}" if prefix else name, part._buffers, name)
        for prefix, part in module.named_modules()
        if isinstance(part._buffers, dict)
        for name in part._buffers
    ]


def pass_over_batch(iterator: Any) -> None:
    """Advance a loader's iterator by one batch.

    Where loading would draw this process's random numbers, the batch is not loaded. A worker does load it, so that the
    later batches come from the same workers as if it had been used.
    """
    if is_running_loader(iterator) and not iterator._num_workers and iterator._dataset_kind == _DatasetKind.Map:
        iterator._next_index()
    else:
        next(iterator)


def keeps_workers(loader: object) -> bool:
    """Return whether a DataLoader has started persistent workers."""
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def replace_first_iterator(loader: Any, make: Callable[[], Iterator[Any]]) -> None:
    """Have a DataLoader with persistent workers call `make`, where it would start them."""
    loader._get_iterator = make


def is_running_loader(value: object) -> bool:
    """Whether it is what `iter` gives for a DataLoader."""
    return isinstance(value, dataloader._BaseDataLoaderIter)


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before or after the forward of `module` and of its parts."""
    hooks: list[Callable[..., Any]] = []
    for part in module.modules():
        hooks.extend(part._forward_pre_hooks.values())
        hooks.extend(part._forward_hooks.values())
    return hooks


def is_dataset_error(iterator: Any, error: BaseException) -> bool:
    """Whether a DataLoader's own iterator got `error` from a map-style dataset, and so can go on after it."""
    if not is_running_loader(iterator) or isinstance(iterator._dataset, IterableDataset):
        return False
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_code.co_name not in ("fetch", "reraise"):
        frame = frame.tb_next
    return frame is not None
