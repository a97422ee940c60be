"""Data for icefall's own scripts, made from spoken digits, and ways to run them."""

import io
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import sentencepiece
import soundfile
import yaml
from lhotse import (
    CutSet,
    Fbank,
    FbankConfig,
    NumpyFilesWriter,
    Recording,
    Spectrogram,
    SpectrogramConfig,
    SupervisionSegment,
)

from safetrain.backend import elastic
from safetrain.demo import corpus
from tests.helpers import NO_GPU, cli, flags

ROOT = Path(os.environ.get("ICEFALL_ROOT", "")).absolute()
FSDD = Path(os.environ.get("FSDD", "fsdd")).absolute()
TESTS = Path(__file__).parents[1]
RECIPES = TESTS.parent / "recipes"
LIBRISPEECH = ROOT / "egs/librispeech/ASR"
VITS = "egs/ljspeech/TTS/vits/train.py"
DEADLINE = 900

DATA_FLAGS = {"max_duration": 20, "num_buckets": 2, "enable_musan": 0, "enable_spec_aug": 0, "num_workers": 0}
SMALL_ZIPFORMER = {
    **{"num_encoder_layers": "1,1", "downsampling_factor": "1,2", "feedforward_dim": "96,96", "num_heads": "2,2"},
    **{"encoder_dim": "48,48", "encoder_unmasked_dim": "32,32", "cnn_module_kernel": "15,15"},
    **{"decoder_dim": 48, "joiner_dim": 48, "use_ctc": 1, "full_libri": 0, **DATA_FLAGS},
}


# icefall's default loader, with 2 workers, SpecAugment and MUSAN, and batches of about 25 cuts
DEFAULT_LOADER = {"num_workers": 2, "enable_musan": 1, "enable_spec_aug": 1, "max_duration": 60, "drop_last": 0}


def voice(test=False):
    assert FSDD.is_dir(), f"set FSDD to a folder of Free Spoken Digit Dataset recordings; {FSDD} is none"
    return corpus.recorded(FSDD, test=test)


def word_model(texts, tokens):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="word",
        vocab_size=tokens,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()


def librispeech_like(folder, size, damages=()):
    """Manifests under LibriSpeech's names, and a word model in place of its BPE model. Returns the bad cuts' kinds."""
    folder.mkdir(parents=True, exist_ok=True)
    train = corpus.make_cuts(folder, "train", size, voice(), mel_bins=80)
    (folder / "bpe.model").write_bytes(word_model([" ".join(corpus.WORDS)], 15))
    victims = {cut.id: kind for cut, kind in zip(train[size // 5 :: size // 5], damages, strict=False)}
    for cut in train:
        if cut.id in victims:
            corpus.damage(cut, victims[cut.id])
    CutSet.from_cuts(train).to_file(folder / "librispeech_cuts_train-clean-100.jsonl.gz")
    for name in ("dev-clean", "dev-other"):
        cuts = corpus.make_cuts(folder, name, 12, voice(test=True), mel_bins=80)
        CutSet.from_cuts(cuts).to_file(folder / f"librispeech_cuts_{name}.jsonl.gz")
    return victims


def dirty_like(folder, size):
    """With 3% of its cuts bad in six ways, and noise to mix in. Returns the ids of the good cuts and of the bad."""
    librispeech_like(folder, size)
    musan_like(folder)
    manifest = folder / "librispeech_cuts_train-clean-100.jsonl.gz"
    cuts = list(CutSet.from_file(manifest))
    bad = random.Random(0).sample(cuts, size * 3 // 100)
    kinds = itertools.cycle(["nan", "inf", "missing", "truncated", "60-bins", "two-supervisions"])
    for cut, kind in zip(bad, kinds, strict=False):
        if kind == "60-bins":
            np.save(Path(cut.features.storage_path, cut.features.storage_key), cut.load_features()[:, :60])
            cut.features.num_features = 60
        else:
            corpus.damage(cut, kind)
    CutSet.from_cuts(cuts).to_file(manifest)
    return {cut.id for cut in cuts} - {cut.id for cut in bad}, {cut.id for cut in bad}


def musan_like(folder):
    """Noise cuts under MUSAN's name."""
    rng, extractor, cuts = np.random.default_rng(0), Fbank(FbankConfig(sampling_rate=corpus.RATE)), []
    with NumpyFilesWriter(folder / "noise") as storage:
        for number in range(6):
            soundfile.write(folder / f"noise-{number}.wav", rng.normal(0, 0.05, 10 * corpus.RATE), corpus.RATE)
            cut = Recording.from_file(folder / f"noise-{number}.wav").to_cut()
            cuts.append(cut.compute_and_store_features(extractor, storage).drop_recording())
    CutSet.from_cuts(cuts).to_file(folder / "musan_cuts.jsonl.gz")


def recorded_cuts(folder, name, number, rate):
    folder.mkdir(parents=True, exist_ok=True)
    rng, say = random.Random(name), voice()
    for index in range(number):
        audio = np.concatenate([say(rng.randrange(10), rng) for _ in range(12)])[: 8000 + 160 * rng.randrange(20)]
        path = folder / f"{name}-{index}.wav"
        soundfile.write(path, np.interp(np.arange(0, len(audio), 8000 / rate), np.arange(len(audio)), audio), rate)
        cut = Recording.from_file(path).to_cut()
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="DIGITS")]
        yield cut


def ljspeech_like(folder):
    """Returns the flags that give it to VITS. With a worker, loading draws none of the model's random numbers."""
    extractor = Spectrogram(SpectrogramConfig(22050, 1024 / 22050, 256 / 22050, use_fft_mag=True))
    for name, number in (("train", 10), ("valid", 10)):
        writer = NumpyFilesWriter(folder / "data/features")
        cuts = [
            cut.compute_and_store_features(extractor, writer)
            for cut in recorded_cuts(folder / "data", name, number, 22050)
        ]
        for cut in cuts:
            cut.tokens = list("ab ba")
            cut.supervisions[0].normalized_text = "digits"
        CutSet.from_cuts(cuts).to_file(folder / f"data/ljspeech_cuts_{name}.jsonl.gz")
    (folder / "tokens.txt").write_text("_ 0\n^ 1\n$ 2\n  3\na 4\nb 5\n")
    values = {"manifest_dir": folder / "data", "tokens": folder / "tokens.txt"}
    return {**values, "tensorboard": 0, "num_buckets": 2, "num_workers": 1}


def data_flags(data):
    return {"manifest_dir": data, "bpe_model": data / "bpe.model"}


def script_environment(exp_dir, plant):
    paths = [str(ROOT), str(TESTS / "site"), str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    plant = json.dumps({**plant, "notes": str(exp_dir)} if plant else {})
    return {"PYTHONPATH": os.pathsep.join(paths), "PLANT": plant, "PYTHONDONTWRITEBYTECODE": "1"}


def recipe(script, exp_dir, plant=None, workdir=None, **args):
    exp_dir.mkdir(parents=True, exist_ok=True)
    path = exp_dir.with_suffix(".yaml")
    values = {name: str(value) for name, value in {"exp_dir": exp_dir, **args}.items()}
    content = {"script": str(ROOT / script), "env": script_environment(exp_dir, plant), "args": values}
    path.write_text(yaml.safe_dump({**content, "workdir": str(workdir or exp_dir.parent)}))
    return path


def guarded(script, exp_dir, *options, plant=None, gpus=None, expect=0, **args):
    words = [word for option in options for word in ([option] if option.startswith("--") else ["--set", option])]
    return cli(
        "run", *words, recipe(script, exp_dir, plant, **args), gpus=gpus, expect=expect, deadline=DEADLINE
    ).output


def verified(script, exp_dir, *options, gpus=None, deadline=DEADLINE, **args):
    """What `safetrain verify` says of it. No check has failed."""
    path = recipe(script, exp_dir, **args)
    output = cli("verify", "--json", *options, path, gpus=gpus, deadline=deadline).output
    assert not any(exp_dir.iterdir())
    return json.loads(output[output.index("{") :])


def not_passed(result):
    return {each["check"] for each in result["checks"] if each["outcome"] != "passed"}


def plain(script, exp_dir, plant=None, gpus=None, **args):
    """`python script`, with nothing of safetrain in the process."""
    exp_dir.mkdir(parents=True, exist_ok=True)
    store = elastic.open_store(loopback=True)
    env = {**os.environ, **(gpus or NO_GPU), **script_environment(exp_dir, {"plain": True, **(plant or {})})}
    env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, ROOT / script, *flags(exp_dir=exp_dir, **args)]
    return subprocess.run(command, cwd=exp_dir.parent, env=env, capture_output=True, text=True, timeout=DEADLINE)


def losses(exp_dir):
    rows = (exp_dir / "safetrain/metrics.csv").read_text().splitlines()[2:]
    return [float(row.split(",")[4]) for row in rows]


def mean(values):
    return sum(values) / len(values)
