"""The first cuts of a manifest, and patches that give a script those in place of the whole manifest."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lhotse
from lhotse.cut import Cut

from safetrain.data.rules import Rules, Utterance
from safetrain.diagnose.check import manifests, shar
from safetrain.patching import Patches

_SAMPLE_CUTS = 2000  # That is enough for a sampler to estimate its buckets.
_LINES_READ = 2 * _SAMPLE_CUTS
_NOT_SPEECH = ("musan", "noise", "rir")


def is_speech(path: Path) -> bool:
    """Tell by its name whether the file is a manifest of speech, as opposed to one of noise that is mixed in."""
    is_manifest = bool({"jsonl", "json", "yaml"} & set(_words_of_name(path)))
    return is_manifest and not _is_named_noise(path)


def holds_noise(path: Path) -> bool:
    """Tell whether the manifest is named like one of noise, and none of its first cuts has a supervision.

    The name alone is not enough, since speech with noise mixed into it is often named so too.
    """
    return _is_named_noise(path) and not any(cut.supervisions for cut in _first_cuts(path))


def _words_of_name(path: Path) -> list[str]:
    return re.split(r"[-._]", path.name.lower())


def _is_named_noise(path: Path) -> bool:
    return any(word.rstrip("s") in _NOT_SPEECH for word in _words_of_name(path))


def good_cuts(path: Path) -> list[Cut]:
    """Return the first cuts of the manifest that break none of the default rules."""
    return list(itertools.islice(filter(_is_good, _first_cuts(path)), _SAMPLE_CUTS))


def _first_cuts(path: Path) -> Iterator[Cut]:
    lines = (line for chunk in manifests.chunks(path) for _, line in chunk.lines())
    for line in itertools.islice(lines, _LINES_READ):
        with contextlib.suppress(Exception):  # The scan reports a line that is no cut.
            yield manifests.parse(line)


def _is_good(cut: Cut) -> bool:
    try:
        return Rules().judge(Utterance.of(cut)) is None
    except Exception:
        return False


class ManifestRecorder:
    """Notes which manifests a script opens.

    The script gets a scratch file with a few good cuts of each, so that what is broken in a manifest cannot stop it.
    """

    def __init__(self) -> None:
        self.opened: list[Path] = []
        self.originals: dict[Path, Path] = {}  # This maps each scratch file to the manifest that it stands for.

    def install(self, patches: Patches) -> None:
        """Patch lhotse's loading functions. The scratch files last as long as the `patches`."""
        self._scratch = Path(patches.enter_context(tempfile.TemporaryDirectory(prefix="safetrain-")))
        patches.wrap(lhotse.CutSet, "from_shar", lambda load: staticmethod(self._wrap_shar_loader(load)))
        for name in ("load_manifest", "load_manifest_lazy"):
            patches.wrap(lhotse, name, self._wrap_loader)
        for name in ("from_file", "from_jsonl_lazy"):
            patches.wrap(lhotse.CutSet, name, lambda load: staticmethod(self._wrap_loader(load)))

    def _wrap_loader(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def load_sample(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path)
            if is_file and Path(path) not in self.originals and {".jsonl", ".json", ".yaml"} & set(Path(path).suffixes):
                path = self._sample_of(Path(path))
            return load(path, *args, **kwargs)

        return load_sample

    def _wrap_shar_loader(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def load_shar(fields: Any = None, in_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
            paths = shar.manifests_in(Path(in_dir)) if in_dir else map(Path, fields["cuts"])
            self.opened.extend(path.absolute() for path in paths if path.is_file())
            return load(fields, in_dir, *args, **kwargs)

        return load_shar

    def _sample_of(self, path: Path) -> Path:
        """Note the manifest if it holds cuts, and return the file that the script is to read for it."""
        if next(_first_cuts(path), None) is None:
            return path
        self.opened.append(path.absolute())
        cuts = good_cuts(path) if is_speech(path) else []
        if not cuts:
            return path
        sample = self._scratch / f"{len(self.originals)}.jsonl"
        lhotse.CutSet.from_cuts(cuts).to_file(sample)
        self.originals[sample] = path.absolute()
        return sample
