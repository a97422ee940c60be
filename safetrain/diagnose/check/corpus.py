"""Which manifests a recipe trains on, and by which rules."""

import contextlib
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import lhotse
import torch

from safetrain.adapt.loop import Loop
from safetrain.data import layouts
from safetrain.data.rules import Rules, Utterance
from safetrain.diagnose import rebuild
from safetrain.diagnose.check import manifests, shar
from safetrain.errors import UsageError
from safetrain.launch.recipe_file import Recipe
from safetrain.patching import Lifetime, Patches
from safetrain.recipe import tokens
from safetrain.recipe.probe import PassProbe

_SAMPLE = 2000  # cuts; enough for a sampler to estimate its buckets
_NOT_SPEECH = ("musan", "noise", "rir")


def with_bpe_model(rules: Rules, path: Path) -> Rules:
    try:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except ImportError:
        raise UsageError("a BPE model needs sentencepiece: pip install sentencepiece") from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{path} is not a SentencePiece model: {error}") from None
    return replace(rules, tokenize=model.encode, unknown_token=model.unk_id())


def with_usual_sizes(rules: Rules, path: Path) -> Rules:
    """What the recipe does not demand, most of the manifest's first cuts do."""
    cuts = list(itertools.islice(_sound_cuts(path), _SAMPLE))
    sizes = Counter(cut.num_features for cut in cuts if cut.has_features)
    rates = Counter(cut.sampling_rate for cut in cuts if not cut.has_features)
    size, rate = (max(tally, key=tally.__getitem__, default=None) for tally in (sizes, rates))
    return replace(rules, feature_size=rules.feature_size or size, sampling_rate=rate)


def of_recipe(recipe: Recipe, note: Callable[[str], None]) -> tuple[list[Path], Rules]:
    """Run the script up to its first epoch, and see what it opens. Failing that, go by its flags."""
    opened: list[Path] = []
    try:
        with Patches(Lifetime.SCRIPT) as patches:
            _record_manifests(patches, opened)
            with rebuild.rebuilt(recipe) as loop:
                rules = _rules_of(loop, opened, note)
    except UsageError as error:
        note(f"going by the recipe's flags, because {error}")
        model = recipe.flag("bpe-model")
        ctc = (recipe.flag("use-ctc") or "0").lower() in ("1", "true", "yes")
        rules = with_bpe_model(Rules(ctc=ctc), recipe.workdir / model) if model else Rules(ctc=ctc)
    if not any(map(is_speech, opened)):
        folder = recipe.workdir / (recipe.flag("manifest-dir") or recipe.flag("feature-dir") or "data/fbank")
        opened = [path for path in sorted(folder.glob("*cuts*.jsonl*")) if is_speech(path)]
        if not opened:
            raise UsageError(f"found no cut manifest for this recipe, in {folder} either. Name the manifests instead.")
    return list(dict.fromkeys(opened)), rules


class _Enough(BaseException):
    pass


def _rules_of(loop: Loop, opened: list[Path], note: Callable[[str], None]) -> Rules:
    """The loop runs up to its first call of a module, to show what the tokenizer is given."""
    rules, probe, loader = (
        tokens.rules_of(loop.arguments, loop.params),
        PassProbe(loop.arguments),
        loop.train_dl,
    )
    size = None if loop.params.get("on_the_fly_feats") else loop.params.get("feature_dim")

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Enough

    with contextlib.suppress(Exception, _Enough), Patches(Lifetime.PASS) as patches, Patches(Lifetime.CALL) as holds:
        batch = next(iter(loader))
        size = size if layouts.features_key(batch) else None
        loop.hold_error_dumps(holds)
        probe.watch_tokenizer(patches)
        patches.callback(torch.nn.modules.module.register_module_forward_pre_hook(stop).remove)
        loop.call(**loop.loaders_of([batch]))
    given = [each for each in probe.utterances() if each.texts]
    written = {cut.supervisions[0].text for path in opened for cut in itertools.islice(_sound_cuts(path), _SAMPLE)}
    if any(each.texts and each.texts[0] not in written and not rules.judge(each) for each in given):
        note("the recipe changes its transcripts, so those in the manifests are not checked for unknown tokens")
        rules = replace(rules, unknown_token=None)
    return replace(rules, feature_size=size if isinstance(size, int) else None)


def is_speech(path: Path) -> bool:
    words = path.name.lower().replace("-", "_").replace(".", "_").split("_")
    return "jsonl" in words and not any(word.rstrip("s") in _NOT_SPEECH for word in words)


def _record_manifests(patches: Patches, opened: list[Path]) -> None:
    """The script gets a few sound cuts of each manifest, so that what is broken there cannot stop it."""

    def recording(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_sample(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path) and ".jsonl" in Path(path).name
            cuts = list(itertools.islice(_cuts(Path(path)), 2 * _SAMPLE)) if is_file else []
            opened.extend([Path(path).absolute()] if cuts else [])
            sound = [cut for cut in cuts if _is_sound(cut)][:_SAMPLE] if cuts and is_speech(Path(path)) else []
            return lhotse.CutSet.from_cuts(sound) if sound else load(path, *args, **kwargs)

        return load_sample

    def recording_shar(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_shar(fields: Any = None, in_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
            paths = shar.manifests_in(Path(in_dir)) if in_dir else map(Path, fields["cuts"])
            opened.extend(path.absolute() for path in paths if path.is_file())
            return load(fields, in_dir, *args, **kwargs)

        return load_shar

    patches.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".* with an eagerly read CutSet")  # it is this sample, and not the user's
    patches.wrap(lhotse.CutSet, "from_shar", lambda load: staticmethod(recording_shar(load)))
    for name in ("load_manifest", "load_manifest_lazy"):
        patches.wrap(lhotse, name, recording)
    for name in ("from_file", "from_jsonl_lazy"):
        patches.wrap(lhotse.CutSet, name, lambda load: staticmethod(recording(load)))


def _cuts(path: Path) -> Iterator[Any]:
    lines = (line for chunk in manifests.chunks(path) for _, line in chunk.lines())
    for line in itertools.islice(lines, 2 * _SAMPLE):
        with contextlib.suppress(Exception):
            yield manifests.parse(line)


def _is_sound(cut: Any) -> bool:
    with contextlib.suppress(Exception):
        return Rules().judge(Utterance.of(cut)) is None
    return False


def _sound_cuts(path: Path) -> Iterator[Any]:
    return filter(_is_sound, _cuts(path))
