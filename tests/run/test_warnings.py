"""Training that is finite but wrong. Each case has a healthy twin, which writes no event."""

import time
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import CutMix, IterableDatasetWrapper, K2SpeechRecognitionDataset, SimpleCutSampler, SpecAugment
from torch import nn
from torch.utils.data import DataLoader

from safetrain.demo import corpus, train
from safetrain.policy import repeats, waits
from safetrain.policy.waits import Times
from tests import speech_run
from tests.helpers import cli, events, flags, on_ranks, train_toy
from tests.speech_run import loader, run


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    corpus.prepare(folder, size=65)
    return folder / "cuts_train.jsonl.gz"


@pytest.fixture
def cuts(manifest):
    return list(load_manifest_lazy(manifest))


def only_warning(result, cause):
    assert [(event["kind"], event["cause"]) for event in result.events] == [("warning", cause)] and not result.error
    return result.events[0]


def streamed(cuts, workers):
    wrapper = IterableDatasetWrapper(K2SpeechRecognitionDataset(), SimpleCutSampler(cuts, max_cuts=4))
    return DataLoader(wrapper, None, num_workers=workers)


@pytest.mark.slow
def test_cuts_that_one_rank_gets_again(tmp_path, manifest):
    lazy = load_manifest_lazy(manifest)
    cuts = list(lazy)
    twice = run(tmp_path / "twice", loader(lazy + lazy), cuts[0], epochs=2)
    assert "had come before, such as train-00000" in only_warning(twice, "repeated_data")["message"]
    workers = only_warning(run(tmp_path / "workers", streamed(lazy, 2), cuts[0]), "repeated_data")
    assert "Each of the 2 loader workers goes through all the data" in workers["message"] and workers["step"] == 4

    same_ids = [cut.with_id(f"cut-{number % 33}") for number, cut in enumerate(cuts)]
    healthy = [
        lazy.repeat(2),
        lazy.repeat(2, preserve_id=True),
        CutSet.mux(lazy, lazy.subset(last=20), seed=1),
        same_ids,
    ]
    for number, train_dl in enumerate([*map(loader, healthy), streamed(lazy, 1)]):
        assert not run(tmp_path / str(number), train_dl, cuts[0]).events, number


def on_two_ranks(rank, world_size, folder, manifest):
    lazy = load_manifest_lazy(manifest)
    cuts, alone = list(lazy), {"world_size": 1, "rank": 0}

    def unaware(cuts, **sampling):
        train_dl = loader(cuts, **sampling)
        vars(train_dl.sampler).update(alone)  # as when it was made before the process group
        return train_dl

    def drifting():
        model = train.Model(8)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1e-4 * (1 + rank))}

    class Slow(train.Model):
        def forward(self, *inputs):
            time.sleep(0.4 * rank * self.training)
            return super().forward(*inputs)

    cases = {
        "same": (unaware(lazy), {}),
        "same, repeated": (unaware(lazy.repeat(2)), {}),
        "overlapping": (unaware(cuts, shuffle=True, seed=rank), {}),
        "unequal": (unaware(cuts[:40] if rank else cuts[40:64]), {}),
        "drift": (loader(lazy), drifting()),
        "slow": (loader(lazy, max_cuts=2), {"model": Slow(8)}),
        "strict": (unaware(lazy), {"guard": {"strict": True}}),
        "healthy, with a padding copy": (loader(lazy), {"epochs": 3, "guard": {"strict": True}}),
        "healthy, sharded": (unaware(cuts[rank:64:2]), {}),
        "healthy, each in its own order": (unaware(CutSet.from_cuts(cuts).repeat(2), shuffle=True, seed=rank), {}),
    }
    return {name: run(folder / name, train_dl, cuts[0], ddp={}, **more) for name, (train_dl, more) in cases.items()}


@pytest.mark.slow
def test_what_shows_only_across_ranks(tmp_path, manifest):
    found, other = on_ranks(2, on_two_ranks, tmp_path, manifest)
    for name in ("same", "same, repeated"):
        warning = only_warning(found[name], "repeated_data")
        assert "same batch as each other in 4 of 4 steps" in warning["message"] and "world_size=1" in warning["message"]
    assert "The sampler has world_size=1" in only_warning(found["overlapping"], "repeated_data")["message"]
    unequal = found["unequal"].warned["unequal_data"]
    assert "6 on rank 0, 10 on rank 1" in unequal["message"] and "25% of the epoch is lost" in unequal["message"]
    assert "have drifted apart" in only_warning(found["drift"], "drift")["message"]
    slow = only_warning(found["slow"], "slow_rank")
    assert slow["rank"] == 1 and slow["share"] > 0.5 and f"rank 1 for {slow['share']:.0%}" in slow["message"]
    for result in (found["strict"], other["strict"]):
        assert "guard.strict is on: ranks got the same batch" in result.error and result.steps == 4
    for name in (name for name in found if name.startswith("healthy")):
        assert not found[name].events and not found[name].error, name


@pytest.mark.slow
def test_text_that_does_not_fit_the_tokenizer(tmp_path, cuts):
    sp, lower = speech_run.word_model(), CutSet.from_cuts(cuts).transform_text(str.lower)
    warning = only_warning(run(tmp_path / "lower", loader(lower), cuts[0], sp=sp), "unknown_tokens")
    assert warning["step"] == 4 and "16 of 16 cuts" in warning["message"] and "in upper case" in warning["message"]

    def upper_loss(batch, real=train.compute_loss, **others):
        texts = [text.upper() for text in batch["supervisions"]["text"]]
        return real(batch={**batch, "supervisions": {**batch["supervisions"], "text": texts}}, **others)

    with mock.patch.object(train, "compute_loss", upper_loss):
        assert not run(tmp_path / "normalized by the recipe", loader(lower), cuts[0], sp=sp).events
    cuts[3].supervisions[0].text += " ELEVEN TWELVE"
    assert not run(tmp_path / "one rare word", loader(cuts), cuts[0], sp=sp).events


@pytest.mark.slow
@pytest.mark.parametrize("masking", ["zero_infinity", "by hand"])
def test_cuts_that_cannot_be_aligned_under_a_loss_that_masks_them(tmp_path, cuts, masking):
    def masked(*args, reduction, real=nn.functional.ctc_loss):
        return real(*args, reduction=reduction, zero_infinity=True)

    with mock.patch.object(nn.functional, "ctc_loss", masked if masking == "zero_infinity" else by_hand):
        assert not run(tmp_path / "healthy", loader(cuts), cuts[0]).events
        corpus.damage(cuts[5], "repeats")
        warning = only_warning(run(tmp_path / "bad", loader(cuts), cuts[0]), "unaligned")
    assert "1 of 16 cuts so far cannot be aligned" in warning["message"] and "Cut train-00005 has" in warning["message"]


def by_hand(scores, *rest, reduction, real=nn.functional.ctc_loss):
    """As icefall's transducers do. Unlike k2's loss, torch's has NaN gradients for such a row, which go too."""
    if scores.requires_grad:
        scores.register_hook(lambda gradient: gradient.nan_to_num(0))
    losses = real(scores, *rest, reduction="none")
    return losses[losses.isfinite()].sum()


class Parts(train.Model):
    """`blocks` has most of the weights. `how` says what becomes of it, and `head` is small and used as `use` says."""

    def __init__(self, how="used", use=lambda step: 1):
        super().__init__(8)
        self.how, self.use, self.head, self.step = how, use, nn.Linear(8, 8), 0
        self.left_over = nn.Parameter(torch.zeros(()))  # as the zipformer's layers have

    def forward(self, x, x_lens):
        x, self.step = self.subsample(x.clamp(min=-16).transpose(1, 2)), self.step + self.training
        for block in self.blocks if self.how != "bypassed" else ():
            x = x + block(x) * (self.how != "zeroed")
        x = x.transpose(1, 2)
        x = x if (weight := self.use(self.step)) is None else x + weight * self.head(x)
        return self.output(x).log_softmax(-1), ((x_lens - 7) // 2 + 1) // 2


@pytest.mark.slow
def test_modules_that_do_not_learn(tmp_path, cuts):
    def trained(name, model, optimizer=None, epochs=1, **params):
        return run(
            tmp_path / name,
            loader(cuts, max_cuts=2),
            cuts[0],
            model=model,
            optimizer=optimizer,
            epochs=epochs,
            **params,
        )

    def without_blocks(model, **group):
        rest = [each for name, each in model.named_parameters() if not name.startswith("blocks")]
        return torch.optim.Adam([{"params": rest}, *[{"params": model.blocks.parameters(), **group}] * bool(group)])

    for how in ("bypassed", "zeroed"):
        warning = only_warning(trained(how, Parts(how), warm_step=2000), "no_gradient")
        assert (warning["modules"], warning["step"]) == (["blocks"], 16)
    assert only_warning(trained("head", Parts(use=lambda step: None)), "no_gradient")["modules"] == ["head"]
    warning = only_warning(trained("unlisted", model := Parts(), without_blocks(model)), "unchanged")
    assert warning["modules"] == ["blocks"] and "are in no optimizer" in warning["message"]
    warning = only_warning(trained("still", model := Parts(), torch.optim.SGD(model.parameters(), 0)), "unchanged")
    assert "the whole model" in warning["message"] and "The learning rate is 0" in warning["message"]

    frozen = Parts()
    frozen.blocks.requires_grad_(False)
    healthy = {
        "requires_grad": trained("frozen", frozen),
        "a flag": trained("flag", Parts("bypassed"), freeze_finetune_updates=10_000),
        "a rate of 0": trained("rate", model := Parts(), without_blocks(model, lr=0)),
        "a loss of weight 0 in warm-up": trained("warm", Parts(use=lambda step: 0), model_warm_step=3000),
        "a head that is seldom used": trained("rare", Parts(use=lambda step: None if step % 29 else 1)),
        "a small rate": trained("fine", model := Parts(), torch.optim.Adam(model.parameters(), 1e-7)),
    }
    assert not {name: result.events for name, result in healthy.items() if result.events}


@pytest.mark.slow
def test_a_slow_loader_is_warned_of(tmp_path, cuts):
    def slowly(batch):
        time.sleep(0.3)
        return batch

    warning = only_warning(run(tmp_path, loader(cuts, transforms=[slowly]), cuts[0]), "slow_loader")
    assert warning["share"] > 0.5 and f"for the loader for {warning['share']:.0%} of the time" in warning["message"]


@pytest.mark.slow
def test_augmentation_in_workers_raises_nothing(tmp_path, cuts):
    noise = CutSet.from_cuts(cuts[:5]).drop_supervisions()
    dataset = K2SpeechRecognitionDataset(
        cut_transforms=[CutMix(noise, pad_to_longest=False)], input_transforms=[SpecAugment()]
    )
    assert not run(tmp_path, loader(cuts, dataset=dataset, workers=2), cuts[0], epochs=2).events


@pytest.mark.slow
def test_a_warning_is_one_event_through_resumes_shows_in_the_report_and_stops_a_strict_run(tmp_path, manifest):
    cuts = list(load_manifest_lazy(manifest))
    for name, some in {"train": cuts + cuts[:31], "test": cuts[:8]}.items():
        CutSet.from_cuts(some).to_file(tmp_path / f"cuts_{name}.jsonl.gz")
    words = [train.__file__, *flags(manifest_dir=tmp_path, exp_dir=tmp_path / "exp", width=8, max_duration=3)]
    for epochs in (1, 2):
        assert "warning: " in cli("run", *words, "--num-epochs", epochs).output
    assert len(events(tmp_path / "exp", "warning")) == 1
    assert "cuts so far had come before" in cli("report", tmp_path / "exp").output
    assert "guard.strict is on" in cli("run", "--set", "guard.strict=true", *words, "--num-epochs", 3, expect=3).output
    assert events(tmp_path / "exp")[-1]["cause"] == "warning"
    assert "duplicate: 31" in cli("check", tmp_path / "cuts_train.jsonl.gz", expect=1).output


def test_a_rollbacks_second_pass_repeats_nothing(tmp_path):
    train_toy(0, 1, tmp_path, {}, batches=20, faults=[{"kind": "poison", "batch": 18}])
    assert [event["kind"] for event in events(tmp_path)] == ["rollback"]


@pytest.mark.slow
@given(st.randoms(use_true_random=True), st.sampled_from([0, 0.05]))
def test_repeats_are_found_in_bounded_memory(rng, share):
    source, watch, seen, alarm = repeats.LoaderInfo("train_dl", False, 1, 2), repeats.Repeats(), [0], None

    def batch():
        hashes = [rng.choice(seen) if rng.random() < share else rng.getrandbits(64) for _ in range(20)]
        seen.extend(hashes)
        return repeats.Drawn(source, sum(hashes), [(each, "cut") for each in hashes if watch.follows(each)])

    with mock.patch.object(repeats, "_KEPT", 500):
        for _ in range(4):
            alarm = watch.add([[batch() for _ in range(25)] for _ in range(2)]) or alarm
    assert bool(alarm) == bool(share) and len(watch._first) <= 500


@pytest.mark.parametrize(
    ("times", "causes"),
    [
        (lambda step, rank: Times(0.4, 0.01, 0.1 + 0.1 * ((step + rank) % 3)), []),  # batches of all sizes
        (lambda step, rank: Times(60, 59.6, 0.1) if step == 0 else Times(0.4, 0, 0.1), []),  # the sampler's buffer
        (lambda step, rank: Times(0.4, 0, 0.1 + 9 * (rank == 0 and step % 50 == 0)), []),  # rank 0 saves
        (lambda step, rank: Times(10, 9.6 * rank, 0.1) if step % 24 == 0 else Times(0.4, 0, 0.1), ["slow_loader"]),
        (lambda step, rank: Times(0.8, 0, 0.3 if rank == 1 else 0.15), ["slow_rank"]),
    ],
)
def test_waits_on_gpus_are_traced_to_the_loader_or_a_rank(times, causes):
    ranks = [[times(step, rank) for step in range(128)] for rank in range(2)]
    assert [alarm.cause for alarm in waits.Waits().add(ranks, on_gpus=True, workers=24)] == causes
