"""What the tokenizer and the loss functions are really given in one forward pass.

A recipe may change its transcripts on the way, and may mask a loss that is infinite. Neither shows from outside.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch

from safetrain.backend import devices
from safetrain.data.rules import Utterance
from safetrain.patching import Patches
from safetrain.recipe import tokens

CTC_ARGUMENTS = ("log_probs", "targets", "input_lengths", "target_lengths", "blank", "reduction", "zero_infinity")


class _Losses(NamedTuple):
    """One loss for each utterance, on its way to the host."""

    values: torch.Tensor
    in_batch_order: bool


class PassProbe:
    """It watches one forward pass, and costs no sync.

    In a trial it watches `closely`. Then it may sync, and notes the lengths that a loss is given even if that fails.
    """

    def __init__(self, arguments: Mapping[str, Any], *, closely: bool = False) -> None:
        self._arguments = arguments
        self._closely = closely
        self._texts: list[Utterance] = []
        self._lengths: list[Callable[[], Iterator[Utterance]]] = []  # Each reads the lengths of one call of a loss.
        self._losses: list[_Losses] = []

    def install(self, patches: Patches) -> None:
        k2 = sys.modules.get("k2")
        observe(patches, torch, "ctc_loss", self._on_ctc)
        for name in ("rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed", "rnnt_loss_pruned"):
            observe(patches, k2, name, self._on_transducer_loss)
        observe(patches, getattr(k2, "Fsa", None), "get_tot_scores", self._on_lattice_scores)
        if self._closely:
            observe(patches, k2, "get_rnnt_prune_ranges", self._on_prune_ranges, beforehand=True)
        self.watch_tokenizer(patches)

    def watch_tokenizer(self, patches: Patches) -> None:
        owner = tokens.owner(self._arguments)
        with contextlib.suppress(AttributeError, TypeError):  # Some tokenizers cannot be given attributes.
            for name in ("encode", "texts_to_ids"):
                observe(patches, owner, name, self._on_tokens)
            if hasattr(owner, "texts_to_ids"):
                observe(patches, owner, "compile", self._on_graph)

    def _on_tokens(self, result: object, texts: object = None, *args: object, **kwargs: object) -> None:
        if isinstance(texts, str):
            texts = [texts]
            result = [result]
        if not (_is_texts(texts) and isinstance(result, list)):
            return
        for text, ids in zip(texts, result, strict=False):
            if isinstance(ids, list):
                self._texts.append(Utterance(texts=[text], tokens=ids[:]))

    def _on_graph(self, result: object, texts: object = None, *args: object, **kwargs: object) -> None:
        """A graph compiler may not have shown its tokens. Asking it for them brings them to `_on_tokens`."""
        if not self._texts and _is_texts(texts):
            tokens.owner(self._arguments).texts_to_ids(texts)

    def _on_transducer_loss(self, result: object, *args: object, **kwargs: object) -> None:
        self._keep_losses(result, in_batch_order=True)

    def _on_lattice_scores(self, result: object, *args: object, **kwargs: object) -> None:
        self._keep_losses(result, in_batch_order=False)

    def _keep_losses(self, result: object, *, in_batch_order: bool) -> None:
        loss = result[0] if isinstance(result, tuple) else result
        if isinstance(loss, torch.Tensor) and loss.ndim == 1:
            self._losses.append(_Losses(devices.stash(loss), in_batch_order))

    def _on_ctc(self, result: object, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(CTC_ARGUMENTS, args, strict=False)), **kwargs}
        is_masked = bool(given.get("zero_infinity"))
        if not is_masked:
            self._keep_losses(result, in_batch_order=True)
        # In training, only the lengths can show what a masked loss hides. A masked loss cannot be why a trial fails.
        needs_lengths = not is_masked if self._closely else is_masked
        if needs_lengths:
            keep = torch.Tensor.cpu if self._closely else devices.stash
            copies = [keep(torch.as_tensor(given[name])) for name in ("targets", "input_lengths", "target_lengths")]
            self._lengths.append(lambda: _ctc_rows(*copies))

    def _on_prune_ranges(self, result: None, *args: Any, **kwargs: Any) -> None:
        boundary = kwargs.get("boundary", args[2] if len(args) > 2 else torch.empty(0))
        rows = boundary.tolist()  # The last two of its four columns count the tokens and the frames.
        self._lengths.append(lambda: (Utterance(tokens=range(row[2]), output_frames=row[3]) for row in rows))

    def utterances(self) -> list[Utterance]:
        """Return all that the tokenizer was given, and those of the losses' utterances that may be bad.

        Call it after the pass's sync.
        """
        found = list(self._texts)
        for read_lengths in self._lengths:
            found += read_lengths()
        if not self._closely:
            found += self._with_infinite_loss()
        return found

    def _with_infinite_loss(self) -> list[Utterance]:
        by_row: dict[int, Utterance] = {}  # An utterance counts once, even if several losses fail on it.
        for losses in self._losses:
            for row, loss in enumerate(losses.values.tolist()):
                if math.isinf(loss):
                    by_row[row] = Utterance(loss=math.inf, row=row if losses.in_batch_order else None)
        return list(by_row.values())


def _is_texts(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _ctc_rows(targets: torch.Tensor, input_lengths: torch.Tensor, lengths: torch.Tensor) -> Iterator[Utterance]:
    """Yield the utterances of a CTC loss that may have too many tokens for their frames."""
    start = 0
    frames_by_row = input_lengths.reshape(-1).tolist()
    tokens_by_row = lengths.reshape(-1).tolist()
    for row, (frames, length) in enumerate(zip(frames_by_row, tokens_by_row, strict=False)):
        if 2 * length > frames:
            own = targets[start : start + length] if targets.ndim == 1 else targets[row, :length]
            yield Utterance(tokens=own.tolist(), output_frames=frames, row=row)
        start += length


def observe(patches: Patches, owner: object, name: str, note: Callable[..., None], *, beforehand: bool = False) -> None:
    """Have `note` called with the result and the arguments of each call of a function.

    For a function that may fail, it can be called `beforehand`, with None for the result. Its own errors are ignored,
    since an odd call is the recipe's own business.
    """

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if beforehand:
                with contextlib.suppress(Exception):
                    note(None, *args, **kwargs)
                return function(*args, **kwargs)
            result = function(*args, **kwargs)
            with contextlib.suppress(Exception):
                note(result, *args, **kwargs)
            return result

        return noted

    patches.wrap(owner, name, wrap)
