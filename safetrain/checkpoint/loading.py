"""Loading checkpoints and batches that may come from anyone, without running code from them."""

import collections
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from safetrain.backend.internals import TORCH
from safetrain.checkpoint import mismatches
from safetrain.errors import UsageError
from safetrain.state import health
from safetrain.text import one_line, some

_MAX_ELEMENTS = 1 << 34  # A tensor with zero strides can claim any size in a few bytes.
_OLDER_PICKLES = 4  # torch's older format has three pickles for the header, and then one for the contents.
_TRUST = "If you know where it came from, add --trust, which lets it run code."


class Export(dict[str, torch.Tensor]):
    """The weights of a TorchScript export."""


class Inert:
    """Stands in for a lhotse object or a NumPy array. It has the data and no methods, so it cannot load audio."""

    def __new__(cls, *args: Any) -> "Inert":
        instance = super().__new__(cls)
        vars(instance)["_args"] = args
        return instance

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update({key: value for key, value in state.items() if isinstance(key, str)})

    def __getattr__(self, name: str) -> Any:
        custom = vars(self).get("custom")
        if isinstance(custom, dict) and not name.startswith("_") and name in custom:
            return custom[name]
        raise AttributeError(name)


def _numpy_scalar(dtype: Inert, data: bytes) -> Any:
    """Stand in for NumPy's function that unpickles a scalar. Return a Python number, or None for any other type."""
    kind = np.dtype(str(vars(dtype)["_args"][0]))
    return np.frombuffer(data, kind)[0].item() if kind.kind in "biuf" else None


# These are the names that a file may ask for, each with the harmless thing that it gets. lhotse's all get `Inert`.
_ALLOWED: dict[str, Callable[..., object]] = {
    "pathlib.PosixPath": PurePosixPath,
    "pathlib.WindowsPath": PurePosixPath,
    "pathlib._local.PosixPath": PurePosixPath,
    "pathlib._local.WindowsPath": PurePosixPath,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "numpy.core.multiarray._reconstruct": Inert,
    "numpy._core.multiarray._reconstruct": Inert,
    "numpy.dtype": Inert,
    "numpy.ndarray": Inert,
    "torch.torch_version.TorchVersion": str,
    "icefall.utils.AttributeDict": collections.OrderedDict,
    "argparse.Namespace": Inert,
}


def load(path: Path, *, trust: bool = False, own: bool = False) -> Any:
    """Load a torch file to the CPU, or raise `UsageError` with the reason why not.

    With `trust`, the file may run any code. `own` is for a file of the running experiment, which the recipe itself
    would unpickle. Such a file is loaded even by a torch that is too old to do so safely.
    """
    can_restrict = TORCH >= (2, 6)
    if not path.is_file():
        raise UsageError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}")
    if not (can_restrict or trust or own):
        raise UsageError(
            f"torch {torch.__version__} cannot load {path} without the risk of running code from it. "
            "Add --trust if you know where it came from, or use torch 2.6 or newer."
        )
    try:
        if _is_torchscript(path):
            return _load_torchscript(path, trust=trust)
        _check_format(path, trust=trust)
        is_restricted = can_restrict and not trust
        value = _load_restricted(path) if is_restricted else torch.load(path, "cpu", weights_only=False)
        if any(tensor.numel() > _MAX_ELEMENTS for _, tensor in health.float_tensors(value)):
            raise UsageError(f"{path} claims a tensor of more than 2^34 elements")
    except UsageError:
        raise
    except pickle.UnpicklingError as error:
        detail = str(error).partition("WeightsUnpickler error:")[2].partition("Check the doc")[0] or error
        raise UsageError(f"{path} holds more than plain data ({one_line(detail, 120)}). {_TRUST}") from None
    except Exception as error:
        raise UsageError(f"{path} is damaged or not a torch file: {one_line(error, 120)}") from None
    return value


def _check_format(path: Path, *, trust: bool) -> None:
    """Raise an error if the file is damaged, or is not one of torch's."""
    if zipfile.is_zipfile(path):
        _check_sums(path)
    elif words := mismatches.truncated(path):
        raise UsageError(words)
    elif not (trust or _is_in_the_older_format(path)):
        raise UsageError(f"{path} was not written by torch.save")


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _load_torchscript(path: Path, *, trust: bool) -> Export:
    if not trust:
        raise UsageError(f"{path} is a TorchScript export, which holds code as well as weights. {_TRUST}")
    return Export(torch.jit.load(path, "cpu").state_dict())


def _is_in_the_older_format(path: Path) -> bool:
    """Whether the file has the format that torch wrote before 1.6, and still writes on request.

    That is a row of pickles, of which the first holds a magic number.
    """
    with open(path, "rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _globals_in(path: Path) -> list[str]:
    """Return the functions and classes that unpickling the file would call, other than torch's own."""
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    names = set()
    with open(path, "rb") as file:
        for _ in range(_OLDER_PICKLES):
            for operation, argument, _position in pickletools.genops(file):
                if operation.name == "GLOBAL":
                    names.add(str(argument).replace(" ", "."))
    return [name for name in names if name in _ALLOWED or name.startswith("lhotse.")]  # torch refuses any other.


def _check_sums(path: Path) -> None:
    """Read the archive through, so that zipfile raises an error for a wrong checksum.

    torch writes a checksum for each tensor, and never reads it. It can be told to write 0 instead.
    """
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                while member.CRC and file.read(1 << 22):
                    pass


def _load_restricted(path: Path) -> Any:
    names = _globals_in(path)
    allowed: dict[str, Any] = {name: Inert if name.startswith("lhotse.") else _ALLOWED.get(name) for name in names}
    refused = [name for name, stand_in in allowed.items() if stand_in is None]
    if refused:
        raise UsageError(f"{path} would run {one_line(some(refused, 3))}, which no icefall file needs. {_TRUST}")
    with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in allowed.items()]):
        return torch.load(path, "cpu", weights_only=True)


def load_mapping(path: Path, *, trust: bool = False, own: bool = False) -> dict[str, Any]:
    """Load a checkpoint as `load` does, and raise `UsageError` if it has no model."""
    value = load(path, trust=trust, own=own)
    if not isinstance(value, Mapping) or not isinstance(value.get("model"), Mapping):
        raise UsageError(f"{path} is not a checkpoint: it has no `model`")
    return dict(value)
