"""Pointing the script at the scratch folder, in place of its experiment."""

import contextlib
import functools
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

from safetrain.adapt.roles import as_mapping
from safetrain.conventions.files import epoch_file, step_file
from safetrain.conventions.names import EXP_DIR, NUM_EPOCHS, START_BATCH, START_EPOCH
from safetrain.diagnose.verify.fence import Fence


class Sandbox:
    """Changes to the script's settings, which make it train at least two epochs in the scratch folder `exp_dir`.

    `named` is the folder of the recipe's --exp-dir, which the script is not given.
    """

    def __init__(self, exp_dir: Path, fence: Fence, named: Path | None) -> None:
        self._exp_dir = exp_dir
        self._fence = fence
        self._real = named
        if named is not None:
            fence.protect(named)

    def redirecting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that gives the script its settings: `parse_known_args`, or `get_params`."""

        @functools.wraps(function)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            settings = result[0] if isinstance(result, tuple) else result
            self._redirect(as_mapping(settings))
            return result

        return redirected

    def _redirect(self, settings: MutableMapping[str, Any]) -> None:
        """Move the experiment, leave room for two epochs, and link the checkpoint that the script begins from."""
        own = settings.get(EXP_DIR)
        if own is not None and Path(own) != self._exp_dir:
            self._fence.protect(own)
            self._real = self._real or Path(own).resolve()
            settings[EXP_DIR] = str(self._exp_dir) if isinstance(own, str) else self._exp_dir
        first = settings.get(START_EPOCH)
        if isinstance(settings.get(NUM_EPOCHS), int):
            # Some scripts count from 0, and stop before this number.
            settings[NUM_EPOCHS] = max(settings[NUM_EPOCHS], (first or 0) + 2)
        if settings.get(START_BATCH):
            self._link(step_file(self._exp_dir, settings[START_BATCH]).name)
        elif isinstance(first, int):
            self._link(epoch_file(self._exp_dir, first - 1).name)

    def _link(self, name: str) -> None:
        """Let the script read the checkpoint that its flags tell it to begin from."""
        if self._real is not None and (self._real / name).is_file():
            self._exp_dir.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):  # Another rank has come first.
                (self._exp_dir / name).symlink_to(self._real / name)
