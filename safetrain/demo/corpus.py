"""Connected digits as lhotse cuts, from synthesised audio or from recordings, with bad cuts planted among them."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import CutSet, Fbank, FbankConfig, Features, MonoCut, SupervisionSegment
from lhotse.features.io import NumpyFilesWriter
from lhotse.utils import fastcopy

from safetrain.errors import UsageError

WORDS = ("ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")
RATE = 8000
_FRAME_SAMPLES = 80
DAMAGES = ("nan", "truncated", "too-many-tokens", "missing", "repeats", "two-supervisions", "no-supervision", "inf")
_TEST_TAKES = range(5)  # This is the Free Spoken Digit Dataset's own split.

Voice = Callable[[int, random.Random], np.ndarray]


def synthetic(digit: int, rng: random.Random) -> np.ndarray:
    """Return two gliding tones. Each digit has its own pair, which wavers from one take to the next."""
    time = np.arange(int(RATE * rng.uniform(0.25, 0.4))) / RATE
    pitch = rng.uniform(0.97, 1.03)
    low = pitch * (300 + 170 * (digit % 5))
    high = pitch * (1700 + 900 * (digit // 5))
    wave = np.sin(2 * np.pi * low * time * (1 + 0.1 * time)) + 0.6 * np.sin(2 * np.pi * high * time * (1 - 0.1 * time))
    return rng.uniform(0.1, 0.3) * wave * np.hanning(len(time))


def recorded(folder: Path, *, test: bool) -> Voice:
    """Return a voice that picks its takes from files named `{digit}_{speaker}_{index}.wav`, mono at 8 kHz.

    Indices 0 to 4 are the test set.
    """
    takes: dict[int, list[Path]] = {digit: [] for digit in range(10)}
    for path in sorted(folder.rglob("[0-9]_*_*.wav")):
        index = path.stem.rpartition("_")[2]
        if index.isdigit() and (int(index) in _TEST_TAKES) == test:
            takes[int(path.name[0])].append(path)
    if missing := [digit for digit, paths in takes.items() if not paths]:
        wanted = "0 to 4" if test else "5 or more"
        raise UsageError(f"{folder} has no file like {missing[0]}_speaker_index.wav with an index of {wanted}")
    return lambda digit, rng: _read(rng.choice(takes[digit]))


@functools.cache
def _read(path: Path) -> np.ndarray:
    try:
        samples, rate = soundfile.read(path)
    except RuntimeError as error:
        raise UsageError(f"{path} is not audio: {error}") from None
    if rate != RATE or samples.ndim != 1:
        raise UsageError(f"{path} must be mono at {RATE} Hz")
    return samples


def make_cuts(
    folder: Path, name: str, number: int, voice: Voice, *, mel_bins: int = 23, words: Sequence[str] = WORDS
) -> list[MonoCut]:
    """Make `number` utterances of 3 to 5 words, and store their features under `folder`. `name` is also the seed."""
    rng = random.Random(name)
    noise = np.random.default_rng(len(name))
    extractor = Fbank(FbankConfig(sampling_rate=RATE, num_mel_bins=mel_bins))
    writer = NumpyFilesWriter(folder.absolute() / "features")
    cuts = []
    for index in range(number):
        digits = [rng.randrange(len(words)) for _ in range(rng.randint(3, 5))]
        audio = _speak(digits, voice, rng)
        noisy = audio + noise.normal(0, 1e-3, len(audio))
        values = extractor.extract(noisy.astype(np.float32), RATE)
        cut_id = f"{name}-{index:05d}"
        duration = len(audio) / RATE
        features = Features(
            type="kaldi-fbank",
            num_frames=len(values),
            num_features=mel_bins,
            frame_shift=0.01,
            sampling_rate=RATE,
            start=0,
            duration=duration,
            storage_type=writer.name,
            storage_path=str(writer.storage_path),
            storage_key=writer.write(cut_id, values),
            recording_id=cut_id,
            channels=0,
        )
        text = " ".join(words[digit] for digit in digits)
        supervision = SupervisionSegment(cut_id, cut_id, 0, duration, text=text)
        cuts.append(MonoCut(cut_id, 0, duration, 0, [supervision], features))
    return cuts


def _speak(digits: list[int], voice: Voice, rng: random.Random) -> np.ndarray:
    """Return the digits with silence around each, in a whole number of frames."""
    pieces = []
    for digit in digits:
        pieces.append(np.zeros(rng.randint(500, 900)))
        pieces.append(voice(digit, rng))
    audio = np.concatenate([*pieces, np.zeros(800)])
    return audio[: len(audio) // _FRAME_SAMPLES * _FRAME_SAMPLES]


def damage(cut: Any, kind: str) -> None:
    """Spoil a cut, or its stored features, in one of the ways that scraped corpora are spoiled."""
    path = Path(cut.features.storage_path, cut.features.storage_key)
    (supervision,) = cut.supervisions
    said = supervision.text.split()
    frames = ((cut.num_frames - 7) // 2 + 1) // 2  # The model's subsampling leaves this many.
    if kind in ("nan", "inf"):
        values = np.load(path)
        values[len(values) // 2, 3] = float(kind)
        np.save(path, values)
    elif kind == "truncated":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    elif kind == "missing":
        path.unlink()
    elif kind == "too-many-tokens":
        supervision.text = " ".join(said * frames)
    elif kind == "repeats":
        # There is a frame for each token, but none for the blanks that CTC needs between equal ones.
        supervision.text = " ".join(said[:1] * (frames - 3))
    elif kind == "two-supervisions":
        cut.supervisions = [supervision, fastcopy(supervision, id=f"{supervision.id}-again")]
    else:
        assert kind == "no-supervision", kind
        cut.supervisions = []


def prepare(
    folder: Path, *, speech: Path | None = None, size: int = 600, damages: Sequence[str] = ()
) -> dict[str, str]:
    """Write `cuts_train.jsonl.gz` and `cuts_test.jsonl.gz`, and return the kind of damage of each bad cut."""
    train_voice = recorded(speech, test=False) if speech else synthetic
    test_voice = recorded(speech, test=True) if speech else synthetic
    train = make_cuts(folder, "train", size, train_voice)
    victims = dict(zip(random.Random(0).sample(range(size), len(damages)), damages, strict=True))
    for index, kind in victims.items():
        damage(train[index], kind)
    CutSet.from_cuts(train).to_file(folder / "cuts_train.jsonl.gz")
    test = make_cuts(folder, "test", size // 4, test_voice)
    CutSet.from_cuts(test).to_file(folder / "cuts_test.jsonl.gz")
    return {train[index].id: kind for index, kind in victims.items()}
