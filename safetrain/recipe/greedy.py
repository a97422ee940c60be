"""Greedy search on what a validation pass has already computed. The encoder does not run again.

CTC goes by the scores that torch's or k2's loss is given. A pruned transducer goes by the encoder output that k2
prunes, and runs the model's own decoder and joiner on it, with at most one token a frame, as icefall's search does.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from safetrain.backend import devices
from safetrain.patching import Patches
from safetrain.recipe.probe import CTC_ARGUMENTS, observe


class Decoded(NamedTuple):
    """One utterance's token ids."""

    reference: list[int]
    output: list[int]


@dataclass
class _Transducer:
    """The inputs of one pruned transducer loss."""

    encoder_out: torch.Tensor  # It has the shape that the joiner takes: (utterances, frames, channels).
    autocast: devices.Autocast
    joiner_options: dict[str, Any] | None = None
    symbols: torch.Tensor | None = None
    boundary: torch.Tensor | None = None  # In k2's layout, the last two columns count the tokens and the frames.


class GreedySearch:
    """Install it for one forward pass, and call `decode` afterwards."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._transducer: _Transducer | None = None
        self._ctc: Callable[[], list[Decoded]] | None = None
        self._dense: tuple[torch.Tensor, torch.Tensor] | None = None

    def install(self, patches: Patches) -> None:
        observe(patches, torch, "ctc_loss", self._on_torch_ctc)
        k2 = sys.modules.get("k2")
        if k2 is None:
            return
        observe(patches, k2.DenseFsaVec, "__init__", self._on_dense_scores)
        observe(patches, k2.Fsa, "get_tot_scores", self._on_lattice)
        joiner = getattr(self._module, "joiner", None)
        is_stateless = hasattr(getattr(self._module, "decoder", None), "context_size")
        if is_stateless and isinstance(joiner, torch.nn.Module):
            observe(patches, k2, "do_rnnt_pruning", self._on_pruning)
            observe(patches, joiner, "forward", self._on_joiner)
            observe(patches, k2, "rnnt_loss_pruned", self._on_pruned_loss)

    @property
    def runs_modules(self) -> bool:
        """Whether `decode` will call the model's decoder and joiner, which may count calls or draw random numbers."""
        seen = self._transducer
        return seen is not None and seen.joiner_options is not None and seen.boundary is not None

    def decode(self) -> list[Decoded]:
        """Return the transducer's result if the model has one, or else the first CTC head's. Other models give none."""
        with torch.no_grad():
            if self.runs_modules:
                assert self._transducer is not None
                with devices.autocast(self._transducer.autocast):
                    return _search_transducer(self._module, self._transducer)
            return [] if self._ctc is None else self._ctc()

    def _on_torch_ctc(self, _: object, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(CTC_ARGUMENTS, args, strict=False)), **kwargs}
        if self._ctc is None and given["log_probs"].ndim == 3:
            self._ctc = lambda: _search_torch_ctc(given)

    def _on_dense_scores(
        self, _: object, fsa: object, log_probs: torch.Tensor, supervision_segments: torch.Tensor, *__: Any, **___: Any
    ) -> None:
        self._dense = log_probs, supervision_segments

    def _on_lattice(self, _: object, lattice: Any, *args: Any, **kwargs: Any) -> None:
        if self._ctc is None and self._dense is not None and lattice.shape[0] == len(self._dense[1]):
            log_probs, segments = self._dense
            self._ctc = lambda: _search_k2_ctc(log_probs, segments, lattice)

    def _on_pruning(self, _: object, am: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if self._transducer is None:
            self._transducer = _Transducer(am, devices.autocast_state())

    def _on_joiner(self, _: object, *args: Any, **kwargs: Any) -> None:
        takes_only_the_two = len(args) == 2 and not any(map(torch.is_tensor, kwargs.values()))
        if self._transducer is not None and self._transducer.joiner_options is None and takes_only_the_two:
            self._transducer.joiner_options = kwargs

    def _on_pruned_loss(self, _: object, *args: Any, **kwargs: Any) -> None:
        names = ("logits", "symbols", "ranges", "termination_symbol", "boundary")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if self._transducer is not None and self._transducer.boundary is None:
            self._transducer.symbols = given["symbols"]
            self._transducer.boundary = given.get("boundary")


def _collapse(path: Sequence[int], blank: int) -> list[int]:
    """Turn one token for each frame into CTC's output, by merging repeats and dropping blanks."""
    return [token for token, _ in itertools.groupby(path) if token != blank]


def _search_torch_ctc(given: dict[str, Any]) -> list[Decoded]:
    paths = given["log_probs"].argmax(-1).t().tolist()
    targets = given["targets"].tolist()
    frames = torch.as_tensor(given["input_lengths"]).tolist()
    lengths = torch.as_tensor(given["target_lengths"]).tolist()
    decoded = []
    start = 0
    for row, length in enumerate(lengths):
        reference = targets[start : start + length] if given["targets"].ndim == 1 else targets[row][:length]
        decoded.append(Decoded(reference, _collapse(paths[row][: frames[row]], given.get("blank", 0))))
        start += length
    return decoded


def _search_k2_ctc(log_probs: torch.Tensor, segments: torch.Tensor, lattice: Any) -> list[Decoded]:
    """The reference is the lattice's best path, since a graph that comes from a lexicon has no list of tokens."""
    paths = log_probs.argmax(-1).tolist()
    aligned = sys.modules["k2"].shortest_path(lattice, use_double_scores=False)
    first_arcs = aligned.arcs.shape().remove_axis(1).row_splits(1).tolist()
    labels = aligned.labels.tolist()
    decoded = []
    for number, (row, start, frames) in enumerate(segments.tolist()):
        alignment = labels[first_arcs[number] : first_arcs[number + 1]][:-1]  # The last arc leads to the final state.
        if alignment:
            decoded.append(Decoded(_collapse(alignment, 0), _collapse(paths[row][start : start + frames], 0)))
    return decoded


def _search_transducer(model: Any, seen: _Transducer) -> list[Decoded]:
    """Search all utterances at once. Nothing is read from the device until the last frame is done."""
    assert seen.joiner_options is not None and seen.symbols is not None and seen.boundary is not None
    blank = model.decoder.blank_id
    unknown = getattr(model, "unk_id", blank)
    is_projected = seen.joiner_options.get("project_input") is False
    context = torch.full((len(seen.encoder_out), model.decoder.context_size), blank, device=seen.encoder_out.device)
    if _masks_negative_ids(model.decoder):
        context[:, :-1] = -1

    steps = []
    for frame in seen.encoder_out.unbind(1):
        decoder_out = model.decoder(context, need_pad=False)
        if is_projected:
            decoder_out = model.joiner.decoder_proj(decoder_out)
        logits = model.joiner(frame[:, None, None], decoder_out[:, None], **seen.joiner_options)
        best = logits.flatten(1).argmax(1, keepdim=True)
        is_silent = (best == blank) | (best == unknown)
        context = torch.where(is_silent, context, torch.cat([context[:, 1:], best], 1))
        steps.append(best.masked_fill(is_silent, blank))

    rows = zip(seen.symbols.tolist(), torch.cat(steps, 1).tolist(), seen.boundary[:, 2:].tolist(), strict=True)
    return [
        Decoded(symbols[:length], [token for token in path[:frames] if token != blank])
        for symbols, path, (length, frames) in rows
    ]


def _masks_negative_ids(decoder: torch.nn.Module) -> bool:
    """Whether the decoder takes -1 for "no token yet", as newer ones do.

    An older one would index its embedding with it, and so kill a job on a GPU.
    """
    code = getattr(type(decoder).forward, "__code__", None)
    return code is not None and "clamp" in code.co_names
