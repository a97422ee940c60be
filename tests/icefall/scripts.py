"""The scripts that `safetrain verify` is run on, each with the flags of a tiny model, and one corpus for them all."""

import re
import shutil
from dataclasses import replace

from lhotse import CutSet

from safetrain.demo import corpus
from tests.icefall import kit

CONFORMER = {"num_encoder_layers": 3, "dim_feedforward": 64, "nhead": 2, "encoder_dim": 32}
OLD_ZIPFORMER = {
    **{"num_encoder_layers": "1,1", "feedforward_dims": "64,64", "nhead": "2,2", "encoder_dims": "32,32"},
    **{"attention_dims": "16,16", "encoder_unmasked_dims": "24,24", "zipformer_downsampling_factors": "1,2"},
    **{"cnn_module_kernels": "7,7"},
}
EMFORMER = {**CONFORMER, "num_encoder_layers": 2, "cnn_module_kernel": 7, "memory_size": 4}
LSTM = {**CONFORMER, "rnn_hidden_size": 48}
ZIPFORMER = {name: value for name, value in kit.SMALL_ZIPFORMER.items() if name not in kit.DATA_FLAGS}
FINE_TUNED = {"do_finetune": 1, "finetune_ckpt": "pretrained.pt"}

# By their paths under egs/. A flag that is None, or that a script does not have, is left out.
SCRIPTS = {
    "librispeech/ASR/zipformer/train.py": {**ZIPFORMER, "use_cr_ctc": 1, "use_transducer": 0, "enable_spec_aug": 0},
    "librispeech/ASR/zipformer/finetune.py": {**ZIPFORMER, **FINE_TUNED, "use_mux": 1},
    "librispeech/ASR/zipformer_adapter/train.py": {**ZIPFORMER, **FINE_TUNED, "adapter_dim": 4},
    "librispeech/ASR/zipformer_lora/finetune.py": {**ZIPFORMER, **FINE_TUNED, "lora_r": 2},
    "librispeech/ASR/zipformer_lora/train.py": {**ZIPFORMER, "causal": 1},
    "librispeech/ASR/pruned_transducer_stateless5/train.py": {
        **CONFORMER,
        "dynamic_chunk_training": 1,
        "causal_convolution": 1,
    },
    "librispeech/ASR/pruned_transducer_stateless7/train.py": OLD_ZIPFORMER,
    "librispeech/ASR/pruned_transducer_stateless7/finetune.py": {
        **OLD_ZIPFORMER,
        "do_finetune": 0,
        "subset": "S",
        "full_libri": None,
    },
    "librispeech/ASR/pruned_transducer_stateless7_ctc/train.py": OLD_ZIPFORMER,
    "librispeech/ASR/pruned_transducer_stateless7_ctc_bs/train.py": OLD_ZIPFORMER,
    "librispeech/ASR/pruned_transducer_stateless7_streaming/train.py": OLD_ZIPFORMER,
    "librispeech/ASR/pruned_transducer_stateless7_streaming_multi/train.py": OLD_ZIPFORMER,
    "librispeech/ASR/pruned_transducer_stateless8/train.py": OLD_ZIPFORMER,
    "librispeech/ASR/conv_emformer_transducer_stateless/train.py": EMFORMER,
    "librispeech/ASR/conv_emformer_transducer_stateless2/train.py": EMFORMER,
    "librispeech/ASR/lstm_transducer_stateless/train.py": LSTM,
    "librispeech/ASR/lstm_transducer_stateless2/train.py": LSTM,
    "aishell/ASR/zipformer/train.py": ZIPFORMER,
    "aishell/ASR/zipformer/train_bbpe.py": {**ZIPFORMER, "lang_dir": None},
    "aishell/ASR/pruned_transducer_stateless2/train.py": CONFORMER,
    "aishell/ASR/pruned_transducer_stateless3/train.py": {**CONFORMER, "datatang_prob": 0.3},
    "aishell/ASR/pruned_transducer_stateless7/train.py": OLD_ZIPFORMER,
    "aishell/ASR/pruned_transducer_stateless7_bbpe/train.py": OLD_ZIPFORMER,
    "aishell/ASR/pruned_transducer_stateless7_streaming/train.py": OLD_ZIPFORMER,
    "aishell2/ASR/pruned_transducer_stateless5/train.py": CONFORMER,
    "commonvoice/ASR/zipformer/train.py": {**ZIPFORMER, "language": "en"},
    "commonvoice/ASR/zipformer/train_char.py": {**ZIPFORMER, "language": "en", "bpe_model": None},
    "commonvoice/ASR/pruned_transducer_stateless7/train.py": {**OLD_ZIPFORMER, "language": "en"},
    "commonvoice/ASR/pruned_transducer_stateless7_streaming/train.py": {**OLD_ZIPFORMER, "language": "en"},
    "commonvoice/ASR/pruned_transducer_stateless7_streaming/finetune.py": {**OLD_ZIPFORMER, "language": "en"},
    "gigaspeech/ASR/zipformer/train.py": {**ZIPFORMER, "subset": "S"},
    "gigaspeech/KWS/zipformer/train.py": {**ZIPFORMER, "subset": "S"},
    "ksponspeech/ASR/zipformer/train.py": ZIPFORMER,
    "ksponspeech/ASR/pruned_transducer_stateless7_streaming/train.py": OLD_ZIPFORMER,
    "mdcc/ASR/zipformer/train.py": ZIPFORMER,
    "spgispeech/ASR/zipformer/train.py": ZIPFORMER,
    "tal_csasr/ASR/pruned_transducer_stateless7_bbpe/train.py": OLD_ZIPFORMER,
    "tedlium3/ASR/zipformer/train.py": ZIPFORMER,
    "wenetspeech/ASR/zipformer/train.py": ZIPFORMER,
    "wenetspeech/ASR/pruned_transducer_stateless5/train.py": CONFORMER,
    "xbmu_amdo31/ASR/pruned_transducer_stateless5/train.py": CONFORMER,
    "xbmu_amdo31/ASR/pruned_transducer_stateless7/train.py": OLD_ZIPFORMER,
}

_TRAIN = (
    *(f"{name}_cuts_train" for name in ("aishell", "aishell2", "aidatatang", "cv-en", "ksponspeech", "mdcc")),
    *("tedlium_cuts_train", "xbmu_amdo31_cuts_train", "tal_csasr_cuts_train_set", "libritts_cuts_train-clean-100"),
    *("gigaspeech_cuts_S", "cuts_S", "cuts_L_fixed", "cuts_train_shuf", "librispeech_cuts_train-all-shuf"),
)
_DEV = (
    *(f"{name}_cuts_dev" for name in ("aishell", "aishell2", "cv-en", "ksponspeech", "tedlium", "xbmu_amdo31")),
    *("mdcc_cuts_valid", "tal_csasr_cuts_dev_set"),
    *(
        "gigaspeech_cuts_DEV",
        "cuts_DEV",
        "cuts_DEV_fixed",
        "cuts_dev",
        "librispeech_cuts_dev-clean",
        "librispeech_cuts_dev-other",
    ),
)


def make_corpus(folder):
    """Spoken digits under every recipe's names, with a word model and a lexicon of characters."""
    kit.librispeech_like(folder, 200)
    kit.musan_like(folder)
    train = folder / "librispeech_cuts_train-clean-100.jsonl.gz"
    short = CutSet.from_file(train).filter(lambda cut: 1 < cut.duration < 1.8).to_eager()  # so that a step is quick
    short.to_file(train)
    short.sort_by_duration(ascending=True).subset(first=10).to_file(folder / "dev.jsonl.gz")  # one for each bucket
    for source, names in ((train, _TRAIN), (folder / "dev.jsonl.gz", _DEV)):
        for name in names:
            shutil.copy(source, folder / f"{name}.jsonl.gz")
    for name, origin in (("gigaspeech_cuts_S_raw", "giga"), ("aidatatang_cuts_train", "aidatatang_200zh")):
        cuts = CutSet.from_file(train).map_supervisions(lambda each, own=origin: replace(each, custom={"origin": own}))
        cuts.to_file(folder / f"{name}.jsonl.gz")
    _character_lexicon(folder)


def _character_lexicon(folder):
    import k2
    import torch

    letters = sorted(set("".join(corpus.WORDS)))
    tables = {"tokens": ["<blk>", "<sos/eos>", "<unk>", *letters], "words": ["<eps>", "<UNK>", *corpus.WORDS]}
    for name, symbols in tables.items():
        (folder / f"{name}.txt").write_text("".join(f"{symbol} {number}\n" for number, symbol in enumerate(symbols)))
    # A transducer reads only the tables, but its lexicon is not loaded without a graph.
    torch.save(k2.linear_fst([1], [1]).as_dict(), folder / "Linv.pt")


def flags_for(script, data):
    """Those that the script, or a file beside it, declares."""
    path = kit.ROOT / "egs" / script
    modules = [path, *path.parent.glob("*datamodule*.py"), *path.parent.glob("gigaspeech.py")]
    if re.search(r"from train import", path.read_text()):
        modules.append(path.with_name("train.py"))
    declared = {name for each in modules for name in re.findall(r'add_argument\(\s*"--([\w-]+)"', each.read_text())}
    values = {
        **{"decoder_dim": 32, "joiner_dim": 32, "full_libri": 0, **kit.DATA_FLAGS, **kit.data_flags(data)},
        **{"lang_dir": data, "cv_manifest_dir": data, "max_duration": 4, "enable_spec_aug": 1, "tensorboard": 0},
        **{"average_period": 2, **SCRIPTS[script]},
    }
    return {name: value for name, value in values.items() if name.replace("_", "-") in declared and value is not None}
