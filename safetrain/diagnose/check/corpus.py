"""Which manifests a recipe trains on, and by which rules."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from safetrain.adapt.loop import Loop
from safetrain.conventions.files import DEFAULT_MANIFEST_DIR
from safetrain.conventions.names import (
    BPE_MODEL_FLAG,
    FEATURE_DIM,
    FEATURE_DIR_FLAG,
    MANIFEST_DIR_FLAG,
    ON_THE_FLY_FEATURES,
    USE_CTC_FLAG,
)
from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.data import layouts
from safetrain.data.rules import Rules, Utterance
from safetrain.diagnose import rebuild
from safetrain.diagnose.check.sampling import ManifestRecorder, good_cuts, is_speech
from safetrain.diagnose.check.whole import Roles
from safetrain.errors import UsageError
from safetrain.launch.recipe_file import Recipe
from safetrain.patching import Lifetime, Patches
from safetrain.recipe import tokens
from safetrain.recipe.probe import PassProbe


class Corpus(NamedTuple):
    paths: list[Path]
    rules: Rules
    roles: Roles | None = None  # This is None unless the recipe's loaders have shown what each manifest is for.


def with_bpe_model(rules: Rules, path: Path) -> Rules:
    """Return the rules with the SentencePiece model at `path` as their tokenizer."""
    try:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except ImportError:
        raise UsageError("a BPE model needs sentencepiece: pip install sentencepiece") from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{path} is not a SentencePiece model: {error}") from None
    return replace(rules, tokenize=model.encode, unknown_token=model.unk_id(), spell=model.decode)


def with_usual_sizes(rules: Rules, path: Path) -> Rules:
    """Return rules that demand the sampling rate and the feature size that most of the manifest's first cuts have.

    A feature size that the rules demand already is kept.
    """
    cuts = good_cuts(path)
    size = _commonest(cut.num_features for cut in cuts if cut.has_features)
    rate = _commonest(cut.sampling_rate for cut in cuts if not cut.has_features)
    return replace(rules, feature_size=rules.feature_size or size, sampling_rate=rate)


def _commonest(values: Iterable[int]) -> int | None:
    counts = Counter(values)
    return counts.most_common(1)[0][0] if counts else None


def of_recipe(recipe: Recipe, note: Callable[[str], None]) -> Corpus:
    """Run the script up to its first epoch, and see what it opens. If that fails, go by its flags.

    `note` is called with anything that the user should know about how the corpus was found.
    """
    recorder = ManifestRecorder()
    roles = None
    try:
        with Patches(Lifetime.SCRIPT) as patches:
            recorder.install(patches)
            with rebuild.rebuilt(recipe) as loop:
                roles = _roles_of(loop, recorder.originals)
                rules = _rules_of(loop, recorder.opened, note)
    except UsageError as error:
        note(f"going by the recipe's flags, because {error}")
        rules = _rules_by_flags(recipe)
    paths = recorder.opened
    if not any(map(is_speech, paths)):
        paths = _manifests_by_flags(recipe)
    return Corpus(list(dict.fromkeys(paths)), rules, roles)


def _rules_by_flags(recipe: Recipe) -> Rules:
    use_ctc = recipe.flag(USE_CTC_FLAG) or "0"
    rules = Rules(ctc=use_ctc.lower() in ("1", "true", "yes"))
    model = recipe.flag(BPE_MODEL_FLAG)
    return with_bpe_model(rules, recipe.workdir / model) if model else rules


def _manifests_by_flags(recipe: Recipe) -> list[Path]:
    folder = recipe.workdir / (recipe.flag(MANIFEST_DIR_FLAG) or recipe.flag(FEATURE_DIR_FLAG) or DEFAULT_MANIFEST_DIR)
    paths = [path for path in sorted(folder.glob("*cuts*.jsonl*")) if is_speech(path)]
    if not paths:
        raise UsageError(f"found no cut manifest for this recipe, in {folder} either. Name the manifests instead.")
    return paths


def _roles_of(loop: Loop, originals: Mapping[Path, Path]) -> Roles | None:
    training = _streams_of(loop.train_loaders.values(), originals)
    if not training:
        return None
    return Roles(
        training=training,
        validation=_streams_of(loop.valid_loaders.values(), originals),
        reads_features=streams.reads_features(loop.train_dl),
        train_loaders=list(loop.train_loaders.values()),
    )


def _streams_of(loaders: Iterable[object], originals: Mapping[Path, Path]) -> list[Stream]:
    """Return the loaders' streams, with the real manifests in place of the samples that the script was given."""
    found = [stream for loader in loaders for stream in streams.of_loader(loader)]
    for stream in found:
        stream.manifests = [originals.get(each, each) if isinstance(each, Path) else each for each in stream.manifests]
    return found


class _ReachedModel(BaseException):
    """The loop has come to its first call of a module."""


def _rules_of(loop: Loop, opened: Sequence[Path], note: Callable[[str], None]) -> Rules:
    """Find the loop's rules. It is run up to its first call of a module, to see what its tokenizer is given."""
    rules = tokens.rules_of(loop.arguments, loop.params)
    probe = PassProbe(loop.arguments)
    size = None if loop.params.get(ON_THE_FLY_FEATURES) else loop.params.get(FEATURE_DIM)

    def stop(*args: object) -> None:
        raise _ReachedModel

    with (
        contextlib.suppress(Exception, _ReachedModel),
        Patches(Lifetime.PASS) as pass_patches,
        Patches(Lifetime.CALL) as call_patches,
    ):
        batch = next(iter(loop.train_dl))
        if not layouts.features_key(batch):
            size = None
        loop.hold_error_dumps(call_patches)
        probe.watch_tokenizer(pass_patches)
        hook = torch.nn.modules.module.register_module_forward_pre_hook(stop)
        pass_patches.callback(hook.remove)
        loop.call(**loop.loaders_of([batch]))

    if _changes_transcripts(probe.utterances(), opened, rules):
        note("the recipe changes its transcripts, so those in the manifests are not checked for unknown tokens")
        rules = replace(rules, unknown_token=None, spell=None)
    return replace(rules, feature_size=size if isinstance(size, int) else None)


def _changes_transcripts(tokenized: Iterable[Utterance], opened: Sequence[Path], rules: Rules) -> bool:
    """Tell whether the tokenizer was given a good transcript that is in none of the manifests."""
    written = {cut.supervisions[0].text for path in opened for cut in good_cuts(path)}
    return any(each.texts and each.texts[0] not in written and not rules.judge(each) for each in tokenized)
