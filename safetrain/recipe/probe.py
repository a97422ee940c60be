"""What the tokenizer and the loss functions are really given in one forward pass.

A recipe may change its transcripts on the way, and may mask a loss that is infinite. Neither shows from outside.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from safetrain.backend import devices
from safetrain.data.rules import Utterance
from safetrain.patching import Patches
from safetrain.recipe import tokens

CTC_ARGUMENTS = ("log_probs", "targets", "input_lengths", "target_lengths", "blank", "reduction", "zero_infinity")


class PassProbe:
    """It costs no sync, unless it watches `closely`, as in a trial. Then it notes every loss's lengths too."""

    def __init__(self, arguments: Mapping[str, Any], *, closely: bool = False) -> None:
        self._arguments, self._closely = arguments, closely
        self._texts: list[Utterance] = []
        self._lengths: list[Callable[[], Iterator[Utterance]]] = []
        self._losses: list[tuple[torch.Tensor, bool]] = []  # and whether they are in the batch's order

    def install(self, patches: Patches) -> None:
        k2 = sys.modules.get("k2")
        observe(patches, torch, "ctc_loss", self._on_ctc)
        for name in ("rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed", "rnnt_loss_pruned"):
            observe(patches, k2, name, lambda result, *_, **__: self._on_loss(result, in_order=True))
        observe(patches, getattr(k2, "Fsa", None), "get_tot_scores", lambda result, *_, **__: self._on_loss(result))
        if self._closely:
            observe(patches, k2, "get_rnnt_prune_ranges", self._on_transducer, or_fails=True)
        self.watch_tokenizer(patches)

    def watch_tokenizer(self, patches: Patches) -> None:
        owner = tokens.owner(self._arguments)
        with contextlib.suppress(AttributeError, TypeError):  # it takes no attributes
            for name in ("encode", "texts_to_ids"):
                observe(patches, owner, name, self._on_tokens)
            if hasattr(owner, "texts_to_ids"):
                observe(patches, owner, "compile", self._on_graph)

    def _on_tokens(self, result: Any, texts: Any = None, *_: Any, **__: Any) -> None:
        if isinstance(texts, str):
            texts, result = [texts], [result]
        if isinstance(texts, list) and isinstance(result, list) and all(isinstance(text, str) for text in texts):
            pairs = zip(texts, result, strict=False)
            self._texts += [Utterance(texts=[text], tokens=ids[:]) for text, ids in pairs if isinstance(ids, list)]

    def _on_graph(self, _: Any, texts: Any = None, *__: Any, **___: Any) -> None:
        if not self._texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts):
            tokens.owner(self._arguments).texts_to_ids(texts)

    def _on_loss(self, result: Any, *, in_order: bool = False) -> None:
        loss = result[0] if isinstance(result, tuple) else result
        if isinstance(loss, torch.Tensor) and loss.ndim == 1:
            self._losses.append((devices.stash(loss), in_order))

    def _on_ctc(self, result: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(CTC_ARGUMENTS, args, strict=False)), **kwargs}
        if not given.get("zero_infinity"):
            self._on_loss(result, in_order=True)
        if bool(given.get("zero_infinity")) != self._closely:  # a masked loss cannot be why a trial fails
            keep = torch.Tensor.cpu if self._closely else devices.stash
            copies = [keep(torch.as_tensor(given[name])) for name in CTC_ARGUMENTS[1:4]]
            self._lengths.append(lambda: _ctc_rows(*copies))

    def _on_transducer(self, _: Any, *args: Any, **kwargs: Any) -> None:
        rows = kwargs.get("boundary", args[2] if len(args) > 2 else torch.empty(0)).tolist()
        self._lengths.append(lambda: (Utterance(tokens=range(row[2]), output_frames=row[3]) for row in rows))

    def utterances(self) -> list[Utterance]:
        """After the pass's sync. Of the losses' utterances, it gives only those that may be bad."""
        infinite: dict[int, bool] = {}
        for losses, in_order in () if self._closely else self._losses:
            infinite.update({row: in_order for row, loss in enumerate(losses.tolist()) if abs(loss) == torch.inf})
        failed = [Utterance(loss=torch.inf, row=row if in_order else None) for row, in_order in infinite.items()]
        return [*self._texts, *(each for rows in self._lengths for each in rows()), *failed]


def _ctc_rows(targets: torch.Tensor, input_lengths: torch.Tensor, lengths: torch.Tensor) -> Iterator[Utterance]:
    start = 0
    for row, (frames, length) in enumerate(
        zip(input_lengths.reshape(-1).tolist(), lengths.reshape(-1).tolist(), strict=False)
    ):
        if 2 * length > frames:
            own = targets[start : start + length] if targets.ndim == 1 else targets[row, :length]
            yield Utterance(tokens=own.tolist(), output_frames=frames, row=row)
        start += length


def observe(patches: Patches, owner: Any, name: str, note: Callable[..., None], *, or_fails: bool = False) -> None:
    """Have `note` called with the function's result and its arguments, or beforehand if the function may fail."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = None if or_fails else function(*args, **kwargs)
            with contextlib.suppress(Exception):  # an odd call is the recipe's own business
                note(result, *args, **kwargs)
            return function(*args, **kwargs) if or_fails else result

        return noted

    patches.wrap(owner, name, wrap)
