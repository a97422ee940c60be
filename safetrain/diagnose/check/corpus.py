"""Which manifests a recipe trains on, and by which rules."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lhotse

from safetrain.data.rules import Rules
from safetrain.diagnose import rebuild
from safetrain.diagnose.check import manifests, shar
from safetrain.errors import UsageError
from safetrain.launch.recipe_file import Recipe
from safetrain.patching import Lifetime, Patches
from safetrain.recipe.loop import tokenizer_of

_SAMPLE = 2000  # cuts; enough for a sampler to estimate its buckets
_NOT_SPEECH = ("musan", "noise", "rir")


def sentencepiece(path: Path) -> Callable[[str], list[int]]:
    try:
        import sentencepiece as spm

        return spm.SentencePieceProcessor(model_file=str(path)).encode
    except ImportError:
        raise UsageError("a BPE model needs sentencepiece: pip install sentencepiece") from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{path} is not a SentencePiece model: {error}") from None


def of_recipe(recipe: Recipe, note: Callable[[str], None]) -> tuple[list[Path], Rules]:
    """Run the script up to its first epoch, and see what it opens. Failing that, go by its flags."""
    opened: list[Path] = []
    try:
        with Patches(Lifetime.SCRIPT) as patches:
            _record_manifests(patches, opened)
            with rebuild.rebuilt(recipe) as loop:
                ctc = bool(loop.params.get("use_ctc", "prune_range" not in loop.params))
                rules = Rules(tokenizer_of(loop.arguments), ctc, int(loop.params.get("subsampling_factor", 1)))
    except UsageError as error:
        note(f"going by the recipe's flags, because {error}")
        model = recipe.flag("bpe-model")
        ctc = (recipe.flag("use-ctc") or "0").lower() in ("1", "true", "yes")
        rules = Rules(sentencepiece(recipe.workdir / model) if model else None, ctc)
    if not opened:
        folder = recipe.workdir / (recipe.flag("manifest-dir") or recipe.flag("feature-dir") or "data/fbank")
        opened = [path for path in sorted(folder.glob("*cuts*.jsonl*")) if _is_speech(path)]
        if not opened:
            raise UsageError(f"found no cut manifest for this recipe, in {folder} either. Name the manifests instead.")
    return list(dict.fromkeys(opened)), rules


def _is_speech(path: Path) -> bool:
    words = path.name.lower().replace("-", "_").replace(".", "_").split("_")
    return "jsonl" in words and not any(word.rstrip("s") in _NOT_SPEECH for word in words)


def _record_manifests(patches: Patches, opened: list[Path]) -> None:
    """The script gets a few sound cuts of each manifest, so that what is broken there cannot stop it."""

    def recording(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_sample(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path) and _is_speech(Path(path))
            cuts = list(itertools.islice(_sound_cuts(Path(path)), _SAMPLE)) if is_file else []
            if not cuts:
                return load(path, *args, **kwargs)
            opened.append(Path(path).absolute())
            return lhotse.CutSet.from_cuts(cuts)

        return load_sample

    def recording_shar(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_shar(fields: Any = None, in_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
            paths = shar.manifests_in(Path(in_dir)) if in_dir else map(Path, fields["cuts"])
            opened.extend(path.absolute() for path in paths if path.is_file())
            return load(fields, in_dir, *args, **kwargs)

        return load_shar

    patches.wrap(lhotse.CutSet, "from_shar", lambda load: staticmethod(recording_shar(load)))
    for name in ("load_manifest", "load_manifest_lazy"):
        patches.wrap(lhotse, name, recording)
    for name in ("from_file", "from_jsonl_lazy"):
        patches.wrap(lhotse.CutSet, name, lambda load: staticmethod(recording(load)))


def _sound_cuts(path: Path) -> Iterator[Any]:
    lines = (line for chunk in manifests.chunks(path) for _, line in chunk.lines())
    for line in itertools.islice(lines, 2 * _SAMPLE):
        with contextlib.suppress(Exception):
            cut = manifests.parse(line)
            if Rules().judge_cut(cut) is None:
                yield cut
