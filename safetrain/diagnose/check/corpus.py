"""Which manifests a recipe trains on, and by which rules."""

import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import lhotse
import torch

from safetrain.adapt.loop import Loop
from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.data import layouts
from safetrain.data.rules import Rules, Utterance
from safetrain.diagnose import rebuild
from safetrain.diagnose.check import manifests, shar
from safetrain.diagnose.check.whole import Roles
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
    return replace(rules, tokenize=model.encode, unknown_token=model.unk_id(), spell=model.decode)


def with_usual_sizes(rules: Rules, path: Path) -> Rules:
    """What the recipe does not demand, most of the manifest's first cuts do."""
    cuts = list(itertools.islice(_sound_cuts(path), _SAMPLE))
    sizes = Counter(cut.num_features for cut in cuts if cut.has_features)
    rates = Counter(cut.sampling_rate for cut in cuts if not cut.has_features)
    size, rate = (max(tally, key=tally.__getitem__, default=None) for tally in (sizes, rates))
    return replace(rules, feature_size=rules.feature_size or size, sampling_rate=rate)


class Corpus(NamedTuple):
    paths: list[Path]
    rules: Rules
    roles: Roles | None = None  # where the recipe's loaders have shown them


def of_recipe(recipe: Recipe, note: Callable[[str], None]) -> Corpus:
    """Run the script up to its first epoch, and see what it opens. Failing that, go by its flags."""
    opened: list[Path] = []
    roles = None
    try:
        with Patches(Lifetime.SCRIPT) as patches:
            originals = _record_manifests(patches, opened)
            with rebuild.rebuilt(recipe) as loop:
                roles = _roles_of(loop, originals)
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
    return Corpus(list(dict.fromkeys(opened)), rules, roles)


def _roles_of(loop: Loop, originals: dict[Path, Path]) -> Roles | None:
    def streams_of(loaders: dict[str, Any]) -> list[Stream]:
        found = [stream for loader in loaders.values() for stream in streams.of_loader(loader)]
        for stream in found:
            stream.manifests = [
                originals.get(each, each) if isinstance(each, Path) else each for each in stream.manifests
            ]
        return found

    training = streams_of(loop.train_loaders)
    if not training:
        return None
    reads_features = streams.reads_features(loop.train_dl)
    return Roles(training, streams_of(loop.valid_loaders), reads_features, list(loop.train_loaders.values()))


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
        rules = replace(rules, unknown_token=None, spell=None)
    return replace(rules, feature_size=size if isinstance(size, int) else None)


def is_speech(path: Path) -> bool:
    words = path.name.lower().replace("-", "_").replace(".", "_").split("_")
    return bool({"jsonl", "json", "yaml"} & set(words)) and not any(word.rstrip("s") in _NOT_SPEECH for word in words)


def _record_manifests(patches: Patches, opened: list[Path]) -> dict[Path, Path]:
    """The script gets a few sound cuts of each manifest, so that what is broken there cannot stop it.

    They are in a file of their own. The dict that is returned gets the manifest that each such file stands for.
    """
    scratch = Path(patches.enter_context(tempfile.TemporaryDirectory(prefix="safetrain-")))
    originals: dict[Path, Path] = {}

    def sample_of(path: Path) -> Path:
        cuts = list(itertools.islice(_cuts(path), 2 * _SAMPLE))
        if cuts:
            opened.append(path.absolute())
        sound = [cut for cut in cuts if _is_sound(cut)][:_SAMPLE]
        if not sound or not is_speech(path):
            return path
        sample = scratch / f"{len(originals)}.jsonl"
        lhotse.CutSet.from_cuts(sound).to_file(sample)
        originals[sample] = path.absolute()
        return sample

    def recording(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_sample(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path) and Path(path) not in originals
            if is_file and {".jsonl", ".json", ".yaml"} & set(Path(path).suffixes):
                path = sample_of(Path(path))
            return load(path, *args, **kwargs)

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
    return originals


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
