"""The loop's tokenizer, where it has one of the kinds that icefall uses."""

import contextlib
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from safetrain.data.rules import Rules, Tokenize


def tokenizer_of(arguments: Mapping[str, Any]) -> Tokenize | None:
    """Return the function from a transcript to token ids, if the loop's arguments hold a tokenizer."""
    if hasattr(arguments.get("sp"), "encode"):
        return lambda text: arguments["sp"].encode([text], out_type=int)[0]
    if hasattr(arguments.get("graph_compiler"), "texts_to_ids"):
        return lambda text: arguments["graph_compiler"].texts_to_ids([text])[0]
    return None


def owner(arguments: Mapping[str, Any]) -> Any:
    """Return the argument that tokenizes: a SentencePiece model, a graph compiler, or None."""
    return arguments["sp"] if hasattr(arguments.get("sp"), "encode") else arguments.get("graph_compiler")


def _pieces(arguments: Mapping[str, Any]) -> Any:
    """Return the SentencePiece model, or whatever stands for it."""
    return getattr(owner(arguments), "sp", owner(arguments))


def rules_of(arguments: Mapping[str, Any], params: Mapping[str, Any]) -> Rules:
    """Return what this recipe demands of a cut, by its tokenizer and its settings."""
    pieces = _pieces(arguments)
    unknown = pieces.unk_id() if callable(getattr(pieces, "unk_id", None)) else getattr(pieces, "oov_id", None)
    blank = params.get("blank_id")
    return Rules(
        tokenize=tokenizer_of(arguments),
        ctc=bool(params.get("use_ctc", "prune_range" not in params)),
        subsampling=int(params.get("subsampling_factor", 1)),
        unknown_token=unknown,
        spell=_inverse_of(pieces),
        blank_token=blank if isinstance(blank, int) else None,
    )


def _inverse_of(pieces: Any) -> Callable[[list[int]], str] | None:
    """Return the function from the tokenizer's ids back to text, where it has one."""
    table = getattr(pieces, "word_table", None) or getattr(pieces, "token_table", None)  # A lexicon gives words' ids.
    if table is not None:
        return lambda ids: " ".join(table[each] for each in ids)
    return pieces.decode if hasattr(pieces, "id_to_piece") else None


def spell(ids: Sequence[int], arguments: Mapping[str, Any]) -> str:
    """Return token ids as text. They stay numbers if the tokenizer cannot spell them."""
    pieces = _pieces(arguments)
    table = getattr(pieces, "token_table", None) or getattr(getattr(pieces, "lexicon", None), "token_table", None)
    with contextlib.suppress(Exception):
        return str(pieces.decode(list(ids))) if table is None else " ".join(table[each] for each in ids)
    return " ".join(map(str, ids))


def token_set(arguments: Mapping[str, Any]) -> list[int] | None:
    """Return the number of the tokenizer's tokens and a checksum of them in their order, if it can list them."""
    with contextlib.suppress(AttributeError, TypeError):
        pieces = _pieces(arguments)
        if hasattr(pieces, "token_table"):
            return _summary(sorted(pieces.token_table.symbols, key=pieces.token_table.get))
        return _of_model(pieces)
    return None


def token_set_in(path: object, arguments: Mapping[str, Any]) -> list[int] | None:
    """Return what `token_set` does for a SentencePiece file, if that can be read."""
    with contextlib.suppress(Exception):
        return _of_model(type(_pieces(arguments))(model_file=str(path)))
    return None


def _of_model(pieces: Any) -> list[int]:
    return _summary([pieces.id_to_piece(number) for number in range(pieces.get_piece_size())])


def _summary(names: list[str]) -> list[int]:
    return [len(names), zlib.crc32(json.dumps(names).encode())]
